//! Gets the files of a repository on the Hugging Face hub, through the cache that `huggingface_hub` also uses.

mod choose;
mod client;
mod download;
mod downloads;
mod ggufs;
pub(super) mod name;
mod removal;
mod settings;
mod store;

use std::path::{Path, PathBuf};

use self::client::{Client, FetchError, RemoteFile};
use self::download::Download;
pub(super) use self::downloads::downloads;
pub(super) use self::store::HubCache;
use super::import::CheckpointFiles;
use super::{Error, OnProgress, cache, source};

const NOT_CACHED: &str = "it is not cached, and HF_HUB_OFFLINE is set";

pub(super) struct Repo<'a> {
    name: &'a str,
    revision: &'a str,
    /// Set by the first file, so that all come from one commit even if the branch moves.
    commit: Option<String>,
    first_file: String,
    /// Whether a request has failed, other than for a missing file.
    has_failed: bool,
    client: Client,
    store: HubCache,
    progress: &'a OnProgress,
}

impl<'a> Repo<'a> {
    pub fn open(name: &'a str, revision: Option<&'a str>, progress: &'a OnProgress) -> Result<Self, Error> {
        let cache = settings::cache().ok_or_else(|| Error::Source("there is no cache folder; set HF_HOME".into()))?;
        let (revision, store) = (revision.unwrap_or("main"), HubCache::new(&cache, name));
        Ok(Self {
            name,
            revision,
            commit: None,
            first_file: String::new(),
            has_failed: false,
            client: Client::default(),
            store,
            progress,
        })
    }

    pub fn commit(self) -> Option<String> {
        self.commit
    }

    /// Returns the local path of every part of a GGUF.
    pub fn gguf(&mut self, file: &str) -> Result<Vec<PathBuf>, Error> {
        let parts = source::parts(Path::new(file));
        parts.iter().map(|part| self.require(&part.to_string_lossy())).collect()
    }

    /// Returns the path in tapline's own cache that records a fact of this kind about a file at a revision.
    fn own_marker(&self, kind: &str, revision: &str, file: &str) -> Option<PathBuf> {
        Some(cache::folder(kind).ok()?.join(format!("{}--{revision}--{file}", self.name).replace('/', "--")))
    }

    /// Returns a commit at which `file` is cached, if there is one. The commit that tapline used before comes first,
    /// since `huggingface_hub` moves the shared cache's ref whenever it fetches.
    fn cached_commit(&self, file: &str) -> Option<String> {
        let first_used = self.own_marker("commits", self.revision, file).and_then(|marker| store::read_commit(&marker));
        let known = [first_used, self.store.commit_of(self.revision), Some(self.revision.to_owned())];
        known.into_iter().flatten().find(|commit| self.store.path(commit, file).exists())
    }

    fn pin_commit(&mut self, commit: String, file: &str) {
        let marker = self.own_marker("commits", self.revision, file);
        if let Some(marker) = marker.filter(|marker| store::read_commit(marker).as_ref() != Some(&commit)) {
            store::write_marker(&marker, &commit);
        }
        (self.commit, self.first_file) = (Some(commit), file.to_owned());
    }

    fn is_known_absent(&self, file: &str) -> bool {
        self.commit.as_ref().is_some_and(|commit| {
            self.store.absence_marker(commit, file).exists()
                || self.own_marker("absent", commit, file).is_some_and(|it| it.exists())
        })
    }

    fn fetch(&mut self, file: &str) -> Result<PathBuf, FetchError> {
        let remote = self.client.metadata(self.name, self.commit.as_deref().unwrap_or(self.revision), file)?;
        // A mirror may answer for the branch's head, whatever commit is asked for.
        if let Some(commit) = self.commit.as_ref().filter(|commit| **commit != remote.commit) {
            return Err(FetchError::Permanent(format!(
                "commit {commit} was asked for, and the server has {}",
                remote.commit
            )));
        }
        self.save(&remote, file)?;
        if self.commit.is_none() {
            self.store.record_commit(self.revision, &remote.commit);
            self.pin_commit(remote.commit.clone(), file);
        }
        Ok(self.store.path(&remote.commit, file))
    }

