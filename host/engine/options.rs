//! An engine's settings.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::Bytes;
use super::sizing::CACHE_STEP;
use crate::llama::{Arithmetic, CacheType, Draft, Error, Kernels, Model, Precision, SessionOptions};

const UBATCH: usize = 512;

/// How an engine batches. For a setting that is `None`, the engine chooses a value that suits the work.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EngineOptions {
    /// The most tokens in one sequence. Default: the model's trained context.
    pub context: Option<usize>,
    /// The most memory that a session takes beyond the weights, such as `4GiB`. Default: a share of the device's.
    pub memory: Option<Bytes>,
    /// The most tokens that all sequences together may hold. Default: as many as the work needs.
    pub cache: Option<usize>,
    /// `fast` lets a GPU sum in 16 bits, and makes the cache `f16`. Default: `exact`.
    pub precision: Option<Precision>,
    /// The type of the KV cache. Default: `f32` for the exact precision, unless Metal has every layer, and else `f16`.
    pub cache_type: Option<CacheType>,
    /// `stock` turns tapline's own CPU kernels off.
    pub kernels: Option<Kernels>,
    /// The most tokens scheduled in one step. Default: `ubatch`.
    pub batch: Option<usize>,
    /// The most tokens in one pass through the graph.
    pub ubatch: Option<usize>,
    /// The most prompts in flight.
    pub sequences: Option<usize>,
    /// Threads for a pass of one token.
    pub threads: Option<usize>,
    /// Threads for a longer pass.
    pub threads_batch: Option<usize>,
    /// `false` is the plain path: one prompt at a time, every token and every layer.
    pub fast: Option<bool>,
}

impl EngineOptions {
    /// Fails if a setting is out of range for the model, naming it.
    pub(crate) fn check(&self, model: &Model, draft: Option<&Draft>) -> Result<(), Error> {
        if self.batch == Some(0) {
            return Err(Error::Setting { name: "batch", value: "0".into(), allowed: "at least 1".into() });
        }
        if let Some(cache) = self.cache.filter(|cache| cache < self.cache_range(model).start()) {
            let allowed = format!("at least {} for this context", self.cache_range(model).start());
            return Err(Error::Setting { name: "cache", value: cache.to_string(), allowed });
        }
        let (context, ubatch, draft) = (Some(self.context(model)), Some(self.ubatch()), draft.cloned());
        SessionOptions { context, cache: self.cache, ubatch, sequences: self.sequences, draft, ..self.session() }
            .check(model)
    }

    /// The most tokens in one sequence.
    pub(crate) fn context(&self, model: &Model) -> usize {
        let usual = model.max_context().min(model.short_context().unwrap_or(usize::MAX));
        self.context.unwrap_or(usual.min(self.cache.unwrap_or(usize::MAX).max(1)))
    }

    /// The sizes that the cache may have. llama.cpp chooses between LongRoPE's short and long factors by that size, so
    /// it is kept on the same side of the model's original context as `context` is.
    pub(super) fn cache_range(&self, model: &Model) -> RangeInclusive<usize> {
        match model.short_context().map(|short| (self.context(model) > short, short.next_multiple_of(CACHE_STEP))) {
            Some((true, line)) => line + CACHE_STEP..=usize::MAX,
            Some((false, line)) => 0..=line,
            None => 0..=usize::MAX,
        }
    }

    pub(crate) fn is_fast(&self) -> bool {
        self.fast != Some(false)
    }

    pub(super) fn ubatch(&self) -> usize {
        self.ubatch.unwrap_or(UBATCH.min(self.batch.unwrap_or(UBATCH)))
    }

    pub(super) fn batch(&self) -> usize {
        self.batch.unwrap_or(self.ubatch())
    }

    pub(crate) fn arithmetic(&self, model: &Model) -> Arithmetic {
        self.session().arithmetic(model)
    }

    /// The settings of a session that do not depend on the work.
    pub(super) fn session(&self) -> SessionOptions {
        let Self { precision, cache_type, kernels, threads, threads_batch, .. } = *self;
        SessionOptions { precision, cache_type, kernels, threads, threads_batch, ..SessionOptions::default() }
    }
}
