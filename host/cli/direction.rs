//! `tapline direction`.

use std::path::PathBuf;

use super::probe::{Labels, describe_dataset};
use super::report::{self, Failure};
use crate::analysis::{self, Classes, Dataset, Labelling, Method};
use crate::output::Manifest;
use crate::prompt::Variants;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run with labels or with `prompts.variants`, or a positive run and a negative one
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The column that holds each prompt's label [default: its variant, or else which of two runs it is in]
    #[arg(long, value_name = "COLUMN")]
    label: Option<String>,
    /// The capture, if the run has several
    #[arg(long, value_name = "NAME")]
    capture: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// An .npz, or a .gguf for a llama.cpp control vector
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The difference of the classes' means, or the first principal component of each pair's difference
    #[arg(long, default_value = "mean", value_parser = ["mean", "pca"])]
    method: String,
}

pub fn main(Arguments { runs, label, capture, labels, out, method }: &Arguments) -> Result<(), Failure> {
    let method = if method == "pca" { Method::Pca } else { Method::Mean };
    let manifests = runs.iter().map(|run| Manifest::read(run)).collect::<Result<Vec<_>, _>>()?;
    runs.iter().zip(&manifests).for_each(|(run, manifest)| report::caveats(run, manifest));
    let by_variant = manifests.iter().all(Manifest::has_variants).then_some(Variants::NAME);
    let (labelling, classes) = match label.as_deref().or(by_variant) {
        Some(label) => (labels.labelling(label), Classes::ByLabel),
        None if runs.len() == 2 && labels.labelling("").positive.is_none() => {
            (Labelling { label: "run".into(), ..labels.labelling("") }, Classes::ByRun { pairs: method == Method::Pca })
        }
        None => {
            return Err(Failure::new("give --label, or just two runs: the positive one and the negative one", true));
        }
    };
    let data = Dataset::open(runs, capture.as_deref(), &labelling, classes)?;
    report::mismatches("the first run's part of the direction", &data.mismatches);

    let vectors = analysis::direction(&data, method)?;
    analysis::save_direction(&vectors, &data, out)?.inspect(|note| report::note(&format!("warning: {note}")));
    let norm = |vector: &[f32]| vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    if vectors.0.iter().all(|(_, vector)| norm(vector) == 0.0) {
        report::note(
            "warning: the direction is zero, so the two classes have the same rows; look at the prompts with `tapline check`",
        );
    }
    let rows = vectors.0.iter().map(|(layer, vector)| vec![layer.to_string(), format!("{:.3}", norm(vector))]);
    let rows = Vec::from_iter([vec!["layer".into(), "norm".into()]].into_iter().chain(rows));
    report::note(&format!("{}\n{}", describe_dataset(&data, &labelling.label), report::table(&rows)));
    report::result(&out.to_string_lossy())
}
