//! Exact hidden states from language models running on llama.cpp.
//!
//! There are three ways in, from the easiest to the most direct:
//!
//! - A [`Runner`] runs a [`Pipeline`], as the `tapline` command does, and [`output::Reader`] reads a run folder.
//! - An [`engine::Engine`] batches the prompts of [`engine::Job`]s on the fast path, and hands
//!   their frames to sinks of your own.
//! - A [`llama::Session`] decodes just what you give it, and shows its tensors to any
//!   [`llama::Tap`], such as an [`engine::Capture`].
//!
//! For the last two, [`models::locate`] turns a model's name into a GGUF file for [`llama::Model::load`]. Analysis and
//! the host are reached through the `tapline` command.
//!
//! Later versions add fields to the structs that implement `Default`, so end their literals with
//! `..Default::default()`.

mod analysis;
mod cli;
pub mod engine;
pub mod llama;
pub mod models;
pub mod output;
pub mod pipeline;
mod plugin;
pub mod prompt;
#[cfg(feature = "python")]
mod python;
mod python_json;
pub mod runner;
mod server;
mod units;

pub use pipeline::Pipeline;
pub use runner::Runner;

/// For this package's own binary, tests and benchmarks. It is no part of the API, and changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::cli::main;
    pub use crate::pipeline::Input;
    pub use crate::plugin::{CaptureView, Declaration, ModelView, Plugin, Scene, Source, project};
}
