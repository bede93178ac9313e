//! Counts the bytes that a sink writes to its folder against `limits.output`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::files::is_plain_name;
use crate::units::Bytes;

/// The bytes that a new file or folder counts for.
pub const ENTRY_COST: u64 = 4096;

/// A sink's folder, and the bytes charged to it. Clones share the count.
#[derive(Clone)]
pub struct Quota {
    folder: PathBuf,
    limit: Bytes,
    used: Arc<AtomicU64>,
    /// The number of folders that the sink has created.
    pub folders: u64,
}

impl Quota {
    pub fn new(folder: &Path, limit: Bytes) -> Self {
        Self { folder: folder.to_owned(), limit, used: Arc::default(), folders: 0 }
    }

    /// Appends to a file in the folder. The outer error traps the plugin, and the inner one is returned to it.
    pub fn append(&self, name: &str, bytes: &[u8]) -> wasmtime::Result<Result<(), String>> {
        if !is_plain_name(name) {
            return Ok(Err(format!("{name:?} is not a plain file name")));
        }
        let path = self.folder.join(name);
        self.charge(bytes.len() as u64 + if path.exists() { 0 } else { ENTRY_COST })?;
        let written =
            std::fs::File::options().create(true).append(true).open(path).and_then(|mut file| file.write_all(bytes));
        Ok(written.map_err(|error| format!("cannot write {name}: {error}")))
    }

    pub fn charge(&self, bytes: u64) -> wasmtime::Result<()> {
        let add = |used: u64| used.checked_add(bytes).filter(|&used| used <= self.limit.0);
        let fits = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        wasmtime::ensure!(fits, "it wrote more than {} (`limits.output`)", self.limit);
        Ok(())
    }
}