    fn save(&self, remote: &RemoteFile, file: &str) -> Result<(), FetchError> {
        let unwritable =
            |error: &dyn std::fmt::Display| FetchError::Permanent(format!("cannot write the hub's cache: {error}"));
        let (blob, lock) = self.store.blob(remote).map_err(|error| unwritable(&error))?;
        let _lock = cache::lock_file(&lock).map_err(|error| unwritable(&error))?;
        let is_complete = |length| match remote.size {
            Some(size) => size == length,
            None => !store::looks_like_error_page(&self.store.path(&remote.commit, file)),
        };
        if !blob.metadata().is_ok_and(|metadata| is_complete(metadata.len())) {
            Download { client: &self.client, repo: self.name, file, remote, progress: self.progress }.save(&blob)?;
        }
        self.store.link(remote, file).map_err(|error| unwritable(&error))
    }

    /// Checks a 404 that lacks the hub's headers. A mirror sends it for a missing file, but a broken proxy sends it for
    /// every file. It is believed only if a file that exists gets another answer, and is kept out of the shared cache.
    fn confirm_absence(&self, file: &str) -> Result<(), Error> {
        let Some(commit) = &self.commit else { return Ok(()) };
        match self.client.metadata(self.name, commit, &self.first_file) {
            Ok(_) => self.own_marker("absent", commit, file).iter().for_each(|marker| store::write_marker(marker, "")),
            Err(_) => {
                return Err(self.failure(
                    file,
                    "the server answers 404 even for files that exist; check HF_ENDPOINT and any proxy",
                ));
            }
        }
        Ok(())
    }

    fn failure(&self, file: &str, cause: impl Into<String>) -> Error {
        Error::Download { repo: self.name.to_owned(), file: file.to_owned(), cause: cause.into() }
    }
}

impl CheckpointFiles for Repo<'_> {
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>, Error> {
        if self.commit.is_none()
            && let Some(commit) = self.cached_commit(file)
        {
            self.pin_commit(commit, file);
        }
        match self.commit.as_ref().map(|commit| self.store.path(commit, file)).filter(|path| path.exists()) {
            Some(path) if !store::looks_like_error_page(&path) => return Ok(Some(path)),
            Some(path) if settings::is_offline() => {
                return Err(Error::damaged(
                    &path,
                    "it may be an error page, and HF_HUB_OFFLINE keeps it from being fetched again",
                ));
            }
            None if settings::is_offline() || self.is_known_absent(file) => return Ok(None),
            _ => {}
        }
        match self.fetch(file) {
            Ok(path) => Ok(Some(path)),
            Err(FetchError::NotFound { commit: Some(commit) }) => {
                store::write_marker(&self.store.absence_marker(&commit, file), "");
                Ok(None)
            }
            Err(FetchError::NotFound { commit: None }) => self.confirm_absence(file).map(|()| None),
            Err(FetchError::Transient { cause, .. } | FetchError::Permanent(cause)) => {
                self.has_failed = true;
                Err(self.failure(file, cause))
            }
        }
    }

    /// Asks again for a file that tapline has recorded as missing, in case that was a proxy's mistake.
    fn require(&mut self, file: &str) -> Result<PathBuf, Error> {
        let marker = self.commit.as_ref().and_then(|commit| self.own_marker("absent", commit, file));
        marker.inspect(|marker| drop(std::fs::remove_file(marker)));
        self.find(file)?.ok_or_else(|| self.missing(file))
    }

    fn is_local(&self, file: &str) -> bool {
        self.commit.as_ref().is_some_and(|commit| self.store.path(commit, file).exists())
    }

    fn missing(&self, file: &str) -> Error {
        let cause = match file {
            _ if settings::is_offline() => NOT_CACHED.to_owned(),
            "config.json" => {
                format!(
                    "there is no such file, repository or revision; to use a GGUF, write hf:{}/FILE.gguf",
                    self.name
                )
            }
            _ => format!("revision {} has no such file", self.revision),
        };
        self.failure(file, cause)
    }
}
