//! The state of one prompt, from when it is added to a job until it is given to the sinks.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::answer::Transcript;
use super::assemble::{self, Assembler};
use super::filter::FrameFilter;
use super::scorer::Scorer;
use super::selector_set::SelectorSet;
use super::store::{FrameStore, StoredValues};
use crate::engine::generate::Sampled;
use crate::engine::readout::keep_largest;
use crate::engine::task::EventKind;
use crate::engine::{
    Fault, Frame, FramePhase, OnError, Origin, Outcome, Plan, Reconstruction, Step, StopCondition, Tokens,
};
use crate::llama::{Model, Token};
use crate::prompt::{Prompt, ToolParser};

/// A result has the texts of so many of each row's top tokens.
const SPELLED_RANKS: usize = 10;

/// The plan, the hooks and the frame store, which all of a job's prompts use.
pub struct JobResources {
    pub plan: Arc<Plan>,
    pub model: Model,
    pub selector_set: SelectorSet,
    pub stops: Vec<Box<dyn StopCondition>>,
    pub store: FrameStore,
}

pub struct PromptState {
    pub prompt: Arc<Prompt>,
    pub outcome: Outcome,
    /// One for each capture, until the prompt has finished.
    pub assemblers: Vec<Assembler>,
    pub filters: Vec<Option<FrameFilter>>,
    /// For each capture, its frames so far. They are provisional until the prompt succeeds.
    pub frames: Vec<Vec<(Origin, StoredValues)>>,
    pub scorer: Option<Scorer>,
    /// If the prompt offers tools, the reader of their calls.
    pub tools: Option<Arc<ToolParser>>,
    /// For each capture with an SAE, how well that has reconstructed the prompt's rows.
    pub reconstructions: BTreeMap<usize, Reconstruction>,
    transcript: Transcript,
    /// Whether its own sequence has ended. The scores of its choices may still be to come.
    has_ended: bool,
    pub is_over: bool,
    pub is_saved: bool,
    has_notified: bool,
}

impl PromptState {
    pub fn new(plan: &Plan, prompt: Arc<Prompt>) -> Self {
        let mut outcome = Outcome {
            prompt: prompt.record.number,
            id: plan.prompts.id(&prompt.record.columns),
            columns: prompt.record.columns.clone(),
            prompt_token_ids: prompt.tokens.clone(),
            prompt_tokens: prompt.pieces.clone(),
            ..Outcome::default()
        };
        let samples = plan.generate.as_ref().and_then(|generation| generation.samples);
        (outcome.row, outcome.sample) = samples.map(|count| (outcome.prompt / count, outcome.prompt % count)).unzip();
        outcome.usage.prompt = prompt.tokens.len() as u64;
        let frames = plan.captures.iter().map(|_| Vec::new()).collect();
        let transcript = Transcript::new(plan.generate.as_ref().is_some_and(|it| it.logprobs.is_some()));
        Self {
            prompt,
            outcome,
            assemblers: Vec::new(),
            filters: Vec::new(),
            frames,
            scorer: None,
            tools: None,
            reconstructions: BTreeMap::new(),
            transcript,
            has_ended: false,
            is_over: false,
            is_saved: false,
            has_notified: false,
        }
    }

    /// The state of a prompt that an earlier job finished and saved.
    pub fn restored(plan: &Plan, prompt: Arc<Prompt>, outcome: Outcome) -> Self {
        Self { outcome, is_over: true, is_saved: true, has_notified: true, ..Self::new(plan, prompt) }
    }

    /// Whether it has finished for good. A prompt whose error ended the job is tried again when the run is resumed.
    pub fn is_final(&self, on_error: OnError) -> bool {
        self.is_over && (self.is_saved || on_error == OnError::Skip || self.outcome.error.is_none())
    }

