//! A repository's folder in the hub's standard cache, which Python's `huggingface_hub` shares.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::client::{RemoteFile, is_file_name};

/// No error page is this large.
const LARGEST_PAGE: u64 = 1 << 20;

#[derive(Clone)]
pub struct HubCache {
    pub(super) folder: PathBuf,
    locks: PathBuf,
}

impl HubCache {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// The names of the models' repositories in a cache.
    pub fn repos(cache: &Path) -> Vec<String> {
        names_in(cache).iter().filter_map(|name| Some(name.strip_prefix("models--")?.replacen("--", "/", 1))).collect()
    }

    /// The commits that have a snapshot.
    pub fn commits(&self) -> Vec<String> {
        names_in(&self.folder.join("snapshots"))
    }

    /// The branches and tags whose commits are known.
    pub fn revisions(&self) -> Vec<String> {
        paths_in(&self.folder.join("refs"))
    }

    /// The cached files of a commit, by their paths in the repository.
    pub fn files(&self, commit: &str) -> Vec<String> {
        paths_in(&self.folder.join("snapshots").join(commit))
    }

    /// The blobs whose downloads have not ended.
    pub fn unfinished(&self) -> Vec<PathBuf> {
        let blobs = files_under(&self.folder.join("blobs")).into_iter();
        blobs.filter(|blob| blob.extension().is_some_and(|it| it == "incomplete")).collect()
    }

    /// The commit that a branch or a tag had when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        read_commit(&self.folder.join("refs").join(revision))
    }

    /// Records a revision's commit, unless it has one. Changing it would hide the files cached for the old commit.
    pub fn record_commit(&self, revision: &str, commit: &str) {
        if revision != commit && self.commit_of(revision).is_none() {
            write_marker(&self.folder.join("refs").join(revision), commit);
        }
    }

    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// Returns the path that exists if the hub has said that the commit has no such file.
    pub fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Returns the path of a file's content, and the path to lock while writing it.
    pub fn blob(&self, remote: &RemoteFile) -> io::Result<(PathBuf, PathBuf)> {
        let blobs = self.folder.join("blobs");
        [&blobs, &self.locks].into_iter().try_for_each(fs::create_dir_all)?;
        Ok((blobs.join(&remote.etag), self.locks.join(format!("{}.lock", remote.etag))))
    }

    /// Links a blob into its commit's snapshot under the name `file`.
    pub fn link(&self, remote: &RemoteFile, file: &str) -> io::Result<()> {
        let path = self.path(&remote.commit, file);
        let target = Path::new(&"../".repeat(file.split('/').count() + 1)).join("blobs").join(&remote.etag);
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

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Every file and link at any depth, in order.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(|entry| entry.into_path()).collect()
}

/// Like [`files_under`], relative to the folder.
fn paths_in(folder: &Path) -> Vec<String> {
    files_under(folder).iter().filter_map(|file| Some(file.strip_prefix(folder).ok()?.to_str()?.to_owned())).collect()
}

pub fn read_commit(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|commit| is_file_name(commit))
}

/// Writes a small file, and ignores failure, which only costs a request later.
pub fn write_marker(path: &Path, text: &str) {
    let _ = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
}

/// Whether a small cached file does not match its extension. A cache written by tapline 0.1.0 may hold error pages.
pub fn looks_like_error_page(path: &Path) -> bool {
    let mut bytes = Vec::new();
    let is_small = path.metadata().is_ok_and(|metadata| metadata.len() < LARGEST_PAGE);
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
