//! File operations that never overwrite, and never leave half a file.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::Error;

pub(super) const SWEEP_FILE: &str = "sweep.json";

/// A file that is written under a temporary name, and removed if it is dropped before `finish`.
#[derive(Debug)]
pub struct NewFile {
    path: PathBuf,
    temporary: NamedTempFile,
}

impl NewFile {
    /// Fails if the name is taken. Its parents are created.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let temporary =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder_for(path)?);
        Ok(Self { path: path.to_owned(), temporary: temporary.map_err(Error::writing(path))? })
    }

    /// Calls `write` with a buffered writer, and flushes it.
    pub fn with(&mut self, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<(), Error> {
        let mut out = BufWriter::new(self.temporary.as_file());
        write(&mut out).and_then(|()| out.flush()).map_err(Error::writing(&self.path))
    }

    /// Opens a second handle with a position of its own.
    pub(super) fn reopen(&self) -> Result<BufWriter<File>, Error> {
        self.temporary.reopen().map(BufWriter::new).map_err(Error::writing(&self.path))
    }

    /// Syncs the file and renames it. Fails if the name has been taken meanwhile.
    pub fn finish(self) -> Result<(), Error> {
        self.temporary.as_file().sync_all().map_err(Error::writing(&self.path))?;
        self.temporary.persist_noclobber(&self.path).map(drop).map_err(|error| Error::writing(&self.path)(error.error))
    }
}

/// Creates and returns the parent folder of `path`. Fails if `path` exists.
pub(super) fn folder_for(path: &Path) -> Result<&Path, Error> {
    if path.symlink_metadata().is_ok() {
        return Err(Error::Exists(path.to_owned()));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map(|()| folder).map_err(|cause| Error::Write { path: folder.to_owned(), cause })
}

/// Renames a folder. Fails if `to` exists.
pub(super) fn rename_folder(from: &Path, to: &Path) -> io::Result<()> {
    // `rename` would replace an empty folder. Creating our own first leaves nothing else to replace.
    fs::create_dir(to).and_then(|()| fs::rename(from, to))
}

/// Whether a folder holds the manifest of a run or the summary of a sweep.
pub(super) fn holds_run(folder: &Path) -> bool {
    ["manifest.json", SWEEP_FILE].iter().any(|file| folder.join(file).exists())
}

/// Fails unless `path` is a regular file, since reading a pipe or a device might never end.
pub(super) fn open_regular(path: &Path) -> Result<BufReader<File>, Error> {
    if !path.metadata().map_err(Error::reading(path))?.is_file() {
        return Err(Error::reading(path)("it is not a regular file"));
    }
    File::open(path).map(BufReader::new).map_err(Error::reading(path))
}
