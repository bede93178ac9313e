//! The scheduler's model of the cache: which cells are in use, and by how many sequences.

/// A cached token. Sequences that hold the same cell hold the same cells before it too.
pub type Cell = u32;

pub struct Cells {
    capacity: usize,
    holders: Vec<u32>,
    unused: Vec<Cell>,
}

impl Cells {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, holders: Vec::new(), unused: Vec::new() }
    }

    pub fn free(&self) -> usize {
        self.capacity - self.used()
    }

    pub fn used(&self) -> usize {
        self.holders.len() - self.unused.len()
    }

    /// The new capacity must hold the cells that are in use.
    pub fn resize(&mut self, capacity: usize) {
        self.capacity = capacity;
    }

    /// Returns a cell that no sequence holds. One must be free.
    pub fn take(&mut self) -> Cell {
        self.unused.pop().unwrap_or_else(|| {
            self.holders.push(0);
            self.holders.len() as Cell - 1
        })
    }

    pub fn hold(&mut self, cell: Cell) {
        self.holders[cell as usize] += 1;
    }

    pub fn release(&mut self, cells: impl IntoIterator<Item = Cell>) {
        for cell in cells {
            self.holders[cell as usize] -= 1;
            if self.holders[cell as usize] == 0 {
                self.unused.push(cell);
            }
        }
    }
}
