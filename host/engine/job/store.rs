//! Holds frames until their prompt can go to the sinks: in memory up to a bound, and beyond it in a temporary file.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;

/// The bytes of waiting frames that stay in memory. The worker holds the next batch's frames beside them.
const MEMORY: usize = 32 << 20;

/// Where a job puts frames that do not fit in memory: usually a temporary file.
pub trait Spill: Read + Write + Seek + Send {}

impl<T: Read + Write + Seek + Send> Spill for T {}

/// A frame's values, or their place in the file.
pub enum StoredValues {
    Memory(Arc<[f32]>),
    Spilled { offset: u64, length: usize },
}

pub struct FrameStore {
    spill: Option<Box<dyn Spill>>,
    limit: usize,
    in_memory: usize,
    spilled: usize,
    end: u64,
}

impl FrameStore {
    /// Without a spill, everything stays in memory.
    pub fn new(spill: Option<Box<dyn Spill>>) -> Self {
        Self { spill, limit: MEMORY, in_memory: 0, spilled: 0, end: 0 }
    }

    pub fn put(&mut self, values: Arc<[f32]>) -> io::Result<StoredValues> {
        let bytes = size_of_val(&*values);
        let Some(spill) = self.spill.as_mut().filter(|_| self.in_memory + bytes > self.limit) else {
            self.in_memory += bytes;
            return Ok(StoredValues::Memory(values));
        };
        let offset = spill.seek(SeekFrom::Start(self.end))?;
        spill.write_all(bytemuck::cast_slice(&values))?;
        self.end += bytes as u64;
        self.spilled += 1;
        Ok(StoredValues::Spilled { offset, length: values.len() })
    }

    pub fn read(&mut self, held: &StoredValues) -> io::Result<Arc<[f32]>> {
        match (held, &mut self.spill) {
            (StoredValues::Memory(values), _) => Ok(values.clone()),
            (&StoredValues::Spilled { offset, length }, Some(spill)) => {
                let mut values = vec![0f32; length];
                spill.seek(SeekFrom::Start(offset))?;
                spill.read_exact(bytemuck::cast_slice_mut(&mut values))?;
                Ok(values.into())
            }
            (StoredValues::Spilled { .. }, None) => Err(io::ErrorKind::NotFound.into()),
        }
    }

    pub fn take(&mut self, held: StoredValues) -> io::Result<Arc<[f32]>> {
        let values = self.read(&held)?;
        match held {
            StoredValues::Memory(_) => self.in_memory -= size_of_val(&*values),
            StoredValues::Spilled { .. } => {
                self.spilled -= 1;
                // The spill is reused from its start whenever it empties, as it does after each chunk.
                self.end *= u64::from(self.spilled > 0);
            }
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_beyond_the_bound_spill_and_come_back_in_any_order() {
        let mut store = FrameStore { limit: 16, ..FrameStore::new(Some(Box::new(io::Cursor::new(Vec::new())))) };
        for _ in 0..2 {
            let held: Vec<_> = (0..5).map(|frame| store.put([frame as f32, -1.0].into()).unwrap()).collect();
            assert_eq!((store.in_memory, store.end), (16, 24));
            for (frame, held) in held.into_iter().enumerate().rev() {
                assert_eq!(*store.take(held).unwrap(), [frame as f32, -1.0]);
            }
        }
    }
}
