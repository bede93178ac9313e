//! Gives finished prompts to a job's sinks, and counts them.

use std::collections::BTreeMap;

use super::prompt_state::{JobResources, PromptState, spill_fault};
use crate::engine::{Drafted, Fault, Frame, Outcome, Reconstruction, ScoreSums, Sink, Usage};

/// What a job has handed to its sinks.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Totals {
    /// The number of prompts, failed ones included.
    pub prompts: u64,
    /// The number of prompts that failed.
    pub failed: u64,
    /// The prompts' token counts, added up.
    pub usage: Usage,
    /// The times to each prompt's first token, added up.
    pub first_tokens: std::time::Duration,
    /// The counts of speculative decoding, if it was used.
    pub draft: Option<Drafted>,
    /// The number of frames of each capture.
    pub frames: Vec<u64>,
    /// The sums of the prompts' scores, if they have any.
    pub scores: Option<ScoreSums>,
    /// How well SAEs have reconstructed their rows, by the name of the capture. A prompt counts as soon as it has
    /// succeeded, even if it waits for earlier ones.
    pub reconstructions: BTreeMap<String, Reconstruction>,
}

impl Totals {
    /// Counts a prompt whose `frames` are filled in.
    pub(crate) fn add(&mut self, outcome: &Outcome) {
        if let Some(Drafted { drafted, accepted, .. }) = outcome.answer.as_ref().and_then(|answer| answer.draft) {
            self.draft.get_or_insert_default().add(drafted, accepted);
        }
        outcome.score.iter().for_each(|score| self.scores.get_or_insert_default().count(score));
        self.prompts += 1;
        self.failed += u64::from(outcome.error.is_some());
        self.first_tokens += outcome.latency.first_token;
        self.usage.add(outcome.usage);
        self.frames.iter_mut().zip(outcome.frames.values()).for_each(|(total, (_, count))| *total += count);
    }
}

pub struct SinkSet {
    /// Each sink, and whether it has failed. A sink that has failed gets no call but `close`.
    sinks: Vec<(Box<dyn Sink>, bool)>,
    pub totals: Totals,
}

impl SinkSet {
    pub fn new(sinks: Vec<Box<dyn Sink>>, captures: usize) -> Self {
        let totals = Totals { frames: vec![0; captures], ..Totals::default() };
        Self { sinks: sinks.into_iter().map(|sink| (sink, false)).collect(), totals }
    }

    /// Gives a prompt to every sink. When one fails, the others still get all of the prompt.
    pub fn emit(
        &mut self,
        PromptState { prompt, mut outcome, frames, .. }: PromptState,
        resources: &mut JobResources,
    ) -> Result<(), Fault> {
        let mut result = Ok(());
        for (capture, frames) in frames.into_iter().enumerate() {
            let span = (self.totals.frames[capture], frames.len() as u64);
            outcome.frames.insert(resources.plan.captures[capture].name.clone(), span);
            for (origin, held) in frames {
                // If a frame cannot be read back, the sinks hold part of a prompt, so none can be given another.
                let values = resources
                    .store
                    .take(held)
                    .inspect_err(|_| self.sinks.iter_mut().for_each(|(_, failed)| *failed = true));
                let frame = Frame { capture, origin, values: values.map_err(spill_fault)? };
                result = result.and(self.each_sink(|sink| sink.frame(&prompt, &frame)));
            }
        }
        result = result.and(self.each_sink(|sink| sink.finish_prompt(&prompt, &mut outcome)));

        // The last sink is the one that stores the run, so the totals say what it has.
        if self.sinks.last().is_none_or(|(_, failed)| !failed) {
            self.totals.add(&outcome);
        }
        result
    }

    /// Closes every sink, and returns the first error.
    pub fn close(&mut self) -> Result<(), Fault> {
        let results: Vec<_> = self.sinks.drain(..).map(|(mut sink, _)| sink.close()).collect();
        results.into_iter().collect()
    }

    fn each_sink(&mut self, mut call: impl FnMut(&mut dyn Sink) -> Result<(), Fault>) -> Result<(), Fault> {
        let mut result = Ok(());
        for (sink, failed) in self.sinks.iter_mut().filter(|(_, failed)| !failed) {
            result = result.and(call(sink.as_mut()).inspect_err(|_| *failed = true));
        }
        result
    }
}
