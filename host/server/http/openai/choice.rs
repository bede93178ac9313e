//! One choice of a response as it grows: what the client may be told of it, and when.

use super::query::Query;
use super::response::{Readout, ToolCallBody};
use crate::engine::{Finish, Frame, Logprob, Outcome, Step};
use crate::server::ApiError;

/// The part of a choice that the client does not have yet.
#[derive(Default)]
pub struct Delta {
    pub text: String,
    pub thoughts: String,
    /// Each comes with its token's offset in the answer, in characters.
    pub logprobs: Vec<(usize, Logprob)>,
    pub readouts: Vec<Readout>,
    /// Calls are told only when the answer has ended, since until then they may turn out not to be any.
    pub calls: Vec<ToolCallBody>,
    /// Only the last delta has it.
    pub outcome: Option<Box<Outcome>>,
}

#[derive(Default)]
pub struct ChoiceState {
    unsent: Delta,
    answer: String,
    /// The bytes of content that the client has.
    sent: usize,
    /// Log-probabilities of tokens whose text is not in `answer` yet, each with the byte at which it will start.
    waiting: Vec<(usize, Logprob)>,
    /// The position of the token at which a plugin halted, if any frame has it.
    halted: Option<usize>,
}

impl ChoiceState {
    /// Adds a generated token.
    pub fn add(&mut self, query: &Query, step: Step) {
        let Self { unsent, answer, waiting, halted, .. } = self;
        unsent.thoughts += &step.thoughts;
        *answer += &step.text;
        *halted = step.frames.first().and_then(|it| it.origin.position).filter(|_| step.finish == Some(Finish::Plugin));
        unsent.readouts.extend(query.readouts.of(&step.frames, true, *halted));
        // A log-probability is sent only with its token's text, which may still turn out to be part of a stop string.
        waiting.extend(step.logprob.filter(|_| !step.is_thought).map(|logprob| (step.start, logprob)));
        let is_complete = matches!(step.finish, Some(Finish::Eos | Finish::Length));
        for (start, logprob) in waiting.extract_if(.., |(start, _)| is_complete || *start < answer.len()) {
            unsent.logprobs.push((answer.get(..start).unwrap_or(answer).chars().count(), logprob));
        }
    }

    /// Takes what can be sent now, unless that is nothing.
    pub fn take_if_any(&mut self, query: &Query) -> Option<Delta> {
        let content = query.tools.as_ref().map_or(&*self.answer, |tools| tools.parser.sure_content(&self.answer));
        let text = content.get(self.sent..).unwrap_or_default().to_owned();
        self.sent += text.len();
        let has_any = !(text.is_empty() && self.unsent.thoughts.is_empty() && self.unsent.readouts.is_empty());
        has_any.then(|| Delta { text, ..std::mem::take(&mut self.unsent) })
    }

    /// Takes all that is left.
    pub fn finish(self, query: &Query, outcome: Box<Outcome>, frames: &[Frame]) -> Result<Delta, ApiError> {
        let Self { mut unsent, answer, sent, halted, .. } = self;
        unsent.readouts.extend(query.readouts.of(frames, false, halted));
        let content = match &query.tools {
            None => answer,
            Some(_) if outcome.answer.as_ref().is_some_and(|it| it.finish.is_cut_short()) => answer.trim_start().into(),
            Some(tools) => {
                let read = tools.parser.read(&answer);
                unsent.calls = tools.bodies(read.calls)?;
                read.content
            }
        };
        Ok(Delta { text: content.get(sent..).unwrap_or_default().to_owned(), outcome: Some(outcome), ..unsent })
    }
}
