//! Wires a pipeline to its model, the engine, its plugins and a run folder, live or replayed.

mod check;
mod checkpointer;
mod error;
mod fill;
mod forecast;
mod merge;
mod model_cache;
mod plugins;
mod replay;
mod shard;
mod sweep;
mod synthetic;
mod verify;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use check::{Estimate, check};
pub use error::Error;
pub use forecast::Forecast;
pub use merge::merge;
pub use model_cache::{LoadedModel, ModelCache};
pub(crate) use plugins::Plugins;
pub use replay::Recording;
pub use sweep::Sweep;
pub use watch::Watcher;

use self::checkpointer::Checkpointer;
use crate::engine::{Hooks, Step};
use crate::output::{self, Checkpoint, Inputs, Manifest, RunFolder, Shard, ShardInfo, SweepSummary, Timings, Versions};
use crate::pipeline::{Input, Pipeline, Resolved, Survey};

const NO_WINDOW: &str = "no row fills a window; lower `size`, or set `pack: true`";

/// A finished run.
#[derive(Debug)]
pub struct Report {
    /// Its folder.
    pub dir: PathBuf,
    /// Its manifest.
    pub manifest: Manifest,
    /// It was to be resumed, and there was nothing left to do.
    pub was_whole: bool,
}

/// How far a run has come.
#[derive(Debug, Clone, Copy)]
pub struct Progress<'a> {
    /// The prompts that are over.
    pub done: u64,
    /// All its prompts. For windows, an estimate.
    pub total: u64,
    /// What the latest step generated.
    pub steps: &'a [Step],
}

/// A run whose rows have been read through and whose plugins are compiled. Nothing is written yet.
pub struct Run<'a> {
    pipeline: &'a Pipeline,
    plugins: Plugins,
    input: Input,
    survey: Survey,
    dir: Option<PathBuf>,
    resumes: bool,
    verify: u64,
    shard: Option<Shard>,
    interrupt: Arc<AtomicBool>,
}

impl<'a> Run<'a> {
    /// Checks all that needs no model, and that the folder's name is free. `out` overrides `output.dir`.
    pub fn new(pipeline: &'a Pipeline, out: Option<&Path>) -> Result<Self, Error> {
        let dir = out.map(Path::to_owned).or_else(|| pipeline.output_dir());
        dir.as_deref().map_or(Ok(()), RunFolder::check)?;
        Self::prepare(pipeline, dir)
    }

    /// Like [`new`](Self::new), for a run that carries on where the one in its folder stopped, if there is one.
    pub fn resume(pipeline: &'a Pipeline, out: Option<&Path>) -> Result<Self, Error> {
        let dir = out.map(Path::to_owned).or_else(|| pipeline.output_dir()).ok_or(Error::NoFolder)?;
        Ok(Self { resumes: true, ..Self::prepare(pipeline, Some(dir))? })
    }

    fn prepare(pipeline: &'a Pipeline, dir: Option<PathBuf>) -> Result<Self, Error> {
        let input = pipeline.input()?;
        let survey = input.survey()?;
        if survey.rows == 0 {
            return Err(pipeline
                .problem(&["prompts"], "there are no prompts; give `items`, or a `file` that has rows")
                .into());
        }
        Ok(Self {
            pipeline,
            plugins: Plugins::load(pipeline)?,
            input,
            survey,
            dir,
            resumes: false,
            verify: 0,
            shard: None,
            interrupt: Arc::default(),
        })
    }

    /// Afterwards, runs so many of the prompts again on the plain path; see [`Manifest::verified`].
    pub fn verify(self, prompts: u64) -> Self {
        Self { verify: prompts, ..self }
    }

    /// Runs only this share of the prompts, and no sinks, for [`merge`] to join. Its folder should be
    /// [`Shard::folder_in`].
    pub fn shard(self, shard: Option<Shard>) -> Self {
        Self { shard, ..self }
    }

    /// Ends the run after the step in which `flag` is set.
    pub fn interrupted_by(self, flag: Arc<AtomicBool>) -> Self {
        Self { interrupt: flag, ..self }
    }

