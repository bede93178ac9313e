//! Moving to a cache of another size between two steps.

use super::{Edit, Limits, Scheduler};

impl Scheduler {
    /// The changes that the cache has yet to see. The next step will not repeat them.
    pub fn take_edits(&mut self) -> Vec<Edit> {
        std::mem::take(&mut self.edits)
    }

    pub fn has_cached_tokens(&self) -> bool {
        self.cells.used() > 0
    }

    /// The slots and the cells that a cache must have in order to hold all that this one does.
    pub fn in_use(&self) -> (usize, usize) {
        let slots = self.residents.iter().chain(&self.donor).map(|resident| resident.slot + 1);
        (slots.max().unwrap_or(0), self.cells.used())
    }

    pub fn fits(&self, limits: Limits) -> bool {
        let (slots, cells) = self.in_use();
        slots <= limits.slots && cells <= limits.cells
    }

    /// Moves to a cache that [`fits`](Self::fits), and to which every sequence has been copied.
    pub fn resize(&mut self, limits: Limits) {
        self.free_slots.extend(self.limits.slots..limits.slots);
        self.free_slots.retain(|&slot| slot < limits.slots);
        self.cells.resize(limits.cells);
        self.limits = limits;
    }

    /// Moves to a new, empty cache. What was cached is recomputed, but not reported again.
    pub fn restart(&mut self, limits: Limits) {
        while !self.residents.is_empty() {
            self.evict(self.residents.len() - 1);
        }
        let (waiting, parked) = (std::mem::take(&mut self.waiting), std::mem::take(&mut self.parked));
        *self = Self { waiting, parked, paused: std::mem::take(&mut self.paused), ..Self::new(limits) };
    }
}
