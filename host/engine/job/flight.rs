//! One prompt between being added to a job and being handed to its sinks.

use std::sync::Arc;

use super::answer::Transcript;
use super::assemble::{self, Assembler};
use super::choose::Chooser;
use super::sieve::Sieve;
use super::store::{Held, Store};
use crate::engine::generate::Sampled;
use crate::engine::task::EventKind;
use crate::engine::{Fault, Frame, FramePhase, Origin, Outcome, Plan, Step, StopCondition, Tokens};
use crate::llama::Model;
use crate::prompt::Prompt;

/// What all of a job's prompts use.
pub struct Shared {
    pub plan: Arc<Plan>,
    pub model: Model,
    pub chooser: Chooser,
    pub stops: Vec<Box<dyn StopCondition>>,
    pub store: Store,
}

pub struct Flight {
    pub prompt: Arc<Prompt>,
    pub outcome: Outcome,
    /// One for each capture, until the prompt is over.
    pub assemblers: Vec<Assembler>,
    pub sieves: Vec<Option<Sieve>>,
    /// For each capture, its frames so far. They are provisional until the prompt succeeds.
    pub frames: Vec<Vec<(Origin, Held)>>,
    transcript: Transcript,
    pub is_over: bool,
    pub is_saved: bool,
    has_left: bool,
}

impl Flight {
    pub fn new(plan: &Plan, prompt: Arc<Prompt>) -> Self {
        let mut outcome = Outcome {
            prompt: prompt.record.number,
            id: plan.prompts.id(&prompt.record.columns),
            columns: prompt.record.columns.clone(),
            prompt_token_ids: prompt.tokens.clone(),
            prompt_tokens: prompt.pieces.clone(),
            ..Outcome::default()
        };
        outcome.usage.prompt = prompt.tokens.len() as u64;
        let frames = plan.captures.iter().map(|_| Vec::new()).collect();
        let transcript = Transcript::new(plan.generate.as_ref().is_some_and(|it| it.logprobs.is_some()));
        Self {
            prompt,
            outcome,
            assemblers: Vec::new(),
            sieves: Vec::new(),
            frames,
            transcript,
            is_over: false,
            is_saved: false,
            has_left: false,
        }
    }

    /// One that was finished and saved by an earlier job.
    pub fn over(plan: &Plan, prompt: Arc<Prompt>, outcome: Outcome) -> Self {
        Self { outcome, is_over: true, is_saved: true, has_left: true, ..Self::new(plan, prompt) }
    }

    /// Takes an event. If it moves generation on, returns the step.
    pub fn handle(&mut self, event: EventKind, shared: &mut Shared) -> Result<Option<Step>, Fault> {
        let mut step = None;
        match event {
            EventKind::Read { reader, position, values } => {
                self.read(shared, reader, assemble::origin_in(&self.prompt, position), values)?;
            }
            EventKind::Token { sampled, reads } => step = Some(self.token(shared, sampled, reads)?),
            EventKind::Injected { position, tokens } => self.transcript.inject(position, tokens),
            EventKind::Drafted(count) => self.transcript.answer.draft.get_or_insert_default().add(count as u64, 0),
            EventKind::Latency(latency) => self.outcome.latency = latency,
            EventKind::Ended { finish, rest, logprob } => {
                self.transcript.answer.ending = logprob;
                step = Some(self.transcript.end(&self.prompt, finish, rest, &mut shared.stops))
            }
            EventKind::Done => self.finish(shared)?,
            EventKind::Failed(message) => return Err(Fault::Prompt(message)),
        }
        if step.as_ref().is_some_and(|step| step.finish.is_some()) {
            self.finish(shared)?;
            let answer = self.outcome.answer.insert(std::mem::take(&mut self.transcript.answer));
            self.outcome.usage.generated = answer.token_ids.len() as u64;
            self.outcome.usage.thinking = self.transcript.thinking_tokens;
        }
        Ok(step)
    }

    /// Tells the selectors and stop conditions that it is over, unless they have been told.
    pub fn farewell(&mut self, shared: &mut Shared) -> Result<(), Fault> {
        if std::mem::replace(&mut self.has_left, true) {
            return Ok(());
        }
        let mut selectors = shared.chooser.selectors.iter_mut().flatten();
        selectors.try_for_each(|selector| selector.finish(&self.prompt, &mut self.outcome))?;
        shared.stops.iter_mut().try_for_each(|stop| stop.finish(&self.prompt, &mut self.outcome))
    }

