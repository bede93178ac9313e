//! Running pipelines. The command, the host and your own program all do it through a [`Runner`].

mod cancel;
mod check;
mod cores;
mod error;
mod event;
mod forecast;
mod job;
mod mean;
mod merge;
mod model_cache;
mod plugins;
mod pool;
mod prepared;
mod replay;
mod run;
mod stream;
mod sweep;
mod synthetic;
mod verify;
mod watch;
mod worker;

use std::sync::Arc;

pub use cancel::CancelToken;
pub(crate) use check::{Estimate, check};
pub(crate) use cores::Cores;
pub use error::Error;
pub use event::{Event, Report};
pub(crate) use forecast::Forecast;
pub(crate) use job::ActiveJob;
pub(crate) use merge::merge;
pub(crate) use model_cache::{LoadedModel, ModelCache};
pub(crate) use pool::WorkerPools;
pub(crate) use prepared::Prepared;
pub(crate) use replay::Recording;
pub use run::RunOptions;
#[cfg(feature = "python")]
pub(crate) use run::SurveyedInput;
pub(crate) use stream::job_id;
pub use stream::{StreamOptions, Summary};
pub use sweep::SweepReport;
pub(crate) use watch::Watcher;
pub(crate) use worker::{Scheduling, WorkerMetrics, large_stack_thread};

use self::plugins::Plugins;
use self::pool::WorkerPool;
use crate::engine::EngineOptions;
use crate::llama::{Draft, Model};
use crate::models::OnProgress;
use crate::pipeline::{ModelChoice, Pipeline};

/// Runs pipelines, one job after another, and stays warm between them.
///
/// The first job loads its pipeline's model and creates a session (a llama.cpp context). The runner keeps both until
/// it is dropped, or until a job names another model or other `session` settings, or needs another size of session.
/// Decoding has a thread of its own. Templates, plugins, sinks and your callback run on the thread that calls the
/// runner. If you spawn that thread, give it 8 MiB of stack, which llama.cpp's parsers can need.
///
/// | You want | Call |
/// |---|---|
/// | A run folder, as `tapline run` writes it | [`run`](Self::run), or [`sweep`](Self::sweep) |
/// | Each token and prompt as it is finished, with no files | [`stream`](Self::stream) |
/// | All the results in memory | [`collect`](Self::collect) |
///
/// ```no_run
/// use tapline::{Pipeline, Runner};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let pipeline = Pipeline::from_file("pipelines/quickstart.yaml")?;
/// for (outcome, frames) in Runner::new().collect(&pipeline)? {
///     println!("prompt {} has {} frames", outcome.prompt, frames.len());
/// }
/// # Ok(()) }
/// ```
pub struct Runner {
    /// The decoding threads for the latest job's model and session settings.
    workers: Option<Arc<WorkerPool>>,
    model: Option<(ModelChoice, LoadedModel)>,
    /// A model that is used for its choice without another look at its files.
    pinned: Option<(ModelChoice, LoadedModel)>,
    models: Arc<ModelCache>,
    pools: Arc<WorkerPools>,
    on_download: OnProgress,
}

impl Default for Runner {
    fn default() -> Self {
        Self::sharing(Arc::default(), Arc::default())
    }
}

impl Runner {
    /// Creates a runner that has no model yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reports the progress of downloading and importing models to `callback`.
    pub fn on_download(self, callback: OnProgress) -> Self {
        Self { on_download: callback, ..self }
    }

    /// Loads a pipeline's model now, and checks the pipeline against it. A job does the same when it starts.
    pub fn load(&mut self, pipeline: &Pipeline) -> Result<Model, Error> {
        Ok(self.prepare(pipeline)?.loaded.model)
    }

    /// Creates a runner that shares weights and decoding threads with all that get the same `models` and `pools`.
    pub(crate) fn sharing(models: Arc<ModelCache>, pools: Arc<WorkerPools>) -> Self {
        Self { workers: None, model: None, pinned: None, models, pools, on_download: Arc::new(|_| {}) }
    }

    /// Makes every job that chooses this model use these very weights, even if their file is replaced.
    #[cfg(feature = "python")]
    pub(crate) fn pin(self, choice: ModelChoice, loaded: LoadedModel) -> Self {
        Self { pinned: Some((choice, loaded)), ..self }
    }

    /// Does all that a job needs before its first prompt. A model whose file has been replaced is loaded again.
    pub(crate) fn prepare(&mut self, pipeline: &Pipeline) -> Result<Prepared, Error> {
        let plugins = Plugins::load(pipeline)?;
        let loaded = self.load_model(pipeline.model())?;
        let mut prepared = self.prepare_with(pipeline, plugins, loaded)?;
        if pipeline.draws_seed() {
            prepared.resolved.reseed(prepared.draw_seed()?);
        }
        Ok(prepared)
    }

    fn prepare_with(&mut self, pipeline: &Pipeline, plugins: Plugins, loaded: LoadedModel) -> Result<Prepared, Error> {
        let prepared = Prepared::new(pipeline, plugins, loaded)?;
        self.use_engine(&prepared.loaded.model, &prepared.resolved.session, &prepared.resolved.draft)?;
        Ok(prepared)
    }

    fn load_model(&mut self, choice: &ModelChoice) -> Result<LoadedModel, Error> {
        if let Some((_, loaded)) = self.pinned.as_ref().filter(|(pinned, _)| pinned == choice) {
            return Ok(loaded.clone());
        }
        // The old session and weights are freed first, since layers are placed on a GPU by its free memory.
        let mut free_old = || (self.workers, self.model) = (None, None);
        let loaded = self.models.get(choice, &self.on_download, &mut free_old)?;
        self.model = Some((choice.clone(), loaded.clone()));
        Ok(loaded)
    }

    /// Makes the next jobs decode with these settings. If the settings have changed, the old session is freed.
    fn use_engine(&mut self, model: &Model, options: &EngineOptions, draft: &Option<Draft>) -> Result<(), Error> {
        self.workers = Some(self.pools.get(model, options, draft)?);
        Ok(())
    }

    fn workers(&self) -> Result<Arc<WorkerPool>, Error> {
        self.workers.clone().ok_or_else(|| Error::Worker("no pipeline has been prepared".into()))
    }
}
