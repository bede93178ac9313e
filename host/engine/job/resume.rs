//! Carrying a job on in another process.
//!
//! A window is decoded in sorted order, so most of its finished prompts wait for their turn until it is
//! nearly over. These calls let them be saved meanwhile, and put back.

use std::sync::Arc;

use super::flight::{Flight, spill_fault};
use super::{Job, JobError, Totals};
use crate::engine::{Frame, OnError, Outcome};

impl Job {
    /// Goes on from a job whose sinks had been given so much. Call it before adding rows.
    pub(crate) fn continue_from(&mut self, totals: Totals) {
        self.finished = totals.prompts;
        self.outlet.totals = totals;
    }

    /// The number after that of the last row that is not with the sinks yet, if there is one.
    #[doc(hidden)]
    pub fn window_end(&self) -> Option<u64> {
        self.flights.last_key_value().map(|(number, _)| number + 1)
    }

    /// Shows `save` each prompt that is over and waits for its turn, unless it has been shown before.
    /// One whose error has ended the job is left to be tried again.
    pub(crate) fn save_waiting<E: From<JobError>>(
        &mut self,
        mut save: impl FnMut(&Outcome, &[Frame]) -> Result<(), E>,
    ) -> Result<(), E> {
        let skips_errors = self.shared.plan.on_error == OnError::Skip;
        let is_settled = |flight: &Flight| flight.is_over && (skips_errors || flight.outcome.error.is_none());
        for flight in self.flights.values_mut().filter(|flight| is_settled(flight) && !flight.is_saved) {
            let mut frames = Vec::new();
            for (capture, held) in flight.frames.iter().enumerate() {
                for (origin, held) in held {
                    let values = self.shared.store.read(held).map_err(|error| JobError::from(spill_fault(error)))?;
                    frames.push(Frame { capture, origin: origin.clone(), values });
                }
            }
            save(&flight.outcome, &frames)?;
            flight.is_saved = true;
        }
        Ok(())
    }

    /// How many prompts that succeeded have been saved or restored, and are not with the sinks yet.
    pub(crate) fn saved_waiting(&self) -> u64 {
        let waiting = self.flights.values().filter(|flight| flight.is_saved).chain(self.restored.values());
        waiting.filter(|flight| flight.outcome.error.is_none()).count() as u64
    }

    /// Takes a prompt that [`save_waiting`](Self::save_waiting) showed. When its row is added, it is not run again.
    pub(crate) fn restore(&mut self, outcome: Outcome, frames: Vec<Frame>) -> Result<(), JobError> {
        let mut flight = Flight::over(&self.shared.plan, Arc::new(outcome.to_prompt()), outcome);
        for Frame { capture, origin, values } in frames {
            let held = self.shared.store.put(values).map_err(spill_fault)?;
            let frames = flight
                .frames
                .get_mut(capture)
                .ok_or_else(|| JobError::Part("a saved frame is of no capture".into()))?;
            frames.push((origin, held));
        }
        self.restored.insert(flight.outcome.prompt, flight);
        Ok(())
    }
}
