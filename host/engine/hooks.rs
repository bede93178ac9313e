//! The traits that built-in parts and plugins both implement, and what passes through them.

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::{Finish, Outcome, StoppedBy};
use crate::llama::Token;
use crate::prompt::Prompt;

/// Why a part could not do its work.
#[derive(Debug)]
#[non_exhaustive]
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
    /// Every generated token too.
    pub generated: bool,
}

/// Chooses the tokens of a capture. What it says of a prompt must not depend on other prompts.
///
/// `select` is called once for each prompt, in input order, before it is decoded. If it
/// `reads_frames`, `keep` follows for each frame by position, and then `retain`, interleaved with
/// those of other prompts. `finish` is called for every prompt, also one that failed before `select`.
pub trait Selector: Send {
    /// Picks tokens.
    fn select(&mut self, prompt: &Arc<Prompt>) -> Result<Selection, Fault>;

    /// Whether it judges frames by their values.
    fn reads_frames(&self) -> bool {
        false
    }

    /// Whether to keep the frame, as computed, of a token that it picked.
    fn keep(&mut self, _prompt: &Arc<Prompt>, _frame: &Frame) -> Result<bool, Fault> {
        Ok(true)
    }

    /// After a prompt's last frame, may remove some of the positions that it kept, which are in order.
    fn retain(&mut self, _prompt: &Arc<Prompt>, _kept: &mut Vec<usize>) -> Result<(), Fault> {
        Ok(())
    }

    /// A prompt is over.
    fn finish(&mut self, _prompt: &Arc<Prompt>, _outcome: &mut Outcome) -> Result<(), Fault> {
        Ok(())
    }
}

/// Can end a prompt's generation. What it says of a prompt must not depend on other prompts,
/// whose calls are interleaved with this one's.
///
/// `check` is called for each generated token in order, before any of its text is released.
pub trait StopCondition: Send {
    /// Judges the latest token.
    fn check(&mut self, prompt: &Arc<Prompt>, token: &Generated<'_>) -> Result<Verdict, Fault>;

    /// When generation has ended by itself, judges the text from byte `start`, which had been held
    /// back in case it began a thought block.
    fn check_rest(&mut self, _answer: &str, _start: usize) -> Verdict {
        Verdict::Continue { hold: 0 }
    }

    /// A prompt is over, however it ended.
    fn finish(&mut self, _prompt: &Arc<Prompt>, _outcome: &mut Outcome) -> Result<(), Fault> {
        Ok(())
    }
}

/// A generated token, as a [`StopCondition`] sees it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Generated<'a> {
    /// Its ordinal in the sequence.
    pub position: usize,
    /// The token.
    pub token: Token,
    /// The characters that it completes.
    pub piece: &'a str,
    /// Whether it is inside a thought block.
    pub is_thought: bool,
    /// The answer so far, this token's part included.
    pub answer: &'a str,
    /// The byte at which this token's part begins.
    pub start: usize,
    /// Its committed frames, as computed.
    pub frames: &'a [Frame],
}

/// What a [`StopCondition`] says.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Verdict {
    /// Go on.
    Continue {
        /// The bytes at the answer's end that must not be shown yet.
        hold: usize,
    },
    /// Stop. The token keeps its id and its frames.
    Stop {
        /// The bytes of the answer that stand.
        keep: usize,
        /// What the result says.
        finish: Finish,
        /// For a plugin's halt, who and why.
        by: Option<StoppedBy>,
    },
}

/// Receives a job's output, in input order however the work was scheduled.
///
/// For each prompt it gets the frames of the first capture by position, then those of the next,
/// and then `finish_prompt`. A failed prompt has no frames. `close` comes last and once, also
/// when the job has failed. After an error of its own, a sink gets nothing but `close`.
pub trait Sink: Send {
    /// A committed frame, with values as the plan's `dtype` stores them.
    fn frame(&mut self, prompt: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault>;

    /// A prompt is over. Later sinks see what this one adds to the outcome.
    fn finish_prompt(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault>;

    /// No more is coming.
    fn close(&mut self) -> Result<(), Fault>;

    /// Shows it a stored prompt: each of its frames, and then its end.
    fn prompt(&mut self, prompt: &Arc<Prompt>, frames: &[Frame], outcome: &mut Outcome) -> Result<(), Fault> {
        frames.iter().try_for_each(|frame| self.frame(prompt, frame))?;
        self.finish_prompt(prompt, outcome)
    }
}

/// So that its owner can still reach a sink that a job has.
impl<S: Sink> Sink for Arc<Mutex<S>> {
    fn frame(&mut self, prompt: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        self.lock().unwrap_or_else(PoisonError::into_inner).frame(prompt, frame)
    }

    fn finish_prompt(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        self.lock().unwrap_or_else(PoisonError::into_inner).finish_prompt(prompt, outcome)
    }

    fn close(&mut self) -> Result<(), Fault> {
        self.lock().unwrap_or_else(PoisonError::into_inner).close()
    }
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
    /// That token, unless it is media.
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
    pub(crate) fn token(prompt: u64, position: usize, token: Token, text: &str, phase: FramePhase) -> Self {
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
    /// Of a row of an image or a sound.
    Media,
    /// Of a generated token, as it was fed back.
    Generated,
    /// Of several tokens.
    Pooled,
}

impl std::fmt::Display for FramePhase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
