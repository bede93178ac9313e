//! The files that a plugin is granted: private copies, so that it sees nothing beside them and
//! reads just the bytes that were hashed.

use std::fs;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use tempfile::TempDir;

use crate::plugin::Cause;

const MAX_FILE: u64 = 1 << 30;

pub struct GrantedFiles {
    folder: Option<TempDir>,
    names: Vec<String>,
}

impl GrantedFiles {
    /// Copies the files into a temporary folder, and also returns each file's SHA-256.
    pub fn copy(files: &IndexMap<String, PathBuf>) -> Result<(Self, IndexMap<String, String>), Cause> {
        let (mut granted, mut hashes) = (Self { folder: None, names: Vec::new() }, IndexMap::new());
        for (name, path) in files {
            let problem =
                |problem| Cause::File { name: name.clone(), problem: format!("{}: {problem}", path.display()) };
            hashes.insert(name.clone(), granted.add(name, path).map_err(problem)?);
        }
        Ok((granted, hashes))
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_ref().map(TempDir::path)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>, String> {
        let folder = self.folder().filter(|_| self.names.iter().any(|granted| granted == name));
        let folder =
            folder.ok_or_else(|| format!("there is no file `{name}`; grant it as `files: {{{name}: PATH}}`"))?;
        fs::read(folder.join(name)).map_err(|error| error.to_string())
    }

    fn add(&mut self, name: &str, path: &Path) -> Result<String, std::io::Error> {
        let metadata = path.metadata()?;
        if !is_plain_name(name) {
            return Err(std::io::Error::other("it must be granted under a plain file name"));
        }
        if !metadata.is_file() || metadata.len() > MAX_FILE {
            return Err(std::io::Error::other(format!("it must be a regular file of at most {} GiB", MAX_FILE >> 30)));
        }
        let folder = match &mut self.folder {
            Some(folder) => folder,
            none => none.insert(TempDir::new()?),
        };
        let bytes = fs::read(path)?;
        fs::write(folder.path().join(name), &bytes)?;
        self.names.push(name.to_owned());
        Ok(crate::models::sha256_of(&bytes))
    }
}

/// Whether a name can only mean an entry of the folder that it is joined to.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\']) && !name.contains(char::is_control)
}
