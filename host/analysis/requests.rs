//! Each analysis from its arguments to its result, with all of its checks and warnings. The command and Python both
//! call these.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::direction::{direction, save_direction};
use super::probe::probe;
use super::report::{ReportOptions, report};
use super::saved::Prediction;
use super::{Classes, Dataset, Labelling, LayerScore, Method, Probe, ProbeOptions, unfit};
use crate::llama::ControlVector;
use crate::output::{Error, Manifest, NewFile};
use crate::prompt::Variants;

/// Takes what an analysis has to say beside its result.
pub trait Notes {
    /// Says what is being done.
    fn inform(&self, text: &str);

    /// Says why the result may mislead.
    fn warn(&self, text: &str);

    /// Warns if a run is unfinished, is only a shard, failed its verification, or has failed prompts.
    fn caveats(&self, run: &Path, manifest: &Manifest) {
        manifest.caveats(run).iter().for_each(|caveat| self.warn(caveat));
    }

    /// Warns of each way in which the hidden states differ from those that `subject`, such as a probe, was fitted on.
    fn mismatches(&self, subject: &str, mismatches: &[String]) {
        mismatches.iter().for_each(|it| self.warn(&format!("{subject} {it}")));
    }
}

/// The arguments of `tapline probe`.
#[derive(Deserialize)]
pub struct ProbeRequest {
    pub run: PathBuf,
    pub capture: Option<String>,
    pub labelling: Labelling,
    pub test: Option<PathBuf>,
    pub test_labels: Option<PathBuf>,
    pub options: ProbeOptions,
    pub out: Option<PathBuf>,
}

/// What `tapline probe --json` prints.
#[derive(Serialize)]
pub struct ProbeScores {
    capture: String,
    positive: String,
    #[serde(flatten)]
    size: DatasetSize,
    test: Option<DatasetSize>,
    folds: Option<usize>,
    best_layer: Option<usize>,
    pub layers: Vec<LayerScore>,
    /// The best row's index in `layers`.
    #[serde(skip)]
    pub best: usize,
    /// That row's probe, trained on all frames.
    #[serde(skip)]
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    pub probe: Probe,
}

#[derive(Serialize)]
struct DatasetSize {
    frames: usize,
    positives: usize,
}

impl DatasetSize {
    fn of(data: &Dataset) -> Self {
        Self { frames: data.classes.len(), positives: data.classes.iter().filter(|&&class| class).count() }
    }
}

/// Describes a data set's size and class balance in one line.
fn describe(data: &Dataset, label: &str) -> String {
    let DatasetSize { frames, positives } = DatasetSize::of(data);
    format!("{frames} frames of `{}`, {positives} of them with {label} = {:?}", data.capture, data.positive)
}

impl ProbeRequest {
    pub fn run(&self, notes: &dyn Notes) -> Result<ProbeScores, Error> {
        let data = self.open(&self.run, &self.labelling, Classes::ByLabel, notes)?;
        let file = self.out.as_deref().map(NewFile::create).transpose()?;
        // A test run has no folds, so it need not have the column of groups.
        let test_file = self.test_labels.clone().or(self.labelling.file.clone());
        let labelling = Labelling { group: None, file: test_file, ..self.labelling.clone() };
        let test = self.test.as_ref().map(|run| self.open(run, &labelling, Classes::Like(&data), notes)).transpose()?;
        if file.is_some() && data.rows.iter().all(|row| row.layer.is_none()) {
            return Err(unfit(format!("a saved probe names a layer, and {} has none; leave out --out", data.rows[0])));
        }
        notes.inform(&describe(&data, &labelling.label));
        if let Some(test) = &test {
            notes.inform(&format!("The test has {}", describe(test, &labelling.label)));
            warn_about_test_run(&data, test, notes);
        }
        let probed = probe(&data, test.as_ref(), &self.options)?;
        if probed.layers.iter().any(|layer| !layer.converged) {
            notes.warn("some probes stopped short of their optimum; raise --l2");
        }
        if test.is_some() && probed.layers.len() > 1 && probed.layers[0].cross_validated.is_none() {
            notes.warn("the training run is too small to choose a layer by, so the first is taken; give --layer");
        }
        let best = &probed.layers[probed.best].row;
        if let Some((file, path)) = file.zip(self.out.as_ref()) {
            probed.probe.save(file)?;
            notes.inform(&format!("Saved the probe of {best} as {}", path.display()));
        }
        Ok(ProbeScores {
            size: DatasetSize::of(&data),
            test: test.as_ref().map(DatasetSize::of),
            capture: data.capture,
            positive: data.positive,
            folds: probed.folds,
            best_layer: best.layer,
            layers: probed.layers,
            best: probed.best,
            probe: probed.probe,
        })
    }

