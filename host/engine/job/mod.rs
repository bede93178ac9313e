//! A job turns input records into tasks, and the engine's events into output in input order.
//!
//! A job never touches a session. Everything that can be slow or can fail for reasons of its
//! own (templates, selectors, sinks) runs here, so it can be kept off the decoding thread.

mod answer;
mod assemble;
mod chunk;
mod filter;
mod preview;
mod prompt_state;
mod resume;
mod scorer;
mod selector_set;
mod sink_set;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use chunk::CHUNK_PROMPTS;
pub(crate) use filter::FrameFilter;
pub use sink_set::Totals;
pub use store::Spill;

use self::prompt_state::{JobResources, PromptState};
use self::scorer::Scorer;
use self::selector_set::SelectorSet;
use self::sink_set::SinkSet;
use self::store::FrameStore;
use super::{Engine, Event, Fault, Hooks, Keys, OnError, Pick, Plan, Step, Task, TaskId, Tokens, stops};
use crate::llama::{self, Model};
use crate::prompt::{Builder, Prompt, Record};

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

/// One plan applied to one series of input records.
pub struct Job {
    id: u64,
    builder: Builder,
    context: usize,
    resources: JobResources,
    sinks: SinkSet,
    steps: Option<Vec<Step>>,
    /// The prompts that the sinks have not been given yet, by number.
    prompts: BTreeMap<u64, PromptState>,
    /// Prompts that an earlier job finished, and whose records have not been added to this one yet.
    restored: BTreeMap<u64, PromptState>,
    finished: u64,
}

