//! WebAssembly plugins behind the engine's traits. `wit/plugin.wit` is their contract.
//!
//! A [`Plugin`] is compiled once. Each use of it in a job is a fresh sandboxed instance, since a
//! trap leaves an instance unusable.

mod bindings;
mod builtin;
mod component;
mod host;
mod instance;
mod limits;
pub mod project;
mod roles;
mod sandbox;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use builtin::{BUILTINS, Builtin};
use indexmap::IndexMap;
pub use limits::Limits;
use serde::{Deserialize, Serialize};

use self::component::Compiled;
use self::sandbox::Granted;

/// What a plugin can be used as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Chooses a capture's tokens.
    Selector,
    /// Can halt generation.
    Stop,
    /// Receives the output.
    Sink,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 3] = [Self::Selector, Self::Stop, Self::Sink];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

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
    /// `None` if there is no such bundled plugin.
    pub fn parse(text: &str, base: &Path) -> Option<Self> {
        match (text.strip_prefix("builtin:"), base.join(text)) {
            (Some(name), _) => BUILTINS.iter().find(|builtin| builtin.name == name).map(Self::Builtin),
            (None, folder) if folder.is_dir() => Some(Self::File(folder.join(project::OUTPUT))),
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

/// A plugin as a pipeline declares it.
#[derive(Debug, Clone, PartialEq)]
pub struct Declaration {
    /// Its name in results and messages.
    pub name: String,
    /// Its code.
    pub source: Source,
    /// Given to its `open`.
    pub config: serde_json::Value,
    /// The only files that it can read, by the names under which it does.
    pub files: IndexMap<String, PathBuf>,
    /// What it may use.
    pub limits: Limits,
}

impl Declaration {
    /// The files that it is loaded from.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let code = if let Source::File(path) = &self.source { Some(path) } else { None };
        code.into_iter().chain(self.files.values()).map(PathBuf::as_path)
    }
}

/// What a plugin is told of the model.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ModelView {
    pub architecture: String,
    pub layers: usize,
    pub width: usize,
    pub vocab: usize,
    pub context: usize,
}

/// What a plugin is told of a capture.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CaptureView {
    /// Its name.
    pub name: String,
    /// The values in a row.
    pub width: usize,
    /// Each row's layer.
    pub layers: Vec<Option<usize>>,
    /// Whether generated tokens have frames of their own in it, so that a stop condition can watch it.
    pub has_generated: bool,
}

/// What plugins are told of a job.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scene {
    /// The model.
    pub model: ModelView,
    /// Every capture, in the plan's order.
    pub captures: Vec<CaptureView>,
}

/// A plugin's failure.
#[derive(Debug, Clone, thiserror::Error)]
#[error("plugin `{plugin}` {cause}")]
pub struct Error {
    /// Its name in the pipeline.
    pub plugin: String,
    /// What happened.
    pub cause: Cause,
}

/// What went wrong with a plugin.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Cause {
    #[error("cannot be loaded: {0}")]
    Load(String),
    #[error("cannot be given the file `{name}`: {problem}")]
    File { name: String, problem: String },
    #[error("is used as a {wanted}, but is only a {has}")]
    Role { wanted: Role, has: String },
    #[error("refuses its configuration: {0}")]
    Refused(String),
    #[error("failed in `{function}`: {problem}")]
    Failed { function: &'static str, problem: String },
}

/// The hashes of all that a plugin was loaded from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hashes {
    /// The SHA-256 of its code.
    pub sha256: String,
    /// That of each granted file.
    pub files: IndexMap<String, String>,
}

/// A compiled plugin with its granted files. Clones are cheap.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    declaration: Declaration,
    compiled: Compiled,
    granted: Granted,
    hashes: Hashes,
}

impl Plugin {
    /// Reads, checks and compiles a plugin, or takes its machine code from the disk cache.
    /// Later edits to its files have no effect on it.
    pub fn load(declaration: Declaration) -> Result<Self, Error> {
        let failed = |cause| Error { plugin: declaration.name.clone(), cause };
        let code = component::read(&declaration.source).map_err(|problem| failed(Cause::Load(problem)))?;
        let compiled =
            Compiled::new(&code).map_err(|problem| failed(Cause::Load(format!("{} {problem}", declaration.source))))?;
        let (granted, files) = Granted::copy(&declaration.files).map_err(failed)?;
        let hashes = Hashes { sha256: crate::models::sha256_of(&code), files };
        Ok(Self(Arc::new(Loaded { declaration, compiled, granted, hashes })))
    }

    /// How it was declared.
    pub fn declaration(&self) -> &Declaration {
        &self.0.declaration
    }

    /// The hashes of what was loaded.
    pub fn hashes(&self) -> &Hashes {
        &self.0.hashes
    }

    /// The roles that it exports.
    pub fn roles(&self) -> &[Role] {
        &self.0.compiled.roles
    }

    /// Fails unless it exports the role.
    pub fn require(&self, wanted: Role) -> Result<(), Error> {
        let has = self.roles().iter().map(Role::to_string).collect::<Vec<_>>().join(" and a ");
        if self.roles().contains(&wanted) { Ok(()) } else { Err(self.error(Cause::Role { wanted, has })) }
    }

    fn error(&self, cause: Cause) -> Error {
        Error { plugin: self.declaration().name.clone(), cause }
    }
}
