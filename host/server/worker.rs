//! Threads that each own an engine, pooled by everything that is context-wide.

use std::collections::{BTreeMap, HashMap};
use std::mem::{Discriminant, discriminant};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::metrics::Decoding;
use crate::engine::{Engine, EngineOptions, Event, Task, TaskId};
use crate::llama::{self, Draft, Drafter, Memory, Model};

/// A job is paused while this many bytes of its rows wait for it.
const BACKLOG: usize = 32 << 20;
/// What a step counts for at least, which bounds how far generation runs ahead of a stop plugin.
const STEP: usize = BACKLOG / 8;
/// Slots in a cache cost little, and with this many a full queue of chats all run at once.
const SEQUENCES: usize = 64;
/// How long a step of one job's prompts should hold up another's streams.
const PACE: Duration = Duration::from_millis(150);

/// What a job's thread is woken by.
pub enum Delivery {
    /// Of one step, with what they count for in the backlog.
    Events(Vec<Event>, usize),
    Failed(String),
    /// From the HTTP side: nobody waits for the answer any more.
    Gone,
}

enum Command {
    Join { job: u64, tasks: Vec<Task>, line: Line },
    Cancel(TaskId),
    Leave(u64),
    Wake,
    Stop,
}

/// A worker's way to a job.
struct Line {
    deliveries: Sender<Delivery>,
    backlog: Arc<AtomicUsize>,
}

/// The model, the settings, and the draft's kind, model and length. Models go by address, to keep none
/// alive. A pool holds its own, so an address cannot be another's while the entry is in use.
type Key = (usize, EngineOptions, Option<(Discriminant<Drafter>, Option<usize>, usize)>);

pub struct Pools {
    pools: Mutex<HashMap<Key, Weak<Pool>>>,
    workers: usize,
    idle: Duration,
    cores: Arc<Cores>,
    metrics: Decoding,
}

/// ggml's threads spin while they wait for each other, so workers that would together need more
/// cores than there are must take turns.
struct Cores {
    count: usize,
    free: Semaphore,
}

/// The workers of one model with one set of session settings. They end when it is dropped.
pub struct Pool {
    /// Each with a count that every job on it holds.
    workers: Vec<(Sender<Command>, Arc<()>, JoinHandle<()>)>,
    pub context: usize,
}

/// A job's place on a worker. Dropping it frees the job's sequences.
pub struct Seat {
    job: u64,
    commands: Sender<Command>,
    backlog: Arc<AtomicUsize>,
    _load: Arc<()>,
}

impl Pools {
    pub fn new(workers: usize, idle: Duration, metrics: Decoding) -> Self {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            pools: Mutex::default(),
            workers,
            idle,
            cores: Arc::new(Cores { count, free: Semaphore::new(count) }),
            metrics,
        }
    }

    pub fn get(
        &self,
        model: &Model,
        options: &EngineOptions,
        draft: &Option<Draft>,
    ) -> Result<Arc<Pool>, llama::Error> {
        let mut options = options.clone();
        options.threads.get_or_insert((llama::default_threads() / self.workers).max(1));
        if matches!(model.graph()?.memory(), Memory::Plain | Memory::Sliding) {
            options.sequences.get_or_insert(SEQUENCES);
        }
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        pools.retain(|_, pool| pool.strong_count() > 0);
        let address = |model: &Model| model.as_raw().addr();
        let drafting = draft.as_ref().map(|it| (discriminant(&it.drafter), it.helper().map(address), it.tokens));
        let key = (address(model), options.clone(), drafting);
        if let Some(pool) = pools.get(&key).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        let mut pool = Pool { workers: Vec::new(), context: options.context(model) };
        for _ in 0..self.workers {
            let (commands, inbox) = mpsc::channel();
            let mut engine = Engine::drafting(model, options.clone(), draft.clone())?;
            engine.pace(PACE);
            if options.memory.is_none() {
                engine.prefer_cap(engine.cap() / self.workers as u64);
            }
            let threads = options.threads.max(options.threads_batch).unwrap_or(1).min(self.cores.count);
            let models = [Some(model), draft.as_ref().and_then(Draft::helper)];
            let worker = Worker {
                engine,
                cores: if models.into_iter().flatten().all(Model::is_offloaded) { 0 } else { threads as u32 },
                idle: self.idle,
                last_needed: None,
                lines: BTreeMap::new(),
                sequences: 0,
                metrics: self.metrics.clone(),
            };
            let cores = self.cores.clone();
            let thread = super::job::thread("worker").spawn(move || worker.run(&inbox, &cores));
            let thread = thread.map_err(|error| llama::Error::Session(format!("cannot start a worker: {error}")))?;
            pool.workers.push((commands, Arc::default(), thread));
        }
        let pool = Arc::new(pool);
        pools.insert(key, Arc::downgrade(&pool));
        Ok(pool)
    }
}

