//! What the scheduler is given, and what it keeps of a sequence that holds a slot.

use std::ops::Range;

use super::cells::Cell;
use crate::engine::site::Depth;
use crate::engine::task::SequenceId;
use crate::llama::Token;

/// A token and its hash. Two rows are equal if their keys and all keys before them are.
pub type Key = (Token, u64);

#[derive(Debug, Clone)]
pub struct Sequence {
    pub id: SequenceId,
    pub tokens: Vec<Token>,
    /// For each position, a hash of its steering and media. The last holds for all later positions.
    pub hashes: Vec<u64>,
    /// Positions that are computed together or not at all, in order: an image's, or all of an encoder's prompt.
    pub blocks: Vec<Range<usize>>,
    /// The first position whose row has yet to be reported.
    pub wanted_from: usize,
    /// The layer at which its rows enter the model. Its cells hold nothing of the layers below.
    pub entry: usize,
    pub depth: Depth,
    /// Whether generated tokens will be appended to it.
    pub generates: bool,
}

impl Sequence {
    /// Whether all its tokens have been fed, so that it waits to be extended or finished.
    pub fn is_idle(&self) -> bool {
        self.wanted_from >= self.tokens.len()
    }

    pub fn key(&self, position: usize) -> Option<Key> {
        Some((*self.tokens.get(position)?, self.hashes.get(position).or(self.hashes.last()).copied().unwrap_or(0)))
    }

    pub fn keys(&self, from: usize) -> impl Iterator<Item = Key> {
        (from..).map_while(|position| self.key(position))
    }

    /// The positions that must be computed with this one: its block, or itself alone.
    pub fn block(&self, position: usize) -> Range<usize> {
        let block = self.blocks.iter().find(|block| block.contains(&position));
        block.cloned().unwrap_or(position..position + 1)
    }
}

/// A sequence that holds a slot, and a cell for each token fed so far.
pub struct RunningSequence {
    pub sequence: Sequence,
    pub slot: usize,
    pub cells: Vec<Cell>,
    /// How many of the cells were filled before the step being built.
    pub cached: usize,
    /// How many of them it started from.
    pub reused: usize,
    /// Whether it has reached the end of the sliding window, so its first cells may be gone.
    pub has_slid: bool,
}

impl RunningSequence {
    /// Whether it generates, and has only its latest token left to feed.
    pub fn is_streaming(&self) -> bool {
        self.sequence.generates && !self.cells.is_empty() && self.cells.len() + 1 == self.sequence.tokens.len()
    }

    /// How many of this one's cached tokens `other` can start from.
    pub fn reusable_by(&self, other: &Sequence) -> usize {
        if self.has_slid { 0 } else { self.common_prefix(other) }
    }

    /// The same, if its first cells were sure to be there.
    pub fn common_prefix(&self, other: &Sequence) -> usize {
        let is_usable = self.sequence.entry <= other.entry && self.sequence.depth >= other.depth;
        let limit = if is_usable { self.cached.min(other.wanted_from) } else { 0 };
        other.block(self.sequence.keys(0).zip(other.keys(0)).take(limit).take_while(|(a, b)| a == b).count()).start
    }
}
