//! One prompt between being added to a job and being handed to its sinks.

use std::sync::Arc;

use super::assemble::{self, Assembler};
use super::store::{Held, Store};
use crate::engine::{Fault, Origin, Outcome, Plan};
use crate::prompt::Prompt;

pub struct Flight {
    pub prompt: Arc<Prompt>,
    pub outcome: Outcome,
    /// One for each capture, until the prompt is over.
    pub assemblers: Vec<Assembler>,
    /// For each capture, its frames so far. They are provisional until the prompt succeeds.
    pub frames: Vec<Vec<(Origin, Held)>>,
    pub is_over: bool,
}

impl Flight {
    pub fn new(plan: &Plan, prompt: Prompt) -> Self {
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
        Self { prompt: Arc::new(prompt), outcome, assemblers: Vec::new(), frames, is_over: false }
    }

    /// Takes a reading of a capture that starts at row `row` of the frame.
    pub fn read(
        &mut self,
        plan: &Plan,
        store: &mut Store,
        (capture, row): (usize, usize),
        origin: Origin,
        values: Arc<[f32]>,
    ) -> Result<(), Fault> {
        assemble::check_finite(&plan.captures[capture], row, &origin, &values)?;
        if self.assemblers[capture].add(row, &values) {
            self.commit(plan, store, capture, origin, values)?;
        }
        Ok(())
    }

    /// Commits the frames that needed the whole prompt.
    pub fn finish(&mut self, plan: &Plan, store: &mut Store) -> Result<(), Fault> {
        self.is_over = true;
        for (capture, assembler) in std::mem::take(&mut self.assemblers).into_iter().enumerate() {
            if let Some((origin, values)) = assembler.finish(&self.prompt) {
                self.commit(plan, store, capture, origin, values)?;
            }
        }
        Ok(())
    }

    /// Ends it with an error and no frames.
    pub fn fail(&mut self, store: &mut Store, message: String) -> Result<(), Fault> {
        self.is_over = true;
        self.outcome.error = Some(message);
        self.assemblers.clear();
        let mut frames = self.frames.iter_mut().flat_map(std::mem::take);
        frames.try_for_each(|(_, held)| store.take(held).map(drop)).map_err(spill_fault)
    }

    fn commit(
        &mut self,
        plan: &Plan,
        store: &mut Store,
        capture: usize,
        origin: Origin,
        values: Arc<[f32]>,
    ) -> Result<(), Fault> {
        let values = assemble::round(&plan.captures[capture], plan.dtype, &origin, values)?;
        self.frames[capture].push((origin, store.put(values).map_err(spill_fault)?));
        Ok(())
    }
}

pub fn spill_fault(error: std::io::Error) -> Fault {
    Fault::part(format!("cannot keep frames in the temporary file: {error}"))
}
