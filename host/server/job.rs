//! One request's job, on a thread of its own: from rows to steps and finished prompts.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use super::ApiError;
use super::Host;
use super::revision::Revision;
use super::settings::RequestLimits;
use super::worker::Delivery;
use crate::engine::{Collector, Frame, Hooks, Job, JobError, Outcome, Plan, Step, Task};
use crate::output::RunFolder;
use crate::prompt::{self, Columns, Record};

/// What a log-probability costs in a response, about.
const LOGPROB_BYTES: u64 = 100;

/// A thread with as much stack as the main one, which llama.cpp's parsers need.
pub fn thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into()).stack_size(8 << 20)
}

/// What a request asks for.
pub struct JobRequest {
    pub revision: Arc<Revision>,
    /// The revision's, with what the request may change.
    pub plan: Plan,
    pub rows: Vec<Columns>,
    /// Whether the answer holds frames.
    pub with_frames: bool,
}

/// What becomes of an order, in the order of events.
pub enum Update {
    /// Every row has been checked, and goes to a worker.
    Accepted,
    Step(Step),
    /// In input order, with the frames of the saved captures.
    Finished(Box<Outcome>, Vec<Frame>),
}

/// A job's inbox, made before its thread so that the HTTP side can call it off.
pub struct JobHandle {
    pub id: String,
    pub limits: RequestLimits,
    deliveries: Sender<Delivery>,
    inbox: Receiver<Delivery>,
    is_gone: Arc<AtomicBool>,
}

/// Calls a job off when dropped.
pub struct CancelOnDrop(Sender<Delivery>, Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.1.store(true, Ordering::Relaxed);
        let _ = self.0.send(Delivery::Gone);
    }
}

impl JobHandle {
    pub fn new(limits: RequestLimits) -> (Self, CancelOnDrop) {
        static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| getrandom::u32().map_or(0, u64::from).into());
        let (time, number) = (jiff::Timestamp::now(), NEXT.fetch_add(1, Ordering::Relaxed));
        let ((deliveries, inbox), is_gone) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let interest = CancelOnDrop(deliveries.clone(), is_gone.clone());
        let id = format!("{}-{number:08x}", time.strftime("%Y%m%d-%H%M%S"));
        (Self { id, limits, deliveries, inbox, is_gone }, interest)
    }

    /// Carries out an order. An error from `tell` ends it.
    pub fn run(
        &self,
        host: &Host,
        order: JobRequest,
        tell: &mut dyn FnMut(Update) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let JobRequest { revision, plan, rows, with_frames } = order;
        self.limits.check_prompts(rows.len())?;
        let (clock, plan) = (Instant::now(), Arc::new(plan));
        let folder = revision.has_sinks().then(|| RunFolder::create(&self.folder(&revision))).transpose();
        let folder = folder.map_err(ApiError::internal)?;
        let mut parts = match revision.open(folder.as_ref().map_or(Path::new(""), RunFolder::path)) {
            Ok(parts) => parts,
            Err(error) => {
                folder.into_iter().for_each(RunFolder::discard);
                return Err(ApiError::internal(error));
            }
        };
        // Frames that wait for their turn, or for a selector's verdict, must not fill the memory.
        parts.spill = Some(Box::new(tempfile::spooled_tempfile(0)));

        let sent = revision.resolved.captures.values().map(|info| with_frames && info.file.is_some()).collect();
        let wanted = Vec::<bool>::clone(&sent);
        let (collector, outbox) = Collector::only(move |frame| wanted[frame.capture]);
        // Last, so that it has what the plugins attach.
        parts.sinks.push(Box::new(collector));
        let job =
            Job::new(plan.clone(), &revision.loaded.model, revision.pool.context, Hooks { keep_steps: true, ..parts });

        let mut running = Running { handle: self, plan: &plan, job, sent, outbox, bytes: 0, tell };
        let ran = running.admit(&revision, rows).and_then(|tasks| running.drive(&revision, tasks));
        let ran = ran.and(running.job.close().map_err(ApiError::from));
        host.metrics.finished(running.job.totals(), clock.elapsed().as_secs_f64());
        match (folder, &ran) {
            (Some(folder), Ok(())) => drop(folder.finish().map_err(ApiError::internal)?),
            (Some(folder), Err(_)) if running.job.totals().prompts == 0 => folder.discard(),
            _ => {}
        }
        ran
    }

    fn folder(&self, revision: &Revision) -> PathBuf {
        revision
            .pipeline
            .output_dir()
            .unwrap_or_else(|| Path::new("runs").join(revision.pipeline.name()))
            .join(&self.id)
    }
}

impl RequestLimits {
    pub fn check_prompts(&self, count: usize) -> Result<(), ApiError> {
        match count {
            0 => Err(ApiError::invalid("there are no prompts")),
            _ if count > self.prompts => Err(ApiError::too_large(format!("{count} prompts"), self.prompts, "prompts")),
            _ => Ok(()),
        }
    }

