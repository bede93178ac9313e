//! The engine loop: schedule a batch, decode it, and route its rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::router::Router;
use super::scheduler::{Edit, Scheduler, Sequence, Span, Step};
use super::site::Depth;
use super::sizing::{Demand, Size};
use super::task::EventKind;
use super::{EngineOptions, Event, Task, TaskId};
use crate::llama::{Error, Keep, Memory, Model, Row, Session};

/// Which shortcuts an engine has taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FastPaths {
    /// A pass stopped at the deepest captured layer.
    pub early_exit: bool,
    /// Several prompts shared a step.
    pub packing: bool,
    /// A prefix that prompts have in common was computed once.
    pub prefix_tree: bool,
}

/// What an engine has done so far.
#[derive(Debug, Clone, Default)]
pub struct Stats {
    /// The shortcuts taken.
    pub fast_paths: FastPaths,
    /// Steps decoded.
    pub steps: u64,
    /// Tokens decoded. A shared one counts once.
    pub tokens: u64,
    /// The settings of the latest session.
    pub session: Option<EngineOptions>,
}

/// Decodes the tasks of any number of [`Job`](super::Job)s on one session, which it sizes to the work.
///
/// Tasks can be submitted and cancelled between any two steps. What a step decodes depends on
/// those calls and on the settings, never on timing.
pub struct Engine {
    model: Model,
    options: EngineOptions,
    memory: Memory,
    session: Option<(Session, Size)>,
    scheduler: Scheduler,
    tasks: BTreeMap<TaskId, Task>,
    stats: Stats,
}

/// A reader's rows at a position, and where the router will have put them.
struct Wanted {
    position: usize,
    reader: usize,
    reading: usize,
}

impl Engine {
    /// Checks the settings. The session is created when there is work.
    pub fn new(model: &Model, options: EngineOptions) -> Result<Self, Error> {
        options.check(model)?;
        let memory = model.graph()?.memory();
        let scheduler = Scheduler::new(options.limits(memory, Size { cache: 0, sequences: 0 }));
        Ok(Self {
            model: model.clone(),
            options,
            memory,
            session: None,
            scheduler,
            tasks: BTreeMap::new(),
            stats: Stats::default(),
        })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.options.context(&self.model)
    }

    /// What it has done so far.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Whether no task is left.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Adds tasks. Those of one call are sorted together to find their common prefixes.
    pub fn submit(&mut self, tasks: Vec<Task>) -> Result<(), Error> {
        if let Some(task) = tasks.iter().find(|task| task.tokens.len() > self.context()) {
            return Err(Error::ContextFull { tokens: task.tokens.len(), context: self.context() });
        }
        let demands = self.tasks.values().chain(&tasks).map(|task| Demand { tokens: task.tokens.len() });
        let can_exit = self.fit(self.options.size(self.memory, demands))?.can_exit_early();
        let sequences = tasks.iter().map(|task| self.sequence(task, can_exit)).collect();
        self.scheduler.submit(sequences);
        self.tasks.extend(tasks.into_iter().map(|task| (task.id, task)));
        Ok(())
    }

    /// Drops a task, if it is still there, and frees its sequence.
    pub fn cancel(&mut self, task: TaskId) {
        self.tasks.remove(&task);
        self.scheduler.finish(task);
    }

    /// Drops every task and the session, so that what follows is computed as by a new engine.
    pub fn clear(&mut self) {
        self.tasks.clear();
        self.session = None;
        self.scheduler = Scheduler::new(self.options.limits(self.memory, Size { cache: 0, sequences: 0 }));
    }

