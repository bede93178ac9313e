//! A plan at work: turns rows into tasks, and the engine's events into ordered output.
//!
//! A job never touches a session. Everything that can be slow or can fail for reasons of its
//! own (templates, selectors, sinks) runs here, so it can be kept off the decoding thread.

mod answer;
mod assemble;
mod choose;
mod flight;
mod outlet;
mod resume;
mod sieve;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use outlet::Totals;
pub(crate) use sieve::Sieve;
pub use store::Spill;

use self::choose::Chooser;
use self::flight::{Flight, Shared};
use self::outlet::Outlet;
use self::store::Store;
use super::{
    CapturePlan, Engine, Event, Fault, OnError, Pick, Plan, Selector, Sink, Step, StopCondition, Task, TaskId, Tokens,
    stops,
};
use crate::llama::{self, Model};
use crate::prompt::{Builder, Prompt, Record};

/// A window ends at each multiple of this many prompts, which a shard can find without tokenising, and
/// at this many tokens. Only prompts of one window share prefixes.
pub(crate) const WINDOW_PROMPTS: usize = 2048;
const WINDOW_TOKENS: usize = 1 << 17;
/// The tokens that a row of media counts for, since it is held as a whole vector and slow to make.
const MEDIA_WEIGHT: usize = 32;

