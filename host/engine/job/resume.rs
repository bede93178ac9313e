//! Resuming a job in another process.
//!
//! A chunk is decoded in sorted order, so most of its finished prompts wait for earlier ones until it is
//! nearly done. These calls let them be saved meanwhile, and put back.

use std::sync::Arc;

use super::prompt_state::{PromptState, spill_fault};
use super::{Job, JobError, Totals};
use crate::engine::{Frame, Outcome};

impl Job {
    /// Starts counting from an earlier job's totals. Call it before adding records.
    pub(crate) fn continue_from(&mut self, totals: Totals) {
        self.finished = totals.prompts;
        self.sinks.totals = totals;
    }

    /// The number of the first prompt after the present chunk. Returns None between chunks.
    pub(crate) fn chunk_end(&self) -> Option<u64> {
        self.prompts.last_key_value().map(|(number, _)| number + 1)
    }

    /// Calls `save` once for each finished prompt that waits for earlier ones.
    pub(crate) fn save_waiting<E: From<JobError>>(
        &mut self,
        mut save: impl FnMut(&Outcome, &[Frame]) -> Result<(), E>,
    ) -> Result<(), E> {
        let on_error = self.resources.plan.on_error;
        for state in self.prompts.values_mut().filter(|state| state.is_final(on_error) && !state.is_saved) {
            let mut frames = Vec::new();
            for (capture, held) in state.frames.iter().enumerate() {
                for (origin, held) in held {
                    let values = self.resources.store.read(held).map_err(|error| JobError::from(spill_fault(error)))?;
                    frames.push(Frame { capture, origin: origin.clone(), values });
                }
            }
            save(&state.outcome, &frames)?;
            state.is_saved = true;
        }
        Ok(())
    }

    /// How many prompts that succeeded have been saved or restored, and are not with the sinks yet.
    pub(crate) fn saved_waiting(&self) -> u64 {
        let waiting = self.prompts.values().filter(|state| state.is_saved).chain(self.restored.values());
        waiting.filter(|state| state.outcome.error.is_none()).count() as u64
    }

    /// Takes a prompt that [`save_waiting`](Self::save_waiting) saved. When its record is added, it is not run again.
    pub(crate) fn restore(&mut self, outcome: Outcome, frames: Vec<Frame>) -> Result<(), JobError> {
        let mut state = PromptState::restored(&self.resources.plan, Arc::new(outcome.to_prompt()), outcome);
        for Frame { capture, origin, values } in frames {
            let held = self.resources.store.put(values).map_err(spill_fault)?;
            let frames =
                state.frames.get_mut(capture).ok_or_else(|| JobError::Part("a saved frame is of no capture".into()))?;
            frames.push((origin, held));
        }
        self.restored.insert(state.outcome.prompt, state);
        Ok(())
    }
}
