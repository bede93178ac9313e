//! Log-probabilities in each of the forms that clients read.

use indexmap::IndexMap;

use super::response::{Logprobs, PromptLogprobs, RankedToken, TextLogprobs, TokenLogprob};
use crate::engine::{Logprob, Outcome};
use crate::llama::{MEDIA_TOKEN, Model, Token};

pub fn of_chat(model: &Model, logprobs: &[(usize, Logprob)]) -> Vec<TokenLogprob> {
    let entry = |it: &Logprob| TokenLogprob {
        token: it.text.clone(),
        logprob: it.logprob.into(),
        bytes: model.piece(it.token_id).ok().map(Vec::from),
        top_logprobs: None,
    };
    let with_top = |it: &Logprob| TokenLogprob { top_logprobs: Some(it.top.iter().map(entry).collect()), ..entry(it) };
    logprobs.iter().map(|(_, logprob)| with_top(logprob)).collect()
}

impl TextLogprobs {
    fn push(&mut self, text: String, offset: usize, logprob: Option<&Logprob>) {
        // Reversed, so that of several tokens with the same text the likeliest is inserted last and wins.
        let top = |it: &Logprob| {
            let tokens = [it].into_iter().chain(it.top.iter().rev());
            tokens.map(|token| (token.text.clone(), token.logprob.into())).collect()
        };
        self.tokens.push(text);
        self.token_logprobs.push(logprob.map(|it| it.logprob.into()));
        self.top_logprobs.push(logprob.map(top));
        self.text_offset.push(offset);
    }

    /// Adds generated tokens, whose text begins at the character `start`.
    pub fn followed_by(mut self, start: usize, logprobs: &[(usize, Logprob)]) -> Logprobs {
        logprobs.iter().for_each(|(offset, it)| self.push(it.text.clone(), start + offset, Some(it)));
        Logprobs::Text(self)
    }
}

/// A prompt, as a choice with `echo` begins with it.
pub struct Echo<'a> {
    outcome: &'a Outcome,
    pub text: String,
    /// The characters that the tokens spell before `text`, such as a BOS.
    hidden: usize,
}

impl<'a> Echo<'a> {
    /// It is the text that was sent if the tokens end with that, and else all that they spell.
    pub fn of(outcome: &'a Outcome) -> Self {
        let spelled = outcome.prompt_tokens.concat();
        let sent = outcome.columns.get("text").and_then(|text| text.as_str()).filter(|text| spelled.ends_with(text));
        let text = sent.unwrap_or(&spelled).to_owned();
        Self { outcome, hidden: spelled.chars().count() - text.chars().count(), text }
    }

    /// The prompt's tokens, each with `top` alternatives, and then the generated ones.
    ///
    /// lm-evaluation-harness asks for one token, and drops the last entry unseen. So if the request `wants_tokens` and the
    /// answer has none to show, one entry stands for the token that ended it.
    pub fn logprobs(&self, model: &Model, top: usize, wants_tokens: bool, generated: &[(usize, Logprob)]) -> Logprobs {
        let Outcome { prompt_token_ids, prompt_tokens, score, answer, .. } = self.outcome;
        let (mut logprobs, mut offset) = (TextLogprobs::default(), 0usize);
        let entry = |&(token_id, logprob): &(Token, f32)| Logprob {
            token_id,
            text: model.token_text(token_id).into_owned(),
            logprob,
            top: Vec::new(),
        };
        for (position, (&token, piece)) in prompt_token_ids.iter().zip(prompt_tokens).enumerate() {
            let scored = score.as_ref().and_then(|score| score.ranked.get(&position));
            let logprob = scored.map(|scored| Logprob {
                top: scored.top.iter().take(top).map(entry).collect(),
                ..entry(&(token, scored.logprob))
            });
            logprobs.push(model.token_text(token).into_owned(), offset.saturating_sub(self.hidden), logprob.as_ref());
            offset += piece.chars().count();
        }
        let end = offset - self.hidden;
        if wants_tokens && generated.is_empty() {
            let ending = answer.as_ref().and_then(|answer| answer.ending.as_ref());
            logprobs.push(ending.map(|it| it.text.clone()).unwrap_or_default(), end, ending);
        }
        logprobs.followed_by(end, generated)
    }
}

/// vLLM's `prompt_logprobs`: each token with its rank, and `top` of the likeliest in its place.
pub fn of_prompt(model: &Model, outcome: &Outcome, top: usize) -> PromptLogprobs {
    let place = |(position, &token): (usize, &Token)| {
        let scored = outcome.score.as_ref()?.ranked.get(&position).filter(|_| token != MEDIA_TOKEN)?;
        let entry = |(token, logprob): (Token, f32), rank| {
            (token, RankedToken { logprob: logprob.into(), rank, decoded_token: model.token_text(token).into_owned() })
        };
        let others = scored.top.iter().take(top).zip(1..).filter(|(other, _)| other.0 != token);
        let own = entry((token, scored.logprob), scored.rank?);
        Some(IndexMap::from_iter([own].into_iter().chain(others.map(|(&other, rank)| entry(other, rank)))))
    };
    outcome.prompt_token_ids.iter().enumerate().map(place).collect()
}
