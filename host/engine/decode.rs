//! The engine's loop: schedule a batch, decode it, hand out its rows, and sample the next tokens.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::pace::Pace;
use super::scheduler::{CacheEdit, Scheduler, SchedulerOutput};
use super::sizing::{CACHE_STEP, FittedSize, Size, Sizer};
use super::stages::{FIRST_BRANCH, Progress, Room, Stages};
use super::steer::SteeredToken;
use super::step_tap::StepTap;
use super::task::SequenceId;
use super::task_state::{NextAction, Shortcuts, StepResult, TaskState};
use super::{EngineOptions, Event, Stats, Task, TaskId};
use crate::llama::{Draft, Error, Keep, MEDIA_TOKEN, Memory, Model, Session};

/// Decodes the tasks of any number of [`Job`](super::Job)s on one session, which it sizes to the work
/// and to the memory. A task that the memory cannot hold fails alone.
///
/// Tasks can be submitted and cancelled between any two steps. What a step decodes depends on
/// those calls and on the settings, never on timing.
pub struct Engine {
    pub(super) sizer: Sizer,
    pub(super) session: Option<(Session, FittedSize)>,
    /// The session of earlier work, kept in case the next work needs one of the same size.
    pub(super) spare: Option<(Session, FittedSize)>,
    /// The bytes of the largest session that the latest work had use for.
    pub(super) needed_bytes: u64,
    pub(super) scheduler: Scheduler,
    pub(super) tasks: BTreeMap<SequenceId, TaskState>,
    /// The tasks that wait for sequences which work for them.
    stages: Stages,
    /// The last events of tasks that did not fit, for the next step to return.
    pub(super) failures: Vec<Event>,
    pub(super) stats: Stats,
    /// While this is set, a step on the CPU fails at once.
    pub(crate) abort: Arc<AtomicBool>,
    pace: Pace,
}

impl Engine {
    /// Checks the settings. The session is created when there is work.
    pub fn new(model: &Model, options: EngineOptions) -> Result<Self, Error> {
        Self::drafting(model, options, None)
    }

    /// Like [`new`](Self::new), for an engine that generates with drafts (speculative decoding). They change its speed, and its
    /// output only by rounding. The plain path does without them.
    pub fn drafting(model: &Model, options: EngineOptions, draft: Option<Draft>) -> Result<Self, Error> {
        let sizer = Sizer::new(model, options, draft)?;
        Ok(Self {
            scheduler: Scheduler::new(sizer.capacity(Size::default())),
            sizer,
            session: None,
            spare: None,
            needed_bytes: 0,
            tasks: BTreeMap::new(),
            stages: Stages::default(),
            failures: Vec::new(),
            stats: Stats::default(),
            abort: Arc::default(),
            pace: Pace::default(),
        })
    }

    /// The model that it decodes with.
    pub fn model(&self) -> &Model {
        &self.sizer.model
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.sizer.context()
    }

