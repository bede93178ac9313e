//! What passes between a [`Job`](super::Job) and the [`Engine`](super::Engine). It is all plain
//! data, so the two can be on different threads.

use std::sync::Arc;

use super::router::Reader;
use crate::llama::Token;

/// Names a prompt within an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId {
    /// The job, by a number unique within the process.
    pub job: u64,
    /// The prompt's number in the job's input.
    pub prompt: u64,
}

/// A prompt ready to be decoded, with the rows that are wanted of it.
#[derive(Debug, Clone)]
pub struct Task {
    pub(super) id: TaskId,
    pub(super) tokens: Vec<Token>,
    pub(super) readers: Arc<[Reader]>,
    /// Positions, in order, each with an index in `readers`.
    pub(super) reads: Vec<(usize, usize)>,
}

impl Task {
    /// The number of tokens in its prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.tokens.len()
    }
}

/// Something that a step did for a task. Give it to the task's job.
#[derive(Debug)]
pub struct Event {
    /// The task.
    pub task: TaskId,
    pub(super) kind: EventKind,
}

#[derive(Debug)]
pub(super) enum EventKind {
    /// A reader's rows at a position of the prompt, in order of position.
    Read { reader: usize, position: usize, values: Arc<[f32]> },
    /// The last event of a task.
    Done,
}
