//! A pipeline with everything loaded that its jobs need.

use std::path::Path;

use super::plugins::{Opened, Plugins};
use super::{Error, LoadedModel};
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
}
