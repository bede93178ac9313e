//! A plugin as a pipeline declares it: its code, configuration, files and limits.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{BUILTINS, Builtin, Cause, Error};
use crate::units::{Bytes, Time};

/// The file in a project's folder that `tapline plugin build` writes.
pub const BUILT_FILE: &str = "plugin.wasm";

/// Where a plugin's code is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// Bundled with tapline.
    Builtin(&'static Builtin),
    /// A component, or a module built for `wasm32-unknown-unknown`.
    File(PathBuf),
}

impl Source {
    /// Reads `builtin:NAME`, or a path relative to `base`. A folder stands for its `plugin.wasm`.
    /// Returns None if there is no such bundled plugin.
    pub fn parse(text: &str, base: &Path) -> Option<Self> {
        match (text.strip_prefix("builtin:"), base.join(text)) {
            (Some(name), _) => BUILTINS.iter().find(|builtin| builtin.name == name).map(Self::Builtin),
            (None, folder) if folder.is_dir() => Some(Self::File(folder.join(BUILT_FILE))),
            (None, file) => Some(Self::File(file)),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(builtin) => write!(f, "builtin:{}", builtin.name),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// One entry of a pipeline's `plugins`, with its paths resolved.
#[derive(Debug, Clone, PartialEq)]
pub struct Declaration {
    /// Its name in results and messages.
    pub name: String,
    /// Where its WebAssembly comes from.
    pub source: Source,
    /// The JSON that is passed to its `open`.
    pub config: serde_json::Value,
    /// The only files that it can read, by the names that it knows them by.
    pub files: IndexMap<String, PathBuf>,
    /// Its bounds on memory, time and output.
    pub limits: PluginLimits,
}

impl Declaration {
    /// Returns the paths of its code and its granted files.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let code = if let Source::File(path) = &self.source { Some(path) } else { None };
        code.into_iter().chain(self.files.values()).map(PathBuf::as_path)
    }

    pub(super) fn error(&self, cause: Cause) -> Error {
        Error { plugin: self.name.clone(), cause }
    }
}

/// What each instance of a plugin may use. Going beyond fails the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default, rename = "Limits")]
pub struct PluginLimits {
    /// All its memories and tables together.
    pub memory: Bytes,
    /// One call, time spent blocked included.
    pub call: Time,
    /// Its `open`, and its `close`.
    pub close: Time,
    /// All that it writes to its folder. Each file and folder counts for 4 KiB more.
    pub output: Bytes,
    /// All that it logs.
    pub log: Bytes,
}

impl Default for PluginLimits {
    fn default() -> Self {
        let seconds = |seconds| Time(Duration::from_secs(seconds));
        Self {
            memory: Bytes(256 << 20),
            call: seconds(2),
            close: seconds(60),
            output: Bytes(1 << 30),
            log: Bytes(4 << 20),
        }
    }
}
