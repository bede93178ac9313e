//! Moving to a cache of another size between two steps.

use super::{CacheEdit, Capacity, Scheduler};

impl Scheduler {
    /// Takes the changes that have yet to be made to the cache. The next step will not repeat them.
    pub fn take_edits(&mut self) -> Vec<CacheEdit> {
        std::mem::take(&mut self.edits)
    }

    pub fn has_cached_tokens(&self) -> bool {
        self.cells.used() > 0
    }

    /// The slots and the cells that a cache must have in order to hold all that this one does.
    pub fn in_use(&self) -> (usize, usize) {
        let slots = self.running.iter().chain(&self.finished).map(|member| member.slot + 1);
        (slots.max().unwrap_or(0), self.cells.used())
    }

    pub fn fits(&self, capacity: Capacity) -> bool {
        let (slots, cells) = self.in_use();
        slots <= capacity.slots && cells <= capacity.cells
    }

    /// Moves to a cache that [`fits`](Self::fits), and to which every sequence has been copied.
    pub fn resize(&mut self, capacity: Capacity) {
        self.free_slots.extend(self.capacity.slots..capacity.slots);
        self.free_slots.retain(|&slot| slot < capacity.slots);
        self.cells.resize(capacity.cells);
        self.capacity = capacity;
    }

    /// Moves to a new, empty cache. What was cached is recomputed, but not reported again.
    pub fn restart(&mut self, capacity: Capacity) {
        while !self.running.is_empty() {
            self.evict(self.running.len() - 1);
        }
        let (waiting, parked) = (std::mem::take(&mut self.waiting), std::mem::take(&mut self.parked));
        *self = Self { waiting, parked, paused: std::mem::take(&mut self.paused), ..Self::new(capacity) };
    }
}
