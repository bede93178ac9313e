//! A run folder is written as `DIR.partial`, and renamed to `DIR` when the run has finished.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::file::{holds_run, rename_folder};
use super::{Error, Manifest, Shard, SweepSummary};

/// The subfolder for files that only an unfinished run needs.
pub(super) const RESUME_DIR: &str = ".resume";

/// A run folder that is being written. No other process can take it until this is dropped.
#[derive(Debug)]
pub struct RunFolder {
    target: PathBuf,
    partial: PathBuf,
    _lock: File,
}

impl RunFolder {
    /// Returns `target`, or if that is taken the first free name of `target-2`, `target-3` and so on.
    pub fn next_free(target: &Path) -> PathBuf {
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let numbered = (2..).map(|number| target.with_file_name(format!("{name}-{number}")));
        let mut names = [target.to_owned()].into_iter().chain(numbered);
        names
            .find(|name| !matches!(Self::check(name), Err(Error::Exists(_) | Error::Unfinished(_) | Error::Unfit(_))))
            .unwrap_or_default()
    }

    /// Fails if [`create`](Self::create) would find the name taken.
    pub fn check(target: &Path) -> Result<(), Error> {
        match final_and_partial(target)? {
            (target, _) if !Shard::list(&target).is_empty() => Err(Error::Unfit(format!(
                "{} holds shards; give --shard to run one, or choose another name",
                target.display()
            ))),
            (target, _) if target.symlink_metadata().is_ok() => Err(Error::Exists(target)),
            (_, partial) if partial.join(RESUME_DIR).exists() => Err(Error::Unfinished(partial)),
            (_, partial) if partial.symlink_metadata().is_ok() => Err(Error::Exists(partial)),
            _ => Ok(()),
        }
    }

    /// Creates and locks `target.partial`, with its parents. Fails if it or `target` exists.
    pub fn create(target: &Path) -> Result<Self, Error> {
        Self::check(target)?;
        let (target, partial) = final_and_partial(target)?;
        let parent = partial.parent().unwrap_or(Path::new(""));
        fs::create_dir_all(parent).map_err(|cause| Error::Write { path: parent.to_owned(), cause })?;
        fs::create_dir(&partial).map_err(Error::writing(&partial))?;
        Self::lock(target, partial)
    }

    /// Like [`create`](Self::create), but it first removes what a merge left when it was killed.
    pub(crate) fn create_for_merge(target: &Path) -> Result<Self, Error> {
        let (whole, partial) = final_and_partial(target)?;
        let mark = partial.join(RESUME_DIR).join("merging");
        if mark.exists() {
            Self::lock(whole, partial)?.discard();
        }
        let folder = Self::create(target)?;
        File::create(&mark).map(|_| folder).map_err(Error::writing(&mark))
    }

    /// Creates a folder in `parent` named `stem`, with a number added if that is taken.
    pub fn create_in(parent: &Path, stem: &str) -> Result<Self, Error> {
        loop {
            match Self::create(&Self::next_free(&parent.join(stem))) {
                Err(Error::Exists(_) | Error::Unfinished(_)) => {}
                claimed => return claimed,
            }
        }
    }

    /// Locks `target`'s partial folder for resuming, or creates one. Returns `Ok(Err(path))` if the run has finished.
    pub fn reopen(target: &Path) -> Result<Result<Self, PathBuf>, Error> {
        let (target, partial) = final_and_partial(target)?;
        if holds_run(&target) {
            // In case the run was killed at its very end.
            let _ = fs::remove_dir_all(target.join(RESUME_DIR));
            return Ok(Err(target));
        }
        let is_ours = partial.join(RESUME_DIR).exists()
            || fs::read_dir(&partial).is_ok_and(|mut entries| entries.next().is_none());
        if !is_ours {
            return Self::create(&target).map(Ok);
        }
        let folder = Self::lock(target, partial)?;
        // A run that was killed inside `finish` may have left an empty target.
        let _ = fs::remove_dir(&folder.target);
        if folder.target.symlink_metadata().is_ok() { Err(Error::Exists(folder.target)) } else { Ok(Ok(folder)) }
    }

    /// The folder's path once the run has finished.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// The folder's path until the run has finished.
    pub fn path(&self) -> &Path {
        &self.partial
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> Result<(), Error> {
        self.write_json("manifest.json", manifest)
    }

    /// Writes or replaces a JSON file atomically.
    pub(super) fn write_json(&self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        let (path, unfinished) = (self.partial.join(name), self.partial.join(RESUME_DIR).join("next.json"));
        let write = || {
            let mut file = File::create(&unfinished)?;
            file.write_all(&[serde_json::to_vec_pretty(value)?, b"\n".to_vec()].concat())?;
            file.sync_all()?;
            fs::rename(&unfinished, &path)?;
            // Not every file system can sync a folder.
            path.parent().map(File::open).transpose()?.inspect(|folder| _ = folder.sync_all());
            Ok(())
        };
        write().map_err(Error::writing(&path))
    }

    /// Gives the folder its final name, and returns that.
    pub fn finish(self) -> Result<PathBuf, Error> {
        rename_folder(&self.partial, &self.target).map_err(Error::writing(&self.target))?;
        drop(self._lock);
        remove(&self.target.join(RESUME_DIR));
        Ok(self.target)
    }

    /// Removes a folder in which nothing worth keeping was written.
    pub fn discard(self) {
        remove(&self.partial);
    }

    fn lock(target: PathBuf, partial: PathBuf) -> Result<Self, Error> {
        let path = partial.join(RESUME_DIR).join("lock");
        let lock = fs::create_dir_all(partial.join(RESUME_DIR))
            .and_then(|()| File::create(&path))
            .map_err(Error::writing(&path))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(Error::Busy(partial)),
            Err(TryLockError::Error(error)) => {
                tracing::warn!("cannot lock {}, so nothing keeps a second run out: {error}", partial.display())
            }
            Ok(()) => {}
        }
        Ok(Self { target, partial, _lock: lock })
    }
}

impl SweepSummary {
    /// Writes or replaces `sweep.json` and `summary.csv`.
    pub(crate) fn write(&self, folder: &RunFolder) -> Result<(), Error> {
        folder.write_json(Self::FILE, self)?;
        let path = folder.path().join("summary.csv");
        let write = || {
            let mut csv = csv::Writer::from_path(&path)?;
            self.table().iter().try_for_each(|row| csv.write_record(row))?;
            csv.flush()
        };
        write().map_err(Error::writing(&path))
    }
}

/// Returns `DIR` and `DIR.partial`, given either.
fn final_and_partial(target: &Path) -> Result<(PathBuf, PathBuf), Error> {
    let mut name = target.file_name().ok_or_else(|| Error::BadName(target.to_owned()))?.to_owned();
    if target.extension().is_some_and(|extension| extension == "partial") {
        return final_and_partial(&target.with_extension(""));
    }
    let target = target.with_file_name(&name);
    name.push(".partial");
    Ok((target.clone(), target.with_file_name(name)))
}

/// Only warns on failure, since cleaning up must not hide an earlier error or fail a finished run.
fn remove(folder: &Path) {
    if let Err(error) = fs::remove_dir_all(folder) {
        tracing::warn!("cannot remove {}: {error}", folder.display());
    }
}
