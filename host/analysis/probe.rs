//! Trains a logistic probe for each layer, and scores it on held-out frames.

use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::logistic::{self, Linear, TrainingSet};
use super::{Dataset, Probe, random_key, unfit};
use crate::engine::{Label, resolve_index};
use crate::output::Error;

#[derive(Debug, Clone, Deserialize)]
pub struct ProbeOptions {
    /// The only layer to probe; a negative one counts from the end. Default: all.
    pub layer: Option<i64>,
    /// The number of cross-validation folds, lowered to the number of groups if that is less. Default: 5.
    pub folds: usize,
    /// The strength of the L2 penalty: scikit-learn's `1 / C`. Default: 1.
    pub l2: f64,
    /// Decides the folds and the shuffled labels.
    pub seed: u64,
}

impl Default for ProbeOptions {
    fn default() -> Self {
        Self { layer: None, folds: 5, l2: 1.0, seed: 0 }
    }
}

/// How well held-out frames were classified.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Score {
    /// The fraction classified correctly at a threshold of 0.5.
    pub accuracy: f64,
    /// The area under the ROC curve. NaN if there is only one class.
    pub auc: f64,
}

/// The scores of one row of a capture.
#[derive(Debug, Clone, Serialize)]
pub struct LayerScore {
    /// The row's point and layer.
    #[serde(flatten)]
    pub row: Label,
    /// The score when trained on the true labels.
    #[serde(flatten)]
    pub score: Score,
    /// The score when trained on shuffled labels, as a control.
    pub baseline: Score,
    /// With a test run, the scores of cross-validation on the training run, by which the best row is chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cross_validated: Option<Score>,
    /// Whether every model of the true labels reached its optimum.
    pub converged: bool,
}

/// The scores of all probed rows, and the best row's probe.
#[derive(Debug, Clone)]
pub struct Probed {
    /// The scores of each row that was probed.
    pub layers: Vec<LayerScore>,
    /// The index in `layers` with the best cross-validated accuracy, and then the best AUC. A test run does not affect
    /// it.
    pub best: usize,
    /// That row's probe, trained on all the frames.
    pub probe: Probe,
    /// The number of folds. `None` if the scores come from a test run.
    pub folds: Option<usize>,
}

/// Trains on one data set, and scores by cross-validation or on `test`.
pub fn probe(data: &Dataset, test: Option<&Dataset>, options: &ProbeOptions) -> Result<Probed, Error> {
    let wanted = options.layer.map(|layer| resolve_index(layer, data.manifest.model.layers));
    let rows = Vec::from_iter(
        (0..data.rows.len()).filter(|&row| wanted.is_none_or(|it| it.is_some() && it == data.rows[row].layer)),
    );
    if rows.is_empty() {
        let layers = Vec::from_iter(data.rows.iter().filter_map(|row| row.layer));
        return Err(unfit(format!(
            "`{}` has no layer {}; it has {layers:?}",
            data.capture,
            options.layer.unwrap_or(0)
        )));
    }
    if let Some(test) = test.filter(|test| test.width != data.width || test.positive != data.positive) {
        let describe = |it: &Dataset| format!("width {} and the positive label {:?}", it.width, it.positive);
        return Err(unfit(format!("the run has {}, but the test has {}", describe(data), describe(test))));
    }
    if let Some(((file, ours), (other, theirs))) = data.joined.as_ref().zip(test.and_then(|test| test.joined.as_ref()))
        && let Some(id) =
            ours.keys().filter(|id| file == other && theirs.get(*id).is_some_and(|hash| *hash != ours[*id])).min()
    {
        return Err(unfit(format!(
            "the id {id:?} names another prompt in the test run; give that run's labels with --test-labels"
        )));
    }
    let test_row = |test: &Dataset, &row: &usize| {
        let found = test.rows.iter().position(|label| *label == data.rows[row]);
        found.ok_or_else(|| unfit(format!("the test's `{}` does not have {}", test.capture, data.rows[row])))
    };

    let splits = Splits::new(&data.classes, &data.groups, test.is_none(), options)?;
    // With a test run, cross-validation still chooses the best row, if there are several and the data allows it.
    let selection =
        Splits::new(&data.classes, &data.groups, true, options).ok().filter(|_| test.is_some() && rows.len() > 1);
    let mut results = Vec::new();
    for rows in rows.chunks(test.map_or(usize::MAX, Dataset::rows_per_read).min(data.rows_per_read())) {
        let held_out = test
            .map(|test| test.read(&rows.iter().map(|row| test_row(test, row)).collect::<Result<Vec<_>, _>>()?))
            .transpose()?;
        results.par_extend(data.read(rows)?.par_iter().zip(rows).enumerate().map(|(index, (frames, row))| {
            let held_out = held_out.as_ref().zip(test).map(|(frames, test)| (&frames[index], &test.classes[..]));
            let (score, linear) = splits.run(&data.rows[*row], frames.view(), held_out);
            let cross_validated = selection.as_ref().map(|it| it.run(&score.row, frames.view(), None).0.score);
            (LayerScore { cross_validated, ..score }, linear)
        }));
    }
    let rank = |&index: &usize| {
        let LayerScore { score, cross_validated, .. } = results[index].0;
        if test.is_some() { cross_validated } else { Some(score) }.map(|it| [it.accuracy, it.auc].map(f64::to_bits))
    };
    let best = (0..results.len()).rev().max_by_key(rank).unwrap_or(0);
    let provenance = Some(data.provenance(rows[best]));
    let probe = Probe { linear: results[best].1.clone(), layer: results[best].0.row.layer, provenance };
    Ok(Probed {
        layers: results.into_iter().map(|(score, _)| score).collect(),
        best,
        probe,
        folds: test.is_none().then_some(splits.folds),
    })
}