impl Job {
    /// Creates a job for engines of this model whose sequences hold `context` tokens.
    pub fn new(plan: Arc<Plan>, model: &Model, context: usize, hooks: Hooks) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let has_role = |picks: &[Pick]| picks.iter().any(|pick| matches!(pick, Pick::Role(_)));
        let selects_roles = plan.steer.iter().any(|steering| has_role(&steering.picks))
            || plan.captures.iter().any(|it| matches!(&it.tokens, Tokens::Selected { picks, .. } if has_role(picks)))
            || plan
                .sites()
                .any(|it| matches!(it.keys(), Some(Keys::Named(keys)) if keys.iter().any(|it| has_role(&it.1))));
        let steering = hooks.steering_selectors.into_iter().map(|(index, it)| (plan.captures.len() + index, it));
        let stops = plan.generate.iter().flat_map(|settings| stops::built_in(settings)).chain(hooks.stops).collect();
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            builder: plan.prompts.builder(model, plan.prompt_limit(context), selects_roles),
            context,
            sinks: SinkSet::new(hooks.sinks, plan.captures.len()),
            steps: hooks.keep_steps.then(Vec::new),
            prompts: BTreeMap::new(),
            restored: BTreeMap::new(),
            finished: 0,
            resources: JobResources {
                selector_set: SelectorSet::new(&plan, (model, context), hooks.selectors.into_iter().chain(steering)),
                plan,
                model: model.clone(),
                stops,
                store: FrameStore::new(hooks.spill),
            },
        }
    }

    /// The number that its tasks' ids carry.
    pub fn id(&self) -> u64 {
        self.id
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

    /// Makes the task for a record, whose number must be above all earlier ones. Returns None if
    /// the prompt failed and the plan skips errors.
    pub fn add(&mut self, record: &Record) -> Result<Option<Task>, JobError> {
        if let Some(state) = self.restored.remove(&record.number) {
            self.prompts.insert(record.number, state);
            self.finished += 1;
            return self.emit_all().map(|()| None);
        }
        let JobResources { plan, model, .. } = &self.resources;
        if let Some(scoring) = plan.score.as_ref().filter(|_| plan.prompts.truncate.is_some()) {
            let room = scorer::longest_choice(scoring, model, &record.columns).min(self.context / 2);
            self.builder.set_limit(plan.prompt_limit(self.context).min(self.context - room));
        }
        let built = self.builder.build(record).map(Arc::new);
        let failed = || Arc::new(Prompt { record: record.clone(), ..Prompt::default() });
        let mut state = PromptState::new(&self.resources.plan, built.as_ref().map_or_else(|_| failed(), Arc::clone));
        state.tools = self.resources.plan.generate.as_ref().and_then(|_| self.builder.tool_parser());
        let task = built.map_err(Fault::from).and_then(|_| self.task(&mut state));
        self.prompts.insert(record.number, state);
        let task = self.apply_on_error(record.number, task)?;
        self.emit_all().map(|()| task)
    }

    /// Runs the selectors on a prompt, and tokenises its choices.
    fn task(&mut self, state: &mut PromptState) -> Result<Task, Fault> {
        let (JobResources { plan, model, selector_set, .. }, prompt) = (&mut self.resources, state.prompt.clone());
        let selection = selector_set.choose(plan, model, &prompt)?;
        let scoring =
            plan.score.as_ref().map(|it| Scorer::new(it, plan, (model, self.context), &prompt, &selection.steered));
        let (scorer, scored) = scoring.transpose()?.unzip();
        let (scored, choices) = scored.map(|it| (it.positions, it.choices)).unwrap_or_default();
        (state.assemblers, state.filters, state.scorer) = (selection.assemblers, selection.filters, scorer);
        for (arguments, &(capture, _)) in selection.arguments.iter().zip(&selector_set.targets) {
            state.name_tokens(model, &plan.captures[capture].name, &arguments.tokens);
        }
        let task = Task {
            id: TaskId { job: self.id, prompt: prompt.record.number },
            branch: 0,
            tokens: prompt.tokens.clone(),
            prompt_length: prompt.tokens.len(),
            media: prompt.media.clone(),
            groups: selector_set.groups.clone(),
            reads: selection.reads,
            generated_reads: selection.generated_reads,
            steered: selection.steered,
            generate: plan.generate.clone(),
            arguments: selection.arguments,
            scorer: plan.score.as_ref().map(|scoring| scoring.group.clone()),
            scored,
            choices,
            least_depth: None,
            patch: selection.patch,
            entry: None,
            is_kept: false,
        };
        task.is_only_choices().then(|| state.finish(&mut self.resources)).transpose().map(|_| task)
    }

    /// Takes an event of one of this job's tasks. Returns whether the task should go on; if not,
    /// cancel it. Events of a task that has already ended are ignored.
    pub fn handle(&mut self, event: Event) -> Result<bool, JobError> {
        let goes_on = self.receive(event)?;
        self.emit_all().map(|()| goes_on)
    }

    /// Like [`handle`](Self::handle), but leaves finished prompts for [`emit_next`](Self::emit_next), so that the
    /// engine need not wait for the sinks.
    pub(crate) fn receive(&mut self, event: Event) -> Result<bool, JobError> {
        let number = event.task.prompt;
        let Some(state) = self.prompts.get_mut(&number).filter(|state| !state.is_over) else { return Ok(false) };
        let result = state.handle(event.kind, &mut self.resources);
        if let (Some(Some(step)), Some(steps)) = (self.apply_on_error(number, result)?, &mut self.steps) {
            steps.push(step);
        }
        Ok(self.prompts.get(&number).is_some_and(|state| !state.is_over))
    }

    /// Gives the next prompt in input order to the sinks. Returns false if that prompt has not finished, or if its
    /// error has ended the job.
    pub(crate) fn emit_next(&mut self) -> Result<bool, JobError> {
        let on_error = self.resources.plan.on_error;
        self.emit_first_if(|state| state.is_final(on_error))
    }

    fn emit_all(&mut self) -> Result<(), JobError> {
        while self.emit_first_if(|state| state.is_over)? {}
        Ok(())
    }

    fn emit_first_if(&mut self, is_due: impl Fn(&PromptState) -> bool) -> Result<bool, JobError> {
        let Some(first) = self.prompts.first_entry().filter(|first| is_due(first.get())) else { return Ok(false) };
        self.sinks.emit(first.remove(), &mut self.resources)?;
        Ok(true)
    }

    /// The steps of generation since the last call, if [`Hooks::keep_steps`] was set.
    pub fn take_steps(&mut self) -> Vec<Step> {
        self.steps.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// How many prompts have finished, including those that wait for earlier ones.
    pub(crate) fn finished(&self) -> u64 {
        self.finished
    }

    /// Whether every prompt that was added has gone to the sinks.
    pub(crate) fn is_done(&self) -> bool {
        self.prompts.is_empty()
    }

    /// What the sinks have been given so far.
    pub fn totals(&self) -> &Totals {
        &self.sinks.totals
    }

    /// Closes every sink, and returns the first error.
    ///
    /// If the job has failed, finished prompts may be waiting behind unfinished ones. They go to the
    /// sinks first, with the unfinished ones before them recorded as failed.
    pub fn close(&mut self) -> Result<(), JobError> {
        let is_whole = |state: &PromptState| state.is_over && state.outcome.error.is_none();
        let mut prompts: Vec<_> = std::mem::take(&mut self.prompts).into_values().collect();
        let mut result = prompts.iter_mut().try_for_each(|state| state.notify_finished(&mut self.resources));
        prompts.truncate(prompts.iter().rposition(is_whole).map_or(0, |last| last + 1));
        for mut state in prompts {
            if !state.is_over {
                result = result.and(
                    state.fail(&mut self.resources.store, "the run stopped before this prompt was finished".into()),
                );
            }
            result = result.and(self.sinks.emit(state, &mut self.resources));
        }
        Ok(result.and(self.sinks.close())?)
    }

    /// Fails the prompt or the whole job if `result` is an error, and tells the hooks if the prompt has finished.
    fn apply_on_error<T>(&mut self, number: u64, result: Result<T, Fault>) -> Result<Option<T>, JobError> {
        let Some(state) = self.prompts.get_mut(&number) else { return Ok(None) };
        let value = match result {
            Ok(value) => Some(value),
            Err(Fault::Prompt(message)) => {
                state.fail(&mut self.resources.store, message.clone())?;
                if self.resources.plan.on_error == OnError::Fail {
                    return Err(JobError::Prompt { number, origin: state.prompt.record.origin.clone(), message });
                }
                None
            }
            Err(fault) => return Err(fault.into()),
        };
        if state.is_over {
            self.finished += 1;
            for (capture, sums) in std::mem::take(&mut state.reconstructions) {
                let name = self.resources.plan.captures[capture].name.clone();
                self.sinks.totals.reconstructions.entry(name).or_default().add(&sums);
            }
            state.notify_finished(&mut self.resources)?;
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