/// Why a job ended early.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum JobError {
    #[error("prompt {number}{}: {message}", if origin.is_empty() { String::new() } else { format!(" ({origin})") })]
    Prompt { number: u64, origin: String, message: String },
    #[error("{0}")]
    Part(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Engine(#[from] llama::Error),
}

/// What a job works with beyond its plan.
#[derive(Default)]
pub struct Hooks {
    /// Each joins the selectors of the plan's capture with that index.
    pub selectors: Vec<(usize, Box<dyn Selector>)>,
    /// Each joins the selectors of the plan's steering with that index. None may read frames.
    pub steering_selectors: Vec<(usize, Box<dyn Selector>)>,
    /// Asked about each generated token, beside the plan's own stop strings and tool markers.
    pub stops: Vec<Box<dyn StopCondition>>,
    /// Keep each step of generation for [`Job::take_steps`].
    pub keep_steps: bool,
    /// They get the output, in this order.
    pub sinks: Vec<Box<dyn Sink>>,
    /// Takes frames that wait for their turn beyond 64 MiB. Without it they stay in memory.
    pub spill: Option<Box<dyn Spill>>,
}

/// One plan applied to one series of rows.
pub struct Job {
    id: u64,
    builder: Builder,
    shared: Shared,
    outlet: Outlet,
    steps: Option<Vec<Step>>,
    /// By number. The first is the next to go to the sinks.
    flights: BTreeMap<u64, Flight>,
    /// Finished by an earlier job, and not added to this one yet.
    restored: BTreeMap<u64, Flight>,
    finished: u64,
}

impl Job {
    /// A job for engines of this model whose sequences hold `context` tokens.
    pub fn new(plan: Arc<Plan>, model: &Model, context: usize, parts: Hooks) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let has_role = |picks: &[Pick]| picks.iter().any(|pick| matches!(pick, Pick::Role(_)));
        let selects_roles = plan.steer.iter().any(|steering| has_role(&steering.picks))
            || plan.captures.iter().any(|it| matches!(&it.tokens, Tokens::Selected { picks, .. } if has_role(picks)));
        let steering = parts.steering_selectors.into_iter().map(|(index, it)| (plan.captures.len() + index, it));
        let stops = plan.generate.iter().flat_map(|settings| stops::built_in(settings)).chain(parts.stops).collect();
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            builder: plan.prompts.builder(model, plan.prompt_limit(context), selects_roles),
            outlet: Outlet::new(parts.sinks, plan.captures.len()),
            steps: parts.keep_steps.then(Vec::new),
            flights: BTreeMap::new(),
            restored: BTreeMap::new(),
            finished: 0,
            shared: Shared {
                chooser: Chooser::new(&plan, parts.selectors.into_iter().chain(steering)),
                plan,
                model: model.clone(),
                stops,
                store: Store::new(parts.spill),
            },
        }
    }

    /// The number that its tasks' ids carry.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Runs rows, numbered in ascending order, on an engine that has nothing else to do.
    ///
    /// Each window starts from an empty engine, so its bytes depend on nothing outside it.
    pub fn run(&mut self, engine: &mut Engine, records: impl IntoIterator<Item = Record>) -> Result<(), JobError> {
        self.run_watched(engine, records.into_iter().map(Ok), |_, _| Ok(()))
    }

    /// Like [`run`](Self::run), with rows that can fail and a look at the job after each step. At the end
    /// of a window the job [`is_done`](Self::is_done).
    #[doc(hidden)]
    pub fn run_watched<E: From<JobError>>(
        &mut self,
        engine: &mut Engine,
        records: impl IntoIterator<Item = Result<Record, E>>,
        mut after_step: impl FnMut(&mut Self, &Engine) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut records = records.into_iter().peekable();
        while records.peek().is_some() {
            let (mut tasks, mut tokens) = (Vec::new(), 0);
            for record in records.by_ref().take(WINDOW_PROMPTS) {
                let record = record?;
                let task = self.add(&record)?;
                tokens += task.as_ref().map_or(0, |task| task.prompt_tokens() + MEDIA_WEIGHT * task.media_tokens());
                tasks.extend(task);
                if tokens >= WINDOW_TOKENS || record.number % WINDOW_PROMPTS as u64 == WINDOW_PROMPTS as u64 - 1 {
                    break;
                }
            }
            engine.clear();
            engine.submit(tasks).map_err(JobError::from)?;
            while !engine.is_idle() {
                self.step(engine)?;
                after_step(self, engine)?;
            }
        }
        Ok(())
    }

    /// Makes one step of an engine whose tasks are all this job's.
    pub fn step(&mut self, engine: &mut Engine) -> Result<(), JobError> {
        for event in engine.step()? {
            let task = event.task;
            if !self.handle(event)? {
                engine.cancel(task);
            }
        }
        Ok(())
    }

    /// Makes the task for a row, whose number must be above all earlier ones. There is none if
    /// the prompt failed and the plan skips errors.
    pub fn add(&mut self, record: &Record) -> Result<Option<Task>, JobError> {
        if let Some(flight) = self.restored.remove(&record.number) {
            self.flights.insert(record.number, flight);
            return self.settle(record.number, Ok(None)).map(Option::flatten);
        }
        let Shared { plan, model, chooser, .. } = &mut self.shared;
        let (prompt, choice) = match self.builder.build(record).map(Arc::new) {
            Ok(prompt) => {
                let choice = chooser.choose(plan, model, &prompt);
                (prompt, choice)
            }
            Err(error) => (Arc::new(Prompt { record: record.clone(), ..Prompt::default() }), Err(error.into())),
        };
        let mut flight = Flight::new(plan, prompt);
        let task = choice.map(|choice| {
            (flight.assemblers, flight.sieves) = (choice.assemblers, choice.sieves);
            Task {
                id: TaskId { job: self.id, prompt: record.number },
                tokens: flight.prompt.tokens.clone(),
                media: flight.prompt.media.clone(),
                readers: chooser.readers.clone(),
                reads: choice.reads,
                generated_reads: choice.generated_reads,
                steered: choice.steered,
                generate: plan.generate.clone(),
            }
        });
        self.flights.insert(record.number, flight);
        self.settle(record.number, task)
    }

    /// Takes an event of one of this job's tasks. Returns whether the task should go on; if not,
    /// cancel it. Events that were already under way are ignored.
    pub fn handle(&mut self, event: Event) -> Result<bool, JobError> {
        let number = event.task.prompt;
        let Some(flight) = self.flights.get_mut(&number).filter(|flight| !flight.is_over) else { return Ok(false) };
        let result = flight.handle(event.kind, &mut self.shared);
        if let (Some(Some(step)), Some(steps)) = (self.settle(number, result)?, &mut self.steps) {
            steps.push(step);
        }
        Ok(self.flights.get(&number).is_some_and(|flight| !flight.is_over))
    }

    /// The steps of generation since the last call, if [`Hooks::keep_steps`] was set.
    pub fn take_steps(&mut self) -> Vec<Step> {
        self.steps.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// How many prompts are over, including those that wait for their turn.
    pub(crate) fn finished(&self) -> u64 {
        self.finished
    }

    /// Whether every prompt that was added has gone to the sinks.
    pub(crate) fn is_done(&self) -> bool {
        self.flights.is_empty()
    }

    /// The prompt of one of this job's tasks, and the positions that each capture reads and then that each steering changes.
    pub(crate) fn selection(&self, task: &Task) -> Option<(Arc<Prompt>, Vec<Vec<usize>>)> {
        let mut positions = vec![Vec::new(); self.shared.plan.captures.len()];
        task.reads
            .iter()
            .for_each(|&(position, reader)| positions[self.shared.chooser.targets[reader].0].push(position));
        let steered = |steering| task.steered.iter().find_map(|it| it.by(steering)).unwrap_or_default().to_vec();
        positions.extend(self.shared.plan.steer.iter().map(steered));
        Some((self.flights.get(&task.id.prompt)?.prompt.clone(), positions))
    }

    /// After [`add`](Self::add) has failed, the index of the capture whose selectors were the cause, if any.
    pub(crate) fn take_failed_capture(&mut self) -> Option<usize> {
        self.shared.chooser.failed_capture.take()
    }

    /// For each capture, how many frames one of this job's tasks gives if it generates `generated`
    /// tokens. `None` where a selector decides by the values.
    pub(crate) fn forecast(&self, task: &Task, generated: usize) -> Vec<Option<usize>> {
        let Chooser { selectors, targets, .. } = &self.shared.chooser;
        let frames = |(index, capture): (usize, &CapturePlan)| match capture.tokens {
            Tokens::Selected { pool: None, .. } if selectors[index].iter().any(|it| it.reads_frames()) => None,
            Tokens::Selected { pool: None, .. } => {
                let is_ours = |reader: &usize| targets[*reader].0 == index;
                let prompt = task.reads.iter().filter(|(_, reader)| is_ours(reader)).count();
                Some(prompt.saturating_add(if task.generated_reads.iter().any(is_ours) { generated } else { 0 }))
            }
            _ => Some(1),
        };
        self.shared.plan.captures.iter().enumerate().map(frames).collect()
    }

    /// What the sinks have been given so far.
    pub fn totals(&self) -> &Totals {
        &self.outlet.totals
    }

    /// Closes every sink, and returns the first error.
    ///
    /// If the job has failed, finished prompts may be waiting behind unfinished ones. They go to the
    /// sinks first, with the unfinished ones before them recorded as failed.
    pub fn close(&mut self) -> Result<(), JobError> {
        let is_whole = |flight: &Flight| flight.is_over && flight.outcome.error.is_none();
        let mut flights: Vec<_> = std::mem::take(&mut self.flights).into_values().collect();
        let mut result = flights.iter_mut().try_for_each(|flight| flight.farewell(&mut self.shared));
        flights.truncate(flights.iter().rposition(is_whole).map_or(0, |last| last + 1));
        for mut flight in flights {
            if !flight.is_over {
                result = result
                    .and(flight.fail(&mut self.shared.store, "the run stopped before this prompt was finished".into()));
            }
            result = result.and(self.outlet.emit(flight, &mut self.shared));
        }
        Ok(result.and(self.outlet.close())?)
    }

    /// Applies `on_error` to what just happened to a prompt, and emits those whose turn has come.
    fn settle<T>(&mut self, number: u64, result: Result<T, Fault>) -> Result<Option<T>, JobError> {
        let Some(flight) = self.flights.get_mut(&number) else { return Ok(None) };
        let value = match result {
            Ok(value) => Some(value),
            Err(Fault::Prompt(message)) => {
                flight.fail(&mut self.shared.store, message.clone())?;
                if self.shared.plan.on_error == OnError::Fail {
                    return Err(JobError::Prompt { number, origin: flight.prompt.record.origin.clone(), message });
                }
                None
            }
            Err(fault) => return Err(fault.into()),
        };
        if flight.is_over {
            self.finished += 1;
            flight.farewell(&mut self.shared)?;
        }
        while let Some(first) = self.flights.first_entry().filter(|first| first.get().is_over) {
            self.outlet.emit(first.remove(), &mut self.shared)?;
        }
        Ok(value)
    }
}

impl From<Fault> for JobError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Prompt(message) => Self::Part(message.into()),
            Fault::Part(error) => Self::Part(error),
        }
    }
}
