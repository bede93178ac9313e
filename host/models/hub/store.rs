//! A repository's folder in the hub's standard cache, which Python's `huggingface_hub` shares.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::client::{Entry, is_file_name};

/// No error page is this large.
const LARGEST_PAGE: u64 = 1 << 20;

pub struct Store {
    folder: PathBuf,
    locks: PathBuf,
}

impl Store {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// The commit that a branch or a tag had when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        read_commit(&self.folder.join("refs").join(revision))
    }

    /// Records that, unless another is on record. Moving it would hide the cached files of that one.
    pub fn note_commit(&self, revision: &str, commit: &str) {
        if revision != commit && self.commit_of(revision).is_none() {
            note(&self.folder.join("refs").join(revision), commit);
        }
    }

    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// Exists if the hub has said that the commit has no such file.
    pub fn absence_note(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// The file that holds an entry's bytes, and the one to lock while writing it.
    pub fn blob(&self, entry: &Entry) -> io::Result<(PathBuf, PathBuf)> {
        let blobs = self.folder.join("blobs");
        [&blobs, &self.locks].into_iter().try_for_each(fs::create_dir_all)?;
        Ok((blobs.join(&entry.etag), self.locks.join(format!("{}.lock", entry.etag))))
    }

    /// Gives a blob its name in the entry's commit.
    pub fn link(&self, entry: &Entry, file: &str) -> io::Result<()> {
        let path = self.path(&entry.commit, file);
        let target = Path::new(&"../".repeat(file.split('/').count() + 1)).join("blobs").join(&entry.etag);
        if fs::read_link(&path).is_ok_and(|known| known == target) {
            return Ok(());
        }
        let folder = path.parent().unwrap_or(&self.folder);
        fs::create_dir_all(folder)?;
        // Some file systems, such as exFAT, have no symbolic links.
        let copy = |new: &Path| fs::copy(folder.join(&target), new).map(drop);
        let made = tempfile::Builder::new()
            .make_in(folder, |new| std::os::unix::fs::symlink(&target, new).or_else(|_| copy(new)));
        Ok(made?.into_temp_path().persist(&path)?)
    }
}

pub fn read_commit(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|commit| is_file_name(commit))
}

/// Writes a small file whose loss only costs a request.
pub fn note(path: &Path, text: &str) {
    let _ = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
}

/// Whether a cached file is not of the kind that its name says. tapline 0.1.0 saved error pages under files' names.
pub fn looks_spoiled(path: &Path) -> bool {
    let mut bytes = Vec::new();
    let is_small = path.metadata().is_ok_and(|about| about.len() < LARGEST_PAGE);
    if !is_small || File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)).is_err() {
        return false;
    }
    let is_data = |json: serde_json::Value| json.is_array() || json.is_object() && json["error"].is_null();
    !match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("gguf") => bytes.starts_with(b"GGUF"),
        Some("safetensors") => bytes.get(4..9) == Some(b"\0\0\0\0{"),
        Some("json") => crate::python_json::parse(&bytes).is_ok_and(is_data),
        Some("jinja") => bytes.windows(2).any(|pair| pair == b"{%" || pair == b"{{"),
        _ => true,
    }
}
