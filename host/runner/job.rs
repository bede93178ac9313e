//! The one loop that drives a job. A worker decodes its tasks, while the calling thread handles the events and feeds
//! the sinks.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::pool::{Submission, WorkerPool};
use super::worker::{Delivery, Scheduling};
use super::{CancelToken, Error, Event, Prepared};
use crate::engine::{Collector, Frame, Hooks, Job, Outcome, Plan, Stats, Task, TaskId};
use crate::prompt::Record;

/// How often a job that waits for its worker looks whether it has been cancelled.
const CANCEL_POLL: Duration = Duration::from_millis(100);

/// Takes each event of a job. At [`Event::Progress`] the sinks have every prompt that is due, so a checkpoint can be
/// made. An error ends the job.
pub type Observer<'a, E> = dyn FnMut(Event, &mut Job, &Stats) -> Result<(), E> + 'a;

/// A job that is connected to the workers which decode it.
pub struct ActiveJob {
    pub job: Job,
    /// What the engine has done in the steps that were delivered to this job.
    pub stats: Stats,
    workers: Arc<WorkerPool>,
    cancel: CancelToken,
    finished: Option<Receiver<(Outcome, Vec<Frame>)>>,
}

impl ActiveJob {
    /// `plan` is the pipeline's, with any changes for this job. With `report_frames`, which says for each capture
    /// whether its frames are wanted, the job sends [`Event::Finished`].
    pub(super) fn new(
        workers: Arc<WorkerPool>,
        Prepared { loaded, resolved, .. }: &Prepared,
        plan: Arc<Plan>,
        mut hooks: Hooks,
        report_frames: Option<Vec<bool>>,
        cancel: CancelToken,
    ) -> Self {
        let finished = report_frames.map(|wanted| {
            let (collector, finished) = Collector::only(move |frame| wanted[frame.capture]);
            // It is the last sink, so that it has what the plugins attach.
            hooks.sinks.push(Box::new(collector));
            finished
        });
        let context = resolved.session.context(&loaded.model);
        let job = Job::new(plan, &loaded.model, context, Hooks { keep_steps: true, ..hooks });
        Self { job, stats: Stats::default(), workers, cancel, finished }
    }

    /// Adds records and decodes them, a chunk at a time.
    pub fn decode_records<E: From<Error>>(
        &mut self,
        records: impl Iterator<Item = Result<Record, Error>>,
        scheduling: Scheduling,
        observe: &mut Observer<E>,
    ) -> Result<(), E> {
        let cancel = self.cancel.clone();
        let mut records = records.map(|record| cancel.check().and(record)).fuse();
        while let Some(tasks) = self.job.add_chunk(&mut records)? {
            self.decode(tasks, scheduling, observe)?;
        }
        // An input that breaks off aborts the job, and then looks as if it had ended.
        if cancel.is_aborted() { Err(Error::Cancelled.into()) } else { Ok(()) }
    }

    /// Decodes tasks that the job has made, and returns when the sinks have all of their prompts.
    pub fn decode<E: From<Error>>(
        &mut self,
        tasks: Vec<Task>,
        scheduling: Scheduling,
        observe: &mut Observer<E>,
    ) -> Result<(), E> {
        let failed_before = self.job.totals().failed;
        let mut submission = (!tasks.is_empty()).then(|| self.workers.submit(self.job.id(), tasks, scheduling));
        // Prompts that failed before they had a task may be waiting.
        self.flush(observe)?;
        // A job that is alone takes the step under way even if it is cancelled, so that a checkpoint loses none of it.
        let interrupt = if matches!(scheduling, Scheduling::Shared) { self.cancel.clone() } else { CancelToken::new() };
        while let Some(submission) = submission.as_ref().filter(|_| !self.job.is_done()) {
            let Delivery { events, stats, weight } = wait(submission, &interrupt, &self.cancel)?;
            self.stats.add(stats);
            let received = self.receive(events, &interrupt);
            let is_cancelled = self.cancel.check().is_err();
            // The worker goes on as soon as it knows which tasks have ended. The sinks are fed meanwhile.
            let received = received.map(|ended| (!is_cancelled).then(|| submission.acknowledge(weight, ended)));
            self.flush(observe)?;
            received?;
            observe(Event::Progress { done: self.job.finished() }, &mut self.job, &self.stats)?;
            if is_cancelled && !self.job.is_done() {
                return Err(Error::Cancelled.into());
            }
        }
        submission.iter_mut().for_each(|it| it.is_clean = self.job.totals().failed == failed_before);
        Ok(())
    }

    /// Handles the events of one step. Returns the tasks that should not go on.
    fn receive(&mut self, events: Vec<crate::engine::Event>, interrupt: &CancelToken) -> Result<Vec<TaskId>, Error> {
        let mut ended = Vec::new();
        for event in events {
            interrupt.check()?;
            let task = event.task;
            ended.extend((!self.job.receive(event)?).then_some(task));
        }
        Ok(ended)
    }

    /// Reports the steps of generation, and gives the sinks each prompt that is due. Prompts go one at a time,
    /// because together their frames may not fit in memory.
    fn flush<E: From<Error>>(&mut self, observe: &mut Observer<E>) -> Result<(), E> {
        for step in self.job.take_steps() {
            observe(Event::Step(step), &mut self.job, &self.stats)?;
        }
        loop {
            for (outcome, frames) in self.finished.iter().flat_map(Receiver::try_iter) {
                observe(Event::Finished(outcome.into(), frames), &mut self.job, &self.stats)?;
            }
            if !self.job.emit_next().map_err(Error::from)? {
                return Ok(());
            }
        }
    }
}

fn wait(submission: &Submission, interrupt: &CancelToken, cancel: &CancelToken) -> Result<Delivery, Error> {
    loop {
        interrupt.check()?;
        if cancel.is_aborted() {
            submission.abort();
        }
        match submission.deliveries.recv_timeout(CANCEL_POLL) {
            Ok(Err(_)) if cancel.is_aborted() => return Err(Error::Cancelled),
            Ok(delivery) => return delivery.map_err(Error::Worker),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::Worker("the worker has ended".into())),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
}
