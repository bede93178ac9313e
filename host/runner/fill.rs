//! Decodes a run's prompts into the folder that it has claimed.

use std::sync::atomic::Ordering;

use super::checkpointer::Checkpointer;
use super::plugins::Opened;
use super::verify::{self, Sample};
use super::{Error, LoadedModel, NO_WINDOW, Progress, Run};
use crate::engine::{Engine, Hooks, Job, JobError};
use crate::output::{self, Manifest, RunFolder};
use crate::pipeline::Resolved;
use crate::prompt::{Prompts, Record};

impl Run<'_> {
    /// Runs the prompts that are left. Once any may have been written, a failure comes with a manifest.
    pub(super) fn fill(
        &self,
        folder: &RunFolder,
        checkpointer: &mut Checkpointer,
        resolved: &Resolved,
        loaded: &LoadedModel,
        total: u64,
        mut watch: impl FnMut(Progress),
    ) -> Result<(Manifest, Option<Error>), Error> {
        let mut engine = Engine::drafting(&loaded.model, resolved.session.clone(), resolved.draft.clone())?;
        // Under the cap that the run began with, every window gets the sizes that it has in an unbroken run.
        checkpointer.start.manifest.session.iter().flat_map(|it| it.memory).for_each(|cap| engine.prefer_cap(cap.0));
        let shard = checkpointer.start.manifest.shard.clone();
        let Opened { mut parts, has_generated } =
            self.plugins.open(self.pipeline, resolved, &loaded.info, shard.is_none().then(|| folder.path()))?;
        checkpointer
            .start
            .manifest
            .captures
            .values_mut()
            .zip(has_generated)
            .for_each(|(info, has)| info.has_generated = has);
        checkpointer.replay(self.pipeline, &mut parts.sinks)?;
        let (done, window_end) = (checkpointer.start.manifest.counts.prompts, checkpointer.start.window_end);
        let (sample, sampled) = Sample::new(&resolved.plan, self.verify, total.saturating_sub(done));
        // The writer is last, so that it stores what the plugins attach.
        parts.sinks.extend([Box::new(sample), checkpointer.writer()]);
        // Beside the output, because the system's temporary folder is often small or in memory.
        let spill = tempfile::tempfile_in(folder.path())
            .map_err(|cause| output::Error::Write { path: folder.path().to_owned(), cause })?;
        let parts = Hooks { spill: Some(Box::new(spill)), keep_steps: true, ..parts };
        let mut job = Job::new(resolved.plan.clone(), &loaded.model, engine.context(), parts);
        checkpointer.restore(&mut job)?;

        let mut prompts = self.prompts(resolved, loaded);
        let mut after_step = |job: &mut Job, engine: &Engine| {
            watch(Progress { done: job.finished(), total, steps: &job.take_steps() });
            checkpointer.after_step(job, engine)?;
            if self.interrupt.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
        };
        let ours = shard.as_ref().map_or(0..u64::MAX, |info| info.prompts.clone());
        let next = ours.start + done;
        // Other shards' rows are read too, to the very end, where a file that has changed shows.
        let mut left = prompts.by_ref().filter(|row| {
            let is_left = |row: &Record| (next..ours.end).contains(&row.number);
            row.as_ref().map_or(true, is_left)
        });
        // An interrupted window keeps its end, so that all later ones are those of an unbroken run.
        let rest_of_window = left.by_ref().take(window_end.map_or(0, |end| end.saturating_sub(next)) as usize);
        let ran = job.run_watched(&mut engine, rest_of_window, &mut after_step);
        let ran = ran.and_then(|()| job.run_watched(&mut engine, left, &mut after_step));
        // A plugin or a write that failed may have left half a prompt behind, which no checkpoint may hold.
        let is_orderly = |error: &Error| {
            matches!(error, Error::Interrupted | Error::Job(JobError::Prompt { .. } | JobError::Engine(_)))
        };
        if ran.as_ref().is_err_and(is_orderly)
            && let Err(error) = checkpointer.save(&mut job, &engine)
        {
            tracing::warn!("cannot make a last checkpoint: {error}");
        }
        let mut failure = ran.and(job.close().map_err(Error::from)).err();

        // Files that could not be closed are not what a manifest would say.
        if let Err(error) = checkpointer.settle() {
            return Err(failure.unwrap_or(error));
        }

        let mut manifest = checkpointer.manifest(&job, &engine);
        manifest.counts.dropped_tokens = prompts.dropped();
        if manifest.counts.prompts == 0 && shard.is_none() && failure.is_none() {
            failure = Some(self.pipeline.problem(&["prompts", "window"], NO_WINDOW).into());
        }
        let sampled = Vec::from_iter(sampled.try_iter());
        let succeeded = |manifest: &Manifest| manifest.counts.prompts.saturating_sub(manifest.counts.failed);
        if self.verify > 0 && succeeded(&manifest) > succeeded(&checkpointer.start.manifest) && failure.is_none() {
            engine.clear();
            let parts = self.plugins.open(self.pipeline, resolved, &loaded.info, None).map(|opened| opened.parts);
            match parts.and_then(|parts| verify::verify(resolved, loaded, parts, sampled)) {
                Ok(verified) => manifest.verified = Some(verified),
                Err(error) => failure = Some(error),
            }
        }
        manifest.error = failure.as_ref().map(Error::to_string);
        Ok((manifest, failure))
    }

    /// Every prompt of the input, numbered from 0.
    pub(super) fn prompts(
        &self,
        resolved: &Resolved,
        loaded: &LoadedModel,
    ) -> Prompts<impl Iterator<Item = Result<Record, Error>>> {
        resolved.plan.prompts.prompts(&loaded.model, self.input.records_of(&self.survey).map(|row| Ok(row?)))
    }
}
