//! One prompt's generated text: what is kept, and when it may be shown.

use std::sync::Arc;

use crate::engine::generate::{Sampled, Split};
use crate::engine::{Answer, Fault, Finish, Frame, Generated, Injected, Step, StopCondition, Verdict};
use crate::llama::Token;
use crate::prompt::Prompt;

pub struct Transcript {
    pub answer: Answer,
    pub thinking_tokens: u64,
    /// How many bytes of the answer steps have shown. The rest may still turn out to be a stop string.
    released: usize,
}

impl Transcript {
    pub fn new(with_logprobs: bool) -> Self {
        Self {
            answer: Answer { logprobs: with_logprobs.then(Vec::new), ..Answer::default() },
            thinking_tokens: 0,
            released: 0,
        }
    }

    pub fn inject(&mut self, position: usize, token_ids: Vec<Token>) {
        self.answer.injected.push(Injected { position, token_ids });
    }

    /// Adds a token, and asks each stop condition about it before any of its text is released.
    pub fn push(
        &mut self,
        prompt: &Arc<Prompt>,
        sampled: Sampled,
        frames: Vec<Frame>,
        stops: &mut [Box<dyn StopCondition>],
    ) -> Result<Step, Fault> {
        let Sampled { position, token, piece, split, is_thought, was_drafted, logprob } = sampled;
        self.answer.draft.iter_mut().for_each(|draft| draft.add(0, was_drafted.into()));
        let start = self.answer.text.len();
        self.answer.text += &split.answer;
        let generated =
            Generated { position, token, piece: &piece, is_thought, answer: &self.answer.text, start, frames: &frames };
        let verdicts = stops.iter_mut().map(|stop| stop.check(prompt, &generated)).collect::<Result<Vec<_>, _>>()?;

        self.answer.token_ids.push(token);
        self.answer.tokens.push(piece);
        self.answer.logprobs.iter_mut().for_each(|logprobs| logprobs.extend(logprob.clone()));
        self.thinking_tokens += u64::from(is_thought);
        Ok(Step {
            token: Some(token),
            start,
            is_thought,
            logprob,
            frames,
            ..self.release(prompt, split.thoughts, verdicts, None)
        })
    }

    /// Ends the text with what was held back for markers, unless a stop condition ends it sooner.
    pub fn end(&mut self, prompt: &Prompt, finish: Finish, rest: Split, stops: &mut [Box<dyn StopCondition>]) -> Step {
        let start = self.answer.text.len();
        self.answer.text += &rest.answer;
        let verdicts = stops.iter_mut().map(|stop| stop.check_rest(&self.answer.text, start)).collect();
        self.release(prompt, rest.thoughts, verdicts, Some(finish))
    }

    fn release(
        &mut self,
        prompt: &Prompt,
        mut thoughts: String,
        verdicts: Vec<Verdict>,
        mut finish: Option<Finish>,
    ) -> Step {
        let (mut held, mut kept) = (0, self.answer.text.len() + 1);
        for verdict in verdicts {
            match verdict {
                Verdict::Continue { hold } => held = held.max(hold),
                Verdict::Stop { keep, finish: why, by } => {
                    // The shortest text wins, but a plugin's halt is reported even if a stop string came with it.
                    if self.answer.stopped_by.is_none() && (by.is_some() || keep < kept) {
                        (finish, self.answer.stopped_by) = (Some(why), by);
                    }
                    kept = kept.min(keep);
                }
            }
        }
        if self.answer.stopped_by.is_some() {
            thoughts.clear();
        }
        let text = &mut self.answer.text;
        text.truncate(text.floor_char_boundary(kept).max(self.released));
        let end = if finish.is_some() { text.len() } else { text.floor_char_boundary(text.len().saturating_sub(held)) };
        let shown = self.released;
        self.released = end.max(shown);
        self.answer.thoughts += &thoughts;
        self.answer.finish = finish.unwrap_or(self.answer.finish);
        let text = text[shown..self.released].to_owned();
        Step {
            prompt: prompt.record.number,
            token: None,
            start: shown,
            text,
            thoughts,
            is_thought: false,
            logprob: None,
            frames: Vec::new(),
            finish,
        }
    }
}
