//! Pools of workers. Jobs whose model and session settings are equal use the same pool.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::Cores;
use super::worker::{Command, Delivery, Scheduling, Worker, WorkerMetrics, large_stack_thread};
use crate::engine::{Engine, EngineOptions, Task, TaskId};
use crate::llama::{self, Draft, Drafter, Memory, Model};

/// A host's default for `session.sequences`. Slots cost little, and with this many a full queue of chats runs at once.
const SHARED_SEQUENCES: usize = 64;
/// How long a step of one job's prompts should hold up another job's streams.
const PACE: Duration = Duration::from_millis(150);

/// The model, the settings, and the draft's kind, model and length. A model is known by its address, so that the key
/// does not keep it loaded. A pool holds its models, so no other model can have that address while the pool lives.
type Key = (usize, EngineOptions, Option<(Discriminant<Drafter>, Option<usize>, usize)>);

/// Creates pools, and finds those that are still in use.
pub struct WorkerPools {
    pools: Mutex<HashMap<Key, Weak<WorkerPool>>>,
    /// The number of workers in a pool, if the pools serve a host. A runner's own pool has one.
    shared_workers: Option<usize>,
    /// How long a worker keeps a session that no job needs.
    idle: Duration,
    /// Whether workers keep finished chats in their caches.
    keeps_history: bool,
    cores: Cores,
    metrics: WorkerMetrics,
}

/// The workers of one model with one set of session settings. They end when the pool is dropped.
pub struct WorkerPool {
    workers: Vec<WorkerHandle>,
}

struct WorkerHandle {
    commands: Sender<Command>,
    /// Its strong count tracks the number of the worker's jobs.
    jobs: Arc<()>,
    /// Its engine's flag.
    abort: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// A job's tasks on a worker. Dropping it cancels those that are left.
pub struct Submission {
    pub deliveries: Receiver<Result<Delivery, String>>,
    job: u64,
    /// Set this once all of the tasks have succeeded.
    pub is_clean: bool,
    commands: Sender<Command>,
    abort: Arc<AtomicBool>,
    _counted: Arc<()>,
}

impl Default for WorkerPools {
    fn default() -> Self {
        Self::on(Cores::default())
    }
}

impl WorkerPools {
    /// Creates the pools of one runner. Their workers take turns with all others that have these cores.
    pub fn on(cores: Cores) -> Self {
        let (pools, metrics) = Default::default();
        Self { pools, shared_workers: None, idle: Duration::MAX, keeps_history: false, cores, metrics }
    }

    /// Creates the pools of a host, where many jobs decode at once.
    pub fn shared(workers: usize, idle: Duration, keeps_history: bool, metrics: WorkerMetrics) -> Self {
        Self { shared_workers: Some(workers), idle, keeps_history, metrics, ..Self::default() }
    }

    pub(super) fn get(
        &self,
        model: &Model,
        options: &EngineOptions,
        draft: &Option<Draft>,
    ) -> Result<Arc<WorkerPool>, llama::Error> {
        let mut options = options.clone();
        if let Some(workers) = self.shared_workers {
            options.threads.get_or_insert((llama::default_threads() / workers).max(1));
            if matches!(model.graph()?.memory(), Memory::Plain | Memory::Sliding) {
                options.sequences.get_or_insert(SHARED_SEQUENCES);
            }
        }
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        pools.retain(|_, pool| pool.strong_count() > 0);
        let address = |model: &Model| model.as_raw().addr();
        let drafting = draft.as_ref().map(|it| (discriminant(&it.drafter), it.helper().map(address), it.tokens));
        let key = (address(model), options.clone(), drafting);
        if let Some(pool) = pools.get(&key).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        let pool = Arc::new(self.start(model, &options, draft)?);
        pools.insert(key, Arc::downgrade(&pool));
        Ok(pool)
    }

    fn start(&self, model: &Model, options: &EngineOptions, draft: &Option<Draft>) -> Result<WorkerPool, llama::Error> {
        let count = self.shared_workers.unwrap_or(1);
        let threads = options.threads.unwrap_or_else(llama::default_threads).max(options.threads_batch.unwrap_or(0));
        let models = [Some(model), draft.as_ref().and_then(Draft::helper)];
        // Workers whose GPU has every layer take no cores, so they never wait for each other.
        let threads = if models.into_iter().flatten().all(Model::is_offloaded) { 0 } else { threads };
        let mut pool = WorkerPool { workers: Vec::new() };
        for _ in 0..count {
            let mut engine = Engine::drafting(model, options.clone(), draft.clone())?;
            engine.pace(PACE);
            if self.keeps_history {
                engine.keep_history();
            }
            if options.memory.is_none() {
                engine.prefer_cap(engine.cap() / count as u64);
            }
            let (abort, cores) = (engine.abort.clone(), self.cores.clone());
            let worker = Worker::new(engine, self.idle, self.metrics.clone());
            let (commands, inbox) = mpsc::channel();
            let thread = large_stack_thread("worker").spawn(move || worker.run(&inbox, cores, threads));
            let thread = thread.map_err(|error| llama::Error::Session(format!("cannot start a worker: {error}")))?;
            pool.workers.push(WorkerHandle { commands, jobs: Arc::default(), abort, thread });
        }
        Ok(pool)
    }
}

impl WorkerPool {
    /// Gives a job's tasks to the worker that has the fewest jobs.
    pub fn submit(&self, job: u64, tasks: Vec<Task>, scheduling: Scheduling) -> Submission {
        let WorkerHandle { commands, jobs, abort, .. } =
            self.workers.iter().min_by_key(|worker| Arc::strong_count(&worker.jobs)).expect("a pool has a worker");
        let (sender, deliveries) = mpsc::channel();
        // If the worker has ended, the job finds its channel closed.
        let _ = commands.send(Command::Submit { job, tasks, scheduling, deliveries: sender });
        let (commands, abort) = (commands.clone(), abort.clone());
        Submission { deliveries, job, is_clean: false, commands, abort, _counted: jobs.clone() }
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        for WorkerHandle { commands, thread, .. } in self.workers.drain(..) {
            let _ = commands.send(Command::Stop);
            let _ = thread.join();
        }
    }
}

impl Submission {
    /// Tells the worker that the job has handled a delivery, and which of its tasks should not go on.
    pub fn acknowledge(&self, weight: usize, ended: Vec<TaskId>) {
        let _ = self.commands.send(Command::Acknowledge { job: self.job, weight, ended });
    }

    /// Makes the step under way fail, for every job of the worker.
    pub fn abort(&self) {
        self.abort.store(true, Ordering::Relaxed);
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Leave { job: self.job, is_clean: self.is_clean });
    }
}
