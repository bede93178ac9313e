//! `tapline probe`, and the flags for labels that other commands share.

use std::path::PathBuf;

use crate::analysis::{Labelling, LayerScore, ProbeOptions, ProbeRequest};
use serde_json::json;

use super::report::{self, Failure, Stderr};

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
    let request = ProbeRequest {
        run: source.run.clone(),
        capture: source.capture.clone(),
        labelling: source.labels.labelling(&source.label),
        test: arguments.test.clone(),
        test_labels: arguments.test_labels.clone(),
        options: ProbeOptions { layer: *layer, folds: *folds, l2: *l2, seed: *seed },
        out: arguments.out.clone(),
    };
    let probed = request.run(&Stderr)?;
    if arguments.json {
        return report::result(&format!("{:#}", json!(probed)));
    }
    let (best, has_folds) = (&probed.layers[probed.best].row, probed.layers[0].cross_validated.is_some());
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
