//! Moving a session's sequences to a session of another size, without computing them again.

use std::fs::File;
use std::os::fd::AsRawFd;

use super::context::Context;
use super::slot_state::SlotState;
use super::{Error, Session, backend, shim};

/// A copy of a session's sequences. The caches are in temporary files, so that the old session can be freed before the
/// new one is allocated.
pub(crate) struct Snapshot {
    caches: Vec<File>,
    sequences: Vec<SlotState>,
}

impl Session {
    /// Saves every sequence. Any rejected draft must already have been removed.
    pub(crate) fn snapshot(&mut self) -> Result<Snapshot, Error> {
        // The next session's sliding windows may have no room for the cells of the last pass.
        if self.sizes.slides {
            self.context.slide();
        }
        let save = |context: &Context| {
            let file = temporary_file().map_err(|error| error.to_string())?;
            backend::enter();
            // SAFETY: the context is idle, and the file is open.
            let is_saved = unsafe { shim::tl_context_save(context.as_raw(), file.as_raw_fd()) };
            if is_saved { Ok(file) } else { Err(backend::take_error()) }
        };
        let caches =
            backend::quietly(|| self.contexts().map(save).collect::<Result<_, _>>()).map_err(Error::Session)?;
        Ok(Snapshot { caches, sequences: self.sequences.iter().map(|it| it.prefix(it.length)).collect() })
    }

    /// Fills a new session from one of the same model, draft and cache type. Every sequence that held anything must
    /// exist here too, and the cache must have room for all. After an error the session is empty.
    pub(crate) fn restore(&mut self, snapshot: &Snapshot) -> Result<(), Error> {
        let load = |(context, file): (&Context, &File)| {
            backend::enter();
            // SAFETY: the context is idle, and the file is open. llama.cpp checks the file against the context.
            let is_loaded = unsafe { shim::tl_context_restore(context.as_raw(), file.as_raw_fd()) };
            if is_loaded { Ok(()) } else { Err(backend::take_error()) }
        };
        let loaded = backend::quietly(|| self.contexts().zip(&snapshot.caches).try_for_each(load));
        self.sequences.iter_mut().zip(&snapshot.sequences).for_each(|(ours, theirs)| ours.clone_from(theirs));
        loaded.map_err(Error::Session).inspect_err(|_| self.reset_all())
    }

    /// The model's context, and then the draft model's if there is one.
    pub(super) fn contexts(&self) -> impl Iterator<Item = &Context> {
        std::iter::once(&self.context).chain(self.speculator.iter().map(|speculator| &speculator.context))
    }
}

/// Prefers `/var/tmp`, since `/tmp` is often in memory, where the file would defeat the memory cap.
fn temporary_file() -> std::io::Result<File> {
    match std::env::var_os("TMPDIR") {
        Some(_) => tempfile::tempfile(),
        None => tempfile::tempfile_in("/var/tmp").or_else(|_| tempfile::tempfile()),
    }
}
