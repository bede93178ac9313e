//! Decodes a run's prompts into the folder that it has claimed.

use super::checkpointer::Checkpointer;
use super::{NO_WINDOW, Run};
use crate::engine::{Job, JobError, Reuse, Sink, Stats};
use crate::output::{self, Manifest, RunFolder};
use crate::prompt::Record;
use crate::runner::plugins::Opened;
use crate::runner::verify::{self, Sample};
use crate::runner::{ActiveJob, Error, Event, Scheduling};

/// A run whose files are closed and valid.
pub struct Decoded {
    pub manifest: Manifest,
    pub stats: Stats,
    /// The error that ended the run early.
    pub failure: Option<Error>,
}

impl Run<'_> {
    /// Runs the prompts that are left of `total`, and verifies some of them.
    pub(super) fn decode(
        &mut self,
        folder: &RunFolder,
        checkpointer: &mut Checkpointer,
        total: u64,
    ) -> Result<Decoded, Error> {
        let (sums, cancel) = (checkpointer.start.mean.clone().unwrap_or_default(), &self.options.cancel);
        let mut save = |sums: &_| checkpointer.save_mean(sums);
        self.prepared.resolved.plan =
            self.runner.plan_with_means((&self.prepared, &self.input), sums, cancel, &mut save)?;
        let before = checkpointer.start.manifest.counts.clone();
        let (sample, sampled) =
            Sample::new(&self.prepared.resolved.plan, self.options.verify, total.saturating_sub(before.prompts));
        let mut active = self.start_job(folder, checkpointer, Box::new(sample))?;
        let (decoded, dropped_tokens) = self.decode_remaining(&mut active, checkpointer);

        // A plugin or a write that failed may have left half a prompt behind, which no checkpoint may hold.
        let is_orderly =
            |error: &Error| matches!(error, Error::Cancelled | Error::Worker(_) | Error::Job(JobError::Prompt { .. }));
        if decoded.as_ref().is_err_and(is_orderly)
            && let Err(error) = checkpointer.save(&mut active.job, &active.stats)
        {
            tracing::warn!("cannot make a last checkpoint: {error}");
        }
        let mut failure = decoded.and(active.job.close().map_err(Error::from)).err();
        // Files that could not be closed are not what a manifest would say.
        if let Err(error) = checkpointer.sync_files() {
            return Err(failure.unwrap_or(error));
        }
        let (mut manifest, stats) = (checkpointer.manifest(&active.job, &active.stats), active.stats.clone());
        // It holds the run's session, which must be freed before verification creates another.
        drop(active);

        manifest.counts.dropped_tokens = dropped_tokens;
        if manifest.counts.prompts == 0 && manifest.shard.is_none() && failure.is_none() {
            failure = Some(self.prepared.pipeline.problem(&["prompts", "window"], NO_WINDOW).into());
        }
        let [succeeded, earlier] = [&manifest.counts, &before].map(|it| it.prompts.saturating_sub(it.failed));
        if self.options.verify > 0 && succeeded > earlier && failure.is_none() {
            match verify::verify(self.runner, &self.prepared, sampled.try_iter().collect()) {
                Ok(verified) => manifest.verified = Some(verified),
                Err(error) => failure = Some(error),
            }
        }
        manifest.error = failure.as_ref().map(Error::to_string);
        Ok(Decoded { manifest, stats, failure })
    }

    /// Creates the job, and brings it and its sinks to the state of the checkpoint.
    fn start_job(
        &self,
        folder: &RunFolder,
        checkpointer: &mut Checkpointer,
        sample: Box<dyn Sink>,
    ) -> Result<ActiveJob, Error> {
        let (prepared, manifest) = (&self.prepared, &mut checkpointer.start.manifest);
        let Opened { mut hooks, has_generated } =
            prepared.open_plugins(manifest.shard.is_none().then(|| folder.path()))?;
        manifest.captures.values_mut().zip(has_generated).for_each(|(info, has)| info.has_generated = has);
        checkpointer.replay(&prepared.pipeline, &mut hooks.sinks)?;
        // The writer is last, so that it stores what the plugins attach.
        hooks.sinks.extend([sample, checkpointer.writer()]);
        // Waiting frames go beside the output, because the system's temporary folder is often small or in memory.
        let spill = tempfile::tempfile_in(folder.path())
            .map_err(|cause| output::Error::Write { path: folder.path().to_owned(), cause })?;
        hooks.spill = Some(Box::new(spill));

        let (plan, cancel) = (prepared.resolved.plan.clone(), self.options.cancel.clone());
        let mut active = ActiveJob::new(self.runner.workers()?, prepared, plan, hooks, None, cancel);
        checkpointer.restore(&mut active.job)?;
        Ok(active)
    }

    /// Also returns the number of tokens that filled no window, if the pipeline cuts windows.
    fn decode_remaining(
        &mut self,
        active: &mut ActiveJob,
        checkpointer: &mut Checkpointer,
    ) -> (Result<(), Error>, Option<u64>) {
        let (manifest, chunk_end) = (&checkpointer.start.manifest, checkpointer.start.window_end);
        let ours = manifest.shard.as_ref().map_or(0..u64::MAX, |info| info.prompts.clone());
        let remaining = ours.start + manifest.counts.prompts..ours.end;
        // Under the cap that the run began with, every chunk gets the session that it has in an unbroken run.
        let cap = manifest.session.as_ref().and_then(|session| session.memory).map(|cap| cap.0);
        let scheduling = Scheduling::Alone { reuse: Reuse::Identical, cap };

        let mut observe = |event: Event, job: &mut Job, stats: &Stats| {
            let is_after_step = matches!(event, Event::Progress { .. });
            (self.on_event)(event);
            if is_after_step { checkpointer.after_step(job, stats) } else { Ok(()) }
        };
        let mut prompts = self.input.prompts(&self.prepared);
        self.input.windows.iter().for_each(|index| prompts.keep_to(&remaining, index));
        // Other shards' records are read too, to the very end, where a file that has changed shows.
        let is_remaining = |record: &Record| remaining.contains(&record.number);
        let mut left = prompts
            .by_ref()
            .map(|record| self.options.cancel.check().and(record))
            .filter(|record| record.as_ref().map_or(true, is_remaining));
        // An interrupted chunk keeps its end, so that all later chunks are those of an unbroken run.
        let rest_of_chunk = left.by_ref().take(chunk_end.map_or(0, |end| end.saturating_sub(remaining.start)) as usize);
        let decoded = active.decode_records(rest_of_chunk, scheduling, &mut observe);
        (decoded.and_then(|()| active.decode_records(left, scheduling, &mut observe)), prompts.dropped())
    }
}