    fn open(&self, run: &Path, labelling: &Labelling, classes: Classes, notes: &dyn Notes) -> Result<Dataset, Error> {
        let data = Dataset::open(&[run.to_owned()], self.capture.as_deref(), labelling, classes)?;
        notes.caveats(run, &data.manifest);
        Ok(data)
    }
}

/// Warns if the test run shares prompts with the training run, or captured other hidden states.
fn warn_about_test_run(data: &Dataset, test: &Dataset, notes: &dyn Notes) {
    if let (shared @ 1.., all) = test.overlap(data) {
        notes.warn(&format!("{shared} of the test's {all} prompts are in the training run too"));
    }
    let common_row =
        (0..data.rows.len()).find_map(|row| Some((row, test.rows.iter().position(|it| *it == data.rows[row])?)));
    if let Some((train_row, test_row)) = common_row {
        notes.mismatches("the probe", &data.provenance(train_row).mismatches(&test.provenance(test_row), true));
    }
}

/// The arguments of `tapline predict`, for one run.
#[derive(Deserialize)]
pub struct PredictRequest {
    pub run: PathBuf,
    pub probe: PathBuf,
    pub capture: Option<String>,
}

impl PredictRequest {
    /// Scores each prompt, in order.
    pub fn run(&self, notes: &dyn Notes) -> Result<impl Iterator<Item = Result<Prediction, Error>>, Error> {
        let manifest = Manifest::read(&self.run)?;
        notes.caveats(&self.run, &manifest);
        let probe = Probe::read(&self.probe, manifest.model.layers)?;
        let target = probe.target(&manifest, self.capture.as_deref())?;
        notes.mismatches("the probe", &target.mismatches);
        probe.predict(&self.run, &target)
    }
}

/// The arguments of `tapline direction`.
#[derive(Deserialize)]
pub struct DirectionRequest {
    pub runs: Vec<PathBuf>,
    pub capture: Option<String>,
    /// If its `label` is empty, the classes are the prompts' variants, or else the two runs.
    pub labelling: Labelling,
    pub method: Method,
    /// The files to write.
    pub out: Vec<PathBuf>,
}

impl DirectionRequest {
    pub fn run(&self, notes: &dyn Notes) -> Result<ControlVector, Error> {
        let Self { runs, capture, labelling, method, out } = self;
        let manifests = runs.iter().map(|run| Manifest::read(run)).collect::<Result<Vec<_>, _>>()?;
        runs.iter().zip(&manifests).for_each(|(run, manifest)| notes.caveats(run, manifest));
        let (label, classes) = match labelling.label.as_str() {
            _ if runs.is_empty() => return Err(unfit("no run is named")),
            "" if manifests.iter().all(Manifest::has_variants) => (Variants::NAME, Classes::ByLabel),
            "" if runs.len() == 2 && labelling.positive.is_none() => {
                ("run", Classes::ByRun { pairs: *method == Method::Pca })
            }
            "" => return Err(unfit("give --label, or just two runs: the positive one and the negative one")),
            label => (label, Classes::ByLabel),
        };
        let labelling = Labelling { label: label.to_owned(), ..labelling.clone() };
        let data = Dataset::open(runs, capture.as_deref(), &labelling, classes)?;
        notes.mismatches("the first run's part of the direction", &data.mismatches);

        let vectors = direction(&data, *method)?;
        for path in out {
            save_direction(&vectors, &data, path)?.inspect(|caveat| notes.warn(caveat));
        }
        if vectors.0.iter().all(|(_, vector)| vector.iter().all(|&value| value == 0.0)) {
            notes.warn("the direction is zero, so the two classes have the same rows; look at the prompts with `tapline check`");
        }
        notes.inform(&describe(&data, label));
        Ok(vectors)
    }
}

/// The arguments of `tapline report`.
#[derive(Deserialize)]
pub struct ReportRequest {
    /// The folder of a run or a sweep.
    pub run: PathBuf,
    #[serde(flatten)]
    pub options: ReportOptions,
    pub out: PathBuf,
}

impl ReportRequest {
    pub fn run(&self, notes: &dyn Notes) -> Result<(), Error> {
        Manifest::read(&self.run).iter().for_each(|manifest| notes.caveats(&self.run, manifest));
        notes.mismatches("the probe", &report(&self.run, &self.options, &self.out)?);
        Ok(())
    }
}
