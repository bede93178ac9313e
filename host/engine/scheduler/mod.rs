//! Decides what each step decodes (continuous batching with prefix caching). It knows no model.
//!
//! A *slot* is one of the session's sequence ids, and a *cell* is one token's entry in the KV cache. A sequence
//! is *running* while it holds a slot.
//!
//! The prefix tree is implicit. Within a step, sequences whose last cell and next token are the same share a row.
//! Across steps, a new sequence starts from the longest cached prefix that ends before the first row that it
//! captures, since a cached token yields no row. That prefix is of a running sequence, or of a finished one.
//!
//! Invariants, which `tests.rs` checks:
//! - A sequence gets each position from its first wanted one exactly once, in order.
//! - A row is shared only by sequences with the same tokens and hashes up to it.
//! - A block, which is an image or a sound or an encoder's whole prompt, is computed in one step, and never cut.
//! - Cached tokens are reused only by a sequence that is no deeper than they were computed, and enters no lower.
//! - All rows of a step enter at the same layer.
//! - The cache never overflows. When it is full the youngest sequence is evicted and later
//!   recomputed, so the oldest always advances.
//! - A paused job gets no rows, and gives up its slots and cells to whoever needs them.
//! - Only jobs of one depth share a step. They share its rows evenly, as far as each has use for them.
//! - A job that finds no room evicts a sequence of a job that holds at least two slots more.

mod admit;
mod cells;
#[cfg(test)]
mod examples;
mod finished;
mod resize;
mod sequence;
#[cfg(test)]
mod tests;
mod turn;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use self::cells::{Cell, Cells};
pub use self::sequence::Sequence;
use self::sequence::{Key, RunningSequence};
use self::turn::Turn;
use super::site::Depth;
use super::task::SequenceId;
use crate::llama::{Keep, Row, Token};

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// The most rows in a step. A block that starts within them may go beyond.
    pub rows: usize,
    /// The number of slots.
    pub slots: usize,
    /// The number of cells. No sequence may be longer.
    pub cells: usize,
    /// Whether sequences may share rows and cells.
    pub share: bool,
    /// The sliding window: the length at which a sequence may start to lose its first cells.
    pub window: usize,
    /// Whether every sequence that generated stays cached when it has finished, until its room is needed.
    pub keeps_history: bool,
}

/// A change to the cache, made before the step's decode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheEdit {
    Truncate {
        slot: usize,
        length: usize,
    },
    /// Takes back drafted tokens of the last step.
    Reject {
        slot: usize,
        length: usize,
    },
    Fork {
        from: usize,
        to: usize,
        length: usize,
    },
}

/// The positions of a sequence that a step computes for the first time.
#[derive(Debug)]
pub struct Span {
    pub id: SequenceId,
    pub slot: usize,
    pub start: usize,
    /// The tokens that the sequence found in the cache when it got its slot.
    pub reused: usize,
    /// The step's row for each position from `start`.
    pub rows: Vec<usize>,
    /// The tokens of its last rows, if those are drafted.
    pub draft: Vec<Token>,
}

/// What one step decodes.
#[derive(Debug)]
pub struct SchedulerOutput {
    pub edits: Vec<CacheEdit>,
    pub rows: Vec<Row>,
    /// For each row, a task that it belongs to and its position there, even if it is only recomputed.
    pub owners: Vec<(SequenceId, usize)>,
    pub spans: Vec<Span>,
    /// The depth of its deepest sequence.
    pub depth: Depth,
}

impl SchedulerOutput {
    fn push(&mut self, token: Token, owner: (SequenceId, usize)) -> usize {
        let mut row = Row::new(token, 0, Keep::Cache);
        row.sequences.clear();
        self.rows.push(row);
        self.owners.push(owner);
        self.rows.len() - 1
    }
}

struct StepBuilder {
    step: SchedulerOutput,
    /// The step's rows and their cells, by the cell before them, their key and their depth.
    tree: HashMap<(Option<Cell>, Key, Depth), (usize, Cell)>,
    turn: Turn,
    /// The number of rows that each job has in the step.
    taken: HashMap<u64, usize>,
}

impl StepBuilder {
    fn is_full_for(&self, job: u64) -> bool {
        !self.turn.jobs.contains(&job)
            || self.step.rows.len() >= self.turn.rows
            || self.taken.get(&job).is_some_and(|&rows| rows >= self.turn.share)
    }
}

