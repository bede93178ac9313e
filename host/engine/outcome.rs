//! What a job reports of each prompt.

use std::collections::BTreeMap;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{Frame, Score, Unpatched};
use crate::llama::Token;
use crate::prompt::{Columns, Prompt, Record, ToolCall};

/// The result of one prompt. It is stored as a line of `results.jsonl`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The prompt's number in the input, from 0.
    pub prompt: u64,
    /// With `generate.samples`, the number that the prompt would have without them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub row: Option<u64>,
    /// With `generate.samples`, which of its row's samples it is, from 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<u64>,
    /// The value of its id column, or null.
    pub id: Json,
    /// The columns of its input record.
    pub columns: Columns,
    /// The tokens that the model saw, with -1 for each row of media.
    pub prompt_token_ids: Vec<Token>,
    /// The text of each of those tokens.
    pub prompt_tokens: Vec<String>,
    /// For each capture, the index of the prompt's first frame and the number of its frames.
    pub frames: IndexMap<String, (u64, u64)>,
    /// How many tokens it had and generated.
    pub usage: Usage,
    /// What plugins attached, by their names.
    pub plugins: serde_json::Map<String, Json>,
    /// For each capture whose read-out has `of`, the ids of the tokens that it names in this prompt.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub of: IndexMap<String, Vec<Token>>,
    /// The text of those tokens, and of the first ten of each row of a lens with `top`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub token_texts: BTreeMap<Token, String>,
    /// Its scores, unless the plan has none or the prompt failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<Score>,
    /// If the plan patches, the metric without any patch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<Unpatched>,
    /// What was generated, unless the plan does not generate or the prompt failed.
    #[serde(flatten, deserialize_with = "answer_if_any")]
    pub answer: Option<Answer>,
    /// How long generation took. It is not stored, so that a rerun gives the same bytes.
    #[serde(skip)]
    pub latency: Latency,
    /// If it generated, how many of its prompt's tokens were in the cache already. It is not stored either.
    #[serde(skip)]
    pub cached_tokens: u64,
    /// Why the prompt failed, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Outcome {
    /// Rebuilds the prompt from what the outcome records, which is all that a plugin can see of a prompt.
    pub(crate) fn to_prompt(&self) -> Prompt {
        let record = Record { number: self.prompt, columns: self.columns.clone(), origin: String::new() };
        let (tokens, pieces) = (self.prompt_token_ids.clone(), self.prompt_tokens.clone());
        Prompt { record, text: pieces.concat(), tokens, pieces, ..Prompt::default() }
    }
}

/// Without this, serde would read a damaged answer as None.
fn answer_if_any<'de, D: serde::Deserializer<'de>>(fields: D) -> Result<Option<Answer>, D::Error> {
    let fields = Json::deserialize(fields)?;
    let has_answer = ["text", "token_ids", "finish"].iter().any(|key| fields.get(key).is_some());
    has_answer.then(|| Answer::deserialize(fields).map_err(serde::de::Error::custom)).transpose()
}

/// Token counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The tokens of the prompt.
    pub prompt: u64,
    /// The generated tokens, thoughts included.
    pub generated: u64,
    /// The generated tokens inside thought blocks.
    pub thinking: u64,
}

impl Usage {
    pub(crate) fn add(&mut self, more: Self) {
        self.prompt = self.prompt.saturating_add(more.prompt);
        self.generated = self.generated.saturating_add(more.generated);
        self.thinking = self.thinking.saturating_add(more.thinking);
    }
}

/// What was generated for a prompt.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// The answer, without thoughts, markers or a stop string.
    pub text: String,
    /// What was inside thought blocks.
    pub thoughts: String,
    /// The calls that `text` makes of the chat's tools.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// Every token that the model chose, but the one that ended generation.
    pub token_ids: Vec<Token>,
    /// The text of each of those tokens.
    pub tokens: Vec<String>,
    /// Why it ended.
    pub finish: Finish,
    /// The plugin that halted it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<StoppedBy>,
    /// Each token's log-probability, if they were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<Logprob>>,
    /// The same for the token that ended it. Only `--verify` needs it, and it is not stored.
    #[serde(skip)]
    pub(crate) ending: Option<Logprob>,
    /// Tokens that were fed to the model to close a thought block.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub injected: Vec<Injected>,
    /// The counts of speculative decoding, if it was used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Drafted>,
}

/// A token's log-probability under the model itself, before any bias or sampler stage.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    /// The token's id.
    pub token_id: Token,
    /// Its text, with U+FFFD for part of a character.
    pub text: String,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// For a generated token, the likeliest tokens in its place, likeliest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top: Vec<Logprob>,
}

/// How many tokens speculative decoding drafted, and how many of them the model accepted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Drafted {
    /// The number of drafted tokens.
    pub drafted: u64,
    /// How many of them the model then chose.
    pub accepted: u64,
    /// `accepted / drafted`, or 0 if nothing was drafted.
    pub rate: f64,
}

impl Drafted {
    pub(crate) fn add(&mut self, drafted: u64, accepted: u64) {
        (self.drafted, self.accepted) = (self.drafted.saturating_add(drafted), self.accepted.saturating_add(accepted));
        self.rate = self.accepted as f64 / self.drafted.max(1) as f64;
    }
}

/// Why generation ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    #[default]
    Eos,
    /// A stop string appeared.
    Stop,
    /// It reached `max_tokens` or the end of the context, or `eog_ramp` ended it.
    Length,
    /// A tool call closed.
    ToolCall,
    /// A plugin halted it.
    Plugin,
}

impl Finish {
    /// Whether the answer was broken off, so that a tool call in it may be incomplete.
    pub(crate) fn is_cut_short(self) -> bool {
        matches!(self, Self::Length | Self::Plugin)
    }
}

/// The plugin that stopped a generation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoppedBy {
    /// The plugin's name in the pipeline.
    pub plugin: String,
    /// The reason that the plugin gave.
    pub reason: String,
}

/// Tokens that the model was fed without having chosen them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injected {
    /// The first token's position in the sequence.
    pub position: usize,
    /// The tokens' ids.
    pub token_ids: Vec<Token>,
}

/// Times from a prompt's first step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Latency {
    /// The time until its first token was sampled.
    pub first_token: Duration,
    /// The time until its last token was sampled.
    pub total: Duration,
}

/// One step of a generation, as it happens. A prompt's steps add up to its [`Answer`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The prompt's number.
    pub prompt: u64,
    /// The token. A last step has none if it only says that generation has ended.
    pub token: Option<Token>,
    /// What can now be shown of the answer. Part of a character or of a stop string comes later, or never.
    pub text: String,
    /// The byte of the answer at which the token's own text begins, whenever that is shown.
    pub start: usize,
    /// What can now be shown of the thoughts.
    pub thoughts: String,
    /// Whether the token is inside a thought block.
    pub is_thought: bool,
    /// The token's log-probability, if asked for.
    pub logprob: Option<Logprob>,
    /// The token's frames, not yet rounded to `dtype`.
    pub frames: Vec<Frame>,
    /// On the last step, why generation ended.
    pub finish: Option<Finish>,
}
