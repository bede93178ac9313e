//! Files of one repository on the Hugging Face hub, through the standard cache.

mod client;
mod download;
mod settings;
mod store;

use std::path::{Path, PathBuf};

use self::client::{Client, Entry, Failure};
use self::download::Download;
use self::store::Store;
use super::import::Files;
use super::{Error, OnProgress, cache, source};

pub(super) struct Repo<'a> {
    name: &'a str,
    revision: &'a str,
    /// Set by the first file, so that all come from one commit even if the branch moves.
    commit: Option<String>,
    first_file: String,
    client: Client,
    store: Store,
    progress: &'a OnProgress,
}

impl<'a> Repo<'a> {
    pub fn open(name: &'a str, revision: Option<&'a str>, progress: &'a OnProgress) -> Result<Self, Error> {
        let cache = settings::cache().ok_or_else(|| Error::Source("there is no cache folder; set HF_HOME".into()))?;
        let (revision, store) = (revision.unwrap_or("main"), Store::new(&cache, name));
        Ok(Self { name, revision, commit: None, first_file: String::new(), client: Client::default(), store, progress })
    }

    pub fn commit(self) -> Option<String> {
        self.commit
    }

    /// Every part of a GGUF.
    pub fn gguf(&mut self, file: &str) -> Result<Vec<PathBuf>, Error> {
        let parts = source::parts(Path::new(file));
        parts.iter().map(|part| self.require(&part.to_string_lossy())).collect()
    }

    /// A file in tapline's own cache that is about a file of the repository at a revision.
    fn own_note(&self, kind: &str, revision: &str, file: &str) -> Option<PathBuf> {
        Some(cache::folder(kind).ok()?.join(format!("{}--{revision}--{file}", self.name).replace('/', "--")))
    }

    /// Fixes the commit to the one at which the first file is cached, if it is. Our own record comes first, since
    /// Python moves the cache's whenever it fetches.
    fn use_cached_commit(&mut self, file: &str) {
        let first_used = self.own_note("commits", self.revision, file).and_then(|note| store::read_commit(&note));
        let known = [first_used, self.store.commit_of(self.revision), Some(self.revision.to_owned())];
        if let Some(commit) = known.into_iter().flatten().find(|commit| self.store.path(commit, file).exists()) {
            self.fix_commit(commit, file);
        }
    }

    fn fix_commit(&mut self, commit: String, file: &str) {
        let note = self.own_note("commits", self.revision, file);
        if let Some(note) = note.filter(|note| store::read_commit(note).as_ref() != Some(&commit)) {
            store::note(&note, &commit);
        }
        (self.commit, self.first_file) = (Some(commit), file.to_owned());
    }

    fn is_known_absent(&self, file: &str) -> bool {
        self.commit.as_ref().is_some_and(|commit| {
            self.store.absence_note(commit, file).exists()
                || self.own_note("absent", commit, file).is_some_and(|it| it.exists())
        })
    }

    fn fetch(&mut self, file: &str) -> Result<PathBuf, Failure> {
        let entry = self.client.entry(self.name, self.commit.as_deref().unwrap_or(self.revision), file)?;
        // A mirror may answer for the branch's head, whatever commit is asked for.
        if let Some(commit) = self.commit.as_ref().filter(|commit| **commit != entry.commit) {
            return Err(Failure::Lasting(format!(
                "commit {commit} was asked for, and the server has {}",
                entry.commit
            )));
        }
        self.save(&entry, file)?;
        if self.commit.is_none() {
            self.store.note_commit(self.revision, &entry.commit);
            self.fix_commit(entry.commit.clone(), file);
        }
        Ok(self.store.path(&entry.commit, file))
    }

    fn save(&self, entry: &Entry, file: &str) -> Result<(), Failure> {
        let unwritable =
            |error: &dyn std::fmt::Display| Failure::Lasting(format!("cannot write the hub's cache: {error}"));
        let (blob, lock) = self.store.blob(entry).map_err(|error| unwritable(&error))?;
        let _lock = cache::lock_file(&lock).map_err(|error| unwritable(&error))?;
        let is_whole = |length| match entry.size {
            Some(size) => size == length,
            None => !store::looks_spoiled(&self.store.path(&entry.commit, file)),
        };
        if !blob.metadata().is_ok_and(|about| is_whole(about.len())) {
            Download { client: &self.client, repo: self.name, file, entry, progress: self.progress }.save(&blob)?;
        }
        self.store.link(entry, file).map_err(|error| unwritable(&error))
    }

    /// A bare 404 is how a mirror says that there is no such file, and how a broken proxy answers anything. So it is
    /// believed only if a file that exists gets another answer, and it stays out of the cache that others share.
    fn confirm_absence(&self, file: &str) -> Result<(), Error> {
        let Some(commit) = &self.commit else { return Ok(()) };
        match self.client.entry(self.name, commit, &self.first_file) {
            Ok(_) => self.own_note("absent", commit, file).iter().for_each(|note| store::note(note, "")),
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

impl Files for Repo<'_> {
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>, Error> {
        if self.commit.is_none() {
            self.use_cached_commit(file);
        }
        match self.commit.as_ref().map(|commit| self.store.path(commit, file)).filter(|path| path.exists()) {
            Some(path) if !store::looks_spoiled(&path) => return Ok(Some(path)),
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
            Err(Failure::NoFile { commit: Some(commit) }) => {
                store::note(&self.store.absence_note(&commit, file), "");
                Ok(None)
            }
            Err(Failure::NoFile { commit: None }) => self.confirm_absence(file).map(|()| None),
            Err(Failure::Passing { cause, .. } | Failure::Lasting(cause)) => Err(self.failure(file, cause)),
        }
    }

    /// A file that must be there is asked for again, in case the answer on record was a proxy's mistake.
    fn require(&mut self, file: &str) -> Result<PathBuf, Error> {
        let note = self.commit.as_ref().and_then(|commit| self.own_note("absent", commit, file));
        note.inspect(|note| drop(std::fs::remove_file(note)));
        self.find(file)?.ok_or_else(|| self.missing(file))
    }

    fn is_local(&self, file: &str) -> bool {
        self.commit.as_ref().is_some_and(|commit| self.store.path(commit, file).exists())
    }

    fn missing(&self, file: &str) -> Error {
        let cause = match file {
            _ if settings::is_offline() => "it is not cached, and HF_HUB_OFFLINE is set".to_owned(),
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