    /// Takes an event. If it moves generation on, returns the step.
    pub fn handle(&mut self, event: EventKind, resources: &mut JobResources) -> Result<Option<Step>, Fault> {
        let mut step = None;
        match event {
            EventKind::Scored { choice, position, scored } => {
                self.scorer.as_mut().map(|scorer| scorer.add(choice, position, scored)).transpose()?;
            }
            // An answer that a stop condition has ended goes on in the engine until the choices are scored too.
            _ if self.has_ended && !matches!(event, EventKind::Failed(_)) => {}
            EventKind::Read { group, position, values } => {
                self.read(resources, group, assemble::origin_in(&self.prompt, position), values)?;
            }
            EventKind::Token { sampled, reads } => step = Some(self.token(resources, sampled, reads)?),
            EventKind::Injected { position, tokens } => self.transcript.inject(position, tokens),
            EventKind::Drafted(count) => self.transcript.answer.draft.get_or_insert_default().add(count as u64, 0),
            EventKind::Reused(count) => self.outcome.cached_tokens = count as u64,
            EventKind::Latency(latency) => self.outcome.latency = latency,
            EventKind::Ended { finish, rest, logprob } => {
                self.transcript.answer.ending = logprob;
                step = Some(self.transcript.end(&self.prompt, finish, rest, &mut resources.stops))
            }
            EventKind::Unpatched(metrics) => self.outcome.patch = Some(metrics),
            EventKind::Done => self.finish(resources)?,
            EventKind::Failed(message) => return Err(Fault::Prompt(message)),
        }
        if step.as_ref().is_some_and(|step| step.finish.is_some()) {
            self.finish(resources)?;
            let answer = self.outcome.answer.insert(std::mem::take(&mut self.transcript.answer));
            if let Some(tools) = self.tools.take().filter(|_| !answer.finish.is_cut_short()) {
                answer.tool_calls = tools.read(&answer.text).calls;
            }
            self.outcome.usage.generated = answer.token_ids.len() as u64;
            self.outcome.usage.thinking = self.transcript.thinking_tokens;
        }
        if self.has_ended && self.scorer.as_ref().is_none_or(Scorer::is_done) {
            (self.is_over, self.outcome.score) = (true, self.scorer.take().map(Scorer::finish));
        }
        Ok(step)
    }

    /// Records the tokens that a capture's read-out names.
    pub fn name_tokens(&mut self, model: &Model, capture: &str, tokens: &[Token]) {
        if !tokens.is_empty() {
            self.outcome.of.insert(capture.to_owned(), tokens.to_vec());
            self.spell(model, tokens.iter().copied());
        }
    }

    fn spell(&mut self, model: &Model, tokens: impl Iterator<Item = Token>) {
        for token in tokens {
            self.outcome.token_texts.entry(token).or_insert_with(|| model.token_text(token).into_owned());
        }
    }

    /// Tells the selectors and stop conditions that the prompt has finished, unless they have been told.
    pub fn notify_finished(&mut self, resources: &mut JobResources) -> Result<(), Fault> {
        if std::mem::replace(&mut self.has_notified, true) {
            return Ok(());
        }
        let mut selectors = resources.selector_set.selectors.iter_mut().flatten();
        selectors.try_for_each(|selector| selector.finish(&self.prompt, &mut self.outcome))?;
        resources.stops.iter_mut().try_for_each(|stop| stop.finish(&self.prompt, &mut self.outcome))
    }

    /// Ends the prompt with an error, and drops its frames.
    pub fn fail(&mut self, store: &mut FrameStore, message: String) -> Result<(), Fault> {
        self.is_over = true;
        (self.outcome.error, self.outcome.answer, self.outcome.patch) = (Some(message), None, None);
        self.assemblers.clear();
        self.reconstructions.clear();
        let waiting = self.filters.drain(..).flatten().flat_map(|filter| filter.waiting);
        let mut frames = self.frames.iter_mut().flat_map(std::mem::take).chain(waiting);
        frames.try_for_each(|(_, held)| store.take(held).map(drop)).map_err(spill_fault)
    }

    fn token(
        &mut self,
        resources: &mut JobResources,
        sampled: Sampled,
        reads: Vec<(usize, Arc<[f32]>)>,
    ) -> Result<Step, Fault> {
        let origin =
            Origin::token(self.outcome.prompt, sampled.position, sampled.token, &sampled.piece, FramePhase::Generated);
        let mut frames = Vec::new();
        for (group, values) in reads {
            let tokens = &resources.plan.captures[resources.selector_set.targets[group].0].tokens;
            if !(matches!(tokens, Tokens::Selected { skip_special: true, .. })
                && resources.model.is_control(sampled.token))
            {
                frames.extend(self.read(resources, group, origin.clone(), values)?);
            }
        }
        self.transcript.push(&self.prompt, sampled, frames, &mut resources.stops)
    }

