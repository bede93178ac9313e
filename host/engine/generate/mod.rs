//! Chooses a sequence's next token. Whatever can change the model's next input runs here, on the decoding
//! thread. Stop conditions, which only end the text early, run in the job.

mod ramp;
mod thoughts;

use std::sync::Arc;

pub use ramp::EogRamp;
pub use thoughts::{Markers, Thinking};
pub(super) use thoughts::{Split, partial_match};

use self::ramp::Boundary;
use self::thoughts::Thoughts;
use super::{Finish, Logprob};
use crate::llama::{Chain, Error, Grammars, Model, Sampler, Special, Token};
use crate::prompt::Utf8Stream;

/// How to generate.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Generation {
    /// The most tokens in the answer; thoughts have their own budget. Without it, generation runs
    /// to an end-of-generation token or a full context.
    pub max_tokens: Option<usize>,
    /// The most tokens in all, thoughts and markers included.
    pub max_total: Option<usize>,
    /// How each token is chosen.
    pub sampler: Chain,
    /// A prompt's random stream depends on this seed and on the prompt's number alone.
    pub seed: u64,
    /// The answer ends before the first of these. None may be empty.
    pub stop: Vec<String>,
    /// The answer ends after the first section between these markers.
    pub tool_calls: Option<Markers>,
    /// Makes the end of generation likelier as the answer nears `max_tokens`.
    pub eog_ramp: Option<EogRamp>,
    /// Report each token's log-probability, with this many of the likeliest.
    pub logprobs: Option<usize>,
    /// Keeps thoughts apart from the answer.
    pub thinking: Option<Thinking>,
    /// The number of consecutive prompts that are samples of one input row.
    pub(crate) samples: Option<u64>,
    /// Whether grammars see the marker that opens a thought block, and then nothing until the block has closed.
    /// A model that would end its answer inside a block has the block closed instead, so that the grammars are met.
    pub(crate) grammars_skip_thoughts: bool,
}

impl Generation {
    /// Generates with `sampler`, with no limit, seed 0 and nothing else set.
    pub fn new(sampler: Chain) -> Self {
        Self {
            max_tokens: None,
            max_total: None,
            sampler,
            seed: 0,
            stop: Vec::new(),
            tool_calls: None,
            eog_ramp: None,
            logprobs: None,
            thinking: None,
            samples: None,
            grammars_skip_thoughts: false,
        }
    }

    /// Lowers the budget for thoughts. Does nothing if the model has none.
    pub(crate) fn limit_thoughts(&mut self, most: usize) {
        self.thinking.iter_mut().for_each(|it| it.budget = Some(it.budget.map_or(most, |own| own.min(most))));
    }

    /// The most tokens that it can add to a prompt, not counting markers. Returns None if there is no limit.
    pub(super) fn most_tokens(&self) -> Option<usize> {
        let thoughts = self.thinking.as_ref().map_or(Some(0), |thinking| thinking.budget);
        let budgets = self.max_tokens.zip(thoughts).map(|(answer, thoughts)| answer.saturating_add(thoughts));
        budgets.into_iter().chain(self.max_total).min()
    }
}

/// A generated token.
#[derive(Debug)]
pub(super) struct Sampled {
    pub position: usize,
    pub token: Token,
    /// The characters that it completes.
    pub piece: String,
    /// What it adds to the answer and to the thoughts.
    pub split: Split,
    pub is_thought: bool,
    pub was_drafted: bool,
    pub logprob: Option<Logprob>,
}

/// What a sequence does next.
pub(super) enum Next {
    Token(Sampled),
    /// Feeds the marker that closes a thought block.
    Inject(Vec<Token>),
    /// Ends. If a token ended it and log-probabilities are asked for, that token's comes along.
    End(Finish, Option<Logprob>),
}

pub(super) struct Generator {
    settings: Arc<Generation>,
    model: Model,
    sampler: Sampler,
    utf8: Utf8Stream,
    thoughts: Thoughts,
    boundary: Boundary,
    /// Whether grammars apply. They are for the answer, so not while the model finishes a thought that the prompt began.
    constrained: bool,
    length: usize,
    /// The sequence's length at which generation ends.
    context: usize,
}

