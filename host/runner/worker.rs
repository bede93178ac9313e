//! A worker is the thread that owns an engine. It decodes, and runs no template, plugin or sink.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use super::Cores;
use crate::engine::{Engine, Event, Reuse, Stats, Task, TaskId};
use crate::llama;

/// A job is paused while this many bytes of its rows wait for it.
const MAX_BACKLOG: usize = 32 << 20;
/// The most steps by which a shared worker runs ahead of a job's stop conditions.
const SHARED_STEPS_AHEAD: usize = 8;

/// How a job's tasks are batched.
#[derive(Debug, Clone, Copy)]
pub enum Scheduling {
    /// Together with other jobs' tasks. The worker decodes a few steps ahead of the job, so batches depend on timing.
    Shared,
    /// On a worker that has no other job, from an empty cache. The worker starts a step only when it knows which
    /// tasks the last one ended, so batches never depend on timing.
    Alone {
        reuse: Reuse,
        /// The bytes under which to fit the session, in place of the engine's own cap.
        cap: Option<u64>,
    },
}

/// What one step did for a job.
pub struct Delivery {
    pub events: Vec<Event>,
    /// What the engine has done since the step before.
    pub stats: Stats,
    /// The bytes that the delivery counts for in the job's backlog.
    pub weight: usize,
}

pub enum Command {
    Submit {
        job: u64,
        tasks: Vec<Task>,
        scheduling: Scheduling,
        deliveries: Sender<Result<Delivery, String>>,
    },
    Acknowledge {
        job: u64,
        weight: usize,
        ended: Vec<TaskId>,
    },
    /// `is_clean` says that all of the job's tasks succeeded.
    Leave {
        job: u64,
        is_clean: bool,
    },
    Stop,
}

/// The counts that a host reports of its workers.
#[derive(Clone, Default)]
pub struct WorkerMetrics {
    pub steps: Counter,
    pub shared_steps: Counter,
    pub tokens: Counter,
    pub sequences: Gauge,
}

/// A job, as its worker knows it.
struct Client {
    deliveries: Sender<Result<Delivery, String>>,
    /// The weight of the deliveries that the job has not acknowledged.
    backlog: usize,
    is_alone: bool,
}

pub struct Worker {
    engine: Engine,
    own_cap: u64,
    /// How long it keeps a session that no job needs, and when a job last needed it.
    idle: Duration,
    last_needed: Option<Instant>,
    clients: BTreeMap<u64, Client>,
    /// Whether all tasks of the last job succeeded.
    is_clean: bool,
    /// This worker's share of `metrics.sequences`.
    sequences: i64,
    metrics: WorkerMetrics,
}

/// Builds a thread with as much stack as the main one, which llama.cpp's parsers need.
pub fn large_stack_thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into()).stack_size(8 << 20)
}

impl Worker {
    pub fn new(engine: Engine, idle: Duration, metrics: WorkerMetrics) -> Self {
        let (own_cap, clients) = (engine.cap(), BTreeMap::new());
        Self { own_cap, engine, idle, last_needed: None, clients, is_clean: false, sequences: 0, metrics }
    }

    /// Obeys commands, and decodes whenever none is waiting. Each step takes `threads` of the `cores`.
    pub fn run(mut self, inbox: &Receiver<Command>, cores: Cores, threads: usize) {
        let Ok(()) = cores.claim(threads) else { return };
        loop {
            let behind = self.clients.iter().filter(|(_, client)| client.backlog >= MAX_BACKLOG);
            let has_work = self.engine.pause(behind.map(|(&job, _)| job));
            let sequences = self.engine.tasks() as i64;
            self.metrics.sequences.inc_by(sequences - std::mem::replace(&mut self.sequences, sequences));

            let command = if has_work { inbox.try_recv().ok() } else { Some(self.wait(inbox)) };
            let turn = || match command {
                Some(command) => self.obey(command),
                None => Cores::take_turn(|| self.step()).map(|()| true),
            };
            match catch_unwind(AssertUnwindSafe(turn)) {
                Ok(Ok(true)) => {}
                Ok(Ok(false)) => return,
                Ok(Err(error)) => self.fail(&error.to_string()),
                Err(_) => self.fail("the worker panicked"),
            }
        }
    }

