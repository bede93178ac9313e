//! Runs one request's job through its revision's runner, within the host's limits.

use std::sync::Arc;
use std::time::Instant;

use super::ApiError;
use super::metrics::Metrics;
use super::revision::Revision;
use super::settings::RequestLimits;
use crate::engine::{Job, Plan, Task};
use crate::prompt::{Columns, Record};
use crate::runner::{CancelToken, Error, Event, Prepared, Scheduling, job_id};

/// About how many bytes a log-probability takes in a response.
const LOGPROB_BYTES: u64 = 100;

/// The job that a request asks for.
pub struct JobRequest {
    pub revision: Arc<Revision>,
    /// The revision's plan, with the request's changes.
    pub plan: Plan,
    pub rows: Vec<Columns>,
    /// The indices of the saved captures whose frames the response holds.
    pub captures: Vec<usize>,
}

/// A job's id and limits. It is made before the job's thread, so that the connection can cancel the job.
pub struct JobHandle {
    pub id: String,
    pub limits: RequestLimits,
    cancel: CancelToken,
}

/// Cancels a job when dropped. The response's body holds it, so a job ends when its client leaves.
pub struct CancelOnDrop(CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// The bytes that a job's output takes in its response.
struct ResponseSizes {
    /// For a frame of each capture. It is 0 for a capture that is not sent.
    frames: Vec<u64>,
    /// For a generated token.
    token: u64,
    prompt_token: u64,
}

impl JobHandle {
    pub fn new(limits: RequestLimits) -> (Self, CancelOnDrop) {
        let cancel = CancelToken::new();
        (Self { id: job_id(), limits, cancel: cancel.clone() }, CancelOnDrop(cancel))
    }

    /// Runs the job, and gives each event to `send`. [`Event::Started`] comes when every prompt has been checked.
    pub fn run(
        &self,
        metrics: &Metrics,
        JobRequest { revision, plan, rows, captures }: JobRequest,
        send: &mut dyn FnMut(Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.limits.check_prompts(rows.len())?;
        let (clock, plan, prepared) = (Instant::now(), Arc::new(plan), &revision.prepared);
        let (frames, is_sent) = (prepared.resolved.captures.values().enumerate(), |index| captures.contains(&index));
        let sizes = ResponseSizes {
            frames: frames.map(|(index, info)| info.frame_bytes() * u64::from(is_sent(index))).collect(),
            prompt_token: plan.score.as_ref().and_then(|it| it.top).map_or(0, |top| (top as u64 + 1) * LOGPROB_BYTES),
            token: plan.generate.as_ref().and_then(|it| it.logprobs).map_or(0, |top| (top as u64 + 1) * LOGPROB_BYTES),
        };
        let cancel = self.cancel.clone();
        let mut job = revision.runner.start_stream(prepared, &self.id, plan.clone(), Vec::new(), &is_sent, cancel)?;

        let mut bytes = 0;
        let decoded = self.admit(&mut job.active.job, prepared, &plan, &sizes, rows).and_then(|tasks| {
            send(Event::Started { total: None })?;
            job.active.decode(tasks, Scheduling::Shared, &mut |event, _, _| {
                bytes += match &event {
                    Event::Finished(outcome, frames) => {
                        metrics.cached_tokens.inc_by(outcome.cached_tokens);
                        frames.iter().map(|frame| sizes.frames[frame.capture]).sum()
                    }
                    Event::Step(_) => sizes.token,
                    _ => return Ok(()),
                };
                self.limits.check_response(bytes)?;
                send(event)
            })
        });
        let finished = job.finish(decoded);
        metrics.finished(job.active.job.totals(), clock.elapsed().as_secs_f64());
        finished.map(drop)
    }

    /// Makes a task of every record, and refuses a request that is over a limit before anything is decoded.
    fn admit(
        &self,
        job: &mut Job,
        prepared: &Prepared,
        plan: &Plan,
        sizes: &ResponseSizes,
        rows: Vec<Columns>,
    ) -> Result<Vec<Task>, ApiError> {
        let (mut tasks, mut tokens, mut media, mut bytes) = (Vec::new(), 0, 0, 0u64);
        let generated = plan.generate.as_ref().and_then(|it| it.max_tokens).unwrap_or(0);
        let records = prepared.expand(rows.into_iter().map(|columns| Record { columns, ..Record::default() }));
        for record in plan.prompts.prompts(&prepared.loaded.model, records) {
            let record = record?;
            self.limits.check_prompts(record.number as usize + 1)?;
            self.cancel.check()?;
            let Some(task) = job.add(&record).map_err(Error::from)? else { continue };
            (tokens, media) = (tokens + task.prompt_tokens(), media + task.media_tokens());
            self.limits.check_tokens(tokens, media)?;
            let frames = job.forecast(&task, generated).into_iter().zip(&sizes.frames);
            bytes = frames
                .map(|(count, size)| size.saturating_mul(count.unwrap_or(0) as u64))
                .chain([sizes.token.saturating_mul(generated as u64), sizes.prompt_token * task.prompt_tokens() as u64])
                .fold(bytes, u64::saturating_add);
            self.limits.check_response(bytes)?;
            tasks.push(task);
        }
        Ok(tasks)
    }
}
