//! One budget for all of an instance's memories and tables. wasmtime's own limits apply to each separately.

use wasmtime::ResourceLimiter;

use crate::units::Bytes;

pub struct MemoryLimiter {
    limit: Bytes,
    used: u64,
}

impl MemoryLimiter {
    pub fn new(limit: Bytes) -> Self {
        Self { limit, used: 0 }
    }

    /// Traps when over the budget, so that the error names the limit. If only refused, the plugin would fail obscurely.
    fn grow(&mut self, current: usize, desired: usize, maximum: Option<usize>, unit: usize) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.used = self.used.saturating_add(desired.saturating_sub(current).saturating_mul(unit) as u64);
        wasmtime::ensure!(self.used <= self.limit.0, "it needs more than {} of memory (`limits.memory`)", self.limit);
        Ok(true)
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
    }

    /// Kept low because each memory reserves 4 GiB of address space, however small it is.
    fn memories(&self) -> usize {
        16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memories_and_tables_share_the_budget() {
        let mut memory = MemoryLimiter::new(Bytes(1000));
        assert!(memory.memory_growing(0, 400, None).unwrap() && memory.memory_growing(0, 400, None).unwrap());
        assert!(!memory.memory_growing(400, 5000, Some(400)).unwrap());
        assert!(memory.table_growing(0, 25, None).unwrap());
        assert!(memory.table_growing(25, 26, None).is_err());
    }
}
