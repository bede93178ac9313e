//! A plan at work: turns rows into tasks, and the engine's events into ordered output.
//!
//! A job never touches a session. Everything that can be slow or can fail for reasons of its
//! own (templates, selectors, sinks) runs here, so it can be kept off the decoding thread.

mod answer;
mod assemble;
mod choose;
mod flight;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use store::Spill;

use self::choose::Chooser;
use self::flight::{Flight, Shared, spill_fault};
use self::store::Store;
use super::{
    Engine, Event, Fault, Frame, OnError, Pick, Plan, Sink, Step, StopCondition, Task, TaskId, Tokens, Usage, stops,
};
use crate::llama::{self, Model};
use crate::prompt::{Builder, Prompt, Record};

/// A window ends at this many prompts or tokens. Only prompts of one window share prefixes.
const WINDOW_PROMPTS: usize = 2048;
const WINDOW_TOKENS: usize = 1 << 17;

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
pub struct Parts {
    /// Asked about each generated token, beside the plan's own stop strings and tool markers.
    pub stops: Vec<Box<dyn StopCondition>>,
    /// Keep each step of generation for [`Job::take_steps`].
    pub keep_steps: bool,
    /// They get the output, in this order.
    pub sinks: Vec<Box<dyn Sink>>,
    /// Takes frames that wait for their turn beyond 64 MiB. Without it they stay in memory.
    pub spill: Option<Box<dyn Spill>>,
}

/// What a job has handed to its sinks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Totals {
    /// Prompts, failed ones included.
    pub prompts: u64,
    /// Failed prompts.
    pub failed: u64,
    /// Tokens.
    pub usage: Usage,
    /// The times to each prompt's first token, added up.
    pub first_tokens: std::time::Duration,
    /// Frames, for each capture.
    pub frames: Vec<u64>,
}

/// One plan applied to one series of rows.
pub struct Job {
    id: u64,
    builder: Builder,
    shared: Shared,
    sinks: Vec<Box<dyn Sink>>,
    steps: Option<Vec<Step>>,
    /// By number. The first is the next to go to the sinks.
    flights: BTreeMap<u64, Flight>,
    finished: u64,
    totals: Totals,
}