impl Generator {
    pub fn new(
        settings: Arc<Generation>,
        model: &Model,
        number: u64,
        prompt: &[Token],
        context: usize,
    ) -> Result<Self, Error> {
        let thoughts = Thoughts::new(settings.thinking.clone(), model, prompt);
        Ok(Self {
            sampler: settings.sampler.start(settings.seed, number, prompt)?,
            model: model.clone(),
            utf8: Utf8Stream::default(),
            constrained: !thoughts.is_inside(),
            thoughts,
            boundary: Boundary::default(),
            length: prompt.len(),
            context: context.min(prompt.len().saturating_add(settings.max_total.unwrap_or(usize::MAX))),
            settings,
        })
    }

    /// Whether there is no room for another token. The last one must fit the context too, since
    /// it may be fed back for its frame.
    pub fn is_full(&self) -> bool {
        self.length >= self.context || self.settings.max_tokens.is_some_and(|cap| self.thoughts.answer_tokens() >= cap)
    }

    /// The most tokens that it could still choose.
    pub fn room(&self) -> usize {
        let answer = self.settings.max_tokens.filter(|_| !self.thoughts.is_inside());
        let answer = answer.map_or(usize::MAX, |cap| cap.saturating_sub(self.thoughts.answer_tokens()));
        if self.is_full() { 0 } else { answer.min(self.context - self.length) }
    }

    /// Samples from the logits of the sequence's last token. `drafted` does not affect the choice.
    pub fn next(&mut self, logits: &[f32], drafted: Option<Token>) -> Result<Next, Error> {
        if let Some(marker) = self.thoughts.overdue_marker() {
            return self.inject(&marker);
        }
        let ramp = self.settings.eog_ramp.zip(self.settings.max_tokens).filter(|_| !self.thoughts.is_inside());
        let bias = ramp.map_or(0.0, |(ramp, cap)| ramp.bias(self.thoughts.answer_tokens() + 1, cap, self.boundary));
        let token = self.sampler.sample(logits, bias, self.constrained)?;
        if self.model.is_end_of_generation(token) {
            if let Some(marker) = self.thoughts.closing_marker().filter(|_| self.settings.grammars_skip_thoughts) {
                return self.inject(&marker);
            }
            let logprob = self.settings.logprobs.map(|top| logprob(&self.model, logits, token, top));
            return Ok(Next::End(if bias > 0.0 { Finish::Length } else { Finish::Eos }, logprob));
        }
        let grammars = match (self.constrained, self.thoughts.is_inside()) {
            (false, _) => Grammars::None,
            (true, true) => Grammars::Armed,
            (true, false) => Grammars::All,
        };
        self.sampler.accept(token, grammars)?;

        let (piece, is_thought) = (self.utf8.push(self.model.piece(token)?), self.thoughts.is_inside());
        let split = self.thoughts.push(&piece);
        self.boundary.advance(&split.answer, self.utf8.is_mid_character());
        self.constrained = !self.thoughts.is_inside() || self.constrained && !self.settings.grammars_skip_thoughts;
        self.length += 1;
        let logprob = self.settings.logprobs.map(|top| logprob(&self.model, logits, token, top));
        Ok(Next::Token(Sampled {
            position: self.length - 1,
            token,
            piece,
            split,
            is_thought,
            was_drafted: drafted == Some(token),
            logprob,
        }))
    }

    /// Returns the text that was held back in case it began a marker.
    pub fn finish(mut self) -> Split {
        self.thoughts.flush()
    }

    fn inject(&mut self, marker: &str) -> Result<Next, Error> {
        let tokens = self.model.tokenize_fragment(marker, Special { add: false, parse: true })?;
        if tokens.is_empty() || self.length + tokens.len() > self.context {
            return Ok(Next::End(Finish::Length, None));
        }
        tokens.iter().try_for_each(|&token| self.sampler.accept(token, Grammars::None))?;
        self.thoughts.close();
        (self.utf8, self.constrained) = (Utf8Stream::default(), true);
        self.length += tokens.len();
        Ok(Next::Inject(tokens))
    }
}

fn logprob(model: &Model, logits: &[f32], token: Token, top: usize) -> Logprob {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
    let entry = |token: Token| {
        // JSON has no minus infinity.
        let logprob = (logits[token as usize] - highest - total).max(f32::MIN);
        Logprob { token_id: token, text: model.token_text(token).into_owned(), logprob, top: Vec::new() }
    };
    let likelier = |a: &Token, b: &Token| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut tokens: Vec<_> = (0..if top > 0 { logits.len() as Token } else { 0 }).collect();
    if top < tokens.len() {
        tokens.select_nth_unstable_by(top, likelier);
        tokens.truncate(top);
    }
    tokens.sort_unstable_by(likelier);
    Logprob { top: tokens.into_iter().map(entry).collect(), ..entry(token) }
}
