//! Frames: what a capture takes of one token.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::llama::Token;

/// One entry of a capture's array: the rows of one token, or of several pooled, at each captured layer.
#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    /// The capture's index in the plan.
    pub capture: usize,
    /// The prompt and the token that the frame belongs to.
    pub origin: Origin,
    /// The frame's rows end to end, `layers × width` values in all. If the capture's read-out has `top`, the id of each value
    /// follows, as a whole number. [`CaptureInfo::split`](crate::output::CaptureInfo::split) parts the two.
    pub values: Arc<[f32]>,
}

/// The prompt and the token that a frame belongs to. It is stored as a line of the capture's index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The prompt's number in the input.
    pub prompt: u64,
    /// The token's position in its sequence, or for a `rows` capture the last token's. `None` if the frame is pooled.
    pub position: Option<usize>,
    /// The token's id. `None` for media and for a pooled frame.
    pub token_id: Option<Token>,
    /// The token's text.
    pub text: Option<String>,
    /// Whether the token is of the prompt, of media or generated, or the frame is pooled.
    pub phase: FramePhase,
    /// For a `rows` capture, the position of each row's token.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub positions: Vec<usize>,
    /// The number of tokens that were pooled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

impl Origin {
    pub(crate) fn token(prompt: u64, position: usize, token: Token, text: &str, phase: FramePhase) -> Self {
        let (position, token_id, text) = (Some(position), Some(token), Some(text.to_owned()));
        Self { prompt, position, token_id, text, phase, positions: Vec::new(), count: None }
    }

    pub(super) fn pooled(prompt: u64, count: usize) -> Self {
        let (phase, count) = (FramePhase::Pooled, Some(count));
        Self { prompt, position: None, token_id: None, text: None, phase, positions: Vec::new(), count }
    }
}

/// The kind of token that a frame belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FramePhase {
    /// A token of the prompt.
    Prompt,
    /// One of the embeddings that an image or a sound becomes.
    Media,
    /// A generated token, captured when it was fed back to the model.
    Generated,
    /// Several tokens, pooled into one frame.
    Pooled,
}

impl std::fmt::Display for FramePhase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