impl Job {
    /// A job for engines of this model whose sequences hold `context` tokens.
    pub fn new(plan: Arc<Plan>, model: &Model, context: usize, parts: Parts) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let selects_roles = plan.captures.iter().any(|capture| {
            matches!(&capture.tokens, Tokens::Selected { picks, .. } if picks.iter().any(|pick| matches!(pick, Pick::Role(_))))
        });
        let stops = plan.generate.iter().flat_map(|settings| stops::built_in(settings)).chain(parts.stops).collect();
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            builder: plan.prompts.builder(model, context, selects_roles),
            sinks: parts.sinks,
            steps: parts.keep_steps.then(Vec::new),
            flights: BTreeMap::new(),
            finished: 0,
            totals: Totals { frames: vec![0; plan.captures.len()], ..Totals::default() },
            shared: Shared {
                chooser: Chooser::new(&plan),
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
    /// `after_step` can look at the job after each step.
    ///
    /// Each window starts from an empty engine, so its bytes depend on nothing outside it.
    pub fn run<E: From<JobError>>(
        &mut self,
        engine: &mut Engine,
        records: impl IntoIterator<Item = Result<Record, E>>,
        mut after_step: impl FnMut(&mut Self),
    ) -> Result<(), E> {
        let mut records = records.into_iter().peekable();
        while records.peek().is_some() {
            let (mut tasks, mut tokens) = (Vec::new(), 0);
            for record in records.by_ref().take(WINDOW_PROMPTS) {
                let task = self.add(&record?)?;
                tokens += task.as_ref().map_or(0, Task::prompt_tokens);
                tasks.extend(task);
                if tokens >= WINDOW_TOKENS {
                    break;
                }
            }
            engine.clear();
            engine.submit(tasks).map_err(JobError::from)?;
            while !engine.is_idle() {
                self.step(engine)?;
                after_step(self);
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
        let Shared { plan, model, chooser, .. } = &mut self.shared;
        let (prompt, choice) = match self.builder.build(record) {
            Ok(prompt) => {
                let choice = chooser.choose(plan, model, &prompt);
                (prompt, choice)
            }
            Err(error) => (Prompt { record: record.clone(), ..Prompt::default() }, Err(error.into())),
        };
        let mut flight = Flight::new(plan, prompt);
        let task = choice.map(|choice| {
            flight.assemblers = choice.assemblers;
            Task {
                id: TaskId { job: self.id, prompt: record.number },
                tokens: flight.prompt.tokens.clone(),
                readers: chooser.readers.clone(),
                reads: choice.reads,
                generated_reads: choice.generated_reads,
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

    /// The steps of generation since the last call, if [`Parts::keep_steps`] was set.
    pub fn take_steps(&mut self) -> Vec<Step> {
        self.steps.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// How many prompts are over, including those that wait for their turn.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// What the sinks have been given so far.
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    /// Closes every sink, and returns the first error. Prompts still in flight are dropped.
    pub fn close(&mut self) -> Result<(), JobError> {
        let results: Vec<_> = self.sinks.drain(..).map(|mut sink| sink.close()).collect();
        results.into_iter().try_for_each(|result| result.map_err(broken))
    }

    /// Applies `on_error` to what just happened to a prompt, and emits those whose turn has come.
    fn settle<T>(&mut self, number: u64, result: Result<T, Fault>) -> Result<Option<T>, JobError> {
        let Some(flight) = self.flights.get_mut(&number) else { return Ok(None) };
        let value = match (result, self.shared.plan.on_error) {
            (Ok(value), _) => Some(value),
            (Err(Fault::Prompt(message)), OnError::Skip) => {
                flight.fail(&mut self.shared.store, message).map(|()| None).map_err(broken)?
            }
            (Err(Fault::Prompt(message)), OnError::Fail) => {
                return Err(JobError::Prompt { number, origin: flight.prompt.record.origin.clone(), message });
            }
            (Err(fault), _) => return Err(broken(fault)),
        };
        self.finished += u64::from(flight.is_over);
        while let Some(first) = self.flights.first_entry().filter(|first| first.get().is_over) {
            let flight = first.remove();
            self.emit(flight).map_err(broken)?;
        }
        Ok(value)
    }

    fn emit(&mut self, Flight { prompt, mut outcome, frames, .. }: Flight) -> Result<(), Fault> {
        let counts: Vec<_> = frames.iter().map(|frames| frames.len() as u64).collect();
        for (capture, frames) in frames.into_iter().enumerate() {
            outcome.frames.insert(
                self.shared.plan.captures[capture].name.clone(),
                (self.totals.frames[capture], counts[capture]),
            );
            for (origin, held) in frames {
                let frame = Frame { capture, origin, values: self.shared.store.take(held).map_err(spill_fault)? };
                self.each_sink(|sink| sink.frame(&prompt, &frame))?;
            }
        }
        self.each_sink(|sink| sink.finish_prompt(&prompt, &mut outcome))?;

        let Totals { prompts, failed, usage, first_tokens, frames } = &mut self.totals;
        *first_tokens += outcome.latency.first_token;
        *prompts += 1;
        *failed += u64::from(outcome.error.is_some());
        usage.prompt += outcome.usage.prompt;
        usage.generated += outcome.usage.generated;
        usage.thinking += outcome.usage.thinking;
        frames.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        Ok(())
    }

    fn each_sink(&mut self, mut call: impl FnMut(&mut dyn Sink) -> Result<(), Fault>) -> Result<(), Fault> {
        self.sinks.iter_mut().try_for_each(|sink| call(sink.as_mut()))
    }
}

fn broken(fault: Fault) -> JobError {
    match fault {
        Fault::Prompt(message) => JobError::Part(message.into()),
        Fault::Part(error) => JobError::Part(error),
    }
}
