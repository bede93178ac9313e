//! Decides what each step decodes. Pure: it knows tokens, slots and cells, and no model.
//!
//! The prefix tree is implicit. Within a step, sequences that stand on the same cell and want the
//! same token share a row. Across steps, a newcomer takes over the longest cached prefix that ends
//! before the first row it wants, since a cached token yields no row.
//!
//! Invariants, which `tests.rs` checks:
//! - A sequence gets each position from its first wanted one exactly once, in order.
//! - A row is shared only by sequences with the same tokens and marks up to it.
//! - A block is computed in one step, and never cut.
//! - Cached tokens are reused only by a sequence that is no deeper than they were computed.
//! - The cache never overflows. When it is full the youngest sequence is evicted and later
//!   recomputed, so the oldest always advances.
//! - A paused job gets no rows, and gives up its slots and cells to whoever needs them.
//! - Only jobs of one depth share a step. They share its rows evenly, as far as each has use for them.
//! - A job that finds no room takes it from one that holds at least two slots more.

mod admit;
mod cells;
mod resize;
mod sequence;
#[cfg(test)]
mod tests;
mod turn;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use self::cells::{Cell, Cells};
pub use self::sequence::Sequence;
use self::sequence::{Key, Resident};
use self::turn::Turn;
use super::TaskId;
use super::site::Depth;
use crate::llama::{Keep, Row, Token};

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Rows in a step. A block that starts within them may go beyond.
    pub rows: usize,
    /// The session's sequences.
    pub slots: usize,
    /// The cache's cells. No sequence may be longer.
    pub cells: usize,
    /// Whether sequences may share rows and cells.
    pub share: bool,
    /// The length at which a sequence may start to lose its first cells.
    pub window: usize,
}

/// A change to the cache, made before the step's decode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edit {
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
    pub id: TaskId,
    pub slot: usize,
    pub start: usize,
    /// The step's row for each position from `start`.
    pub rows: Vec<usize>,
    /// The tokens of its last rows, if those are guesses.
    pub draft: Vec<Token>,
}

#[derive(Debug)]
pub struct Step {
    pub edits: Vec<Edit>,
    pub rows: Vec<Row>,
    /// For each row, a task that it belongs to and its position there, even if it is only recomputed.
    pub owners: Vec<(TaskId, usize)>,
    pub spans: Vec<Span>,
    /// Its deepest member's.
    pub depth: Depth,
}

impl Step {
    fn push(&mut self, token: Token, owner: (TaskId, usize)) -> usize {
        let mut row = Row::new(token, 0, Keep::Cache);
        row.sequences.clear();
        self.rows.push(row);
        self.owners.push(owner);
        self.rows.len() - 1
    }
}

/// The step being built.
struct Building {
    step: Step,
    /// Its rows, by the cell before them, their key and their depth.
    tree: HashMap<(Option<Cell>, Key, Depth), (usize, Cell)>,
    turn: Turn,
    /// The rows that each job has.
    taken: HashMap<u64, usize>,
}

impl Building {
    fn is_full_for(&self, job: u64) -> bool {
        !self.turn.jobs.contains(&job)
            || self.step.rows.len() >= self.turn.rows
            || self.taken.get(&job).is_some_and(|&rows| rows >= self.turn.share)
    }
}

