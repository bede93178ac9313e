//! A long input is decoded in chunks, so that memory stays bounded. Each chunk's prompts are sorted together and
//! decoded from an empty cache, so only prompts of one chunk share prefixes.

use super::{Job, JobError};
use crate::engine::{Engine, Reuse, Task};
use crate::prompt::Record;

/// A chunk ends at each multiple of this many prompts, which a shard can find without tokenising.
pub(crate) const CHUNK_PROMPTS: usize = 2048;
/// It also ends when it has this many tokens.
const CHUNK_TOKENS: usize = 1 << 17;
/// The tokens that a row of media counts for, since it is held as a whole vector and slow to make.
const MEDIA_WEIGHT: usize = 32;

impl Job {
    /// Runs records, numbered in ascending order, on an engine that has nothing else to do.
    ///
    /// The bytes of the results do not depend on what the engine did before. The engine keeps its session
    /// afterwards, and uses it again if later work needs one of the same size.
    pub fn run(&mut self, engine: &mut Engine, records: impl IntoIterator<Item = Record>) -> Result<(), JobError> {
        let mut records = records.into_iter().map(Ok::<_, JobError>).fuse();
        while let Some(tasks) = self.add_chunk(&mut records)? {
            engine.reset(Reuse::Identical)?;
            engine.submit(tasks)?;
            while !engine.is_idle() {
                self.step(engine)?;
            }
        }
        Ok(())
    }

    /// Adds the records of the next chunk, and returns their tasks. Returns None if no record is left.
    pub(crate) fn add_chunk<E: From<JobError>>(
        &mut self,
        records: &mut impl Iterator<Item = Result<Record, E>>,
    ) -> Result<Option<Vec<Task>>, E> {
        let (mut tasks, mut tokens) = (None::<Vec<_>>, 0);
        for record in records.take(CHUNK_PROMPTS) {
            let record = record?;
            let task = self.add(&record)?;
            tokens += task.as_ref().map_or(0, |task| task.prompt_tokens() + MEDIA_WEIGHT * task.media_tokens());
            tasks.get_or_insert_default().extend(task);
            if tokens >= CHUNK_TOKENS || record.number % CHUNK_PROMPTS as u64 == CHUNK_PROMPTS as u64 - 1 {
                break;
            }
        }
        Ok(tasks)
    }
}