    /// What the engine has done so far.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Returns what the engine has done since the last call.
    pub(crate) fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }

    /// Whether no task is left.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.failures.is_empty() && self.stages.jobs().next().is_none()
    }

    /// Adds tasks. Those of one call are sorted together to find their common prefixes.
    pub fn submit(&mut self, tasks: Vec<Task>) -> Result<(), Error> {
        if let Some(task) = tasks.iter().find(|task| task.tokens.len() > self.context()) {
            return Err(Error::ContextFull { tokens: task.tokens.len(), context: self.context() });
        }
        self.check_sites(&tasks)?;
        let ready = tasks.into_iter().filter_map(|task| self.stages.add(task)).collect();
        self.start(ready)
    }

    /// Lets the tasks that take several rounds go on to their next. Returns their events.
    fn advance_stages(&mut self) -> Result<Vec<Event>, Error> {
        let room = Room { sequences: self.sizer.most_sequences(false), is_fast: self.sizer.options.is_fast() };
        let mut progress = Progress::default();
        for job in Vec::from_iter(self.stages.jobs().filter(|&job| !self.scheduler.is_paused(job))) {
            let running = self.tasks.range(SequenceId::all_of(job, &(0..=u64::MAX))).count();
            self.stages.advance(job, running, room, &mut progress);
        }
        // A prompt that is patched in several rounds is released before its next round starts under the same id.
        for id in progress.release {
            self.tasks.remove(&id);
            self.scheduler.finish(id);
        }
        if !progress.start.is_empty() {
            self.start(progress.start)?;
        }
        Ok(progress.events)
    }

    fn start(&mut self, tasks: Vec<Task>) -> Result<(), Error> {
        let tasks = self.fit(tasks.into_iter().flat_map(Task::into_branches).collect())?;
        let can_exit = self.session.as_ref().is_some_and(|(session, _)| session.can_exit_early());
        let is_fast = self.sizer.options.is_fast();
        let shortcuts = Shortcuts {
            upper_layers: is_fast && can_exit,
            later_tokens: is_fast,
            is_causal: self.sizer.memory != Memory::Bidirectional,
        };
        let (states, sequences): (Vec<_>, _) = tasks.into_iter().map(|task| TaskState::new(task, shortcuts)).unzip();
        self.scheduler.submit(sequences);
        self.tasks.extend(states.into_iter().map(|state| (state.task.sequence_id(), state)));
        Ok(())
    }

    /// Fails if a task reads a tensor that this engine's cache type or kernels do not have.
    fn check_sites(&self, tasks: &[Task]) -> Result<(), Error> {
        let graph = self.model().graph_for(self.sizer.options.arithmetic(self.model()))?;
        if std::ptr::eq(graph, self.model().graph()?) {
            return Ok(());
        }
        let jobs = tasks.chunk_by(|a, b| a.id.job == b.id.job);
        let mut sites = jobs.flat_map(|job| job[0].sites());
        sites.try_for_each(|site| site.check_in(graph).map_err(|error| Error::Tap(error.into())))
    }

    /// Drops a task, if it is still there, and frees its sequence.
    pub fn cancel(&mut self, task: TaskId) {
        self.failures.retain(|event| event.task != task);
        self.drop_sequences(task.job, task.prompt..=task.prompt);
    }

    /// Drops every task of a job.
    pub(crate) fn cancel_job(&mut self, job: u64) {
        self.drop_sequences(job, 0..=u64::MAX);
        self.failures.retain(|event| event.task.job != job);
    }

    fn drop_sequences(&mut self, job: u64, prompts: RangeInclusive<u64>) {
        self.stages.cancel(job, &prompts);
        let dropped = self.tasks.extract_if(SequenceId::all_of(job, &prompts), |_, _| true);
        dropped.for_each(|(id, _)| self.scheduler.finish(id));
    }

    /// Pauses these jobs and resumes all others. Their tasks get no rows, and give up their place
    /// in the cache when others need it. Returns whether any other task is left to work on.
    pub(crate) fn pause(&mut self, jobs: impl IntoIterator<Item = u64>) -> bool {
        self.scheduler.pause(jobs.into_iter().collect());
        let mut busy = self.tasks.keys().map(|task| task.job).chain(self.stages.jobs());
        !self.failures.is_empty() || busy.any(|job| !self.scheduler.is_paused(job))
    }

    /// While one job generates beside another, keeps each step to about this long. Steps then depend on timing.
    pub(crate) fn pace(&mut self, step: Duration) {
        self.pace.step = Some(step);
    }

    /// Keeps sequences that generated in the cache, so that a chat's next turn computes only what is new.
    /// Call it before the first task.
    pub(crate) fn keep_history(&mut self) {
        self.sizer.keeps_history = true;
    }

    pub(crate) fn tasks(&self) -> usize {
        self.tasks.len()
    }

    /// Drops every task and frees the session.
    pub(crate) fn clear(&mut self) {
        self.tasks.clear();
        self.failures.clear();
        self.stages = Stages::default();
        (self.session, self.spare) = (None, None);
        self.scheduler = Scheduler::new(self.sizer.capacity(Size::default()));
    }

    /// Decodes one batch. After an error every task is gone.
    pub fn step(&mut self) -> Result<Vec<Event>, Error> {
        self.try_step().inspect_err(|_| self.clear())
    }

    fn try_step(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = self.advance_stages()?;
        if !self.failures.is_empty() {
            events.append(&mut self.failures);
            return Ok(events);
        }
        let Some(mut step) = self.scheduler.step(|depth| self.pace.rows(depth)) else { return Ok(events) };
        let unknown = || Error::Decode("the scheduler and the engine disagree".into());

        self.prepare(&mut step)?;
        // The plain path takes a prompt's last token through every layer, as llama.cpp does by default.
        let last = if self.sizer.options.is_fast() { Keep::Cache } else { Keep::State };
        let (mut tap, mut wanted) = (StepTap::default(), Vec::new());
        let graph = self.session.as_ref().ok_or_else(unknown)?.0.graph()?;
        for span in &step.spans {
            wanted.push(self.tasks.get_mut(&span.id).ok_or_else(unknown)?.route(
                span,
                &mut step.rows,
                (&mut tap, graph),
                last,
            ));
        }
        // Rows that are only recomputed are steered too.
        for (index, (row, &(id, position))) in step.rows.iter().zip(&step.owners).enumerate() {
            let task = &self.tasks.get(&id).ok_or_else(unknown)?.task;
            let is_generated = position >= task.prompt_length;
            let origin = SteeredToken { prompt: id.prompt, position, token: row.token, is_generated };
            task.steering(position)
                .for_each(|steered| tap.steer(graph, steered, (index, origin), row.keep, step.depth));
            if let Some(site) = task.entry_site().filter(|_| index == 0) {
                tap.enter_at(&site.address);
                self.stats.fast_paths.late_entry = true;
            }
        }
        let readings = self.decode(&step, tap)?;

        let (session, FittedSize { actual: size, .. }) = self.session.as_ref().ok_or_else(unknown)?;
        let (context, drafts) = (self.context(), self.sizer.draft.is_some());
        let computed = StepResult { session, readings: &readings, context, drafts };
        let mut may_need_room = false;
        for (span, wanted) in step.spans.iter().zip(wanted) {
            let state = self.tasks.get_mut(&span.id).ok_or_else(unknown)?;
            let (task, steps_before) = (state.task.id, state.length.div_ceil(CACHE_STEP));
            let mut report = |kind| match span.id.branch {
                FIRST_BRANCH.. => self.stages.receive(span.id, kind),
                _ => events.push(Event { task, kind }),
            };
            let (then, rejected) = state.advance(span, &wanted, &computed, &mut report);
            self.scheduler.reject(span.id, rejected);
            match then {
                NextAction::Wait => {}
                NextAction::Extend(tokens) => {
                    may_need_room |= state.length > size.cache || state.length.div_ceil(CACHE_STEP) > steps_before;
                    self.scheduler.extend(span.id, &tokens);
                }
                NextAction::Finish => {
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
    fn prepare(&mut self, step: &mut SchedulerOutput) -> Result<(), Error> {
        let Some((session, _)) = &mut self.session else { return Err(Error::Decode("there is no session".into())) };
        apply(session, &step.edits)?;
        for (row, (task, position)) in
            step.rows.iter_mut().zip(&step.owners).filter(|(row, _)| row.token == MEDIA_TOKEN)
        {
            row.media = self.tasks.get(task).and_then(|state| state.task.media_row(*position));
        }

        let Some(draft) = &self.sizer.draft else { return Ok(()) };
        let (mut room, mut spans, mut requests) = (session.room_for_drafts(&step.rows), Vec::new(), Vec::new());
        for (index, span) in step.spans.iter().enumerate() {
            // A sequence gets a draft only if the step feeds it nothing but its latest token.
            let tokens = self.scheduler.tokens(span.id);
            let is_ready = session.position(span.slot)? + 1 == tokens.len();
            let allowed = self.tasks.get(&span.id).map_or(0, TaskState::max_draft_tokens);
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

    fn decode(&mut self, step: &SchedulerOutput, mut tap: StepTap) -> Result<Vec<Arc<[f32]>>, Error> {
        let Some((session, _)) = &mut self.session else { return Err(Error::Decode("there is no session".into())) };
        session.narrow_head(self.sizer.narrows_head && !tap.reads_head());
        let exit = self.sizer.model.graph()?.nodes().get(step.depth.0);
        exit.inspect(|node| tap.exit_at(&node.address));
        let clock = Instant::now();
        session.arm(&mut tap).decode_rows(&step.rows)?;
        self.pace.record(step.depth, step.rows.len(), clock.elapsed());
        tracing::trace!(
            "a step of {} rows {}",
            step.rows.len(),
            if tap.has_left_early() { "left early" } else { "ran to the end" }
        );

        self.stats.steps += 1;
        self.stats.memory.allocated = self.stats.memory.allocated.max(session.allocated_bytes());
        self.stats.tokens += step.rows.len() as u64;
        let paths = &mut self.stats.fast_paths;
        paths.early_exit |= tap.has_left_early();
        paths.packing |= step.rows.iter().any(|row| row.sequences != step.rows[0].sequences[..1]);
        paths.prefix_tree |= step.rows.iter().any(|row| row.sequences.len() > 1)
            || step
                .edits
                .iter()
                .any(|edit| !matches!(edit, CacheEdit::Truncate { length: 0, .. } | CacheEdit::Reject { .. }));
        let (mut readings, derivations) = tap.finish().map_err(Error::Tap)?;
        derivations.into_iter().try_for_each(|it| it.run(session, &mut readings))?;
        Ok(readings)
    }
}

/// Makes the scheduler's changes to a session's cache.
pub(super) fn apply(session: &mut Session, edits: &[CacheEdit]) -> Result<(), Error> {
    edits.iter().try_for_each(|edit| match *edit {
        CacheEdit::Truncate { slot, length } => session.truncate(slot, length),
        CacheEdit::Reject { slot, length } => session.reject(slot, length),
        CacheEdit::Fork { from, to, length } => session.fork(from, to, length),
    })
}
