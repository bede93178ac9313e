//! A model in memory, with what a manifest says of it.

use std::time::Instant;

use super::Error;
use crate::llama::Model;
use crate::models::{self, OnProgress};
use crate::output::ModelInfo;
use crate::pipeline::ModelChoice;

/// A model in memory. Any number of runs can use it.
#[derive(Debug, Clone)]
pub struct Loaded {
    /// The model.
    pub model: Model,
    /// Its identity and sizes.
    pub info: ModelInfo,
    /// How long it took to find and load.
    pub seconds: f64,
}

impl Loaded {
    /// Finds, loads and hashes a model.
    pub fn new(choice: &ModelChoice, progress: &OnProgress) -> Result<Self, Error> {
        let clock = Instant::now();
        let located = models::locate(&choice.source, choice.weights, progress)?;
        let model = Model::load(located.path(), &choice.options)?;
        model.graph()?;
        let info = ModelInfo::new(&model, choice.source.to_string(), located.commit, models::sha256(&located.files)?);
        Ok(Self { model, info, seconds: clock.elapsed().as_secs_f64() })
    }
}