pub struct Scheduler {
    capacity: Capacity,
    cells: Cells,
    free_slots: BTreeSet<usize>,
    /// Oldest first.
    running: Vec<RunningSequence>,
    /// Sequences that are kept for their prefixes, least recently finished first.
    finished: Vec<RunningSequence>,
    /// Each job's queue.
    waiting: BTreeMap<u64, VecDeque<Sequence>>,
    /// Sequences that were evicted while idle. They queue again when they are extended.
    parked: HashMap<SequenceId, Sequence>,
    paused: BTreeSet<u64>,
    /// The job that found no slot or no cells in its last turn.
    starved: Option<u64>,
    last_turn: Option<(Depth, usize)>,
    edits: Vec<CacheEdit>,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            cells: Cells::new(capacity.cells),
            free_slots: (0..capacity.slots).collect(),
            running: Vec::new(),
            finished: Vec::new(),
            waiting: BTreeMap::new(),
            parked: HashMap::new(),
            paused: BTreeSet::new(),
            starved: None,
            last_turn: None,
            edits: Vec::new(),
        }
    }

    /// Pauses these jobs and resumes all others.
    pub fn pause(&mut self, jobs: BTreeSet<u64>) {
        self.paused = jobs;
    }

    pub fn is_paused(&self, job: u64) -> bool {
        self.paused.contains(&job)
    }

    /// Queues sequences behind the others of their job, sorted so that those with a common prefix are neighbours.
    pub fn submit(&mut self, mut sequences: Vec<Sequence>) {
        if self.capacity.share {
            sequences.sort_by(|a, b| a.keys(0).cmp(b.keys(0)));
        }
        for sequence in sequences {
            self.waiting.entry(sequence.id.job).or_default().push_back(sequence);
        }
    }

    /// Appends tokens to an idle sequence.
    pub fn extend(&mut self, id: SequenceId, tokens: &[Token]) {
        if let Some(member) = self.running.iter_mut().find(|member| member.sequence.id == id) {
            member.sequence.tokens.extend(tokens);
        } else if let Some(mut sequence) = self.parked.remove(&id) {
            sequence.tokens.extend(tokens);
            self.waiting.entry(id.job).or_default().push_front(sequence);
        }
    }

    /// Forgets a sequence, in whatever state.
    pub fn finish(&mut self, id: SequenceId) {
        if let Some(index) = self.running.iter().position(|member| member.sequence.id == id) {
            let member = self.running.remove(index);
            self.keep(member);
        } else if self.parked.remove(&id).is_none()
            && let Some(queue) = self.waiting.get_mut(&id.job)
        {
            queue.retain(|sequence| sequence.id != id);
        }
    }

    /// The next step, or `None` if no sequence has tokens to feed. See [`turns`](Self::turns) for `pace`.
    pub fn step(&mut self, pace: impl Fn(Depth) -> usize) -> Option<SchedulerOutput> {
        self.running.iter_mut().for_each(|member| member.cached = member.cells.len());
        self.turns(pace).into_iter().find_map(|turn| self.step_for(turn))
    }

    fn step_for(&mut self, turn: Turn) -> Option<SchedulerOutput> {
        let step = SchedulerOutput {
            edits: Vec::new(),
            rows: Vec::new(),
            owners: Vec::new(),
            spans: Vec::new(),
            depth: Depth(0),
        };
        self.last_turn = Some((turn.depth, turn.entry));
        self.rebalance(&turn);
        let mut builder = StepBuilder { step, tree: HashMap::new(), turn, taken: HashMap::new() };
        let mut index = 0;
        while index < self.running.len() {
            index = self.feed(index, &mut builder) + 1;
        }
        while self.admit(&builder) {
            self.feed(self.running.len() - 1, &mut builder);
        }
        let mut step = Some(builder.step).filter(|step| !step.rows.is_empty())?;
        step.edits = self.take_edits();
        if !self.capacity.share {
            order_by_slot(&mut step);
        }
        Some(step)
    }

    /// All the tokens of a sequence that holds a slot.
    pub fn tokens(&self, id: SequenceId) -> &[Token] {
        self.running.iter().find(|member| member.sequence.id == id).map_or(&[], |it| &it.sequence.tokens)
    }

    /// Adds drafted tokens to those spans of the latest step that reach their sequence's end, as far as there are
    /// free cells. A drafted token belongs to its sequence until it is rejected.
    pub fn speculate(&mut self, step: &mut SchedulerOutput, drafts: impl IntoIterator<Item = (usize, Vec<Token>)>) {
        for (span, mut draft) in drafts {
            let id = step.spans[span].id;
            let Some(member) = self.running.iter_mut().find(|it| it.sequence.id == id && it.sequence.is_idle()) else {
                continue;
            };
            draft.truncate(self.cells.free());
            for &token in &draft {
                let (row, cell) = (step.push(token, (id, member.cells.len())), self.cells.take());
                step.rows[row].sequences.push(member.slot);
                step.spans[span].rows.push(row);
                self.cells.hold(cell);
                member.cells.push(cell);
            }
            member.has_slid |= member.cells.len() >= self.capacity.window;
            member.sequence.tokens.extend(&draft);
            member.sequence.wanted_from += draft.len();
            step.spans[span].draft = draft;
        }
        if !self.capacity.share {
            order_by_slot(step);
        }
    }

    /// Takes back a sequence's last drafted tokens. Call it before anything else is done with the sequence.
    pub fn reject(&mut self, id: SequenceId, count: usize) {
        if let Some(member) = self.running.iter_mut().find(|member| member.sequence.id == id && count > 0) {
            let length = member.cells.len() - count;
            self.cells.release(member.cells.drain(length..));
            member.sequence.tokens.truncate(length);
            member.sequence.wanted_from = length;
            self.edits.push(CacheEdit::Reject { slot: member.slot, length });
        }
    }

    /// Adds as many of a running sequence's tokens to the step as fit. Returns its index, which evictions may change.
    fn feed(&mut self, mut index: usize, builder: &mut StepBuilder) -> usize {
        let Sequence { id, wanted_from, entry, depth, .. } = self.running[index].sequence;
        let RunningSequence { slot, reused, .. } = self.running[index];
        let mut span = Span { id, slot, start: wanted_from, reused, rows: Vec::new(), draft: Vec::new() };
        while builder.turn.jobs.contains(&id.job) && builder.turn.entry == entry {
            let member = &self.running[index];
            let is_full = match builder.turn.is_paced && member.is_streaming() {
                true => builder.step.rows.len() >= self.capacity.rows,
                false => builder.is_full_for(id.job),
            };
            let position = member.cells.len();
            let Some((token, hash)) = member.sequence.key(position) else { break };
            let (key, block) = ((member.cells.last().copied(), (token, hash), depth), member.sequence.block(position));
            let (row, cell) = match builder.tree.get(&key) {
                Some(&shared) => shared,
                None if position == block.start && is_full => break,
                None if !self.make_room(&mut index, block.end - position) => break,
                None => {
                    *builder.taken.entry(id.job).or_default() += 1;
                    let fresh = (builder.step.push(token, (id, position)), self.cells.take());
                    builder.step.depth = builder.step.depth.max(depth);
                    builder.tree.extend(self.capacity.share.then_some((key, fresh)));
                    fresh
                }
            };
            let member = &mut self.running[index];
            builder.step.rows[row].sequences.push(member.slot);
            span.rows.extend((member.cells.len() >= wanted_from).then_some(row));
            member.cells.push(cell);
            member.has_slid |= member.cells.len() >= self.capacity.window;
            self.cells.hold(cell);
        }
        self.running[index].sequence.wanted_from += span.rows.len();
        builder.step.spans.extend(Some(span).filter(|span| !span.rows.is_empty()));
        index
    }

    /// Frees cells for the running sequence at `index`, and keeps `index` up to date. It evicts finished
    /// sequences, then idle ones, then younger ones. None of these is in the step yet.
    fn make_room(&mut self, index: &mut usize, cells: usize) -> bool {
        while self.cells.free() < cells {
            if self.shed_finished(None) {
                continue;
            }
            let youngest = Some(self.running.len() - 1).filter(|youngest| youngest > index);
            let Some(victim) = self.idle_sequence().or(youngest) else { return false };
            *index -= usize::from(victim < *index);
            self.evict(victim);
        }
        true
    }

    fn idle_sequence(&self) -> Option<usize> {
        let rests = |sequence: &Sequence| sequence.is_idle() || self.is_paused(sequence.id.job);
        self.running.iter().rposition(|member| rests(&member.sequence) && member.cached == member.cells.len())
    }

    fn evict(&mut self, index: usize) {
        let member = self.running.remove(index);
        match self.release(member) {
            sequence if sequence.is_idle() => drop(self.parked.insert(sequence.id, sequence)),
            sequence => self.waiting.entry(sequence.id.job).or_default().push_front(sequence),
        }
    }

    fn release(&mut self, member: RunningSequence) -> Sequence {
        self.cells.release(member.cells);
        self.free_slots.insert(member.slot);
        self.edits.push(CacheEdit::Truncate { slot: member.slot, length: 0 });
        member.sequence
    }
}

/// Stateful memory can only batch consecutive slots, and MTP needs each sequence's rows together.
fn order_by_slot(step: &mut SchedulerOutput) {
    let mut rows: Vec<_> = std::mem::take(&mut step.rows).into_iter().enumerate().collect();
    rows.sort_by_key(|(_, row)| row.sequences[0]);
    let mut moved_to = vec![0; rows.len()];
    rows.iter().enumerate().for_each(|(new, (old, _))| moved_to[*old] = new);
    step.spans.iter_mut().flat_map(|span| &mut span.rows).for_each(|row| *row = moved_to[*row]);
    step.owners = rows.iter().map(|(old, _)| step.owners[*old]).collect();
    step.rows = rows.into_iter().map(|(_, row)| row).collect();
}