    /// Takes a group's rows. Returns them if they are a frame by themselves and the selectors keep it.
    fn read(
        &mut self,
        resources: &mut JobResources,
        group: usize,
        origin: Origin,
        mut values: Arc<[f32]>,
    ) -> Result<Option<Frame>, Fault> {
        let ((capture, row), sites) = (resources.selector_set.targets[group], &resources.selector_set.groups[group]);
        if let Some(width @ 1..) = sites[0].readout().map(|readout| readout.fit_width()) {
            let rows = sites.len() * sites[0].point_width() / sites[0].segment_width();
            let (own, fits) = values.split_at(values.len() - rows * width);
            fits.chunks(width).for_each(|fit| self.reconstructions.entry(capture).or_default().count(fit));
            values = own.into();
        }
        assemble::check(&resources.plan.captures[capture], sites, &origin, &values)?;
        let frame = Frame { capture, origin, values };
        if let Some(filter) = &mut self.filters[capture] {
            if !filter.keeps(&mut resources.selector_set.selectors[capture], &self.prompt, &frame)? {
                return Ok(None);
            }
            filter
                .waiting
                .push((frame.origin.clone(), resources.store.put(frame.values.clone()).map_err(spill_fault)?));
        } else {
            self.assemble(resources, row, frame.clone())?;
        }
        Ok(matches!(self.assemblers[capture], Assembler::Each).then_some(frame))
    }

    fn assemble(&mut self, resources: &mut JobResources, row: usize, frame: Frame) -> Result<(), Fault> {
        if self.assemblers[frame.capture].add(row, &frame.values) { self.commit(resources, frame) } else { Ok(()) }
    }

    /// Passes on those frames in a capture's filter that its selectors retain.
    fn apply_filter(&mut self, resources: &mut JobResources, capture: usize) -> Result<(), Fault> {
        let Some(filter) = &mut self.filters[capture] else { return Ok(()) };
        let retained = filter.retained(&mut resources.selector_set.selectors[capture], &self.prompt)?;
        let mut result = Ok(());
        // After an error the rest are still taken, to free them.
        for (origin, held) in std::mem::take(&mut filter.waiting) {
            let values = resources.store.take(held).map_err(spill_fault)?;
            if result.is_ok() && origin.position.is_some_and(|position| retained.binary_search(&position).is_ok()) {
                result = self.assemble(resources, 0, Frame { capture, origin, values });
            }
        }
        result
    }

    /// Ends the prompt's own sequence, and commits the frames that needed all of it.
    pub fn finish(&mut self, resources: &mut JobResources) -> Result<(), Fault> {
        (0..self.filters.len()).try_for_each(|capture| self.apply_filter(resources, capture))?;
        for (capture, assembler) in std::mem::take(&mut self.assemblers).into_iter().enumerate() {
            if let Some((origin, mut values)) = assembler.finish(&self.prompt) {
                let site = &resources.plan.captures[capture].sites[0];
                if let Some((count, readout)) = site.top().zip(site.readout()) {
                    values = keep_largest(&values, readout.dense_width(), count);
                }
                self.commit(resources, Frame { capture, origin, values })?;
            }
        }
        self.has_ended = true;
        Ok(())
    }

    fn commit(
        &mut self,
        JobResources { plan, model, store, .. }: &mut JobResources,
        Frame { capture, origin, values }: Frame,
    ) -> Result<(), Fault> {
        let site = &plan.captures[capture].sites[0];
        if let Some(count) = site.top().filter(|_| site.readout().is_some_and(|readout| readout.is_of_tokens())) {
            let rows = plan.captures[capture].split(&values).1.chunks(count);
            self.spell(model, rows.flat_map(|ids| ids.iter().take(SPELLED_RANKS)).map(|&id| id as Token));
        }
        let values = assemble::round(&plan.captures[capture], plan.dtype, &origin, values)?;
        self.frames[capture].push((origin, store.put(values).map_err(spill_fault)?));
        Ok(())
    }
}

pub fn spill_fault(error: std::io::Error) -> Fault {
    Fault::part(format!("cannot keep frames in the temporary file: {error}"))
}
