//! A pipeline with everything loaded that its jobs need.

use std::path::Path;

use super::plugins::{Opened, Plugins};
use super::{Error, LoadedModel};
use crate::output::{Inputs, Manifest, Timings, Versions};
use crate::pipeline::{Pipeline, Resolved};
use crate::prompt::Record;

/// A pipeline that is resolved against its loaded model, with its plugins compiled. It can start any number of jobs.
pub struct Prepared {
    pub pipeline: Pipeline,
    pub resolved: Resolved,
    pub loaded: LoadedModel,
    pub plugins: Plugins,
}

impl Prepared {
    pub(super) fn new(pipeline: &Pipeline, plugins: Plugins, loaded: LoadedModel) -> Result<Self, Error> {
        let resolved = pipeline.resolve(&loaded.model, &loaded.companions)?;
        pipeline.mismatches(&resolved, &loaded.info).iter().for_each(|it| tracing::warn!("{}", it.message));
        Ok(Self { pipeline: pipeline.clone(), resolved, loaded, plugins })
    }

    /// Creates fresh instances of the plugins. Sinks write under `folder`, and without a folder they are left out.
    pub(super) fn open_plugins(&self, folder: Option<&Path>) -> Result<Opened, Error> {
        self.plugins.open(&self.pipeline, &self.resolved, &self.loaded.info, folder)
    }

    /// Opens every plugin and drops it again, which finds one that refuses its configuration.
    pub fn dry_run_plugins(&self) -> Result<(), Error> {
        self.plugins.dry_run(&self.pipeline, &self.resolved, &self.loaded.info)
    }

    /// Numbers records that a caller gives in place of the pipeline's own, and makes each one's variants.
    pub fn expand(&self, records: impl Iterator<Item = Record>) -> impl Iterator<Item = Result<Record, Error>> {
        let numbered = (0..).zip(records).map(|(number, record)| Record { number, ..record });
        numbered.flat_map(|record| self.pipeline.variants().expand(record)).map(|record| Ok(record?))
    }

    /// Draws a seed of 32 bits, which every reader of the manifest's JSON holds exactly.
    pub fn draw_seed(&self) -> Result<u64, Error> {
        Ok(getrandom::u32().map_err(|error| self.pipeline.problem(&["generate"], error))?.into())
    }

    /// The manifest before any prompt has run, for an input of so many records with this hash.
    pub fn empty_manifest(&self, rows: u64, sha256: String) -> Manifest {
        let Self { resolved, loaded, plugins, .. } = self;
        let first_token = resolved.plan.generate.as_ref().map(|_| 0.0);
        Manifest {
            shard: None,
            format: Manifest::FORMAT,
            error: None,
            started: format!("{:.0}", jiff::Timestamp::now()),
            pipeline: resolved.record.clone(),
            model: loaded.info.clone(),
            inputs: Inputs { rows, sha256, files: resolved.files.clone() },
            captures: resolved.captures.clone(),
            plugins: plugins.info(),
            versions: Versions::default(),
            device: loaded.model.device(),
            cpu: crate::llama::cpu_variant(),
            session: None,
            memory: Default::default(),
            fast_paths: Default::default(),
            counts: Default::default(),
            metrics: Default::default(),
            timings: Timings { load: loaded.seconds, run: 0.0, first_token },
            verified: None,
        }
    }
}
