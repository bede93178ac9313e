//! Jobs whose results go to the caller instead of a run folder.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use super::run::{NO_WINDOW, SurveyedInput};
use super::{ActiveJob, CancelToken, Error, Event, Prepared, Runner, Scheduling};
use crate::engine::{Frame, Outcome, Plan, Reuse, Sink, Stats, Totals};
use crate::output::RunFolder;
use crate::pipeline::Pipeline;
use crate::prompt::Record;

/// How [`Runner::stream`] runs a pipeline. End a literal with `..Default::default()`.
#[derive(Default)]
pub struct StreamOptions {
    /// The input, in place of the pipeline's `prompts.file`, `items` and `limit`. The records are numbered anew
    /// from 0, and are taken at most 2,048 at a time.
    pub records: Option<Box<dyn Iterator<Item = Record> + Send>>,
    /// Sinks that get every capture's frames, after the pipeline's own sinks.
    pub sinks: Vec<Box<dyn Sink>>,
    /// Ends the job early.
    pub cancel: CancelToken,
}

/// What a job of [`Runner::stream`] did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The counts of prompts, tokens and frames.
    pub totals: Totals,
    /// What the engine did.
    pub stats: Stats,
    /// With `prompts.window`, the number of tokens that filled no window.
    pub dropped_tokens: Option<u64>,
    /// The seed that it generated with, which was drawn for this job if the pipeline names none.
    pub seed: Option<u64>,
    /// The folder that the pipeline's sinks wrote to, if it has any.
    pub dir: Option<PathBuf>,
}

/// A job without a run folder, as the host and [`Runner::stream`] start it.
pub(crate) struct StreamJob {
    pub active: ActiveJob,
    seed: Option<u64>,
    sink_folder: Option<RunFolder>,
}

impl Runner {
    /// Runs a pipeline, and gives each token and each finished prompt to `on_event`.
    ///
    /// Nothing is written, except that the pipeline's sinks get a new folder under `output.dir`, or else under
    /// `runs/NAME`. There are no checkpoints. The job keeps the runner's session if that is large enough, so its values can differ by rounding
    /// from those of a new runner.
    pub fn stream(
        &mut self,
        pipeline: &Pipeline,
        options: StreamOptions,
        mut on_event: impl FnMut(Event),
    ) -> Result<Summary, Error> {
        Error::refuse_sweep(pipeline)?;
        let own = options.records.is_none().then(|| SurveyedInput::read(pipeline)).transpose()?;
        let mut pipeline = pipeline.clone();
        pipeline.is_given_records = own.is_none();
        let prepared = self.prepare(&pipeline)?;
        self.stream_prepared(&prepared, own, options, &mut |event, _| on_event(event))
    }

    /// The rest of [`stream`](Self::stream), for the pipeline that was last prepared and its `own` input if that is used.
    pub(crate) fn stream_prepared(
        &mut self,
        prepared: &Prepared,
        own: Option<SurveyedInput>,
        StreamOptions { records, sinks, cancel }: StreamOptions,
        on_event: &mut dyn FnMut(Event, &Stats),
    ) -> Result<Summary, Error> {
        let with_means = |own| self.plan_with_means((prepared, own), Default::default(), &cancel, &mut |_| Ok(()));
        let plan = own.as_ref().map_or_else(|| Ok(prepared.resolved.plan.clone()), with_means)?;
        let pipeline = &prepared.pipeline;
        let total = own.as_ref().filter(|_| plan.prompts.window.is_none()).map(|own| own.survey.rows);
        let records = own.iter().flat_map(SurveyedInput::records).chain(prepared.expand(records.into_iter().flatten()));

        let mut job = self.start_stream(prepared, &job_id(), plan.clone(), sinks, &|_| true, cancel)?;
        on_event(Event::Started { total }, &job.active.stats);
        let mut prompts = plan.prompts.prompts(&prepared.loaded.model, records);
        let decoded = job.active.decode_records::<Error>(
            prompts.by_ref(),
            Scheduling::Alone { reuse: Reuse::LargeEnough, cap: None },
            &mut |event, _, stats| {
                on_event(event, stats);
                Ok(())
            },
        );
        let dropped_tokens = prompts.dropped();
        let has_no_window = job.active.job.totals().prompts == 0 && dropped_tokens > Some(0);
        let no_window = has_no_window.then(|| pipeline.problem(&["prompts", "window"], NO_WINDOW).into());
        Ok(Summary { dropped_tokens, ..job.finish(decoded.and(no_window.map_or(Ok(()), Err)))? })
    }

    /// Runs a pipeline like [`stream`](Self::stream), and returns each prompt's result with its frames.
    pub fn collect(&mut self, pipeline: &Pipeline) -> Result<Vec<(Outcome, Vec<Frame>)>, Error> {
        let mut prompts = Vec::new();
        self.stream(pipeline, StreamOptions::default(), |event| {
            if let Event::Finished(outcome, frames) = event {
                prompts.push((*outcome, frames));
            }
        })?;
        Ok(prompts)
    }

    /// Starts a job of the pipeline that was last prepared. Its sinks write into a folder named `id`.
    pub(crate) fn start_stream(
        &self,
        prepared: &Prepared,
        id: &str,
        plan: Arc<Plan>,
        sinks: Vec<Box<dyn Sink>>,
        wants_frames_of: &dyn Fn(usize) -> bool,
        cancel: CancelToken,
    ) -> Result<StreamJob, Error> {
        let (pipeline, workers) = (&prepared.pipeline, self.workers()?);
        let dir = pipeline.output_dir().unwrap_or_else(|| Path::new("runs").join(pipeline.name())).join(id);
        let mut sink_folder = pipeline.has_sinks().then(|| RunFolder::create(&dir)).transpose()?;
        let opened = prepared.open_plugins(sink_folder.as_ref().map(RunFolder::path));
        let mut hooks = opened.inspect_err(|_| sink_folder.take().into_iter().for_each(RunFolder::discard))?.hooks;
        hooks.sinks.extend(sinks);
        // Frames that wait for earlier prompts, or for a selector's verdict, must not fill the memory.
        hooks.spill = Some(Box::new(tempfile::spooled_tempfile(0)));

        let captures = prepared.resolved.captures.values().enumerate();
        let reported = captures.map(|(index, info)| wants_frames_of(index) && info.file.is_some()).collect();
        let seed = plan.generate.as_ref().map(|generation| generation.seed);
        let active = ActiveJob::new(workers, prepared, plan, hooks, Some(reported), cancel);
        Ok(StreamJob { active, seed, sink_folder })
    }
}

impl StreamJob {
    /// Closes the sinks. After a failure their folder stays as `ID.partial`, unless they were given no prompt.
    pub fn finish<E: From<Error>>(&mut self, decoded: Result<(), E>) -> Result<Summary, E> {
        let ActiveJob { job, stats, .. } = &mut self.active;
        let (closed, folder) = (job.close().map_err(|error| Error::from(error).into()), self.sink_folder.take());
        if let Err(error) = decoded.and(closed) {
            folder.filter(|_| job.totals().prompts == 0).into_iter().for_each(RunFolder::discard);
            return Err(error);
        }
        let dir = folder.map(RunFolder::finish).transpose().map_err(Error::from)?;
        Ok(Summary { totals: job.totals().clone(), stats: stats.clone(), dropped_tokens: None, seed: self.seed, dir })
    }
}

/// Makes a name for a job from the time and a counter that starts at a random number.
pub fn job_id() -> String {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| getrandom::u32().map_or(0, u64::from).into());
    format!("{}-{:08x}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"), NEXT.fetch_add(1, Ordering::Relaxed))
}
