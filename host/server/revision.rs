//! A pipeline as it was at one moment, with all that a job needs and nothing left to read.

use std::path::Path;
use std::sync::Arc;

use super::Host;
use super::worker::Pool;
use crate::engine::Hooks;
use crate::models::{OnProgress, sha256_of};
use crate::output;
use crate::pipeline::{Pipeline, Resolved, Sources};
use crate::plugin::Role;
use crate::runner::{Error, LoadedModel, Plugins};

pub struct Revision {
    /// A hash of the contents of everything that it was built from.
    pub id: String,
    /// In seconds since 1970.
    pub built: i64,
    pub pipeline: Pipeline,
    pub resolved: Resolved,
    pub pool: Arc<Pool>,
    pub loaded: LoadedModel,
    plugins: Plugins,
}

impl Revision {
    pub fn build(host: &Host, path: &Path, sources: &Sources, progress: &OnProgress) -> Result<Self, Error> {
        let pipeline = Pipeline::load_noting(path, &[], sources)?;
        if pipeline.is_sweep() {
            return Err(pipeline.problem(&["sweep"], "a sweep cannot be served; use `tapline run`").into());
        }
        let plugins = Plugins::load(&pipeline)?;
        let loaded = host.models.get(pipeline.model(), progress)?;
        let mut resolved = pipeline.resolve(&loaded.model, &loaded.companions)?;
        pipeline.mismatches(&resolved, &loaded.info).iter().for_each(|it| tracing::warn!("{}", it.message));
        // A request can reach no file.
        Arc::make_mut(&mut resolved.plan).prompts.media.folder = None;

        let mut hashes = sources.hashes();
        hashes.extend(loaded.info.hashes());
        hashes.extend(plugins.info().into_values().flat_map(|it| it.files.into_values().chain([it.sha256])));
        // A plugin that refuses its configuration would fail every job, so it fails the edit.
        plugins.dry_run(&pipeline, &resolved, &loaded.info)?;
        Ok(Self {
            id: sha256_of(hashes.concat().as_bytes())[..12].to_owned(),
            built: jiff::Timestamp::now().as_second(),
            pool: host.pools.get(&loaded.model, &resolved.session, &resolved.draft)?,
            pipeline,
            resolved,
            loaded,
            plugins,
        })
    }

    /// Fresh instances of its plugins. Sinks write under `folder`.
    pub fn open(&self, folder: &Path) -> Result<Hooks, Error> {
        Ok(self.plugins.open(&self.pipeline, &self.resolved, &self.loaded.info, Some(folder))?.parts)
    }

    pub fn has_sinks(&self) -> bool {
        self.pipeline.wiring().uses.iter().any(|used| used.role == Role::Sink)
    }

    /// The captures that clients are sent, each with its index in the plan.
    pub fn saved(&self) -> impl Iterator<Item = (usize, &str, &output::CaptureInfo)> {
        let all = self.resolved.captures.iter().enumerate();
        all.filter(|(_, (_, info))| info.file.is_some()).map(|(index, (name, info))| (index, name.as_str(), info))
    }
}