    /// Runs every prompt, and calls `watch` after each step.
    ///
    /// If the run fails, the prompts that were written stay in `DIR.partial`, with a manifest.
    pub fn execute(self, loaded: &LoadedModel, watch: impl FnMut(Progress)) -> Result<Report, Error> {
        if self.pipeline.is_sweep() {
            return Err(self.pipeline.problem(&["sweep"], "a sweep is run by `run::Sweep`").into());
        }
        let mut resolved = self.pipeline.resolve(&loaded.model, &loaded.companions)?;
        self.pipeline.mismatches(&resolved, &loaded.info).iter().for_each(|it| tracing::warn!("{}", it.message));
        if self.verify > 0 {
            verify::check_sites(self.pipeline, &resolved, &loaded.model)?;
        }
        // Encoding media only to count its rows would take too long.
        let rows = if resolved.plan.prompts.media.projector.is_some() { &[] } else { &self.survey.sample[..] };
        let mut forecast = Forecast::new(&resolved, &loaded.model, &self.survey, rows, Hooks::default())?;
        let shard = self.shard.map(|shard| self.divide(shard, &mut resolved, loaded)).transpose()?;
        shard.iter().for_each(|info| forecast.narrow(info.prompts.end - info.prompts.start));
        let folder = match claim(self.pipeline, self.dir.as_deref(), self.resumes)? {
            Ok(folder) => folder,
            Err(dir) => {
                let manifest = Manifest::read(&dir)?;
                self.adopt(&dir, &manifest, &mut resolved, loaded)?;
                return Ok(Report { dir, manifest, was_whole: true });
            }
        };
        if SweepSummary::read(folder.path())?.is_some() {
            return Err(Error::Changed { dir: folder.path().to_owned(), what: vec!["`sweep`".into()] });
        }
        let earlier = folder.checkpoint()?;
        earlier.iter().try_for_each(|earlier| self.adopt(folder.path(), &earlier.manifest, &mut resolved, loaded))?;
        let mut is_worth_keeping = earlier.is_some();
        let fresh = || Checkpoint {
            manifest: self.manifest(&resolved, loaded, shard),
            lengths: Vec::new(),
            journal: 0,
            window_end: None,
        };
        let mut start = earlier.unwrap_or_else(fresh);
        start.manifest.pipeline = resolved.record.clone();

        let mut finished = start.manifest.counts.prompts - start.manifest.counts.failed;
        let mut resumed = finished;
        let room = forecast.check_room(folder.target(), checkpointer::stored(self.pipeline, &start.manifest).values());
        let ran = room.and_then(|()| {
            let mut checkpointer = Checkpointer::new(&folder, self.pipeline, start)?;
            let ran = self.fill(&folder, &mut checkpointer, &resolved, loaded, forecast.prompts, watch);
            (is_worth_keeping, finished) = (is_worth_keeping || checkpointer.has_progress, checkpointer.kept);
            resumed = checkpointer.kept + checkpointer.journalled;
            let (manifest, failure) = ran?;
            let written = folder.write_manifest(&manifest).map_err(Error::from);
            if written.is_ok() {
                finished = manifest.counts.prompts - manifest.counts.failed;
            }
            failure.map_or(written, Err).map(|()| manifest)
        });

        let kept = folder.path().to_owned();
        let cause = match ran {
            Err(cause) if finished == 0 && !is_worth_keeping => {
                folder.discard();
                return Err(cause);
            }
            Err(cause) => cause,
            Ok(manifest) => match folder.finish() {
                Ok(dir) => return Ok(Report { dir, manifest, was_whole: false }),
                Err(cause) => cause.into(),
            },
        };
        Err(Error::Partial {
            cause: Box::new(cause),
            prompts: finished,
            kept,
            resumed: self.pipeline.checkpoint().map(|_| resumed),
        })
    }

    /// Takes an earlier run's seed if ours was drawn, and fails unless the two are then the same run.
    fn adopt(
        &self,
        dir: &Path,
        earlier: &Manifest,
        resolved: &mut Resolved,
        loaded: &LoadedModel,
    ) -> Result<(), Error> {
        if let Some(seed) = earlier.pipeline["generate"]["seed"].as_u64().filter(|_| self.pipeline.draws_seed()) {
            resolved.reseed(seed);
        }
        let now = self.manifest(resolved, loaded, None);
        Manifest::warn_if_mixed([earlier, &now]);
        let mut what = earlier.changes(&now);
        what.extend((earlier.shard.as_ref().map(|info| info.shard) != self.shard).then(|| "`--shard`".into()));
        if what.is_empty() { Ok(()) } else { Err(Error::Changed { dir: dir.to_owned(), what }) }
    }

    /// The manifest before any prompt has run.
    fn manifest(&self, resolved: &Resolved, loaded: &LoadedModel, shard: Option<ShardInfo>) -> Manifest {
        Manifest {
            shard,
            format: Manifest::FORMAT,
            error: None,
            started: format!("{:.0}", jiff::Timestamp::now()),
            pipeline: resolved.record.clone(),
            model: loaded.info.clone(),
            inputs: Inputs {
                rows: self.survey.rows,
                sha256: self.survey.sha256.clone(),
                files: resolved.files.clone(),
            },
            captures: resolved.captures.clone(),
            plugins: self.plugins.info(),
            versions: Versions::default(),
            device: loaded.model.device(),
            cpu: crate::llama::cpu_variant(),
            session: None,
            memory: Default::default(),
            fast_paths: Default::default(),
            counts: Default::default(),
            timings: Timings {
                load: loaded.seconds,
                run: 0.0,
                first_token: resolved.plan.generate.as_ref().map(|_| 0.0),
            },
            verified: None,
        }
    }
}

/// Claims a run's folder. The inner error is the path of one that was to be resumed, and is whole.
fn claim(pipeline: &Pipeline, dir: Option<&Path>, resumes: bool) -> Result<Result<RunFolder, PathBuf>, output::Error> {
    match dir {
        Some(dir) if resumes => RunFolder::reopen(dir),
        Some(dir) => RunFolder::create(dir).map(Ok),
        None => {
            let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
            RunFolder::create_in(Path::new("runs"), &format!("{}-{time}", pipeline.name())).map(Ok)
        }
    }
}
