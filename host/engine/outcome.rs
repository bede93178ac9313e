//! What a job reports of each prompt.

use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{Frame, Logprob};
use crate::llama::Token;
use crate::prompt::{Columns, Prompt, Record};

/// What became of a prompt: a line of `results.jsonl`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Its number in the input.
    pub prompt: u64,
    /// The value of its id column, or null.
    pub id: Json,
    /// Its row.
    pub columns: Columns,
    /// The tokens that the model saw, with -1 for each row of media.
    pub prompt_token_ids: Vec<Token>,
    /// Their text.
    pub prompt_tokens: Vec<String>,
    /// For each capture, the index of the prompt's first frame and the number of its frames.
    pub frames: IndexMap<String, (u64, u64)>,
    /// Token counts.
    pub usage: Usage,
    /// What plugins attached, by their names.
    pub plugins: serde_json::Map<String, Json>,
    /// What was generated, unless the plan does not generate or the prompt failed.
    #[serde(flatten, deserialize_with = "answer_if_any")]
    pub answer: Option<Answer>,
    /// How long generation took. It is not stored, so that a rerun gives the same bytes.
    #[serde(skip)]
    pub latency: Latency,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Outcome {
    /// Its prompt, as far as it records that: all that a plugin can see of one.
    pub(crate) fn to_prompt(&self) -> Prompt {
        let record = Record { number: self.prompt, columns: self.columns.clone(), origin: String::new() };
        let (tokens, pieces) = (self.prompt_token_ids.clone(), self.prompt_tokens.clone());
        Prompt { record, text: pieces.concat(), tokens, pieces, ..Prompt::default() }
    }
}

/// Left to itself, serde would take an answer that it cannot read for none.
fn answer_if_any<'de, D: serde::Deserializer<'de>>(fields: D) -> Result<Option<Answer>, D::Error> {
    let fields = Json::deserialize(fields)?;
    let has_answer = ["text", "token_ids", "finish"].iter().any(|key| fields.get(key).is_some());
    has_answer.then(|| Answer::deserialize(fields).map_err(serde::de::Error::custom)).transpose()
}

/// Token counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// In the prompt.
    pub prompt: u64,
    /// Generated, thoughts included.
    pub generated: u64,
    /// Generated inside thought blocks.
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
    /// Every token that the model chose, but the one that ended generation.
    pub token_ids: Vec<Token>,
    /// Their text.
    pub tokens: Vec<String>,
    /// Why it ended.
    pub finish: Finish,
    /// The plugin that halted it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<StoppedBy>,
    /// For each token, if asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<Logprob>>,
    /// The same for the token that ended it. Only `--verify` needs it, and it is not stored.
    #[serde(skip)]
    pub(crate) ending: Option<Logprob>,
    /// Tokens that were fed to the model to close a thought block.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub injected: Vec<Injected>,
    /// How its drafts fared, if it had any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Drafted>,
}

/// How drafts fared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Drafted {
    /// Tokens guessed.
    pub drafted: u64,
    /// Those that the model then chose.
    pub accepted: u64,
    /// Their share; 0 if nothing was guessed.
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
    /// `max_tokens`, the soft landing, or a full context.
    Length,
    /// A tool call closed.
    ToolCall,
    /// A plugin halted it.
    Plugin,
}

/// A plugin's halt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoppedBy {
    /// The plugin's name in the pipeline.
    pub plugin: String,
    /// What it said.
    pub reason: String,
}

/// Tokens that the model was fed without having chosen them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injected {
    /// The first one's ordinal in the sequence.
    pub position: usize,
    /// The tokens.
    pub token_ids: Vec<Token>,
}

/// Times from a prompt's first step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Latency {
    /// To the choice of its first token.
    pub first_token: Duration,
    /// To that of its last.
    pub total: Duration,
}

/// A piece of a generation, as it happens. A prompt's steps add up to its [`Answer`].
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
    /// The token's frames, as computed.
    pub frames: Vec<Frame>,
    /// On the last step, why generation ended.
    pub finish: Option<Finish>,
}
