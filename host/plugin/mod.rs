//! WebAssembly plugins behind the engine's traits. `wit/plugin.wit` is their contract.
//!
//! A [`Plugin`] is compiled once. Each use of it in a job is a fresh sandboxed instance, since a
//! trap leaves an instance unusable.

mod bindings;
mod builtin;
mod component;
mod declaration;
mod error;
mod hooks;
mod host;
mod instance;
pub mod project;
mod role;
mod sandbox;

use std::sync::Arc;

pub use bindings::Scene;
pub use bindings::host::{CaptureInfo as CaptureView, ModelInfo as ModelView};
pub use builtin::{BUILTINS, Builtin};
pub use declaration::{Declaration, PluginLimits, Source};
pub use error::{Cause, Error};
use indexmap::IndexMap;
pub use role::Role;
use serde::{Deserialize, Serialize};

use self::component::CompiledPlugin;
use self::sandbox::GrantedFiles;

/// The SHA-256 of each file that a plugin was loaded from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hashes {
    /// The hash of its WebAssembly.
    pub sha256: String,
    /// The hash of each granted file, by name.
    pub files: IndexMap<String, String>,
}

/// A compiled plugin with its granted files. Clones are cheap.
#[derive(Clone)]
pub struct Plugin {
    declaration: Arc<Declaration>,
    compiled: Arc<CompiledPlugin>,
    granted: Arc<GrantedFiles>,
    hashes: Hashes,
}

impl Plugin {
    /// Reads, checks and compiles a plugin, or takes its machine code from the disk cache.
    /// Later edits to its files have no effect on it.
    pub fn load(declaration: Declaration) -> Result<Self, Error> {
        let failed = |cause| declaration.error(cause);
        let code = component::read(&declaration.source).map_err(|problem| failed(Cause::Load(problem)))?;
        let compiled = CompiledPlugin::new(&code)
            .map_err(|problem| failed(Cause::Load(format!("{} {problem}", declaration.source))))?;
        let (granted, files) = GrantedFiles::copy(&declaration.files).map_err(failed)?;
        let hashes = Hashes { sha256: crate::models::sha256_of(&code), files };
        Ok(Self { declaration: declaration.into(), compiled: compiled.into(), granted: granted.into(), hashes })
    }

    /// Returns the declaration that it was loaded from.
    pub fn declaration(&self) -> &Declaration {
        &self.declaration
    }

    /// Returns the hashes of its files as they were when it was loaded.
    pub fn hashes(&self) -> &Hashes {
        &self.hashes
    }

    /// Returns the roles that it exports, of which there is at least one.
    pub fn roles(&self) -> &[Role] {
        &self.compiled.roles
    }

    /// Fails unless it exports the role.
    pub fn require(&self, wanted: Role) -> Result<(), Error> {
        let has = self.roles().iter().map(Role::to_string).collect::<Vec<_>>().join(" and a ");
        if self.roles().contains(&wanted) { Ok(()) } else { Err(self.declaration.error(Cause::Role { wanted, has })) }
    }
}