impl Pool {
    /// Gives a job's tasks to the worker that has the fewest jobs.
    pub fn join(&self, job: u64, tasks: Vec<Task>, deliveries: Sender<Delivery>) -> Seat {
        let (commands, load, _) =
            self.workers.iter().min_by_key(|(_, load, _)| Arc::strong_count(load)).expect("a pool has a worker");
        let seat = Seat { job, commands: commands.clone(), backlog: Arc::default(), _load: load.clone() };
        let line = Line { deliveries: deliveries.clone(), backlog: seat.backlog.clone() };
        if commands.send(Command::Join { job, tasks, line }).is_err() {
            let _ = deliveries.send(Delivery::Failed("the worker has ended".into()));
        }
        seat
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for (commands, _, thread) in self.workers.drain(..) {
            let _ = commands.send(Command::Stop);
            let _ = thread.join();
        }
    }
}

impl Seat {
    /// The job has dealt with a delivery.
    pub fn acknowledge(&self, weight: usize) {
        if self.backlog.fetch_sub(weight, Ordering::SeqCst) >= BACKLOG {
            let _ = self.commands.send(Command::Wake);
        }
    }

    pub fn cancel(&self, task: TaskId) {
        let _ = self.commands.send(Command::Cancel(task));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Leave(self.job));
    }
}

struct Worker {
    engine: Engine,
    /// The cores that a step takes. None do when a GPU has every layer, so such workers never wait for each other.
    cores: u32,
    /// How long it keeps a session that no job has needed, and when one last did.
    idle: Duration,
    last_needed: Option<Instant>,
    lines: BTreeMap<u64, Line>,
    /// This worker's share of the metric.
    sequences: i64,
    metrics: Decoding,
}

impl Worker {
    fn run(mut self, inbox: &Receiver<Command>, cores: &Cores) {
        let Ok(waiter) = tokio::runtime::Builder::new_current_thread().build() else { return };
        loop {
            let behind = self.lines.iter().filter(|(_, line)| line.backlog.load(Ordering::SeqCst) >= BACKLOG);
            let has_work = self.engine.pause(behind.map(|(&job, _)| job));
            let sequences = self.engine.tasks() as i64;
            self.metrics.sequences.inc_by(sequences - std::mem::replace(&mut self.sequences, sequences));

            let command = if has_work { inbox.try_recv().ok() } else { Some(self.wait(inbox)) };
            let turn = || match command {
                Some(command) => self.obey(command),
                None => {
                    let _cores = waiter.block_on(cores.free.acquire_many(self.cores));
                    self.step().map(|()| true)
                }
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

    /// Returns whether to go on.
    fn obey(&mut self, command: Command) -> Result<bool, llama::Error> {
        match command {
            Command::Join { job, tasks, line } => {
                self.lines.insert(job, line);
                self.last_needed.get_or_insert_with(Instant::now);
                self.engine.submit(tasks)?;
            }
            Command::Cancel(task) => self.engine.cancel(task),
            Command::Leave(job) => {
                self.lines.remove(&job);
                self.engine.cancel_job(job);
            }
            Command::Wake => {}
            Command::Stop => return Ok(false),
        }
        Ok(true)
    }

    fn step(&mut self) -> Result<(), llama::Error> {
        let (before, mut by_job) = (self.engine.stats().tokens, BTreeMap::<_, Vec<_>>::new());
        self.engine.step()?.into_iter().for_each(|event| by_job.entry(event.task.job).or_default().push(event));
        if self.engine.needs_its_session() {
            self.last_needed = Some(Instant::now());
        }
        self.metrics.steps.inc();
        self.metrics.shared_steps.inc_by(u64::from(by_job.len() > 1));
        self.metrics.tokens.inc_by(self.engine.stats().tokens - before);
        for (job, events) in by_job {
            let Some(line) = self.lines.get(&job) else { continue };
            let weight = events.iter().map(Event::size).sum::<usize>().max(STEP);
            line.backlog.fetch_add(weight, Ordering::SeqCst);
            let _ = line.deliveries.send(Delivery::Events(events, weight));
        }
        Ok(())
    }

    /// After an error the cache cannot be trusted, so every job on it fails and the next starts afresh.
    fn fail(&mut self, message: &str) {
        tracing::error!("a worker failed: {message}");
        self.engine.clear();
        for line in std::mem::take(&mut self.lines).into_values() {
            let _ = line.deliveries.send(Delivery::Failed(message.to_owned()));
        }
    }
}
