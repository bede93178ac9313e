//! Progress reports from downloads and imports.

use std::sync::Arc;

/// How far a download or an import has come.
#[derive(Debug, Clone, Copy)]
pub struct Progress<'a> {
    /// What is being done, such as `downloading model.safetensors`.
    pub activity: &'a str,
    /// The bytes downloaded or imported so far.
    pub done: u64,
    /// The bytes that there will be at the end.
    pub total: u64,
}

/// A progress callback. It may be called from another thread.
pub type OnProgress = Arc<dyn Fn(Progress<'_>) + Send + Sync>;
