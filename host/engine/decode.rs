//! The engine loop: schedule a batch, decode it, route its rows, and choose next tokens.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::pace::Pace;
use super::resize::Sizes;
use super::router::Router;
use super::running::{Computed, Running, Shortcuts, Then};
use super::scheduler::{Edit, Scheduler, Step};
use super::site::Depth;
use super::sizing::{CACHE_STEP, Size, Sizer};
use super::{EngineOptions, Event, MemoryUse, Plan, Task, TaskId};
use crate::llama::{Draft, Error, Keep, MEDIA_TOKEN, Memory, Model, Session};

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

impl FastPaths {
    /// Those that either has.
    pub fn or(self, other: Self) -> Self {
        Self {
            early_exit: self.early_exit || other.early_exit,
            packing: self.packing || other.packing,
            prefix_tree: self.prefix_tree || other.prefix_tree,
        }
    }
}

impl std::fmt::Display for FastPaths {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let all = [(self.early_exit, "early exit"), (self.packing, "packing"), (self.prefix_tree, "prefix tree")];
        let used = Vec::from_iter(all.into_iter().filter_map(|(used, name)| used.then_some(name)));
        f.write_str(&if used.is_empty() { "no shortcut".to_owned() } else { used.join(", ") })
    }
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
    /// The memory of the largest session.
    pub memory: MemoryUse,
}

/// What an engine would do with some prompts.
#[derive(Debug, Clone)]
pub(crate) struct SessionEstimate {
    /// The shortcuts that it can take, given enough prompts with something in common.
    pub fast_paths: FastPaths,
    /// The settings of its session.
    pub session: EngineOptions,
    /// The bytes planned for that session.
    pub planned: u64,
}

/// Decodes the tasks of any number of [`Job`](super::Job)s on one session, which it sizes to the work
/// and to the memory. A task that the memory cannot hold fails alone.
///
/// Tasks can be submitted and cancelled between any two steps. What a step decodes depends on
/// those calls and on the settings, never on timing.
pub struct Engine {
    pub(super) sizer: Sizer,
    pub(super) session: Option<(Session, Sizes)>,
    /// What a session would take that had all the room which the latest work could use.
    pub(super) needed_bytes: u64,
    pub(super) scheduler: Scheduler,
    pub(super) tasks: BTreeMap<TaskId, Running>,
    /// The last events of tasks that did not fit, for the next step to return.
    pub(super) failures: Vec<Event>,
    pub(super) stats: Stats,
    pace: Pace,
}

impl Engine {
    /// Checks the settings. The session is created when there is work.
    pub fn new(model: &Model, options: EngineOptions) -> Result<Self, Error> {
        Self::drafting(model, options, None)
    }

    /// Like [`new`](Self::new), for an engine that generates with drafts. They change its speed, and its
    /// output only by rounding. The plain path does without them.
    pub fn drafting(model: &Model, options: EngineOptions, draft: Option<Draft>) -> Result<Self, Error> {
        let sizer = Sizer::new(model, options, draft)?;
        Ok(Self {
            scheduler: Scheduler::new(sizer.limits(Size::default())),
            sizer,
            session: None,
            needed_bytes: 0,
            tasks: BTreeMap::new(),
            failures: Vec::new(),
            stats: Stats::default(),
            pace: Pace::default(),
        })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.sizer.model
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.sizer.context()
    }

    /// Why a prompt of this length cannot be run with a plan for lack of memory, or None if it can.
    pub(crate) fn refusal(&self, plan: &Plan, length: usize) -> Option<String> {
        self.sizer.refusal(&self.sizer.demand_of(length, plan.longest_answer(), plan.sites()))
    }

    /// What it would do with a plan and prompts of these lengths. Returns None if none of them fits.
    pub(crate) fn estimate(&self, plan: &Plan, lengths: &[usize]) -> Result<Option<SessionEstimate>, Error> {
        let sizer = &self.sizer;
        let work = Vec::from_iter(lengths.iter().map(|&it| sizer.demand_of(it, plan.longest_answer(), plan.sites())));
        let Some(need) = sizer.need(&work, sizer.budget.most) else { return Ok(None) };
        let size = sizer.fit(need, sizer.budget);
        // Only a session knows how its layers are split, and one with a small cache will do.
        let session = sizer.open(Size { cache: sizer.padded(1), ..need.least })?;
        let is_shallow = plan.sites().all(|site| site.depth != Depth::FULL) && plan.generate.is_none();
        let fast_paths = FastPaths {
            early_exit: sizer.options.is_fast() && session.can_exit_early() && is_shallow,
            packing: sizer.most_sequences(plan.generate.is_some()) > 1,
            prefix_tree: sizer.limits(size).share,
        };
        Ok(Some(SessionEstimate { fast_paths, session: sizer.resolved(&session, size), planned: sizer.bytes(size) }))
    }

