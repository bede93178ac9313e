//! What the scheduler is given, and what it keeps of a sequence that holds a slot.

use std::ops::Range;

use super::cells::Cell;
use crate::engine::TaskId;
use crate::engine::site::Depth;
use crate::llama::Token;

/// Rows with equal keys and equal rows before them are equal.
pub type Key = (Token, u64);

#[derive(Debug, Clone)]
pub struct Sequence {
    pub id: TaskId,
    pub tokens: Vec<Token>,
    /// By position, a hash of what shapes the row besides its token. The last holds for all later positions.
    pub marks: Vec<u64>,
    /// Positions that are computed together or not at all, in order.
    pub blocks: Vec<Range<usize>>,
    /// The first position whose row has yet to be reported.
    pub wanted_from: usize,
    pub depth: Depth,
    /// Whether it will be extended.
    pub grows: bool,
}

impl Sequence {
    /// It has been given all it asked for, and waits to be extended or finished.
    pub fn is_idle(&self) -> bool {
        self.wanted_from >= self.tokens.len()
    }

    pub fn key(&self, position: usize) -> Option<Key> {
        Some((*self.tokens.get(position)?, self.marks.get(position).or(self.marks.last()).copied().unwrap_or(0)))
    }

    pub fn keys(&self, from: usize) -> impl Iterator<Item = Key> {
        (from..).map_while(|position| self.key(position))
    }

    /// The positions that go with this one: its block, or itself.
    pub fn block(&self, position: usize) -> Range<usize> {
        let block = self.blocks.iter().find(|block| block.contains(&position));
        block.cloned().unwrap_or(position..position + 1)
    }
}

/// A sequence that holds a slot, and a cell for each token fed so far.
pub struct Resident {
    pub sequence: Sequence,
    pub slot: usize,
    pub cells: Vec<Cell>,
    /// How many of the cells were filled before the step being built.
    pub settled: usize,
    /// It has reached the end of the sliding window, so its first cells may be gone.
    pub has_slid: bool,
}

impl Resident {
    /// Whether it generates, and has only its latest token left to feed.
    pub fn is_streaming(&self) -> bool {
        self.sequence.grows && !self.cells.is_empty() && self.cells.len() + 1 == self.sequence.tokens.len()
    }

    /// How many of this one's cached tokens `other` can start from.
    pub fn reusable_by(&self, other: &Sequence) -> usize {
        let is_usable = self.sequence.depth >= other.depth && !self.has_slid;
        let limit = if is_usable { self.settled.min(other.wanted_from) } else { 0 };
        other.block(self.sequence.keys(0).zip(other.keys(0)).take(limit).take_while(|(a, b)| a == b).count()).start
    }
}
