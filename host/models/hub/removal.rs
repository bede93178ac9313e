//! Removes files from the hub's cache, and leaves the rest as `huggingface_hub` expects it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::store::{HubCache, files_under};
use crate::models::Error;
use crate::models::inventory::Removed;

impl HubCache {
    /// Removes files of this repository, and their blobs unless another file or revision has the same content.
    pub fn remove(&self, files: &[PathBuf]) -> Result<Removed, Error> {
        let (before, snapshots, blobs) = (self.size(), self.folder.join("snapshots"), self.folder.join("blobs"));
        let (named, commits, mut left_to_python) = (blobs_of(files), self.commits(), 0);
        for file in files {
            done(fs::remove_file(file), file)?;
            let folders = file.ancestors().skip(1).take_while(|it| it.starts_with(&snapshots) && *it != snapshots);
            // Only an empty folder can be removed.
            folders.for_each(|folder| drop(fs::remove_dir(folder)));
        }
        for blob in named.difference(&blobs_of(&files_under(&snapshots))).map(|name| blobs.join(name)) {
            // Python may have made the blob a link into a store that all repositories share.
            left_to_python += blob.metadata().ok().filter(|_| blob.is_symlink()).map_or(0, |it| it.len());
            done(fs::remove_file(&blob), &blob)?;
        }
        // Python takes a repository for damaged if a ref names a commit that has no snapshot.
        let gone = Vec::from_iter(commits.into_iter().filter(|commit| !snapshots.join(commit).exists()));
        for revision in
            self.revisions().into_iter().filter(|it| self.commit_of(it).is_some_and(|it| gone.contains(&it)))
        {
            let path = self.folder.join("refs").join(revision);
            done(fs::remove_file(&path), &path)?;
        }
        if self.commits().is_empty() && self.unfinished().is_empty() {
            done(fs::remove_dir_all(&self.folder), &self.folder)?;
        }
        Ok(Removed { freed: before.saturating_sub(self.size()), left_to_python })
    }

    /// The bytes in its folder, without what links lead to.
    fn size(&self) -> u64 {
        let files = files_under(&self.folder).into_iter().filter_map(|file| file.symlink_metadata().ok());
        files.filter(fs::Metadata::is_file).map(|metadata| metadata.len()).sum()
    }
}

/// The names of the blobs that these files are links to.
fn blobs_of(files: &[PathBuf]) -> HashSet<OsString> {
    files.iter().filter_map(|file| Some(fs::read_link(file).ok()?.file_name()?.to_owned())).collect()
}

/// A file that is already gone is no error.
fn done(removal: io::Result<()>, path: &Path) -> Result<(), Error> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(Error::file(path)(error)) })
}
