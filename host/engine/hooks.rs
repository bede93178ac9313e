//! Hooks: the selectors, stop conditions and sinks that a job calls. Built-in ones and plugins implement the same traits.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Finish, Frame, Outcome, Spill, StoppedBy};
use crate::llama::Token;
use crate::prompt::Prompt;

/// The hooks that a job has in addition to those that its plan describes.
#[derive(Default)]
pub struct Hooks {
    /// Selectors, each with the index of the capture that it selects tokens for.
    pub selectors: Vec<(usize, Box<dyn Selector>)>,
    /// Selectors, each with the index of the steering that it selects tokens for. None may read frames.
    pub steering_selectors: Vec<(usize, Box<dyn Selector>)>,
    /// Stop conditions, which are asked about each generated token after the plan's stop strings and tool markers.
    pub stops: Vec<Box<dyn StopCondition>>,
    /// Whether to keep each step of generation for [`Job::take_steps`](super::Job::take_steps).
    pub keep_steps: bool,
    /// The sinks, which get the job's output in this order.
    pub sinks: Vec<Box<dyn Sink>>,
    /// Where frames go when more than 32 MiB of them wait for earlier prompts. Without it they stay in memory.
    pub spill: Option<Box<dyn Spill>>,
}

/// Why a hook could not do its work.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fault {
    /// Something is wrong with one prompt. `on_error` decides what follows.
    Prompt(String),
    /// The hook itself is broken, which ends the job.
    Part(Box<dyn std::error::Error + Send + Sync>),
}

impl Fault {
    /// Says where a prompt's error arose.
    pub(super) fn within(self, place: &str) -> Self {
        match self {
            Self::Prompt(message) => Self::Prompt(format!("{place}: {message}")),
            broken => broken,
        }
    }

    /// Wraps the error of a broken hook.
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
    /// Whether every generated token is picked too.
    pub generated: bool,
}

/// Chooses the tokens of a capture. What it says of a prompt must not depend on other prompts.
///
/// `select` is called once for each prompt, in input order, before it is decoded. If it
/// `reads_frames`, `keep` follows for each frame by position, and then `retain`, interleaved with
/// those of other prompts. `finish` is called for every prompt, also one that failed before `select`.
pub trait Selector: Send {
    /// Picks tokens of a prompt that is about to be decoded.
    fn select(&mut self, prompt: &Arc<Prompt>) -> Result<Selection, Fault>;

    /// Whether it judges frames by their values.
    fn reads_frames(&self) -> bool {
        false
    }

    /// Decides whether to keep the frame of a token that it picked. The values are not yet rounded to `dtype`.
    fn keep(&mut self, _prompt: &Arc<Prompt>, _frame: &Frame) -> Result<bool, Fault> {
        Ok(true)
    }

    /// After a prompt's last frame, may remove some of the positions that it kept, which are in order.
    fn retain(&mut self, _prompt: &Arc<Prompt>, _kept: &mut Vec<usize>) -> Result<(), Fault> {
        Ok(())
    }

    /// Called when a prompt has finished. It may add to the prompt's outcome.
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

    /// Called when a prompt has finished, however it ended. It may add to the prompt's outcome.
    fn finish(&mut self, _prompt: &Arc<Prompt>, _outcome: &mut Outcome) -> Result<(), Fault> {
        Ok(())
    }
}

/// A generated token, as a [`StopCondition`] sees it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Generated<'a> {
    /// The token's position in the sequence.
    pub position: usize,
    /// The token's id.
    pub token: Token,
    /// The characters that it completes.
    pub piece: &'a str,
    /// Whether it is inside a thought block.
    pub is_thought: bool,
    /// The answer so far, this token's part included.
    pub answer: &'a str,
    /// The byte at which this token's part begins.
    pub start: usize,
    /// The token's frames that the selectors kept, not yet rounded to `dtype`.
    pub frames: &'a [Frame],
}

/// A [`StopCondition`]'s decision on a token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Verdict {
    /// Generation goes on.
    Continue {
        /// The bytes at the answer's end that must not be shown yet.
        hold: usize,
    },
    /// Generation stops. The token keeps its id and its frames.
    Stop {
        /// The length in bytes to which the answer is cut.
        keep: usize,
        /// The reason that the result gives.
        finish: Finish,
        /// If a plugin stopped it, the plugin's name and reason.
        by: Option<StoppedBy>,
    },
}

/// Receives a job's output, in input order however the work was scheduled.
///
/// For each prompt it gets the frames of the first capture by position, then those of the next,
/// and then `finish_prompt`. A failed prompt has no frames. `close` comes last and once, also
/// when the job has failed. After an error of its own, a sink gets nothing but `close`.
pub trait Sink: Send {
    /// Takes a frame, whose values are rounded to the plan's `dtype`.
    fn frame(&mut self, prompt: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault>;

    /// Called after a prompt's last frame. Later sinks see what this one adds to the outcome.
    fn finish_prompt(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault>;

    /// Called once, when no more output will come.
    fn close(&mut self) -> Result<(), Fault>;

    /// Takes a whole prompt of a stored run: each of its frames, and then its outcome.
    fn prompt(&mut self, prompt: &Arc<Prompt>, frames: &[Frame], outcome: &mut Outcome) -> Result<(), Fault> {
        frames.iter().try_for_each(|frame| self.frame(prompt, frame))?;
        self.finish_prompt(prompt, outcome)
    }
}

/// Lets the caller keep access to a sink that it has given to a job.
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
