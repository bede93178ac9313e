//! Access to the files of a checkpoint, in a local folder or on the hub.

use std::path::{Path, PathBuf};

use crate::models::Error;

pub trait CheckpointFiles {
    /// Returns a file's local path, after downloading it if need be, or None if the checkpoint has no such file.
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>, Error>;
    /// Whether the file is available without a download.
    fn is_local(&self, file: &str) -> bool;
    /// Returns the error for a required file that does not exist.
    fn missing(&self, file: &str) -> Error;

    /// Like `find`, but a missing file is an error.
    fn require(&mut self, file: &str) -> Result<PathBuf, Error> {
        self.find(file)?.ok_or_else(|| self.missing(file))
    }
}

pub struct LocalFolder<'a>(pub &'a Path);

impl CheckpointFiles for LocalFolder<'_> {
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>, Error> {
        Ok(self.is_local(file).then(|| self.0.join(file)))
    }

    fn is_local(&self, file: &str) -> bool {
        self.0.join(file).exists()
    }

    fn missing(&self, file: &str) -> Error {
        Error::Source(format!("the checkpoint {} has no {file}", self.0.display()))
    }
}
