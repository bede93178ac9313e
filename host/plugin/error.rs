//! The errors of loading and calling a plugin.

use super::Role;

/// A failure to load or call a plugin.
#[derive(Debug, Clone, thiserror::Error)]
#[error("plugin `{plugin}` {cause}")]
pub struct Error {
    /// The plugin's name in the pipeline.
    pub plugin: String,
    /// The rest of the message.
    pub cause: Cause,
}

/// What went wrong. Each message continues a sentence that starts with the plugin's name.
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
