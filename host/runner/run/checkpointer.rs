//! Writes a run's checkpoints, so that the run can be resumed whenever it is stopped.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use crate::engine::{Job, JobError, Outcome, Sink, Stats, Totals};
use crate::output::{CaptureInfo, Checkpoint, Journal, Manifest, MeanSums, Reader, RunFolder, Writer};
use crate::pipeline::Pipeline;
use crate::runner::Error;

/// What a run's folder holds, for the message that a failed run ends with.
#[derive(Default)]
pub struct Saved {
    /// The number of prompts that succeeded and are in the run's files.
    pub in_files: u64,
    /// The number that resuming does not run again: those in the checkpoint's files and in its journal.
    pub in_checkpoint: u64,
    /// Whether the folder is an earlier process's, or a checkpoint has any finished prompt.
    pub has_progress: bool,
}

pub struct Checkpointer<'a> {
    folder: &'a RunFolder,
    /// The checkpoint from which this process started.
    pub start: Checkpoint,
    saved: &'a mut Saved,
    writer: Arc<Mutex<Writer>>,
    journal: Option<Journal>,
    /// The longest time between checkpoints. `None` if they are off.
    interval: Option<Duration>,
    began: Instant,
    last_save: Instant,
    has_unsaved_steps: bool,
}

/// Returns the captures as they are written. Those that a sink reads are stored even if they are not saved, since a
/// resumed run must show them to a new instance of the sink.
pub fn stored_captures(pipeline: &Pipeline, captures: &IndexMap<String, CaptureInfo>) -> IndexMap<String, CaptureInfo> {
    let mut captures = captures.clone();
    for index in pipeline.wiring().sink_captures().filter(|_| pipeline.checkpoint().is_some()) {
        if let Some((name, info)) = captures.get_index_mut(index) {
            *info = info.replayable(name);
        }
    }
    captures
}

impl<'a> Checkpointer<'a> {
    /// Cuts the folder's files back to the checkpoint `start`.
    pub fn new(
        folder: &'a RunFolder,
        pipeline: &Pipeline,
        start: Checkpoint,
        saved: &'a mut Saved,
    ) -> Result<Self, Error> {
        // This comes first, so that even the earliest kill leaves the seed and the settings on record.
        folder.write_checkpoint(&start)?;
        let captures = stored_captures(pipeline, &start.manifest.captures);
        let mut writer = Writer::open(folder.path(), captures.values(), &start.lengths)?;
        if start.manifest.counts.prompts > 0 {
            writer.settle()?;
        }
        folder.reset()?;
        let (writer, interval, now) = (Arc::new(Mutex::new(writer)), pipeline.checkpoint(), Instant::now());
        Ok(Self {
            folder,
            start,
            saved,
            writer,
            journal: None,
            interval,
            began: now,
            last_save: now,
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
        let manifest = Manifest {
            captures: stored_captures(pipeline, &self.start.manifest.captures),
            ..self.start.manifest.clone()
        };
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
            scores: counts.scores,
            reconstructions: counts.reconstructions.clone(),
            frames: captures.values().map(|info| info.shape[0]).collect(),
        });
        let next = self.start.manifest.first_prompt() + counts.prompts;
        let restore = |outcome: Outcome, frames| match outcome.prompt >= next {
            true => Ok::<_, Error>(job.restore(outcome, frames)?),
            false => Ok(()),
        };
        self.journal = Some(Journal::open(self.folder, self.start.journal, restore)?);
        self.saved.in_checkpoint += job.saved_waiting();
        Ok(())
    }

    /// Makes a checkpoint at the end of each chunk, and inside one that takes long.
    pub fn after_step(&mut self, job: &mut Job, stats: &Stats) -> Result<(), Error> {
        let is_due = self.interval.is_some_and(|interval| job.is_done() || self.last_save.elapsed() >= interval);
        self.has_unsaved_steps = true;
        if is_due { self.save(job, stats) } else { Ok(()) }
    }

    /// Makes a checkpoint, unless they are off or no step has been made since the last.
    pub fn save(&mut self, job: &mut Job, stats: &Stats) -> Result<(), Error> {
        let is_of_use = self.interval.is_some() && std::mem::take(&mut self.has_unsaved_steps);
        let Some(journal) = self.journal.as_mut().filter(|_| is_of_use) else { return Ok(()) };
        job.save_waiting(|outcome, frames| Ok::<_, Error>(journal.append(outcome, frames)?))?;
        let journal = if job.is_done() { 0 } else { journal.settle()? };
        let lengths = self.sync_files()?;
        self.folder.write_checkpoint(&Checkpoint {
            manifest: self.manifest(job, stats),
            lengths,
            journal,
            window_end: job.chunk_end(),
            mean: self.start.mean.clone(),
        })?;
        self.journal.iter_mut().filter(|_| journal == 0).try_for_each(Journal::clear)?;
        self.saved.in_files = job.totals().prompts - job.totals().failed;
        self.saved.in_checkpoint = self.saved.in_files + job.saved_waiting();
        self.saved.has_progress |= self.saved.in_checkpoint > 0;
        self.last_save = Instant::now();
        Ok(())
    }

    /// Records how far the first pass of `patch: {from: mean}` has got, unless checkpoints are off.
    pub fn save_mean(&mut self, sums: &MeanSums) -> Result<(), Error> {
        if self.interval.is_some() {
            self.start.mean = Some(sums.clone());
            self.folder.write_checkpoint(&self.start)?;
            self.saved.has_progress = true;
        }
        Ok(())
    }

    /// Makes the files valid and durable, and returns their lengths.
    pub fn sync_files(&self) -> Result<Vec<u64>, Error> {
        Ok(self.writer.lock().unwrap_or_else(PoisonError::into_inner).settle()?)
    }

    /// Returns the manifest of all that has been done, by this process and by earlier ones.
    pub fn manifest(&self, job: &Job, stats: &Stats) -> Manifest {
        self.start.manifest.after(job.totals(), stats, self.began.elapsed())
    }
}
