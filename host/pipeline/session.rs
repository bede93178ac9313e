//! Checks `session` against a model.

use super::cursor::Cursor;
use super::spec::SessionSpec;
use crate::engine::EngineOptions;
use crate::llama::{Draft, Error, Model};

/// A setting that is out of range is reported, and then takes its default, since the ranges of others depend on it.
pub fn options(spec: &SessionSpec, model: &Model, draft: Option<&Draft>, at: &Cursor) -> EngineOptions {
    let mut options = EngineOptions::from(spec);
    while let Err(error) = options.check(model, draft) {
        let Error::Setting { name, .. } = error else {
            at.refuse(error);
            return EngineOptions::default();
        };
        at.key(name).refuse(error);
        let was_written = match name {
            "context" => options.context.take(),
            "cache" => options.cache.take(),
            "batch" => options.batch.take(),
            "ubatch" => options.ubatch.take(),
            "sequences" => options.sequences.take(),
            "threads" => options.threads.take(),
            "threads_batch" => options.threads_batch.take(),
            _ => None,
        };
        if was_written.is_none() {
            return EngineOptions::default();
        }
    }
    options
}
