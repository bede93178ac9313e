//! The traits that built-in parts and plugins both implement, and what passes through them.

use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::llama::Token;
use crate::prompt::{Columns, Prompt};

/// Why a part could not do its work.
#[derive(Debug)]
pub enum Fault {
    /// Something is wrong with one prompt. `on_error` decides what follows.
    Prompt(String),
    /// The part itself is broken, which ends the job.
    Part(Box<dyn std::error::Error + Send + Sync>),
}

impl Fault {
    /// Wraps the error of a broken part.
    pub fn part(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Part(error.into())
    }
}

impl From<crate::prompt::Error> for Fault {
    fn from(error: crate::prompt::Error) -> Self {
        Self::Prompt(error.to_string())
    }
}

/// The tokens that a selector picks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selection {
    /// Positions in the prompt, in any order.
    pub positions: Vec<usize>,
}

/// Chooses the tokens of a capture. What it says of a prompt must not depend on other prompts.
///
/// `select` is called once for each prompt, in input order, before it is decoded.
pub trait Selector: Send {
    /// Picks tokens.
    fn select(&mut self, prompt: &Prompt) -> Result<Selection, Fault>;
}

/// Receives a job's output, in input order however the work was scheduled.
///
/// For each prompt it gets the frames of the first capture by position, then those of the next,
/// and then `finish_prompt`. A failed prompt has no frames. `close` comes last and once, also
/// when the job has failed, perhaps in the middle of a prompt.
pub trait Sink: Send {
    /// A committed frame, with values as the plan's `dtype` stores them.
    fn frame(&mut self, prompt: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault>;

    /// A prompt is over. Later sinks see what this one adds to the outcome.
    fn finish_prompt(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault>;

    /// No more is coming.
    fn close(&mut self) -> Result<(), Fault>;
}

/// One entry of a capture's array.
#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    /// The capture's index in the plan.
    pub capture: usize,
    /// Where it is from.
    pub origin: Origin,
    /// Its rows end to end.
    pub values: Arc<[f32]>,
}

/// Where a frame is from: a line of a capture's index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The prompt's number in the input.
    pub prompt: u64,
    /// The token's ordinal in its sequence; for `rows`, the latest token's. `None` if pooled.
    pub position: Option<usize>,
    /// That token.
    pub token_id: Option<Token>,
    /// Its text.
    pub text: Option<String>,
    /// What kind of frame it is.
    pub phase: FramePhase,
    /// For `rows`, each row's position.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub positions: Vec<usize>,
    /// If pooled, over how many tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

impl Origin {
    pub(super) fn token(prompt: u64, position: usize, token: Token, text: &str, phase: FramePhase) -> Self {
        let (position, token_id, text) = (Some(position), Some(token), Some(text.to_owned()));
        Self { prompt, position, token_id, text, phase, positions: Vec::new(), count: None }
    }

    pub(super) fn pooled(prompt: u64, count: usize) -> Self {
        let (phase, count) = (FramePhase::Pooled, Some(count));
        Self { prompt, position: None, token_id: None, text: None, phase, positions: Vec::new(), count }
    }
}

/// What kind of frame it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FramePhase {
    /// Of a token of the prompt.
    Prompt,
    /// Of several tokens.
    Pooled,
}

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
    /// The tokens that the model saw.
    pub prompt_token_ids: Vec<Token>,
    /// Their text.
    pub prompt_tokens: Vec<String>,
    /// For each capture, the index of the prompt's first frame and the number of its frames.
    pub frames: IndexMap<String, (u64, u64)>,
    /// Token counts.
    pub usage: Usage,
    /// What plugins attached, by their names.
    pub plugins: serde_json::Map<String, Json>,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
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
