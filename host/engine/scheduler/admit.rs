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
            self.trim_finished(&sequence, length);
            let prefix = match &self.last_finished {
                Some(last_finished) => &last_finished.cells[..],
                None => self.running.get(source).map_or(&[][..], |member| &member.cells[..length]),
            };
            let reach = reach(&sequence, prefix, builder);
            if is_full && reach <= sequence.wanted_from {
                return Err(sequence);
            }
            let has_slot = self.last_finished.is_some() || !self.free_slots.is_empty();
            if has_slot && sequence.tokens.len() - reach + self.promised() <= self.cells.free() {
                let cells = prefix.to_vec();
                let Some(slot) = self
                    .last_finished
                    .take()
                    .map(|last_finished| last_finished.slot)
                    .or_else(|| self.fork(source, &cells))
                else {
                    return Err(sequence);
                };
                self.running.push(RunningSequence { sequence, slot, cached: cells.len(), cells, has_slid: false });
                return Ok(());
            }
            match self.idle_sequence() {
                Some(idle) => self.evict(idle),
                None => return Err(sequence),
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

    /// Cuts the sequence that finished last to the prefix that `newcomer` can use, or drops it if a running one
    /// offers as many tokens.
    fn trim_finished(&mut self, newcomer: &Sequence, offered: usize) {
        let Some(last_finished) = &mut self.last_finished else { return };
        match last_finished.reusable_by(newcomer) {
            length if length <= offered => self.drop_finished(),
            length => {
                self.cells.release(last_finished.cells.drain(length..));
                last_finished.cached = length;
                self.edits.push(CacheEdit::Truncate { slot: last_finished.slot, length });
            }
        }
    }

    /// Takes a free slot and gives it `cells`, which are a prefix of the running sequence `source`.
    fn fork(&mut self, source: usize, cells: &[Cell]) -> Option<usize> {
        let to = self.free_slots.pop_first()?;
        if !cells.is_empty() {
            cells.iter().for_each(|&cell| self.cells.hold(cell));
            self.edits.push(CacheEdit::Fork { from: self.running[source].slot, to, length: cells.len() });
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
