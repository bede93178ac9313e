//! Saves and loads a probe, and scores the prompts of a stored run with it.

use std::path::Path;

use ndarray::{ArrayView1, arr0};
use serde::Serialize;
use serde_json::Value as Json;

use super::logistic::Linear;
use super::unfit;
use crate::engine::resolve_index;
use crate::output::{Error, Manifest, NewFile, Provenance, Reader, npy};

/// Scores a row as `sigmoid(weights · row + bias)`.
#[derive(Debug, Clone)]
pub struct Probe {
    pub(super) linear: Linear,
    pub(super) layer: Option<usize>,
    pub(super) provenance: Option<Provenance>,
}

/// The row of a run that a probe scores.
#[derive(Debug, Clone)]
pub struct Target {
    pub capture: String,
    /// The row's index within a frame.
    pub row: usize,
    /// How it differs from the rows that the probe was fitted on.
    pub mismatches: Vec<String>,
}

/// A probe's scores for one prompt. They are None if it has no frames.
#[derive(Debug, Clone, Serialize)]
pub struct Prediction {
    pub prompt: u64,
    /// The prompt's id, or null.
    pub id: Json,
    pub frames: usize,
    /// The mean probability of the positive class.
    pub probability: Option<f32>,
    /// The highest probability of any frame.
    pub max_probability: Option<f32>,
    pub last_probability: Option<f32>,
    /// The mean before the sigmoid.
    pub logit: Option<f32>,
}

impl Probe {
    /// Writes the `.npz` that `builtin:probe-stop` reads.
    pub fn save(&self, mut file: NewFile) -> Result<(), Error> {
        let layer = arr0(self.layer.ok_or_else(|| unfit("a saved probe names a layer, and this row has none"))? as i64);
        let (weights, bias) = (self.linear.weights.view().into_dyn(), arr0(self.linear.bias));
        let floats = [("weights", weights), ("bias", bias.view().into_dyn())];
        let note = self.provenance.as_ref().map(|it| (Provenance::MEMBER, it.to_json()));
        file.with(|out| npy::write_npz(out, &floats, &[("layer", layer.view().into_dyn())], note))?;
        file.finish()
    }

    /// Reads a saved probe, for a model with `layers` layers.
    pub fn read(path: &Path, layers: usize) -> Result<Self, Error> {
        let read = || {
            let bytes = crate::pipeline::Sources::default().read(path)?;
            let array = |name: &str| {
                npy::member(&bytes, name)?
                    .filter(|it| it.iter().all(|value| value.is_finite()))
                    .ok_or(format!("it has no finite `{name}`"))
            };
            let one = |name: &str| array(name)?.first().copied().ok_or(format!("its `{name}` is empty"));
            let layer = resolve_index(one("layer")? as i64, layers).ok_or("the model does not have its layer")?;
            let linear =
                Linear { weights: array("weights")?.into_iter().collect(), bias: one("bias")?, converged: true };
            Ok(Self { linear, layer: Some(layer), provenance: Provenance::read(&bytes) })
        };
        read().map_err(|problem: String| unfit(format!("cannot use the probe {}: {problem}", path.display())))
    }

    /// The rows with the probe's layer and width, in the named capture or in all, with the fewest mismatches first.
    pub fn targets(&self, manifest: &Manifest, capture: Option<&str>) -> Result<Vec<Target>, Error> {
        let mut targets = Vec::new();
        for (name, info) in manifest.saved(capture)? {
            let fitting = (0..).zip(&info.rows).filter(|(_, row)| row.layer == self.layer);
            for (row, label) in
                fitting.filter(|_| info.shape[2] == self.linear.weights.len() as u64 && info.top.is_none())
            {
                let used_on = Provenance::of(&manifest.model, &manifest.pipeline["capture"][name], label);
                let mismatches = self.provenance.iter().flat_map(|fitted| fitted.mismatches(&used_on, true)).collect();
                targets.push(Target { capture: name.clone(), row, mismatches });
            }
        }
        targets.sort_by_key(|target| target.mismatches.len());
        Ok(targets)
    }

    /// The first of [`targets`](Self::targets). Fails if there is none, or if two captures tie.
    pub fn target(&self, manifest: &Manifest, capture: Option<&str>) -> Result<Target, Error> {
        match &self.targets(manifest, capture)?[..] {
            [] => {
                let (layer, width) = (self.layer.unwrap_or_default(), self.linear.weights.len());
                Err(unfit(format!(
                    "no capture has a row of the probe's layer and width, which are {layer} and {width}"
                )))
            }
            [best, next, ..] if best.mismatches.len() == next.mismatches.len() && best.capture != next.capture => {
                Err(unfit(format!(
                    "both `{}` and `{}` suit the probe; choose one with --capture",
                    best.capture, next.capture
                )))
            }
            [best, ..] => Ok(best.clone()),
        }
    }

    /// Its weights and its bias.
    #[cfg(feature = "python")]
    pub fn parameters(&self) -> (Vec<f32>, f32) {
        (self.linear.weights.to_vec(), self.linear.bias)
    }

    pub(super) fn probability(&self, row: ArrayView1<f32>) -> f32 {
        sigmoid(self.linear.score(row))
    }

    /// Scores each prompt of a run, in order.
    pub fn predict(
        &self,
        run: &Path,
        target: &Target,
    ) -> Result<impl Iterator<Item = Result<Prediction, Error>> + use<>, Error> {
        let (linear, width, row) = (self.linear.clone(), self.linear.weights.len(), target.row);
        Ok(Reader::of_capture(run, &target.capture)?.map(move |read| {
            let (outcome, frames) = read?;
            let rows = frames.iter().filter_map(|frame| frame.values.chunks(width).nth(row));
            let logits = Vec::from_iter(rows.map(|row| linear.score(row.into())));
            let mean = |of: fn(f32) -> f32| {
                let sum: f64 = logits.iter().map(|&logit| f64::from(of(logit))).sum();
                (!logits.is_empty()).then(|| (sum / logits.len() as f64) as f32)
            };
            Ok(Prediction {
                prompt: outcome.prompt,
                id: outcome.id,
                frames: logits.len(),
                probability: mean(sigmoid),
                max_probability: logits.iter().copied().reduce(f32::max).map(sigmoid),
                last_probability: logits.last().copied().map(sigmoid),
                logit: mean(|logit| logit),
            })
        }))
    }
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}