    /// Decodes one batch. After an error every task is gone, as after [`clear`](Self::clear).
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        let Some(mut step) = self.scheduler.step() else { return Ok(Vec::new()) };
        let mut router = Router::default();
        let wanted: Vec<_> = step.spans.iter().map(|span| self.route(span, &mut step.rows, &mut router)).collect();
        let readings = self.decode(&step, router).inspect_err(|_| self.clear())?;
        let mut events = Vec::new();
        for (span, wanted) in step.spans.iter().zip(wanted) {
            self.advance(span, &wanted, &readings, &mut events);
        }
        Ok(events)
    }

    /// A session at least this large. Growing one recomputes what it had cached.
    fn fit(&mut self, wanted: Size) -> Result<&Session, Error> {
        let held = self.session.as_ref().map_or(wanted, |(_, size)| *size);
        let size = Size { cache: wanted.cache.max(held.cache), sequences: wanted.sequences.max(held.sequences) };
        // The old session goes first, so that the two never take memory together.
        let session = match self.session.take().filter(|_| size == held) {
            Some((session, _)) => session,
            None => {
                let session = Session::new(&self.model, &self.options.session(&self.model, size));
                let session = session.inspect_err(|_| self.clear())?;
                self.scheduler.restart(self.options.limits(self.memory, size));
                self.stats.session = Some(self.options.resolved(&session));
                session
            }
        };
        Ok(&self.session.insert((session, size)).0)
    }

    /// What must be decoded for a task: on the fast path, nothing after or above its last row.
    fn sequence(&self, task: &Task, can_exit: bool) -> Sequence {
        let depths = task.reads.iter().flat_map(|&(_, reader)| task.readers[reader].iter().map(|site| site.depth));
        let depth = depths.max().filter(|_| can_exit && self.options.is_fast()).unwrap_or(Depth::FULL);
        let tokens = task.tokens[..self.length(task)].to_vec();
        let wanted_from = task.reads.first().map_or(tokens.len() - 1, |&(position, _)| position);
        Sequence { id: task.id, tokens, wanted_from, depth, grows: false }
    }

    /// How many of a prompt's tokens are decoded.
    fn length(&self, task: &Task) -> usize {
        match self.options.is_fast() && self.memory != Memory::Bidirectional {
            true => task.reads.last().map_or(1, |&(position, _)| position + 1),
            false => task.tokens.len(),
        }
    }

    /// Tells the router what a task wants of its span, and keeps those rows through the last layer if need be.
    fn route(&self, span: &Span, rows: &mut [Row], router: &mut Router) -> Vec<Wanted> {
        let task = &self.tasks[&span.id];
        let end = span.start + span.rows.len();
        let mut keep = |position: usize, keep: Keep| {
            let row = &mut rows[span.rows[position - span.start]];
            row.keep = row.keep.max(keep);
        };
        if !self.options.is_fast() && end == task.tokens.len() {
            keep(end - 1, Keep::State);
        }
        let reads = &task.reads[task.reads.partition_point(|&(position, _)| position < span.start)..];
        let want = |&(position, reader): &(usize, usize)| {
            if task.readers[reader].iter().any(|site| site.layout.kept_only) {
                keep(position, Keep::State);
            }
            Wanted { position, reader, reading: router.want(&task.readers[reader], span.rows[position - span.start]) }
        };
        reads.iter().take_while(|&&(position, _)| position < end).map(want).collect()
    }

    fn decode(&mut self, step: &Step, mut router: Router) -> Result<Vec<Arc<[f32]>>, Error> {
        let Some((session, _)) = &mut self.session else { return Err(Error::Decode("there is no session".into())) };
        for edit in &step.edits {
            match *edit {
                Edit::Truncate { slot, length } => session.truncate(slot, length)?,
                Edit::Fork { from, to, length } => session.fork(from, to, length)?,
            }
        }
        let exit = self.model.graph()?.nodes().get(step.depth.0);
        exit.inspect(|node| router.exit_at(&node.address));
        session.arm(&mut router).decode_rows(&step.rows)?;

        self.stats.steps += 1;
        self.stats.tokens += step.rows.len() as u64;
        let paths = &mut self.stats.fast_paths;
        paths.early_exit |= exit.is_some();
        paths.packing |= step.rows.iter().any(|row| row.sequences != step.rows[0].sequences[..1]);
        paths.prefix_tree |= step.rows.iter().any(|row| row.sequences.len() > 1)
            || step.edits.iter().any(|edit| !matches!(edit, Edit::Truncate { length: 0, .. }));
        router.finish().map_err(Error::Tap)
    }

    /// Reports what a step computed for a task, and ends the task if that was all.
    fn advance(&mut self, span: &Span, wanted: &[Wanted], readings: &[Arc<[f32]>], events: &mut Vec<Event>) {
        let mut report = |kind| events.push(Event { task: span.id, kind });
        for &Wanted { position, reader, reading } in wanted {
            report(EventKind::Read { reader, position, values: readings[reading].clone() });
        }
        if span.start + span.rows.len() == self.length(&self.tasks[&span.id]) {
            report(EventKind::Done);
            self.cancel(span.id);
        }
    }
}