/// The training sets and folds, which are the same for every layer.
pub(super) struct Splits<'a> {
    classes: &'a [bool],
    /// For each frame, the fold that scores it.
    fold_of: Vec<usize>,
    pub folds: usize,
    /// One set for each fold with the true labels, then one for each with shuffled labels, then one with all frames.
    training_sets: Vec<TrainingSet>,
    l2: f64,
}

impl<'a> Splits<'a> {
    pub fn new(
        classes: &'a [bool],
        groups: &[usize],
        cross_validates: bool,
        options: &ProbeOptions,
    ) -> Result<Self, Error> {
        let ProbeOptions { folds, l2, seed, .. } = *options;
        if !(1e-6..=1e9).contains(&l2) || !(2..=100).contains(&folds) {
            return Err(unfit("--l2 must be from 1e-6 to 1e9, and --folds from 2 to 100"));
        }
        let mut counts = vec![[0usize; 2]; groups.iter().max().map_or(0, |last| last + 1)];
        groups.iter().zip(classes).for_each(|(&group, &class)| counts[group][usize::from(class)] += 1);
        // Stratifies the folds: groups are sorted by their share of positives, and dealt out in turn.
        let mut order = Vec::from_iter(0..counts.len());
        order.sort_by_key(|&group| {
            (counts[group][1] * 1000 / (counts[group][0] + counts[group][1]).max(1), random_key(seed, group as u64))
        });
        let (folds, mut fold_of_group) =
            (if cross_validates { folds.min(counts.len()) } else { 1 }, vec![0; counts.len()]);
        order.iter().enumerate().for_each(|(turn, &group)| fold_of_group[group] = turn % folds);
        let fold_of = Vec::from_iter(groups.iter().map(|&group| fold_of_group[group]));

        // Adjacent frames of one group and class are shuffled as a unit, so the frames of a prompt keep one label.
        let keys = Vec::from_iter(groups.iter().zip(classes));
        let runs = Vec::from_iter(keys.chunk_by(|a, b| a == b));
        let mut permutation = Vec::from_iter(0..runs.len());
        permutation.sort_by_key(|&run| random_key(!seed, run as u64));
        let shuffled = Vec::from_iter(
            runs.iter().zip(permutation).flat_map(|(run, other)| std::iter::repeat_n(*runs[other][0].1, run.len())),
        );

        let training_set = |labels: &[bool], fold: usize| -> TrainingSet {
            labels.iter().zip(&fold_of).map(|(&class, &of)| (!cross_validates || of != fold).then_some(class)).collect()
        };
        let mut training_sets = Vec::from_iter(
            [classes, &shuffled]
                .into_iter()
                .flat_map(|labels| (0..folds).map(move |fold| (labels, fold)))
                .map(|(labels, fold)| training_set(labels, fold)),
        );
        if training_sets[..folds].iter().any(|set| !set.contains(&Some(true)) || !set.contains(&Some(false))) {
            return Err(unfit("cross-validation needs each class in at least two prompts or groups"));
        }
        training_sets.push(training_set(classes, usize::MAX));
        Ok(Self { classes, fold_of, folds, training_sets, l2 })
    }

    /// Fits every model for one row. Returns the row's scores, and the model trained on all frames.
    pub fn run(
        &self,
        row: &Label,
        frames: ArrayView2<f32>,
        test: Option<(&Array2<f32>, &[bool])>,
    ) -> (LayerScore, Linear) {
        let mut models = logistic::fit(frames, &self.training_sets, self.l2);
        let evaluate = |models: &[Linear]| match test {
            Some((frames, classes)) => {
                Score::of(frames.rows().into_iter().map(|frame| models[0].score(frame)), classes)
            }
            None => Score::of(
                frames.rows().into_iter().zip(&self.fold_of).map(|(frame, &fold)| models[fold].score(frame)),
                self.classes,
            ),
        };
        let converged = models[..self.folds].iter().chain(models.last()).all(|model| model.converged);
        let score = LayerScore {
            row: row.clone(),
            converged,
            cross_validated: None,
            score: evaluate(&models),
            baseline: evaluate(&models[self.folds..]),
        };
        (score, models.swap_remove(2 * self.folds))
    }
}

impl Score {
    fn of(logits: impl Iterator<Item = f32>, classes: &[bool]) -> Self {
        let mut scored = Vec::from_iter(logits.zip(classes.iter().copied()));
        scored.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut below, mut wins) = (0.0, 0.0);
        for tie in scored.chunk_by(|a, b| a.0 == b.0) {
            let positives = tie.iter().filter(|(_, class)| *class).count() as f64;
            let negatives = tie.len() as f64 - positives;
            wins += positives * (below + negatives / 2.0);
            below += negatives;
        }
        let (right, all) =
            (scored.iter().filter(|(logit, class)| (*logit > 0.0) == *class).count() as f64, scored.len() as f64);
        Self { accuracy: right / all, auc: wins / (below * (all - below)) }
    }
}
