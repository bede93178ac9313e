//! The files that a pipeline is built from: reading them, and telling when they have changed.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use crate::models::sha256_of;

const MAX_READ: u64 = 16 << 20;
/// Smaller files are compared by content too, since a quick rewrite can leave their times as they were.
const HASHED: u64 = 256 << 10;

/// The files that a pipeline has read or named so far, each with its state before it was read. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct Sources {
    watched: Arc<Mutex<Watched>>,
    /// The hash of each file, in the order read.
    hashes: Arc<Mutex<Vec<String>>>,
}

/// The folder that a pipeline's paths are relative to, and where the files that are read from it are noted.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    pub path: &'a Path,
    pub sources: &'a Sources,
}

impl<'a> Folder<'a> {
    /// The folder that holds `file`.
    pub fn of(file: &'a Path, sources: &'a Sources) -> Self {
        Self { path: file.parent().unwrap_or(Path::new("")), sources }
    }

    pub fn read(self, file: impl AsRef<Path>) -> Result<Vec<u8>, String> {
        self.sources.read(&self.path.join(file))
    }

    pub fn read_text(self, file: &Path) -> Result<String, String> {
        self.sources.read_text(&self.path.join(file))
    }
}

#[derive(Debug, Default)]
struct Watched {
    files: IndexMap<PathBuf, Option<State>>,
    /// Patterns whose new matches count as changes.
    globs: Vec<String>,
    /// The latest states that differed from `files`, and when they were first seen.
    changed: Option<(Vec<Option<State>>, Instant)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct State {
    identity: [u64; 3],
    times: [i64; 4],
    sha256: Option<String>,
}

/// Whether a pipeline's files have changed since they were noted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// No file has changed.
    None,
    /// A file has changed, and may still be being written. Ask again soon.
    Recent,
    /// A file has changed, and all have since been left alone for [`Sources::QUIET`].
    Settled,
}

impl Sources {
    /// How long files must stay unchanged before they are read again, since editors save in several steps.
    pub const QUIET: Duration = Duration::from_millis(200);

    /// Notes a file as absent, so that one which has just appeared counts as changed.
    pub(crate) fn absent(path: &Path) -> Self {
        let sources = Self::default();
        lock(&sources.watched).files.insert(path.to_owned(), None);
        sources
    }

    /// Notes a file that is about to be read, whether or not it exists.
    pub fn note(&self, path: &Path) {
        let state = State::of(path);
        lock(&self.watched).files.entry(path.to_owned()).or_insert(state);
    }

    /// Notes a pattern, so that a new match counts as a change. The caller notes the present matches.
    pub(super) fn note_glob(&self, pattern: String) {
        lock(&self.watched).globs.push(pattern);
    }

    /// Every file noted.
    pub fn paths(&self) -> Vec<PathBuf> {
        lock(&self.watched).files.keys().cloned().collect()
    }

    /// Compares each file with its noted state.
    pub fn check(&self) -> Change {
        let globs = lock(&self.watched).globs.clone();
        for path in globs.iter().flat_map(|pattern| matches(pattern).unwrap_or_default()) {
            lock(&self.watched).files.entry(path).or_insert(None);
        }
        let states: Vec<_> = self.paths().iter().map(|path| State::of(path)).collect();
        let mut watched = lock(&self.watched);
        if states.iter().zip(watched.files.values()).all(|(now, then)| now == then) {
            watched.changed = None;
            return Change::None;
        }
        watched.changed.take_if(|(latest, _)| *latest != states);
        let (_, since) = watched.changed.get_or_insert((states, Instant::now()));
        if since.elapsed() >= Self::QUIET { Change::Settled } else { Change::Recent }
    }

    /// The SHA-256 of each file that was read, taken from the very bytes that were used.
    pub fn hashes(&self) -> Vec<String> {
        lock(&self.hashes).clone()
    }

    /// Notes, reads and hashes a file of at most 16 MiB.
    pub(crate) fn read(&self, path: &Path) -> Result<Vec<u8>, String> {
        self.note(path);
        let cannot = |cause: String| format!("cannot read {}: {cause}", path.display());
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_READ + 1).read_to_end(&mut bytes));
        if read.map_err(|error| cannot(error.to_string()))? as u64 > MAX_READ {
            return Err(cannot(format!("it is larger than {} MiB", MAX_READ >> 20)));
        }
        lock(&self.hashes).push(sha256_of(&bytes));
        Ok(bytes)
    }

    /// Notes and hashes files that are too large to read on every use, and returns their hash.
    pub(super) fn note_large(&self, files: &[PathBuf]) -> Result<String, String> {
        files.iter().for_each(|file| self.note(file));
        crate::models::sha256(files)
            .map_err(|error| error.to_string())
            .inspect(|hash| lock(&self.hashes).push(hash.clone()))
    }

    /// Like [`read`](Self::read), for UTF-8 text. Drops any byte order mark.
    pub(crate) fn read_text(&self, path: &Path) -> Result<String, String> {
        let text = String::from_utf8(self.read(path)?).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| format!("cannot read {}: it is not UTF-8; save it as UTF-8", path.display()))?;
        Ok(text.strip_prefix('\u{FEFF}').unwrap_or(&text).to_owned())
    }

    /// Notes a model's file, or a checkpoint's files.
    pub(super) fn note_model(&self, path: &Path) {
        if !path.is_dir() {
            return crate::models::parts(path).iter().for_each(|part| self.note(part));
        }
        self.note(&path.join("config.json"));
        let is_read = |file: &PathBuf| {
            let endings = [".json", ".safetensors", ".jinja", ".bin", ".model", "vocab.txt", "merges.txt"];
            endings.iter().any(|ending| file.to_string_lossy().ends_with(ending))
        };
        let folders = [path.to_owned(), path.join("additional_chat_templates")];
        let files = folders.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
        files.filter(is_read).for_each(|file| self.note(&file));
    }

    /// Shares the noted files, but starts a list of hashes of its own, which other threads' reads do not enter.
    pub(super) fn branch(&self) -> Self {
        Self { watched: self.watched.clone(), hashes: Arc::default() }
    }

    /// Appends a branch's hashes, and returns them.
    pub(super) fn join(&self, branch: &Self) -> Vec<String> {
        let hashes = branch.hashes();
        lock(&self.hashes).extend_from_slice(&hashes);
        hashes
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn of(path: &Path) -> Option<Self> {
        let about = path.metadata().ok()?;
        let content = (about.is_file() && about.len() <= HASHED).then(|| fs::read(path).ok()).flatten();
        Some(Self {
            identity: [about.dev(), about.ino(), about.len()],
            times: [about.mtime(), about.mtime_nsec(), about.ctime(), about.ctime_nsec()],
            sha256: content.map(|bytes| sha256_of(&bytes)),
        })
    }
}

/// The files that match a glob, in sorted order. Hidden files match only a literal leading dot.
pub(super) fn matches(pattern: &str) -> Result<Vec<PathBuf>, String> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(pattern, options).map_err(|error| format!("bad glob: {}", error.msg))?;
    let paths = found.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
    Ok(paths.into_iter().filter(|path| !path.is_dir()).collect())
}