    /// Waits for a command. Meanwhile it frees a session that has been idle, or far too large, for long enough.
    fn wait(&mut self, inbox: &Receiver<Command>) -> Command {
        if let Some(last_needed) = self.last_needed.filter(|_| self.engine.is_idle()) {
            match inbox.recv_timeout(self.idle.saturating_sub(last_needed.elapsed())) {
                Ok(command) => return command,
                Err(RecvTimeoutError::Disconnected) => return Command::Stop,
                Err(RecvTimeoutError::Timeout) => {
                    self.engine.clear();
                    self.last_needed = None;
                    llama::trim_heap();
                    tracing::debug!("freed an idle session");
                }
            }
        }
        inbox.recv().unwrap_or(Command::Stop)
    }

    /// Returns false if the worker is to end.
    fn obey(&mut self, command: Command) -> Result<bool, llama::Error> {
        match command {
            Command::Submit { job, tasks, scheduling, deliveries } => {
                let is_alone = matches!(scheduling, Scheduling::Alone { .. });
                self.clients.insert(job, Client { deliveries, backlog: 0, is_alone });
                self.last_needed.get_or_insert_with(Instant::now);
                if let Scheduling::Alone { reuse, cap } = scheduling {
                    // A cancelled job may have left counts behind.
                    self.engine.take_stats();
                    self.engine.prefer_cap(cap.unwrap_or(self.own_cap));
                    let can_skip_zeroing = reuse == Reuse::LargeEnough && self.is_clean;
                    self.engine.reset(if can_skip_zeroing { Reuse::LargeEnoughAndClean } else { reuse })?;
                }
                self.engine.submit(tasks)?;
            }
            Command::Acknowledge { job, weight, ended } => {
                self.clients.entry(job).and_modify(|client| client.backlog -= weight);
                ended.into_iter().for_each(|task| self.engine.cancel(task));
            }
            Command::Leave { job, is_clean } => {
                self.is_clean = is_clean;
                self.engine.abort.store(false, Ordering::Relaxed);
                self.clients.remove(&job);
                self.engine.cancel_job(job);
            }
            Command::Stop => return Ok(false),
        }
        Ok(true)
    }

    fn step(&mut self) -> Result<(), llama::Error> {
        let mut by_job = BTreeMap::<_, Vec<_>>::new();
        self.engine.step()?.into_iter().for_each(|event| by_job.entry(event.task.job).or_default().push(event));
        if self.engine.needs_its_session() {
            self.last_needed = Some(Instant::now());
        }
        let stats = self.engine.take_stats();
        self.metrics.steps.inc();
        self.metrics.shared_steps.inc_by(u64::from(by_job.len() > 1));
        self.metrics.tokens.inc_by(stats.tokens);
        for (job, client) in &mut self.clients {
            // A job that is alone also hears of a step that gave it no event, in order to count it.
            let Some(events) = by_job.remove(job).or(client.is_alone.then(Vec::new)) else { continue };
            let steps_ahead = if client.is_alone { 1 } else { SHARED_STEPS_AHEAD };
            let weight = events.iter().map(Event::size).sum::<usize>().max(MAX_BACKLOG / steps_ahead);
            client.backlog += weight;
            let _ = client.deliveries.send(Ok(Delivery { events, stats: stats.clone(), weight }));
        }
        Ok(())
    }

    /// After an error the cache cannot be trusted, so every job on the worker fails and the next gets a new session.
    fn fail(&mut self, message: &str) {
        // A job that is alone reports the error to its caller, who has no use for a second copy.
        if self.clients.values().any(|client| !client.is_alone) {
            tracing::error!("a worker failed: {message}");
        }
        self.engine.clear();
        for client in std::mem::take(&mut self.clients).into_values() {
            let _ = client.deliveries.send(Err(message.to_owned()));
        }
    }
}
