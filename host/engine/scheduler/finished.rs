//! Finished sequences that stay in the cache, so that a later sequence can start from one.
//!
//! The sequence that finished last is kept until the next is admitted, which serves a job's sorted prompts. A host
//! also keeps a *history*: every sequence that generated, since a chat's next turn begins with it.

use super::sequence::RunningSequence;
use super::{CacheEdit, Scheduler, Sequence};

/// The first tokens of a finished sequence.
#[derive(Clone, Copy)]
pub(super) struct FinishedPrefix {
    pub index: usize,
    pub length: usize,
}

impl Scheduler {
    /// The slots that the history holds, and about how many cells.
    pub fn history(&self) -> (usize, usize) {
        let history = || self.finished.iter().filter(|member| self.is_history(member));
        (history().count(), history().map(|member| member.cells.len()).sum::<usize>().min(self.cells.used()))
    }

    pub fn drop_history(&mut self) {
        self.drop_finished_if(Self::is_history);
    }

    fn is_history(&self, member: &RunningSequence) -> bool {
        self.capacity.keeps_history && member.sequence.generates && !member.cells.is_empty()
    }

    /// Takes a sequence that has just finished, and drops those that it makes needless.
    pub(super) fn keep(&mut self, mut member: RunningSequence) {
        member.cached = member.cells.len();
        let (is_history, share) = (self.is_history(&member), self.capacity.share);
        let holds = |old: &RunningSequence| is_history && share && member.reusable_by(&old.sequence) >= old.cached;
        self.drop_finished_if(|scheduler, old| !scheduler.is_history(old) || holds(old));
        if is_history || share { self.finished.push(member) } else { drop(self.release(member)) }
    }

    /// The longest prefix that a finished sequence has for `newcomer`, if that is longer than `offered`.
    /// A sequence that is not of the history is cut to that prefix, or else dropped.
    pub(super) fn finished_prefix(&mut self, newcomer: &Sequence, offered: usize) -> Option<FinishedPrefix> {
        // A recurrent state, or a window that has slid, can be continued but not rewound.
        let usable = |member: &RunningSequence| match member.common_prefix(newcomer) {
            length if self.capacity.share && !member.has_slid => length,
            length if length == member.cached && self.is_history(member) && newcomer.generates => length,
            _ => 0,
        };
        let prefixes = self.finished.iter().map(|member| (usable(member), member)).filter(|it| it.0 > offered);
        let best = prefixes.max_by_key(|&(length, member)| (length, length == member.cached));
        let best = best.map(|(length, member)| (member.slot, length));
        self.drop_finished_if(|scheduler, it| !scheduler.is_history(it) && best.is_none_or(|best| best.0 != it.slot));

        let (slot, length) = best?;
        let prefix = FinishedPrefix { index: self.finished.iter().position(|member| member.slot == slot)?, length };
        if !self.is_history(&self.finished[prefix.index]) {
            self.cut_finished(prefix);
        }
        Some(prefix)
    }

    /// Whether `newcomer` takes over the slot of the sequence that has this prefix. One that does not generate
    /// leaves no history, so it takes a chat's slot only if there is no other.
    pub(super) fn is_inherited(&self, prefix: FinishedPrefix, newcomer: &Sequence) -> bool {
        let is_only_slot = self.free_slots.is_empty() && self.finished.len() == 1;
        self.is_whole(prefix) && (newcomer.generates || is_only_slot || !self.is_history(&self.finished[prefix.index]))
    }

    /// The most cells that shedding all finished sequences could free.
    pub(super) fn finished_cells(&self) -> usize {
        self.finished.iter().map(|member| member.cells.len()).sum()
    }

    fn is_whole(&self, prefix: FinishedPrefix) -> bool {
        self.finished[prefix.index].cached == prefix.length
    }

    /// Frees some of what finished sequences hold, but not `needed`. Returns false if there is nothing else.
    pub(super) fn shed_finished(&mut self, needed: Option<FinishedPrefix>) -> bool {
        match ((0..self.finished.len()).find(|&index| needed.is_none_or(|it| it.index != index)), needed) {
            (Some(oldest), _) => self.drop_finished(oldest),
            (None, Some(prefix)) if !self.is_whole(prefix) => self.cut_finished(prefix),
            _ => return false,
        }
        true
    }

    fn cut_finished(&mut self, FinishedPrefix { index, length }: FinishedPrefix) {
        let member = &mut self.finished[index];
        self.cells.release(member.cells.drain(length..));
        member.cached = length;
        self.edits.push(CacheEdit::Truncate { slot: member.slot, length });
    }

    fn drop_finished(&mut self, index: usize) {
        let member = self.finished.remove(index);
        self.release(member);
    }

    fn drop_finished_if(&mut self, is_needless: impl Fn(&Self, &RunningSequence) -> bool) {
        for index in (0..self.finished.len()).rev() {
            if is_needless(self, &self.finished[index]) {
                self.drop_finished(index);
            }
        }
    }
}
