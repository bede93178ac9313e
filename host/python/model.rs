//! A loaded model, and the runners that stay warm for it.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use serde_json::json;

use super::buffer::Buffer;
use super::failure::{parse, to_json};
use super::job::{Link, lock};
use super::{Failure, Job, process};
use crate::engine::Dtype;
use crate::llama::{self, Special, StoredWeight, Token};
use crate::models;
use crate::pipeline::{ModelChoice, Pipeline};
use crate::prompt::{Utf8Stream, near_miss};
use crate::runner::{LoadedModel, Runner};

#[pyclass(frozen, module = "tapline._native")]
pub struct Model {
    /// None once it is closed.
    shared: Mutex<Option<Arc<SharedModel>>>,
    /// The JSON of the pipeline keys `model` and `session` that choose it.
    #[pyo3(get)]
    keys: String,
    /// The JSON of its sizes and its device.
    #[pyo3(get)]
    info: String,
}

/// What the jobs of a model hold on to.
pub struct SharedModel {
    /// Each job takes one, or else makes one, so that no job ever waits for another to end.
    idle: Mutex<Vec<Runner>>,
    choice: ModelChoice,
    loaded: LoadedModel,
}

/// Starts to load the model that the pipeline keys `model` and `session` describe.
#[pyfunction]
pub fn load(keys: &[u8]) -> Result<Job, Failure> {
    let keys = parse(keys)?;
    Job::start(move |link| {
        // A pipeline has to do something.
        let pipeline = |keys| Pipeline::from_value_with(keys, &["generate={}".into()]);
        let written = pipeline(keys)?;
        let loaded = process::MODELS.get(written.model(), &link.on_download(), &mut || {})?;
        let (model, keys) = (&loaded.model, written.resolve_model(&loaded.model)?);
        let mut info = json!(loaded.info);
        info["parameters"] = model.parameters().into();
        info["device"] = model.device().into();
        info["cpu"] = llama::cpu_variant().into();
        info["gpu_problems"] = json!(llama::Gpu::problems());
        let shared = SharedModel { idle: Mutex::default(), choice: pipeline(keys.clone())?.model().clone(), loaded };
        Ok(Model { shared: Some(Arc::new(shared)).into(), keys: to_json(&keys), info: to_json(&info) })
    })
}

impl SharedModel {
    /// Lends one of its runners to a job.
    pub fn with_runner<T>(&self, link: &Link, job: impl FnOnce(&mut Runner) -> T) -> T {
        let idle = lock(&self.idle).pop();
        let runner = idle.unwrap_or_else(|| process::runner().pin(self.choice.clone(), self.loaded.clone()));
        let mut runner = runner.on_download(link.on_download());
        let result = job(&mut runner);
        lock(&self.idle).push(runner);
        result
    }
}

impl Model {
    pub fn shared(&self) -> Result<Arc<SharedModel>, Failure> {
        lock(&self.shared).clone().ok_or_else(|| Failure::usage("the model has been closed"))
    }

    fn model(&self) -> Result<llama::Model, Failure> {
        Ok(self.shared()?.loaded.model.clone())
    }

    /// Fails if the file is no longer the one that was loaded.
    fn weights(&self) -> Result<Vec<StoredWeight>, Failure> {
        let LoadedModel { path, info, .. } = &self.shared()?.loaded;
        if models::sha256(&models::parts(path))? != info.sha256 {
            return Err(Failure::run(format!("{} has changed since it was loaded", path.display())));
        }
        StoredWeight::of_file(path).map_err(Failure::run)
    }
}

#[pymethods]
impl Model {
    fn tokenize(&self, py: Python<'_>, text: &str, add: bool, parse: bool) -> Result<Vec<Token>, Failure> {
        let model = self.model()?;
        py.detach(|| {
            let (before, after) = if add { model.affixes()? } else { Default::default() };
            Ok([before, &model.tokenize(text, Special { add: false, parse })?, after].concat())
        })
    }

    /// Each token's text, as in a result's `prompt_tokens`.
    fn pieces(&self, tokens: Vec<Token>) -> Result<Vec<String>, Failure> {
        let (model, mut text) = (self.model()?, Utf8Stream::default());
        tokens.into_iter().map(|token| Ok(text.push(model.piece(token).map_err(Failure::usage)?))).collect()
    }

    fn decode(&self, tokens: Vec<Token>) -> Result<String, Failure> {
        let model = self.model()?;
        let pieces = tokens.into_iter().map(|token| model.piece(token)).collect::<Result<Vec<_>, _>>();
        Ok(String::from_utf8_lossy(&pieces.map_err(Failure::usage)?.concat()).into_owned())
    }

    fn weight_shapes(&self, py: Python<'_>) -> Result<Vec<(String, Vec<usize>)>, Failure> {
        Ok(py.detach(|| self.weights())?.into_iter().map(|weight| (weight.name, weight.shape)).collect())
    }

    fn weight(&self, py: Python<'_>, name: &str) -> Result<Buffer, Failure> {
        py.detach(|| {
            let weights = self.weights()?;
            let Some(weight) = weights.iter().find(|weight| weight.name == name) else {
                let advice = match near_miss(name, weights.iter().map(|weight| weight.name.as_str())) {
                    _ if name == "output.weight" => "its head, if it has one, is tied to `token_embd.weight`".into(),
                    Some(guess) => format!("did you mean `{guess}`?"),
                    None => "`weight_shapes` lists them".into(),
                };
                return Err(Failure::usage(format!("the model has no weight `{name}` ({advice})")));
            };
            Ok(Buffer::new(weight.read().map_err(Failure::run)?, Dtype::F32, weight.shape.clone()))
        })
    }

    /// Frees the weights and the sessions, as soon as no job uses them.
    fn close(&self) {
        let shared = lock(&self.shared).take();
        if process::is_forked() {
            // Dropping it would wait for threads that only the parent has.
            std::mem::forget(shared);
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.close();
    }
}
