//! Keeps a run's folder such that the run can be carried on from it at any moment.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use super::Error;
use crate::engine::{Engine, Job, JobError, Sink, Totals};
use crate::output::{CaptureInfo, Checkpoint, Journal, Manifest, Reader, RunFolder, Writer};
use crate::pipeline::Pipeline;

pub struct Checkpointer<'a> {
    folder: &'a RunFolder,
    /// Where this process took over.
    pub start: Checkpoint,
    writer: Arc<Mutex<Writer>>,
    journal: Option<Journal>,
    interval: Option<Duration>,
    began: Instant,
    saved: Instant,
    /// Whether a checkpoint has any finished prompt.
    pub has_progress: bool,
    /// The prompts that succeeded, in the files of the latest checkpoint.
    pub kept: u64,
    /// Those in its journal, which resuming does not run again either.
    pub journalled: u64,
    has_unsaved_steps: bool,
}

/// The captures as they are written. A sink's are all kept, since a new instance has to be shown them again.
pub fn stored(pipeline: &Pipeline, manifest: &Manifest) -> IndexMap<String, CaptureInfo> {
    let mut captures = manifest.captures.clone();
    for index in pipeline.wiring().sink_captures().filter(|_| pipeline.checkpoint().is_some()) {
        if let Some((name, info)) = captures.get_index_mut(index) {
            *info = info.replayable(name);
        }
    }
    captures
}

impl<'a> Checkpointer<'a> {
    /// Takes the folder back to `start`.
    pub fn new(folder: &'a RunFolder, pipeline: &Pipeline, start: Checkpoint) -> Result<Self, Error> {
        // First of all, so that even the earliest kill leaves the seed and the settings on record.
        folder.write_checkpoint(&start)?;
        let mut writer = Writer::open(folder.path(), stored(pipeline, &start.manifest).values(), &start.lengths)?;
        if start.manifest.counts.prompts > 0 {
            writer.settle()?;
        }
        folder.reset()?;
        let (has_progress, now) = (start.manifest.counts.prompts > 0 || start.journal > 0, Instant::now());
        let (writer, interval) = (Arc::new(Mutex::new(writer)), pipeline.checkpoint());
        let kept = start.manifest.counts.prompts.saturating_sub(start.manifest.counts.failed);
        Ok(Self {
            folder,
            kept,
            journalled: 0,
            start,
            writer,
            journal: None,
            interval,
            began: now,
            saved: now,
            has_progress,
            has_unsaved_steps: false,
        })
    }

    pub fn writer(&self) -> Box<dyn Sink> {
        Box::new(self.writer.clone())
    }

    /// Shows fresh sinks what the run has stored so far.
    pub fn replay(&self, pipeline: &Pipeline, sinks: &mut [Box<dyn Sink>]) -> Result<(), Error> {
        if sinks.is_empty() || self.start.manifest.counts.prompts == 0 {
            return Ok(());
        }
        let manifest = Manifest { captures: stored(pipeline, &self.start.manifest), ..self.start.manifest.clone() };
        for stored in Reader::of(self.folder.path(), manifest)? {
            let (mut outcome, frames) = stored?;
            let prompt = Arc::new(outcome.to_prompt());
            sinks
                .iter_mut()
                .try_for_each(|sink| sink.prompt(&prompt, &frames, &mut outcome))
                .map_err(JobError::from)?;
        }
        Ok(())
    }

    /// Gives a new job all that the run has finished.
    pub fn restore(&mut self, job: &mut Job) -> Result<(), Error> {
        let Manifest { counts, captures, timings, .. } = &self.start.manifest;
        let first_tokens = timings.first_token.unwrap_or(0.0) * counts.prompts.saturating_sub(counts.failed) as f64;
        job.continue_from(Totals {
            prompts: counts.prompts,
            failed: counts.failed,
            usage: counts.usage,
            first_tokens: Duration::try_from_secs_f64(first_tokens).unwrap_or_default(),
            draft: counts.draft,
            frames: captures.values().map(|info| info.shape[0]).collect(),
        });
        let next = self.start.manifest.first_prompt() + counts.prompts;
        let restore = |outcome: crate::engine::Outcome, frames| match outcome.prompt >= next {
            true => Ok::<_, Error>(job.restore(outcome, frames)?),
            false => Ok(()),
        };
        self.journal = Some(Journal::open(self.folder, self.start.journal, restore)?);
        self.journalled = job.saved_waiting();
        Ok(())
    }

    /// Makes a checkpoint at the end of each window, and inside one that takes long.
    pub fn after_step(&mut self, job: &mut Job, engine: &Engine) -> Result<(), Error> {
        let is_due = self.interval.is_some_and(|interval| job.is_done() || self.saved.elapsed() >= interval);
        self.has_unsaved_steps = true;
        if is_due { self.save(job, engine) } else { Ok(()) }
    }

    /// Makes a checkpoint, unless they are off or no step has been made since the last.
    pub fn save(&mut self, job: &mut Job, engine: &Engine) -> Result<(), Error> {
        let is_of_use = self.interval.is_some() && std::mem::take(&mut self.has_unsaved_steps);
        let Some(journal) = self.journal.as_mut().filter(|_| is_of_use) else { return Ok(()) };
        job.save_waiting(|outcome, frames| Ok::<_, Error>(journal.append(outcome, frames)?))?;
        let journal = if job.is_done() { 0 } else { journal.settle()? };
        let lengths = self.settle()?;
        self.folder.write_checkpoint(&Checkpoint {
            manifest: self.manifest(job, engine),
            lengths,
            journal,
            window_end: job.window_end(),
        })?;
        self.journal.iter_mut().filter(|_| journal == 0).try_for_each(Journal::clear)?;
        (self.kept, self.journalled) = (job.totals().prompts - job.totals().failed, job.saved_waiting());
        (self.saved, self.has_progress) = (Instant::now(), self.has_progress || self.kept + self.journalled > 0);
        Ok(())
    }

    /// Makes the files valid and durable, and returns their lengths.
    pub fn settle(&self) -> Result<Vec<u64>, Error> {
        Ok(self.writer.lock().unwrap_or_else(PoisonError::into_inner).settle()?)
    }

    /// The manifest of all that has been done, by this process and by earlier ones.
    pub fn manifest(&self, job: &Job, engine: &Engine) -> Manifest {
        let (mut manifest, totals, stats) = (self.start.manifest.clone(), job.totals(), engine.stats());
        manifest.captures.values_mut().zip(&totals.frames).for_each(|(capture, &frames)| capture.shape[0] = frames);
        manifest.session = stats.session.clone().or(manifest.session);
        manifest.memory = manifest.memory.max(stats.memory);
        manifest.fast_paths = manifest.fast_paths.or(stats.fast_paths);
        let Manifest { counts, timings, .. } = &mut manifest;
        (counts.prompts, counts.failed, counts.usage, counts.draft) =
            (totals.prompts, totals.failed, totals.usage, totals.draft);
        counts.decoded_tokens += stats.tokens;
        counts.steps += stats.steps;
        timings.run += self.began.elapsed().as_secs_f64();
        timings.first_token = timings
            .first_token
            .map(|_| totals.first_tokens.as_secs_f64() / (totals.prompts - totals.failed).max(1) as f64);
        manifest
    }
}
