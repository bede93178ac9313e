//! `tapline probe`, and the flags for labels that other commands share.

use std::path::{Path, PathBuf};

use crate::analysis::{self, Classes, Dataset, Labelling, LayerScore, ProbeOptions};
use crate::output::NewFile;
use serde_json::json;

use super::report::{self, Failure};

/// The flags that accompany `--label`.
#[derive(clap::Args)]
pub struct Labels {
    /// The positive label, against all others [default: 1, true, yes or positive]
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    positive: Option<String>,
    /// A column whose equal values keep prompts together: in one fold, or as a pair
    #[arg(long, value_name = "COLUMN")]
    group: Option<String>,
    /// A file of further columns, joined to the run's prompts on their id
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
}

impl Labels {
    pub fn labelling(&self, label: &str) -> Labelling {
        Labelling {
            label: label.to_owned(),
            positive: self.positive.clone(),
            group: self.group.clone(),
            file: self.labels.clone(),
        }
    }
}

#[derive(clap::Args)]
struct Data {
    /// The run folder
    run: PathBuf,
    /// The column that holds each prompt's label
    #[arg(long, value_name = "COLUMN")]
    label: String,
    /// The capture, if the run has several
    #[arg(long, value_name = "NAME")]
    capture: Option<String>,
    #[command(flatten)]
    labels: Labels,
}

impl Data {
    fn open(&self, run: &Path, labels: Option<&PathBuf>, classes: Classes) -> Result<Dataset, Failure> {
        let mut labelling =
            Labelling { file: labels.or(self.labels.labels.as_ref()).cloned(), ..self.labels.labelling(&self.label) };
        // A test run has no folds, so it need not have the column.
        labelling.group.take_if(|_| matches!(classes, Classes::Like(_)));
        let data = Dataset::open(&[run.to_owned()], self.capture.as_deref(), &labelling, classes)?;
        report::caveats(run, &data.manifest);
        Ok(data)
    }
}

/// Describes a data set's size and class balance in one line.
pub fn describe_dataset(data: &Dataset, label: &str) -> String {
    let (frames, positives) = (data.classes.len(), count_positives(data));
    format!("{frames} frames of `{}`, {positives} of them with {label} = {:?}", data.capture, data.positive)
}

fn count_positives(data: &Dataset) -> usize {
    data.classes.iter().filter(|&&class| class).count()
}

/// Warns if the test run shares prompts with the training run, or captured other hidden states.
fn warn_about_test_run(data: &Dataset, test: &Dataset) {
    match test.overlap(data) {
        (0, _) => {}
        (shared, all) => {
            report::note(&format!("warning: {shared} of the test's {all} prompts are in the training run too"))
        }
    }
    let common_row =
        (0..data.rows.len()).find_map(|row| Some((row, test.rows.iter().position(|it| *it == data.rows[row])?)));
    if let Some((train_row, test_row)) = common_row {
        report::mismatches("the probe", &data.provenance(train_row).mismatches(&test.provenance(test_row), true));
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// Score on this run. Cross-validation then only chooses the layer
    #[arg(long, value_name = "RUN")]
    test: Option<PathBuf>,
    /// The test run's labels, if they are not in --labels
    #[arg(long, value_name = "FILE", requires = "test")]
    test_labels: Option<PathBuf>,
    /// Probe only this layer
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    layer: Option<i64>,
    /// Save the best layer's probe, trained on all frames, as an .npz
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The folds of cross-validation
    #[arg(long, value_name = "N", default_value_t = ProbeOptions::default().folds)]
    folds: usize,
    /// The penalty on the squared weights: scikit-learn's 1/C
    #[arg(long, value_name = "X", default_value_t = ProbeOptions::default().l2)]
    l2: f64,
    /// Decides the folds and the shuffled labels
    #[arg(long, value_name = "N", default_value_t = ProbeOptions::default().seed)]
    seed: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<(), Failure> {
    let Arguments { data: source, layer, folds, l2, seed, .. } = arguments;
    let data = source.open(&source.run, None, Classes::ByLabel)?;
    let file = arguments.out.as_deref().map(NewFile::create).transpose()?;
    let test =
        arguments.test.as_deref().map(|run| source.open(run, arguments.test_labels.as_ref(), Classes::Like(&data)));
    let test = test.transpose()?;
    if file.is_some() && data.rows.iter().all(|row| row.layer.is_none()) {
        return Err(Failure::new(
            format!("a saved probe names a layer, and {} has none; leave out --out", data.rows[0]),
            true,
        ));
    }
    report::note(&describe_dataset(&data, &source.label));
    if let Some(test) = &test {
        report::note(&format!("The test has {}", describe_dataset(test, &source.label)));
        warn_about_test_run(&data, test);
    }
    let probed =
        analysis::probe(&data, test.as_ref(), &ProbeOptions { layer: *layer, folds: *folds, l2: *l2, seed: *seed })?;
    let best = &probed.layers[probed.best].row;
    if probed.layers.iter().any(|layer| !layer.converged) {
        report::note("warning: some probes stopped short of their optimum; raise --l2");
    }
    let has_folds = probed.layers[0].cross_validated.is_some();
    if test.is_some() && probed.layers.len() > 1 && !has_folds {
        report::note(
            "warning: the training run is too small to choose a layer by, so the first is taken; give --layer",
        );
    }
    if let Some((file, path)) = file.zip(arguments.out.as_ref()) {
        probed.probe.save(file)?;
        report::note(&format!("Saved the probe of {best} as {}", path.display()));
    }
    if arguments.json {
        let (frames, layers) = (data.classes.len(), &probed.layers);
        let test = test.map(|test| json!({"frames": test.classes.len(), "positives": count_positives(&test)}));
        let json = json!({"capture": data.capture, "positive": data.positive, "frames": frames, "positives": count_positives(&data), "test": test, "folds": probed.folds, "best_layer": best.layer, "layers": layers});
        return report::result(&format!("{json:#}"));
    }
    let is_plain = probed.layers.iter().all(|it| it.row.point == best.point && it.row.token.is_none());
    let line = |(index, LayerScore { row, score, baseline, cross_validated, .. }): (usize, &LayerScore)| {
        let token = row.token.map(|token| format!(", token {token}")).unwrap_or_default();
        let name = row.layer.filter(|_| is_plain).map_or(format!("{row}{token}"), |layer| layer.to_string());
        let figures = [score.accuracy, score.auc, baseline.accuracy, baseline.auc].into_iter();
        let figures = figures.chain(cross_validated.map(|it| it.accuracy));
        let figures = figures.map(|figure| if figure.is_nan() { "-".into() } else { format!("{figure:.3}") });
        [name].into_iter().chain(figures).chain([if index == probed.best { "best" } else { "" }.into()]).collect()
    };
    let header = ["layer", "accuracy", "AUC", "shuffled accuracy", "shuffled AUC"].into_iter();
    let header =
        header.chain(has_folds.then_some("accuracy in training folds")).chain([""]).map(String::from).collect();
    report::result(&report::table(&Vec::from_iter(
        [header].into_iter().chain(probed.layers.iter().enumerate().map(line)),
    )))
}
