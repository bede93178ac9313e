//! Scores: the log-probabilities of a prompt's own tokens and of some choices that could follow it, and their metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::readout::{Kept, Readout};
use super::step_tap::SiteGroup;
use super::{Point, Site};
use crate::llama::{Model, Token};
use crate::prompt::Template;

/// What is scored of each prompt. A pipeline's `score` gives one.
#[derive(Debug, Clone)]
pub struct Scoring {
    pub(crate) prompt: bool,
    pub(crate) choices: Choices,
    /// Renders the index of the right choice.
    pub(crate) correct: Option<Template>,
    /// If it ranks tokens, the number of the likeliest that it reports in each place.
    pub(crate) top: Option<usize>,
    /// Its one site gives the log-probability of the token that comes next.
    pub(super) group: SiteGroup,
}

#[derive(Debug, Clone)]
pub(crate) enum Choices {
    Templates(Vec<Template>),
    /// The name of a column that holds a list of texts.
    Column(String),
}

impl Scoring {
    /// The most choices of one prompt.
    pub(crate) const MOST_CHOICES: usize = 1000;

    /// Fails if the model has no logits.
    pub(crate) fn new(
        model: &Model,
        prompt: bool,
        choices: Choices,
        correct: Option<Template>,
    ) -> Result<Self, String> {
        Ok(Self { prompt, choices, correct, top: None, group: Self::group(model, None)? })
    }

    /// Scores the prompt's own tokens, and ranks each among `top` of the likeliest in its place.
    pub(crate) fn ranking(model: &Model, top: usize) -> Result<Self, String> {
        let group = Self::group(model, Some(top.min(model.vocab_size())))?;
        Ok(Self { prompt: true, choices: Choices::Templates(Vec::new()), correct: None, top: Some(top), group })
    }

    fn group(model: &Model, top: Option<usize>) -> Result<SiteGroup, String> {
        let readout = Readout::logits(model, true, true, Kept::Next(top))?;
        let graph = model.graph().map_err(|error| error.to_string())?;
        let site = Site::point(graph, Point::FinalNorm, 0).map_err(|error| error.to_string())?;
        Ok([site.with_readout(&Arc::new(readout))?].into())
    }
}

/// What the model makes of a token, given those before it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ScoredToken {
    pub logprob: f32,
    pub is_greedy: bool,
    /// 1 for the likeliest token. Only a [ranking](Scoring::ranking) gives this and `top`.
    pub rank: Option<usize>,
    /// The likeliest tokens in its place with their log-probabilities, likeliest first.
    pub top: Vec<(Token, f32)>,
}

impl ScoredToken {
    /// Reads what [`Kept::Next`] writes.
    pub(super) fn read(values: &[f32]) -> Self {
        let ranked = values.get(3..).unwrap_or_default();
        let (logprobs, ids) = ranked.split_at(ranked.len() / 2);
        Self {
            logprob: values[0],
            is_greedy: values[1] > 0.0,
            rank: values.get(2).map(|&rank| rank as usize),
            top: ids.iter().zip(logprobs).map(|(&id, &logprob)| (id as Token, logprob)).collect(),
        }
    }
}

/// The scores of one prompt.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Score {
    /// Each token's log-probability given those before it, if they were asked for. The first token and media have none.
    pub prompt_logprobs: Option<Vec<Option<f32>>>,
    /// The choices, in the order written.
    pub choices: Vec<ScoredChoice>,
    /// The index of the choice with the largest log-probability.
    pub best: Option<usize>,
    /// The index of the right choice, if the pipeline names one.
    pub correct: Option<usize>,
    /// The prompt's tokens by position, if they were ranked. They are not stored.
    #[serde(skip)]
    pub(crate) ranked: BTreeMap<usize, ScoredToken>,
}

/// A text that could follow a prompt, and how likely the model finds it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScoredChoice {
    /// The choice as it was rendered.
    pub text: String,
    /// The tokens that were scored, which include the prompt's trailing white space.
    pub token_ids: Vec<Token>,
    /// The sum of their log-probabilities.
    pub logprob: f64,
    /// Whether each of them is the likeliest token in its place.
    pub greedy: bool,
}

impl Score {
    /// The index of the first choice with the largest `value`.
    pub(super) fn best_by(&self, value: impl Fn(&ScoredChoice) -> f64) -> Option<usize> {
        let values = self.choices.iter().map(value).enumerate();
        values.reduce(|best, next| if next.1 > best.1 { next } else { best }).map(|(index, _)| index)
    }
}

/// Sums over the scores of some prompts, from which their metrics follow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ScoreSums {
    tokens: u64,
    logprob: f64,
    /// The prompts that have a right choice.
    judged: u64,
    right: u64,
    right_by_characters: u64,
    probability: f64,
}

impl ScoreSums {
    /// The name and the value of each metric that the prompts have.
    pub fn metrics(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let perplexity =
            (self.tokens > 0).then(|| ("perplexity", (-self.logprob / self.tokens as f64).exp().min(f64::MAX)));
        let of_choices = [
            ("accuracy", self.right as f64),
            ("accuracy_norm", self.right_by_characters as f64),
            ("mean_correct_probability", self.probability),
        ];
        let of_choices = (self.judged > 0).then(|| of_choices.map(|(name, sum)| (name, sum / self.judged as f64)));
        perplexity.into_iter().chain(of_choices.into_iter().flatten())
    }

    pub(crate) fn count(&mut self, score: &Score) {
        for &logprob in score.prompt_logprobs.iter().flatten().flatten() {
            (self.tokens, self.logprob) = (self.tokens + 1, self.logprob + f64::from(logprob));
        }
        let Some(right) = score.correct.and_then(|index| score.choices.get(index)) else { return };
        // lm-evaluation-harness does not count the space that it puts before a choice.
        let characters = |text: &str| text.strip_prefix(' ').unwrap_or(text).chars().count().max(1) as f64;
        self.judged += 1;
        self.right += u64::from(score.best == score.correct);
        self.right_by_characters += u64::from(score.best_by(|it| it.logprob / characters(&it.text)) == score.correct);
        self.probability += score.choices.iter().map(|it| (it.logprob - right.logprob).exp()).sum::<f64>().recip();
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.tokens = self.tokens.saturating_add(more.tokens);
        self.judged = self.judged.saturating_add(more.judged);
        self.right = self.right.saturating_add(more.right);
        self.right_by_characters = self.right_by_characters.saturating_add(more.right_by_characters);
        (self.logprob, self.probability) = (self.logprob + more.logprob, self.probability + more.probability);
    }
}
