//! Which waiting sequence gets a slot, and which cached prefix it starts from.

use std::collections::VecDeque;

use super::cells::Cell;
use super::sequence::RunningSequence;
use super::{CacheEdit, Scheduler, Sequence, StepBuilder, Turn};

/// Cells left free for each growing sequence when admitting, so that a new sequence is not evicted at once.
const WATERMARK: usize = 32;

impl Scheduler {
    fn held_by(&self, job: u64) -> usize {
        self.running.iter().filter(|member| member.sequence.id.job == job).count()
    }

    /// Evicts the youngest sequence of the job with the most slots, if a job with at least two fewer waits and has its turn.
    pub(super) fn rebalance(&mut self, turn: &Turn) {
        let waits = |job: &u64| !self.is_paused(*job) && self.waiting.get(job).is_some_and(|queue| !queue.is_empty());
        self.starved = self.starved.filter(waits);
        let Some(starved) = self.starved.filter(|job| turn.jobs.contains(job)) else { return };
        let holdings = self.running.iter().map(|member| self.held_by(member.sequence.id.job));
        match holdings.enumerate().max_by_key(|&(_, held)| held) {
            Some((largest, held)) if held >= self.held_by(starved) + 2 => self.evict(largest),
            _ => {}
        }
    }

    /// Gives a slot to the next sequence of the job that holds the fewest. Returns whether it found room.
    pub(super) fn admit(&mut self, builder: &StepBuilder) -> bool {
        self.waiting.retain(|_, queue| !queue.is_empty());
        self.starved.take_if(|job| builder.turn.jobs.contains(job));
        let is_due = |next: &&Sequence| builder.turn.jobs.contains(&next.id.job) && builder.turn.entry == next.entry;
        let jobs = self.waiting.values().filter_map(VecDeque::front).filter(is_due).map(|next| next.id.job);
        let Some(job) = jobs.min_by_key(|&job| (builder.is_full_for(job), self.held_by(job))) else { return false };
        // Room that comes free is left for a job with fewer slots whose turn is yet to come.
        if self.starved.is_some_and(|starved| self.held_by(starved) < self.held_by(job)) {
            return false;
        }
        let Some(sequence) = self.waiting.get_mut(&job).and_then(VecDeque::pop_front) else { return false };
        let refused = self.assign_slot(sequence, builder).err();
        let admitted = refused.is_none();
        self.starved = Some(job).filter(|_| !admitted && !builder.is_full_for(job)).or(self.starved);
        refused.into_iter().for_each(|sequence| self.waiting.entry(job).or_default().push_front(sequence));
        admitted
    }

    #[expect(clippy::result_large_err, reason = "the sequence goes back into its queue")]
    fn assign_slot(&mut self, sequence: Sequence, builder: &StepBuilder) -> Result<(), Sequence> {
        let is_full = builder.is_full_for(sequence.id.job);
        loop {
            let reusable =
                self.running.iter().filter(|_| self.capacity.share).map(|member| member.reusable_by(&sequence));
            let (source, length) = reusable.enumerate().max_by_key(|&(_, length)| length).unwrap_or_default();
            let finished = self.finished_prefix(&sequence, length);
            let (source, length) = match finished {
                Some(prefix) => (self.finished.get(prefix.index), prefix.length),
                None => (self.running.get(source), length),
            };
            let prefix = source.map_or(&[][..], |member| &member.cells[..length]);
            let reach = reach(&sequence, prefix, builder);
            if is_full && reach <= sequence.wanted_from {
                return Err(sequence);
            }
            let inherited = finished.filter(|&prefix| self.is_inherited(prefix, &sequence));
            let has_slot = inherited.is_some() || !self.free_slots.is_empty();
            let needed = sequence.tokens.len() - reach + self.promised();
            if has_slot && needed <= self.cells.free() {
                let (cells, from) = (prefix.to_vec(), source.map_or(0, |member| member.slot));
                let inherited = inherited.map(|prefix| self.finished.remove(prefix.index));
                let has_slid = inherited.as_ref().is_some_and(|member| member.has_slid);
                let Some(slot) = inherited.map(|member| member.slot).or_else(|| self.fork(from, &cells)) else {
                    return Err(sequence);
                };
                self.running.push(RunningSequence { sequence, slot, cached: length, reused: length, cells, has_slid });
                return Ok(());
            }
            // A sequence that has to wait for running ones anyway leaves the history as it is.
            if needed > self.cells.free() + self.finished_cells() || !self.shed_finished(finished) {
                let Some(idle) = self.idle_sequence() else { return Err(sequence) };
                self.evict(idle);
            }
        }
    }

    /// The cells that the running sequences are yet to take.
    fn promised(&self) -> usize {
        let unfed = |it: &RunningSequence| {
            it.sequence.tokens.len() - it.cells.len() + if it.sequence.generates { WATERMARK } else { 0 }
        };
        self.running.iter().map(unfed).sum()
    }

    /// Takes a free slot and gives it `cells`, which are a prefix of those of the slot `from`.
    fn fork(&mut self, from: usize, cells: &[Cell]) -> Option<usize> {
        let to = self.free_slots.pop_first()?;
        if !cells.is_empty() {
            cells.iter().for_each(|&cell| self.cells.hold(cell));
            self.edits.push(CacheEdit::Fork { from, to, length: cells.len() });
        }
        Some(to)
    }
}

/// How many of its tokens a sequence that starts from `prefix` gets without a new row.
fn reach(sequence: &Sequence, prefix: &[Cell], builder: &StepBuilder) -> usize {
    let follow = |cell: &mut Option<Cell>, key| {
        *cell = Some(builder.tree.get(&(*cell, key, sequence.depth))?.1);
        Some(())
    };
    prefix.len() + sequence.keys(prefix.len()).scan(prefix.last().copied(), follow).count()
}
