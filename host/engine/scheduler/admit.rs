//! Which waiting sequence gets a slot, and which cached prefix it starts from.

use std::collections::VecDeque;

use super::cells::Cell;
use super::sequence::Resident;
use super::{Building, Edit, Scheduler, Sequence, Turn};

/// Cells left free for each growing sequence when admitting, so that a newcomer is not evicted at once.
const HEADROOM: usize = 32;

impl Scheduler {
    fn held_by(&self, job: u64) -> usize {
        self.residents.iter().filter(|resident| resident.sequence.id.job == job).count()
    }

    /// Evicts the youngest sequence of the job with the most slots, if a job with far fewer waits and has its turn.
    pub(super) fn rebalance(&mut self, turn: &Turn) {
        let waits = |job: &u64| !self.is_paused(*job) && self.waiting.get(job).is_some_and(|queue| !queue.is_empty());
        self.starved = self.starved.filter(waits);
        let Some(starved) = self.starved.filter(|job| turn.jobs.contains(job)) else { return };
        let holdings = self.residents.iter().map(|resident| self.held_by(resident.sequence.id.job));
        match holdings.enumerate().max_by_key(|&(_, held)| held) {
            Some((richest, held)) if held >= self.held_by(starved) + 2 => self.evict(richest),
            _ => {}
        }
    }

    /// Gives a slot to the next sequence of the job that holds the fewest, if it is worth it.
    pub(super) fn admit(&mut self, building: &Building) -> bool {
        self.waiting.retain(|_, queue| !queue.is_empty());
        self.starved.take_if(|job| building.turn.jobs.contains(job));
        let jobs = self.waiting.keys().copied().filter(|job| building.turn.jobs.contains(job));
        let Some(job) = jobs.min_by_key(|&job| (building.is_full_for(job), self.held_by(job))) else { return false };
        // Room that comes free is left for a poorer job whose turn is yet to come.
        if self.starved.is_some_and(|starved| self.held_by(starved) < self.held_by(job)) {
            return false;
        }
        let Some(sequence) = self.waiting.get_mut(&job).and_then(VecDeque::pop_front) else { return false };
        let refused = self.seat(sequence, building).err();
        let admitted = refused.is_none();
        self.starved = Some(job).filter(|_| !admitted && !building.is_full_for(job)).or(self.starved);
        refused.into_iter().for_each(|sequence| self.waiting.entry(job).or_default().push_front(sequence));
        admitted
    }

    fn seat(&mut self, sequence: Sequence, building: &Building) -> Result<(), Sequence> {
        let is_full = building.is_full_for(sequence.id.job);
        loop {
            let reusable =
                self.residents.iter().filter(|_| self.limits.share).map(|resident| resident.reusable_by(&sequence));
            let (source, length) = reusable.enumerate().max_by_key(|&(_, length)| length).unwrap_or_default();
            self.trim_donor(&sequence, length);
            let prefix = match &self.donor {
                Some(donor) => &donor.cells[..],
                None => self.residents.get(source).map_or(&[][..], |resident| &resident.cells[..length]),
            };
            let reach = reach(&sequence, prefix, building);
            if is_full && reach <= sequence.wanted_from {
                return Err(sequence);
            }
            let has_slot = self.donor.is_some() || !self.free_slots.is_empty();
            if has_slot && sequence.tokens.len() - reach + self.promised() <= self.cells.free() {
                let cells = prefix.to_vec();
                let Some(slot) = self.donor.take().map(|donor| donor.slot).or_else(|| self.fork(source, &cells)) else {
                    return Err(sequence);
                };
                self.residents.push(Resident { sequence, slot, settled: cells.len(), cells, has_slid: false });
                return Ok(());
            }
            match self.idle_resident() {
                Some(idle) => self.evict(idle),
                None => return Err(sequence),
            }
        }
    }

    /// Cells that the residents are yet to take.
    fn promised(&self) -> usize {
        let unfed =
            |it: &Resident| it.sequence.tokens.len() - it.cells.len() + if it.sequence.grows { HEADROOM } else { 0 };
        self.residents.iter().map(unfed).sum()
    }

    /// Cuts the donor down to what `heir` can use, or drops it if a resident offers more.
    fn trim_donor(&mut self, heir: &Sequence, offered: usize) {
        let Some(donor) = &mut self.donor else { return };
        match donor.reusable_by(heir) {
            length if length <= offered => self.drop_donor(),
            length => {
                self.cells.release(donor.cells.drain(length..));
                donor.settled = length;
                self.edits.push(Edit::Truncate { slot: donor.slot, length });
            }
        }
    }

    /// A free slot that holds `cells`, which are a prefix of the resident `source`.
    fn fork(&mut self, source: usize, cells: &[Cell]) -> Option<usize> {
        let to = self.free_slots.pop_first()?;
        if !cells.is_empty() {
            cells.iter().for_each(|&cell| self.cells.hold(cell));
            self.edits.push(Edit::Fork { from: self.residents[source].slot, to, length: cells.len() });
        }
        Some(to)
    }
}

/// How many of its tokens a sequence that starts from `prefix` gets without a new row.
fn reach(sequence: &Sequence, prefix: &[Cell], building: &Building) -> usize {
    let follow = |cell: &mut Option<Cell>, key| {
        *cell = Some(building.tree.get(&(*cell, key, sequence.depth))?.1);
        Some(())
    };
    prefix.len() + sequence.keys(prefix.len()).scan(prefix.last().copied(), follow).count()
}
