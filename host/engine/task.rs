//! What passes between a [`Job`](super::Job) and the [`Engine`](super::Engine). It is all plain
//! data, so the two can be on different threads.

use std::sync::Arc;

use super::generate::{Sampled, Split};
use super::steer::{Steered, mix};
use super::step_tap::SiteGroup;
use super::{Finish, Generation, Latency, Logprob};
use crate::llama::{MediaRow, Token};
use crate::prompt::Placed;

/// Identifies a prompt within an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId {
    /// The job's number, which is unique within the process.
    pub job: u64,
    /// The prompt's number in the job's input.
    pub prompt: u64,
}

/// A prompt ready to be decoded, with the rows that are wanted of it.
#[derive(Debug, Clone)]
pub struct Task {
    pub(super) id: TaskId,
    pub(super) tokens: Vec<Token>,
    pub(super) media: Vec<Placed>,
    pub(super) groups: Arc<[SiteGroup]>,
    /// The positions to capture, in order, each with an index into `groups`.
    pub(super) reads: Vec<(usize, usize)>,
    /// The indices of the groups that capture every generated token.
    pub(super) generated_reads: Vec<usize>,
    pub(super) steered: Vec<Steered>,
    pub(super) generate: Option<Arc<Generation>>,
}

impl Task {
    /// How many of its prompt's tokens are media.
    pub(crate) fn media_tokens(&self) -> usize {
        self.media.iter().map(|placed| placed.encoded.count()).sum()
    }

    /// The most rows that must go through one pass together: those of an image, whose rows all attend to each other.
    pub(super) fn unsplit_rows(&self) -> usize {
        self.media.iter().filter(|it| !it.encoded.is_causal()).map(|it| it.encoded.count()).max().unwrap_or(0)
    }

    /// The steerings that change a position, in order.
    pub(super) fn steering(&self, position: usize) -> impl Iterator<Item = &Steered> {
        self.steered.iter().filter(move |steered| steered.covers(position, self.tokens.len()))
    }

    /// A hash of the steering and media at each position of the prompt, and one more for all generated positions.
    /// Two prompts share a row only if these agree as well as the tokens.
    pub(super) fn hashes(&self) -> Vec<u64> {
        if self.steered.is_empty() && self.media.is_empty() {
            return Vec::new();
        }
        let hash = |position| self.steering(position).fold(0, |hash, steered| steered.after(hash));
        let mut hashes = Vec::from_iter((0..=self.tokens.len()).map(hash));
        // Media is shared whole or not at all.
        for placed in &self.media {
            let whole = hashes[placed.positions()].iter().fold(placed.hash, |whole, &hash| mix(whole, hash));
            hashes[placed.positions()].fill(whole);
        }
        hashes
    }

    pub(super) fn media_row(&self, position: usize) -> Option<MediaRow> {
        self.media.iter().find_map(|placed| placed.encoded.row(position.checked_sub(placed.start)?))
    }

    pub(crate) fn prompt_tokens(&self) -> usize {
        self.tokens.len()
    }
}

/// Something that a step did for a task. Give it to the task's job.
#[derive(Debug)]
pub struct Event {
    /// The task that it is about.
    pub task: TaskId,
    pub(super) kind: EventKind,
}

impl Event {
    /// The bytes of the rows that it carries.
    pub(crate) fn size(&self) -> usize {
        match &self.kind {
            EventKind::Read { values, .. } => size_of_val(&**values),
            EventKind::Token { reads, .. } => reads.iter().map(|(_, values)| size_of_val(&**values)).sum(),
            _ => 0,
        }
    }
}

#[derive(Debug)]
pub(super) enum EventKind {
    /// A group's rows at a position of the prompt. These events come in order of position.
    Read { group: usize, position: usize, values: Arc<[f32]> },
    /// A generated token, with each group's rows for it.
    Token { sampled: Sampled, reads: Vec<(usize, Arc<[f32]>)> },
    /// Tokens were fed to close a thought block.
    Injected { position: usize, tokens: Vec<Token> },
    /// The number of drafted tokens that a step checked. An engine that drafts sends it at least once.
    Drafted(usize),
    /// How long generation has taken so far.
    Latency(Latency),
    /// The last event of a task that generates: why it ended, text that had been held back, and the
    /// log-probability of the token that ended it.
    Ended { finish: Finish, rest: Split, logprob: Option<Logprob> },
    /// The last event of a task that does not generate.
    Done,
    /// The last event of a task whose sampling failed, or that does not fit the memory.
    Failed(String),
}
