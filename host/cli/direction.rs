//! `tapline direction`.

use std::path::PathBuf;

use super::probe::Labels;
use super::report::{self, Failure, Stderr};
use crate::analysis::{DirectionRequest, Method};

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
    let request = DirectionRequest {
        runs: runs.clone(),
        capture: capture.clone(),
        labelling: labels.labelling(label.as_deref().unwrap_or_default()),
        method,
        out: vec![out.clone()],
    };
    let vectors = request.run(&Stderr)?;
    let norm = |vector: &[f32]| vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    let rows = vectors.0.iter().map(|(layer, vector)| vec![layer.to_string(), format!("{:.3}", norm(vector))]);
    let rows = Vec::from_iter([vec!["layer".into(), "norm".into()]].into_iter().chain(rows));
    report::note(&report::table(&rows));
    report::result(&out.to_string_lossy())
}