    /// Asking for copies of rows must not get around the limit on the body.
    pub fn check_copies(&self, rows: &[Columns], copies: usize) -> Result<(), ApiError> {
        let bytes = if copies > 1 { serde_json::json!(rows).to_string().len().saturating_mul(copies) } else { 0 };
        match bytes as u64 > self.body.0 {
            true => {
                Err(ApiError::too_large(format!("{bytes} bytes of prompts, counting each choice"), self.body, "body"))
            }
            false => Ok(()),
        }
    }

    fn check_response(&self, bytes: u64) -> Result<(), ApiError> {
        match bytes > self.response.0 {
            true => Err(ApiError::too_large(format!("{bytes} or more bytes to send back"), self.response, "response")),
            false => Ok(()),
        }
    }
}

struct Running<'a> {
    handle: &'a JobHandle,
    plan: &'a Plan,
    job: Job,
    /// For each capture, whether the answer holds it.
    sent: Vec<bool>,
    outbox: Receiver<(Outcome, Vec<Frame>)>,
    /// Of the frames and log-probabilities so far.
    bytes: u64,
    tell: &'a mut dyn FnMut(Update) -> Result<(), ApiError>,
}

impl Running<'_> {
    /// Makes every row a task, and refuses what is over a limit before anything is decoded.
    fn admit(&mut self, revision: &Revision, rows: Vec<Columns>) -> Result<Vec<Task>, ApiError> {
        let (limits, mut tasks, mut tokens, mut media, mut bytes) = (self.handle.limits, Vec::new(), 0, 0, 0u64);
        let generated = self.plan.generate.as_ref().and_then(|it| it.max_tokens).unwrap_or(0);
        let rows = (0..).zip(rows).map(|(number, columns)| Record { number, columns, origin: String::new() });
        let rows = rows.flat_map(|row| revision.pipeline.variants().expand(row));
        for record in self.plan.prompts.prompts(&revision.loaded.model, rows) {
            let record = record.map_err(|error: prompt::Error| ApiError::invalid(error))?;
            limits.check_prompts(record.number as usize + 1)?;
            self.check_interest()?;
            let Some(task) = self.job.add(&record)? else { continue };
            tokens += task.prompt_tokens();
            if tokens > limits.prompt_tokens {
                return Err(ApiError::too_large(
                    format!("{tokens} or more prompt tokens"),
                    limits.prompt_tokens,
                    "prompt_tokens",
                ));
            }
            media += task.media_tokens();
            if media > limits.media_tokens {
                return Err(ApiError::too_large(
                    format!("{media} or more tokens of media"),
                    limits.media_tokens,
                    "media_tokens",
                ));
            }
            let frames = self.job.forecast(&task, generated).into_iter().enumerate();
            let sizes =
                frames.map(|(capture, frames)| self.frame_bytes(capture).saturating_mul(frames.unwrap_or(0) as u64));
            bytes = sizes
                .fold(bytes, u64::saturating_add)
                .saturating_add(self.token_bytes().saturating_mul(generated as u64));
            limits.check_response(bytes)?;
            tasks.push(task);
        }
        Ok(tasks)
    }

    fn drive(&mut self, revision: &Revision, tasks: Vec<Task>) -> Result<(), ApiError> {
        let seat = revision.pool.join(self.job.id(), tasks, self.handle.deliveries.clone());
        (self.tell)(Update::Accepted)?;
        self.flush()?;
        while !self.job.is_done() {
            let (events, weight) = match self.handle.inbox.recv() {
                Ok(Delivery::Events(events, weight)) => (events, weight),
                Ok(Delivery::Failed(message)) => return Err(ApiError::internal(message)),
                Ok(Delivery::Gone) | Err(_) => return Err(ApiError::gone()),
            };
            for event in events {
                self.check_interest()?;
                let task = event.task;

                if !self.job.handle(event)? {
                    seat.cancel(task);
                }
                self.flush()?;
            }
            seat.acknowledge(weight);
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), ApiError> {
        let updates: Vec<_> = self
            .job
            .take_steps()
            .into_iter()
            .map(Update::Step)
            .chain(self.outbox.try_iter().map(|(outcome, frames)| Update::Finished(outcome.into(), frames)))
            .collect();
        for update in updates {
            self.bytes += match &update {
                Update::Finished(_, frames) => frames.iter().map(|frame| self.frame_bytes(frame.capture)).sum(),
                _ => self.token_bytes(),
            };
            self.handle.limits.check_response(self.bytes)?;
            (self.tell)(update)?;
        }
        Ok(())
    }

    fn frame_bytes(&self, capture: usize) -> u64 {
        let plan = &self.plan.captures[capture];
        (plan.sites.len() * plan.width() * self.plan.dtype.size() * usize::from(self.sent[capture])) as u64
    }

    fn token_bytes(&self) -> u64 {
        self.plan.generate.as_ref().and_then(|it| it.logprobs).map_or(0, |top| (top as u64 + 1) * LOGPROB_BYTES)
    }

    fn check_interest(&self) -> Result<(), ApiError> {
        if self.handle.is_gone.load(Ordering::Relaxed) { Err(ApiError::gone()) } else { Ok(()) }
    }
}

impl From<JobError> for ApiError {
    fn from(error: JobError) -> Self {
        if matches!(error, JobError::Prompt { .. }) { Self::invalid(error) } else { Self::internal(error) }
    }
}