    /// What it has done so far.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Whether no task is left.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.failures.is_empty()
    }

    /// Adds tasks. Those of one call are sorted together to find their common prefixes.
    pub fn submit(&mut self, tasks: Vec<Task>) -> Result<(), Error> {
        if let Some(task) = tasks.iter().find(|task| task.tokens.len() > self.context()) {
            return Err(Error::ContextFull { tokens: task.tokens.len(), context: self.context() });
        }
        self.check_sites(&tasks)?;
        let tasks = self.fit(tasks)?;
        let can_exit = self.session.as_ref().is_some_and(|(session, _)| session.can_exit_early());
        let is_fast = self.sizer.options.is_fast();
        let shortcuts = Shortcuts {
            upper_layers: is_fast && can_exit,
            later_tokens: is_fast && self.sizer.memory != Memory::Bidirectional,
        };
        let (running, sequences): (Vec<_>, _) = tasks.into_iter().map(|task| Running::new(task, shortcuts)).unzip();
        self.scheduler.submit(sequences);
        self.tasks.extend(running.into_iter().map(|running| (running.task.id, running)));
        Ok(())
    }

    /// Fails if a task reads a tensor that this engine's cache type or kernels do not have.
    fn check_sites(&self, tasks: &[Task]) -> Result<(), Error> {
        let graph = self.model().graph_for(self.sizer.options.arithmetic(self.model()))?;
        if std::ptr::eq(graph, self.model().graph()?) {
            return Ok(());
        }
        let jobs = tasks.chunk_by(|a, b| a.id.job == b.id.job);
        let mut sites = jobs.flat_map(|job| job[0].readers.iter()).flat_map(|reader| reader.iter());
        sites.try_for_each(|site| site.check_in(graph).map_err(|error| Error::Tap(error.into())))
    }

    /// Drops a task, if it is still there, and frees its sequence.
    pub fn cancel(&mut self, task: TaskId) {
        self.failures.retain(|event| event.task != task);
        if self.tasks.remove(&task).is_some() {
            self.scheduler.finish(task);
        }
    }

    /// Drops every task of a job.
    pub(crate) fn cancel_job(&mut self, job: u64) {
        let tasks = self.tasks.range(TaskId { job, prompt: 0 }..=TaskId { job, prompt: u64::MAX });
        Vec::from_iter(tasks.map(|(&task, _)| task)).into_iter().for_each(|task| self.cancel(task));
        self.failures.retain(|event| event.task.job != job);
    }

    /// Pauses just these jobs, until the next call. Their tasks get no rows, and give up their place
    /// in the cache when others need it. Returns whether any other task is left to work on.
    pub(crate) fn pause(&mut self, jobs: impl IntoIterator<Item = u64>) -> bool {
        self.scheduler.pause(jobs.into_iter().collect());
        !self.failures.is_empty() || self.tasks.keys().any(|task| !self.scheduler.is_paused(task.job))
    }

    /// While one job generates beside another, keeps each step to about this long. Steps then depend on timing.
    pub(crate) fn pace(&mut self, step: Duration) {
        self.pace.step = Some(step);
    }

    /// The number of tasks that are left.
    pub(crate) fn tasks(&self) -> usize {
        self.tasks.len()
    }

    /// Drops every task and the session, so that what follows is computed as by a new engine.
    pub(crate) fn clear(&mut self) {
        self.tasks.clear();
        self.failures.clear();
        self.session = None;
        self.scheduler = Scheduler::new(self.sizer.limits(Size::default()));
    }

    /// Decodes one batch. After an error every task is gone.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        self.try_step().inspect_err(|_| self.clear())
    }

    fn try_step(&mut self) -> Result<Vec<Event>, Error> {
        if !self.failures.is_empty() {
            return Ok(std::mem::take(&mut self.failures));
        }
        let Some(mut step) = self.scheduler.step(|depth| self.pace.rows(depth)) else { return Ok(Vec::new()) };
        let unknown = || Error::Decode("the scheduler and the engine disagree".into());

        self.prepare(&mut step)?;
        // The plain path takes a prompt's last token to the end, as llama.cpp does by default.
        let last = if self.sizer.options.is_fast() { Keep::Cache } else { Keep::State };
        let (mut router, mut wanted) = (Router::default(), Vec::new());
        for span in &step.spans {
            wanted.push(self.tasks.get_mut(&span.id).ok_or_else(unknown)?.route(
                span,
                &mut step.rows,
                &mut router,
                last,
            ));
        }
        // Rows that are only recomputed are steered too.
        for (index, (row, (task, position))) in step.rows.iter().zip(&step.owners).enumerate() {
            for steered in self.tasks.get(task).ok_or_else(unknown)?.task.steering(*position) {
                router.steer(&steered.nudges, index, row.keep, step.depth);
            }
        }
        let readings = self.decode(&step, router)?;

        let (session, Sizes { actual: size, .. }) = self.session.as_ref().ok_or_else(unknown)?;
        let (context, drafts) = (self.context(), self.sizer.draft.is_some());
        let computed = Computed { session, readings: &readings, context, drafts };
        let (mut events, mut may_need_room) = (Vec::new(), false);
        for (span, wanted) in step.spans.iter().zip(wanted) {
            let running = self.tasks.get_mut(&span.id).ok_or_else(unknown)?;
            let steps_before = running.length.div_ceil(CACHE_STEP);
            let (then, rejected) =
                running.advance(span, &wanted, &computed, &mut |kind| events.push(Event { task: span.id, kind }));
            self.scheduler.reject(span.id, rejected);
            match then {
                Then::Wait => {}
                Then::Extend(tokens) => {
                    may_need_room |= running.length > size.cache || running.length.div_ceil(CACHE_STEP) > steps_before;
                    self.scheduler.extend(span.id, &tokens);
                }
                Then::Finish => {
                    self.tasks.remove(&span.id);
                    self.scheduler.finish(span.id);
                }
            }
        }
        if may_need_room {
            self.fit(Vec::new())?;
        }
        Ok(events)
    }

    /// Brings the cache up to date, and completes the step with media and drafts.
    fn prepare(&mut self, step: &mut Step) -> Result<(), Error> {
        let Some((session, _)) = &mut self.session else { return Err(Error::Decode("there is no session".into())) };
        apply(session, &step.edits)?;
        for (row, (task, position)) in
            step.rows.iter_mut().zip(&step.owners).filter(|(row, _)| row.token == MEDIA_TOKEN)
        {
            row.media = self.tasks.get(task).and_then(|running| running.task.media_row(*position));
        }

        let Some(draft) = &self.sizer.draft else { return Ok(()) };
        let (mut room, mut spans, mut requests) = (session.room_for_drafts(&step.rows), Vec::new(), Vec::new());
        for (index, span) in step.spans.iter().enumerate() {
            // Only where the step feeds a sequence nothing but its latest token.
            let tokens = self.scheduler.tokens(span.id);
            let is_ready = session.position(span.slot)? + 1 == tokens.len();
            let allowed = self.tasks.get(&span.id).map_or(0, Running::room_for_guesses);
            let most = allowed.min(draft.tokens).min(room).min(session.context().saturating_sub(tokens.len()));
            if is_ready && most > 0 {
                room -= most;
                spans.push(index);
                requests.push((span.slot, tokens, most));
            }
        }
        let drafts = session.draft(&requests)?;
        self.scheduler.speculate(step, spans.into_iter().zip(drafts));
        Ok(())
    }

    fn decode(&mut self, step: &Step, mut router: Router) -> Result<Vec<Arc<[f32]>>, Error> {
        let Some((session, _)) = &mut self.session else { return Err(Error::Decode("there is no session".into())) };
        session.narrow_head(self.sizer.narrows_head && !router.reads_head());
        let exit = self.sizer.model.graph()?.nodes().get(step.depth.0);
        exit.inspect(|node| router.exit_at(&node.address));
        let clock = Instant::now();
        session.arm(&mut router).decode_rows(&step.rows)?;
        self.pace.record(step.depth, step.rows.len(), clock.elapsed());
        tracing::trace!(
            "a step of {} rows {}",
            step.rows.len(),
            if exit.is_some() { "left early" } else { "ran to the end" }
        );

        self.stats.steps += 1;
        self.stats.memory.allocated = self.stats.memory.allocated.max(session.allocated_bytes());
        self.stats.tokens += step.rows.len() as u64;
        let paths = &mut self.stats.fast_paths;
        paths.early_exit |= exit.is_some();
        paths.packing |= step.rows.iter().any(|row| row.sequences != step.rows[0].sequences[..1]);
        paths.prefix_tree |= step.rows.iter().any(|row| row.sequences.len() > 1)
            || step.edits.iter().any(|edit| !matches!(edit, Edit::Truncate { length: 0, .. } | Edit::Reject { .. }));
        router.finish().map_err(Error::Tap)
    }
}

/// Makes the scheduler's changes to a session's cache.
pub(super) fn apply(session: &mut Session, edits: &[Edit]) -> Result<(), Error> {
    edits.iter().try_for_each(|edit| match *edit {
        Edit::Truncate { slot, length } => session.truncate(slot, length),
        Edit::Reject { slot, length } => session.reject(slot, length),
        Edit::Fork { from, to, length } => session.fork(from, to, length),
    })
}
