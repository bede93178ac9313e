//! An append-only file that can be truncated to its last commit.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::Error;

pub(super) struct AppendFile {
    path: PathBuf,
    file: BufWriter<File>,
    length: u64,
    committed: u64,
}

impl AppendFile {
    /// Opens the file and truncates it to `length`. Fails if it is shorter.
    pub fn open(path: PathBuf, length: u64) -> Result<Self, Error> {
        let file = File::options()
            .write(true)
            .create(length == 0)
            .truncate(false)
            .open(&path)
            .map_err(Error::writing(&path))?;
        if file.metadata().map_err(Error::writing(&path))?.len() < length {
            return Err(Error::reading(&path)("it is shorter than the run's checkpoint says"));
        }
        let mut log = Self { path, file: BufWriter::with_capacity(1 << 18, file), length, committed: length };
        log.cut(length).map(|()| log)
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::writing(&self.path))
    }

    pub fn append_line(&mut self, value: &impl serde::Serialize) -> Result<(), Error> {
        let mut line = serde_json::to_vec(value).map_err(|error| Error::writing(&self.path)(error.into()))?;
        line.push(b'\n');
        self.append(&line)
    }

    pub fn commit(&mut self) {
        self.committed = self.length;
    }

    /// Truncates the file to its last commit, writes `header` over its start, syncs it, and returns its length.
    pub fn settle(&mut self, header: &[u8]) -> Result<u64, Error> {
        self.cut(self.committed)?;
        let file = self.file.get_ref();
        file.write_all_at(header, 0).and_then(|()| file.sync_data()).map_err(Error::writing(&self.path))?;
        Ok(self.length)
    }

    pub fn cut(&mut self, length: u64) -> Result<(), Error> {
        (self.length, self.committed) = (length, length);
        self.file
            .seek(SeekFrom::Start(length))
            .and_then(|_| self.file.get_ref().set_len(length))
            .map_err(Error::writing(&self.path))
    }
}
