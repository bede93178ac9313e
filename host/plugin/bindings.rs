//! The types that wasmtime generates from `wit/`, and the data behind its resources.

#![allow(missing_docs)] // The generated records are documented in the WIT.

use std::sync::Arc;

use crate::engine::{Frame, Generated, Outcome};
use crate::llama::Token;
use crate::prompt::Prompt;

wasmtime::component::bindgen!({
    path: "wit",
    world: "full-plugin",
    imports: { default: trappable },
    exports: { default: async },
    with: {
        "tapline:plugin/host.prompt": crate::plugin::bindings::PromptView,
        "tapline:plugin/host.frame": crate::engine::Frame,
        "tapline:plugin/host.token": crate::plugin::bindings::TokenView,
    },
});

pub use self::exports::tapline::plugin::{selector, sink, stop};
pub use self::tapline::plugin::host;

/// The WIT package's name, and its major and minor version.
pub const PACKAGE: &str = "tapline:plugin";
pub const VERSION: (u64, u64) = (1, 1);

/// What plugins can ask about a job's model and captures.
#[derive(Debug, Clone)]
pub struct Scene {
    /// The answer to a plugin's call of `model`.
    pub model: host::ModelInfo,
    /// Every capture, in the plan's order.
    pub captures: Vec<host::CaptureInfo>,
    /// For each capture, whether it has a frame for each generated token, so that a stop condition can watch it.
    pub has_generated: Vec<bool>,
}

/// The data behind a `prompt` resource. Only a sink that finishes the prompt gets the outcome.
pub struct PromptView {
    pub prompt: Arc<Prompt>,
    pub outcome: Option<Box<Outcome>>,
}

/// The data behind a `token` resource: an owned copy of a [`Generated`].
pub struct TokenView {
    pub position: usize,
    pub token: Token,
    pub text: String,
    pub is_thought: bool,
    pub answer: String,
    pub frames: Vec<Frame>,
}

impl From<&Generated<'_>> for TokenView {
    fn from(&Generated { position, token, piece, is_thought, answer, frames, .. }: &Generated<'_>) -> Self {
        Self { position, token, text: piece.into(), is_thought, answer: answer.into(), frames: frames.into() }
    }
}