pub struct Scheduler {
    limits: Limits,
    cells: Cells,
    free_slots: BTreeSet<usize>,
    /// Oldest first.
    residents: Vec<Resident>,
    /// The sequence that finished last, kept for its prefix.
    donor: Option<Resident>,
    /// By job.
    waiting: BTreeMap<u64, VecDeque<Sequence>>,
    /// Evicted while idle. They queue again when extended.
    parked: HashMap<TaskId, Sequence>,
    paused: BTreeSet<u64>,
    /// The job that found no slot or no cells in its last turn.
    starved: Option<u64>,
    last_turn: Option<Depth>,
    edits: Vec<Edit>,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            cells: Cells::new(limits.cells),
            free_slots: (0..limits.slots).collect(),
            residents: Vec::new(),
            donor: None,
            waiting: BTreeMap::new(),
            parked: HashMap::new(),
            paused: BTreeSet::new(),
            starved: None,
            last_turn: None,
            edits: Vec::new(),
        }
    }

    /// Pauses just these jobs.
    pub fn pause(&mut self, jobs: BTreeSet<u64>) {
        self.paused = jobs;
    }

    pub fn is_paused(&self, job: u64) -> bool {
        self.paused.contains(&job)
    }

    /// Queues sequences behind the others of their job, sorted so that common prefixes meet.
    pub fn submit(&mut self, mut sequences: Vec<Sequence>) {
        if self.limits.share {
            sequences.sort_by(|a, b| a.keys(0).cmp(b.keys(0)));
        }
        for sequence in sequences {
            self.waiting.entry(sequence.id.job).or_default().push_back(sequence);
        }
    }

    /// Appends tokens to an idle sequence.
    pub fn extend(&mut self, id: TaskId, tokens: &[Token]) {
        if let Some(resident) = self.residents.iter_mut().find(|resident| resident.sequence.id == id) {
            resident.sequence.tokens.extend(tokens);
        } else if let Some(mut sequence) = self.parked.remove(&id) {
            sequence.tokens.extend(tokens);
            self.waiting.entry(id.job).or_default().push_front(sequence);
        }
    }

    /// Forgets a sequence, in whatever state.
    pub fn finish(&mut self, id: TaskId) {
        if let Some(index) = self.residents.iter().position(|resident| resident.sequence.id == id) {
            let mut resident = self.residents.remove(index);
            resident.settled = resident.cells.len();
            let leaving = if self.limits.share { self.donor.replace(resident) } else { Some(resident) };
            leaving.map(|resident| self.release(resident));
        } else if self.parked.remove(&id).is_none()
            && let Some(queue) = self.waiting.get_mut(&id.job)
        {
            queue.retain(|sequence| sequence.id != id);
        }
    }

    /// The next step, or `None` if no sequence has tokens to feed. See [`turns`](Self::turns) for `pace`.
    pub fn step(&mut self, pace: impl Fn(Depth) -> usize) -> Option<Step> {
        self.residents.iter_mut().for_each(|resident| resident.settled = resident.cells.len());
        self.turns(pace).into_iter().find_map(|turn| self.step_for(turn))
    }

    fn step_for(&mut self, turn: Turn) -> Option<Step> {
        let step = Step { edits: Vec::new(), rows: Vec::new(), owners: Vec::new(), spans: Vec::new(), depth: Depth(0) };
        self.last_turn = Some(turn.depth);
        self.rebalance(&turn);
        let mut building = Building { step, tree: HashMap::new(), turn, taken: HashMap::new() };
        let mut index = 0;
        while index < self.residents.len() {
            index = self.feed(index, &mut building) + 1;
        }
        while self.admit(&building) {
            self.feed(self.residents.len() - 1, &mut building);
        }
        let mut step = Some(building.step).filter(|step| !step.rows.is_empty())?;
        step.edits = self.take_edits();
        if !self.limits.share {
            order_by_slot(&mut step);
        }
        Some(step)
    }

    /// All the tokens of a sequence that holds a slot.
    pub fn tokens(&self, id: TaskId) -> &[Token] {
        self.residents.iter().find(|resident| resident.sequence.id == id).map_or(&[], |it| &it.sequence.tokens)
    }

    /// Adds guesses to spans of the step just made that reach their sequence's end, as far as there are
    /// free cells. Each guess is a token of its sequence until it is rejected.
    pub fn speculate(&mut self, step: &mut Step, drafts: impl IntoIterator<Item = (usize, Vec<Token>)>) {
        for (span, mut draft) in drafts {
            let id = step.spans[span].id;
            let Some(resident) = self.residents.iter_mut().find(|it| it.sequence.id == id && it.sequence.is_idle())
            else {
                continue;
            };
            draft.truncate(self.cells.free());
            for &token in &draft {
                let (row, cell) = (step.push(token, (id, resident.cells.len())), self.cells.take());
                step.rows[row].sequences.push(resident.slot);
                step.spans[span].rows.push(row);
                self.cells.hold(cell);
                resident.cells.push(cell);
            }
            resident.has_slid |= resident.cells.len() >= self.limits.window;
            resident.sequence.tokens.extend(&draft);
            resident.sequence.wanted_from += draft.len();
            step.spans[span].draft = draft;
        }
        if !self.limits.share {
            order_by_slot(step);
        }
    }

    /// Takes back a sequence's last guesses, before anything else is done with it.
    pub fn reject(&mut self, id: TaskId, count: usize) {
        if let Some(resident) = self.residents.iter_mut().find(|resident| resident.sequence.id == id && count > 0) {
            let length = resident.cells.len() - count;
            self.cells.release(resident.cells.drain(length..));
            resident.sequence.tokens.truncate(length);
            resident.sequence.wanted_from = length;
            self.edits.push(Edit::Reject { slot: resident.slot, length });
        }
    }

    /// Adds as many of a resident's tokens to the step as fit. Returns its index afterwards.
    fn feed(&mut self, mut index: usize, building: &mut Building) -> usize {
        let Sequence { id, wanted_from, depth, .. } = self.residents[index].sequence;
        let mut span =
            Span { id, slot: self.residents[index].slot, start: wanted_from, rows: Vec::new(), draft: Vec::new() };
        while building.turn.jobs.contains(&id.job) {
            let resident = &self.residents[index];
            let is_full = match building.turn.is_paced && resident.is_streaming() {
                true => building.step.rows.len() >= self.limits.rows,
                false => building.is_full_for(id.job),
            };
            let position = resident.cells.len();
            let Some((token, mark)) = resident.sequence.key(position) else { break };
            let (key, block) =
                ((resident.cells.last().copied(), (token, mark), depth), resident.sequence.block(position));
            let (row, cell) = match building.tree.get(&key) {
                Some(&shared) => shared,
                None if position == block.start && is_full => break,
                None if !self.make_room(&mut index, block.end - position) => break,
                None => {
                    *building.taken.entry(id.job).or_default() += 1;
                    let fresh = (building.step.push(token, (id, position)), self.cells.take());
                    building.step.depth = building.step.depth.max(depth);
                    building.tree.extend(self.limits.share.then_some((key, fresh)));
                    fresh
                }
            };
            let resident = &mut self.residents[index];
            building.step.rows[row].sequences.push(resident.slot);
            span.rows.extend((resident.cells.len() >= wanted_from).then_some(row));
            resident.cells.push(cell);
            resident.has_slid |= resident.cells.len() >= self.limits.window;
            self.cells.hold(cell);
        }
        self.residents[index].sequence.wanted_from += span.rows.len();
        building.step.spans.extend(Some(span).filter(|span| !span.rows.is_empty()));
        index
    }

    /// Frees cells for the resident at `index`, which is kept up to date, at the cost of the
    /// donor, of idle residents, or of younger ones. None of these is in the step yet.
    fn make_room(&mut self, index: &mut usize, cells: usize) -> bool {
        if self.cells.free() < cells {
            self.drop_donor();
        }
        while self.cells.free() < cells {
            let youngest = Some(self.residents.len() - 1).filter(|youngest| youngest > index);
            let Some(victim) = self.idle_resident().or(youngest) else { return false };
            *index -= usize::from(victim < *index);
            self.evict(victim);
        }
        true
    }

    fn idle_resident(&self) -> Option<usize> {
        let rests = |sequence: &Sequence| sequence.is_idle() || self.is_paused(sequence.id.job);
        self.residents
            .iter()
            .rposition(|resident| rests(&resident.sequence) && resident.settled == resident.cells.len())
    }

    fn drop_donor(&mut self) {
        self.donor.take().map(|donor| self.release(donor));
    }

    fn evict(&mut self, index: usize) {
        let resident = self.residents.remove(index);
        match self.release(resident) {
            sequence if sequence.is_idle() => drop(self.parked.insert(sequence.id, sequence)),
            sequence => self.waiting.entry(sequence.id.job).or_default().push_front(sequence),
        }
    }

    fn release(&mut self, resident: Resident) -> Sequence {
        self.cells.release(resident.cells);
        self.free_slots.insert(resident.slot);
        self.edits.push(Edit::Truncate { slot: resident.slot, length: 0 });
        resident.sequence
    }
}

/// Stateful memory can only batch consecutive slots, and MTP needs each sequence's rows together.
fn order_by_slot(step: &mut Step) {
    let mut rows: Vec<_> = std::mem::take(&mut step.rows).into_iter().enumerate().collect();
    rows.sort_by_key(|(_, row)| row.sequences[0]);
    let mut moved_to = vec![0; rows.len()];
    rows.iter().enumerate().for_each(|(new, (old, _))| moved_to[*old] = new);
    step.spans.iter_mut().flat_map(|span| &mut span.rows).for_each(|row| *row = moved_to[*row]);
    step.owners = rows.iter().map(|(old, _)| step.owners[*old]).collect();
    step.rows = rows.into_iter().map(|(_, row)| row).collect();
}
