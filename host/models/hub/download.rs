//! Downloads one file, and resumes where an earlier attempt broke off.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::client::{Client, FetchError, RemoteFile, Retries};
use crate::models::{OnProgress, Progress, cache};

pub struct Download<'a> {
    pub client: &'a Client,
    pub repo: &'a str,
    pub file: &'a str,
    pub remote: &'a RemoteFile,
    pub progress: &'a OnProgress,
}

impl Download<'_> {
    /// Downloads to the path `blob`, which appears only when the file is complete.
    ///
    /// Each byte is written at its own offset and the file is never emptied. So two processes that write the same
    /// partial file still give the right result, even where locks do not work across machines.
    pub fn save(&self, blob: &Path) -> Result<(), FetchError> {
        let path = blob.with_added_extension("incomplete");
        let unwritable = |error: io::Error| FetchError::Permanent(format!("cannot write {}: {error}", path.display()));
        let out = File::options().write(true).create(true).truncate(false).open(&path).map_err(unwritable)?;
        // An earlier process's partial file is resumed only if the result can be checked against a hash.
        let is_sha256 = self.remote.etag.len() == 64 && self.remote.etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        let existing = out.metadata().map_err(unwritable)?.len();
        let start = if is_sha256 && self.remote.size.is_some_and(|size| existing < size) { existing } else { 0 };

        let fill = |start| out.set_len(self.fill(&out, start, unwritable)?).map_err(unwritable);
        fill(start)?;
        if start > 0 && cache::hash_files(&[&path]).is_ok_and(|hash| hash != self.remote.etag) {
            tracing::warn!("the part of {} that an earlier download left was damaged; starting again", self.file);
            fill(0)?;
        }
        out.sync_all().map_err(unwritable)?;
        // Another process may have finished the same file.
        fs::rename(&path, blob).or_else(|error| if blob.exists() { Ok(()) } else { Err(unwritable(error)) })
    }

    /// Downloads from the offset `done` to the end, with retries, and returns the file's length.
    fn fill(&self, out: &File, mut done: u64, unwritable: impl Fn(io::Error) -> FetchError) -> Result<u64, FetchError> {
        let (activity, size) = (format!("downloading {}", self.file), self.remote.size);
        let (mut retries, mut furthest, mut buffer) = (Retries::default(), done, vec![0; 1 << 20]);
        while size != Some(done) {
            let mut attempt = || {
                let (start, mut body) = self.client.bytes(self.repo, self.file, self.remote, done)?;
                done = start;
                loop {
                    let count = body.read(&mut buffer).map_err(|error| FetchError::transient(&error))?;
                    if count == 0 {
                        return Ok(());
                    } else if size.is_some_and(|size| done + count as u64 > size) {
                        return Err(FetchError::Permanent("the server sent more than the file's size".into()));
                    }
                    out.write_all_at(&buffer[..count], done).map_err(&unwritable)?;
                    done += count as u64;
                    (self.progress)(Progress { activity: &activity, done, total: size.unwrap_or(0).max(done) });
                }
            };
            let (ended, has_advanced) = (attempt(), done > furthest);
            if has_advanced {
                (retries, furthest) = (Retries::default(), done);
            }
            match ended {
                Ok(()) if size.is_none() => break,
                Ok(()) if has_advanced || size == Some(done) => {}
                Ok(()) => {
                    retries.wait(self.file, FetchError::transient(&io::Error::from(io::ErrorKind::UnexpectedEof)))?
                }
                Err(failure) => retries.wait(self.file, failure)?,
            }
        }
        Ok(done)
    }
}
