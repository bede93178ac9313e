//! A run: a job that writes a run folder, and that can be resumed, sharded and verified.

mod checkpointer;
mod decode;
mod folder;
mod input;
mod shard;

use std::path::PathBuf;

pub(super) use checkpointer::stored_captures;
pub(super) use folder::{Claim, claim};
pub(super) use input::NO_WINDOW;
pub(crate) use input::SurveyedInput;

use self::checkpointer::{Checkpointer, Saved};
use super::{CancelToken, Error, Event, Forecast, Prepared, Report, Runner, verify};
use crate::engine::{Hooks, Stats};
use crate::output::{Checkpoint, Manifest, RunFolder, Shard};
use crate::pipeline::Pipeline;

/// How [`Runner::run`] and [`Runner::sweep`] run a pipeline: the flags of `tapline run`. End a literal with
/// `..Default::default()`.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    /// The run folder, which must not exist. Default: `output.dir`, or else a new folder under `runs/`.
    pub out: Option<PathBuf>,
    /// Carry on the unfinished run in that folder, or start it if there is none.
    pub resume: bool,
    /// Run only this share of the prompts and none of the sinks, in a folder inside `out`, for `tapline merge`.
    pub shard: Option<Shard>,
    /// Afterwards, run this many of the prompts again on the plain path with llama.cpp's own kernels. The
    /// manifest's `verified` says how their rows compare. The runner's session is freed to make room for that.
    pub verify: u64,
    /// Ends the run early, with a checkpoint from which it can be resumed.
    pub cancel: CancelToken,
}

impl RunOptions {
    /// Returns the folder that the run is to have, if one is named. Fails if a new run cannot have it.
    pub(super) fn dir(&self, pipeline: &Pipeline) -> Result<Option<PathBuf>, Error> {
        let dir = match (self.out.clone().or_else(|| pipeline.output_dir()), self.shard) {
            (None, Some(_)) => return Err(Error::NoShardFolder),
            (None, None) if self.resume => return Err(Error::NoFolder),
            (Some(dir), Some(shard)) => Some(shard.folder_in(&dir)?),
            (dir, None) => dir,
        };
        dir.iter().filter(|_| !self.resume).try_for_each(|dir| RunFolder::check(dir))?;
        Ok(dir)
    }
}

/// A run that has everything loaded, and has written nothing yet.
pub(super) struct Run<'a> {
    pub runner: &'a mut Runner,
    pub prepared: Prepared,
    pub input: SurveyedInput,
    pub options: &'a RunOptions,
    pub on_event: &'a mut dyn FnMut(Event),
}

impl Runner {
    /// Runs a pipeline into a run folder, as `tapline run` does. If it fails or is cancelled, the prompts that it
    /// finished stay in `DIR.partial`.
    ///
    /// The folder's bytes do not depend on the runner's earlier jobs. For that, the run keeps the runner's session only
    /// if it has just the size that a new runner would choose. That size follows from the number and the lengths of
    /// a chunk's prompts, rounded up.
    pub fn run(
        &mut self,
        pipeline: &Pipeline,
        options: RunOptions,
        mut on_event: impl FnMut(Event),
    ) -> Result<Report, Error> {
        Error::refuse_sweep(pipeline)?;
        let dir = options.dir(pipeline)?;
        let input = SurveyedInput::read(pipeline)?;
        let prepared = self.prepare(pipeline)?;
        Run { runner: self, prepared, input, options: &options, on_event: &mut on_event }.execute(dir)
    }
}

impl Run<'_> {
    pub fn execute(mut self, dir: Option<PathBuf>) -> Result<Report, Error> {
        if self.options.verify > 0 {
            verify::check_sites(&self.prepared)?;
        }
        let mut forecast = self.forecast()?;
        let shard = self.options.shard.map(|shard| self.divide(shard)).transpose()?;
        shard.iter().for_each(|info| forecast.narrow(info.prompts.end - info.prompts.start));
        (self.on_event)(Event::Started { total: Some(forecast.prompts) });

        let report = match claim(&self.prepared.pipeline, dir.as_deref(), self.options.resume)? {
            Claim::Complete(dir) => {
                let manifest = Manifest::read(&dir)?;
                self.require_same_run(&dir, &manifest)?;
                Report { dir, manifest, stats: Stats::default(), was_complete: true }
            }
            Claim::Open(folder) => {
                let (start, mut saved) = self.starting_point(&folder, shard)?;
                let written = self.write(&folder, start, &forecast, &mut saved);
                self.conclude(folder, written, saved)?
            }
        };
        (self.on_event)(Event::Written(report.clone().into()));
        Ok(report)
    }

    fn forecast(&self) -> Result<Forecast, Error> {
        let (Prepared { resolved, loaded, .. }, survey) = (&self.prepared, &self.input.survey);
        // Encoding media only to count its rows would take too long.
        let sample = if resolved.plan.prompts.media.projector.is_some() { &[] } else { &survey.sample[..] };
        Forecast::new(resolved, &loaded.model, survey, sample, Hooks::default())
    }

    /// Decodes the prompts that are left and writes the manifest. `saved` then says what the folder holds, also after
    /// a failure.
    fn write(
        &mut self,
        folder: &RunFolder,
        start: Checkpoint,
        forecast: &Forecast,
        saved: &mut Saved,
    ) -> Result<(Manifest, Stats), Error> {
        let pipeline = &self.prepared.pipeline;
        forecast.check_room(folder.target(), stored_captures(pipeline, &start.manifest.captures).values())?;
        let mut checkpointer = Checkpointer::new(folder, pipeline, start, saved)?;
        let decoded = self.decode(folder, &mut checkpointer, forecast.prompts)?;
        let written = folder.write_manifest(&decoded.manifest).map_err(Error::from);
        if written.is_ok() {
            saved.in_files = decoded.manifest.counts.prompts - decoded.manifest.counts.failed;
        }
        decoded.failure.map_or(written, Err).map(|()| (decoded.manifest, decoded.stats))
    }

    /// Gives a finished run's folder its name. A failed run's folder is kept if it holds anything.
    fn conclude(
        &self,
        folder: RunFolder,
        written: Result<(Manifest, Stats), Error>,
        saved: Saved,
    ) -> Result<Report, Error> {
        let kept = folder.path().to_owned();
        let cause = match written {
            Err(cause) if saved.in_files == 0 && !saved.has_progress => {
                folder.discard();
                return Err(cause);
            }
            Err(cause) => cause,
            Ok((manifest, stats)) => match folder.finish() {
                Ok(dir) => return Ok(Report { dir, manifest, stats, was_complete: false }),
                Err(cause) => cause.into(),
            },
        };
        let resumed = self.prepared.pipeline.checkpoint().map(|_| saved.in_checkpoint);
        Err(Error::Partial { cause: Box::new(cause), prompts: saved.in_files, kept, resumed })
    }
}