    /// Ends it with an error and no frames.
    pub fn fail(&mut self, store: &mut Store, message: String) -> Result<(), Fault> {
        self.is_over = true;
        self.outcome.error = Some(message);
        self.assemblers.clear();
        let waiting = self.sieves.drain(..).flatten().flat_map(|sieve| sieve.waiting);
        let mut frames = self.frames.iter_mut().flat_map(std::mem::take).chain(waiting);
        frames.try_for_each(|(_, held)| store.take(held).map(drop)).map_err(spill_fault)
    }

    fn token(&mut self, shared: &mut Shared, sampled: Sampled, reads: Vec<(usize, Arc<[f32]>)>) -> Result<Step, Fault> {
        let origin =
            Origin::token(self.outcome.prompt, sampled.position, sampled.token, &sampled.piece, FramePhase::Generated);
        let mut frames = Vec::new();
        for (reader, values) in reads {
            let tokens = &shared.plan.captures[shared.chooser.targets[reader].0].tokens;
            if !(matches!(tokens, Tokens::Selected { skip_special: true, .. })
                && shared.model.is_control(sampled.token))
            {
                frames.extend(self.read(shared, reader, origin.clone(), values)?);
            }
        }
        self.transcript.push(&self.prompt, sampled, frames, &mut shared.stops)
    }

    /// Takes a reader's rows. Returns them if they are a frame by themselves, and it is kept.
    fn read(
        &mut self,
        shared: &mut Shared,
        reader: usize,
        origin: Origin,
        values: Arc<[f32]>,
    ) -> Result<Option<Frame>, Fault> {
        let (capture, row) = shared.chooser.targets[reader];
        assemble::check_finite(&shared.plan.captures[capture], row, &origin, &values)?;
        let frame = Frame { capture, origin, values };
        if let Some(sieve) = &mut self.sieves[capture] {
            if !sieve.keeps(&mut shared.chooser.selectors[capture], &self.prompt, &frame)? {
                return Ok(None);
            }
            sieve.waiting.push((frame.origin.clone(), shared.store.put(frame.values.clone()).map_err(spill_fault)?));
        } else {
            self.assemble(shared, row, frame.clone())?;
        }
        Ok(matches!(self.assemblers[capture], Assembler::Each).then_some(frame))
    }

    fn assemble(&mut self, shared: &mut Shared, row: usize, frame: Frame) -> Result<(), Fault> {
        if self.assemblers[frame.capture].add(row, &frame.values) { self.commit(shared, frame) } else { Ok(()) }
    }

    /// Passes on the frames of a capture's sieve that its selectors retain.
    fn sift(&mut self, shared: &mut Shared, capture: usize) -> Result<(), Fault> {
        let Some(sieve) = &mut self.sieves[capture] else { return Ok(()) };
        let retained = sieve.retained(&mut shared.chooser.selectors[capture], &self.prompt)?;
        let mut result = Ok(());
        // After an error the rest are still taken, to free them.
        for (origin, held) in std::mem::take(&mut sieve.waiting) {
            let values = shared.store.take(held).map_err(spill_fault)?;
            if result.is_ok() && origin.position.is_some_and(|position| retained.binary_search(&position).is_ok()) {
                result = self.assemble(shared, 0, Frame { capture, origin, values });
            }
        }
        result
    }

    /// Commits the frames that needed the whole prompt.
    fn finish(&mut self, shared: &mut Shared) -> Result<(), Fault> {
        (0..self.sieves.len()).try_for_each(|capture| self.sift(shared, capture))?;
        for (capture, assembler) in std::mem::take(&mut self.assemblers).into_iter().enumerate() {
            if let Some((origin, values)) = assembler.finish(&self.prompt) {
                self.commit(shared, Frame { capture, origin, values })?;
            }
        }
        self.is_over = true;
        Ok(())
    }

    fn commit(
        &mut self,
        Shared { plan, store, .. }: &mut Shared,
        Frame { capture, origin, values }: Frame,
    ) -> Result<(), Fault> {
        let values = assemble::round(&plan.captures[capture], plan.dtype, &origin, values)?;
        self.frames[capture].push((origin, store.put(values).map_err(spill_fault)?));
        Ok(())
    }
}

pub fn spill_fault(error: std::io::Error) -> Fault {
    Fault::part(format!("cannot keep frames in the temporary file: {error}"))
}
