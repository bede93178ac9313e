//! Images and sound, before and after a projector.

use std::sync::Arc;

use super::Token;

/// The placeholder in a list of tokens for each row of an image or sound.
pub const MEDIA_TOKEN: Token = -1;

/// A decoded image or sound.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)] // The variants explain their fields.
#[non_exhaustive]
pub enum Signal {
    /// Red, green and blue bytes, row by row from the top.
    Image { width: u32, height: u32, rgb: Vec<u8> },
    /// One channel, at the projector's [`sample_rate`](super::Projector::sample_rate).
    Audio { samples: Vec<f32> },
}

/// The embeddings that a projector computes for an image, a tile or a piece of audio. The model takes these rows in
/// place of tokens, and they must all be in one decode.
#[derive(Debug, PartialEq)]
pub struct Encoded {
    pub(super) values: Vec<f32>,
    /// Each row's four coordinates when the first row is at position 0, and when it is at 1.
    pub(super) coords: Vec<[[i32; 4]; 2]>,
    /// How far it advances the sequence's position. With M-RoPE that is less than its number of rows.
    pub(super) advance: usize,
    pub(super) is_causal: bool,
}

/// One row of an [`Encoded`].
#[derive(Debug, Clone)]
pub struct MediaRow {
    pub(super) encoded: Arc<Encoded>,
    pub(super) index: usize,
}

impl Encoded {
    /// The number of rows.
    pub fn count(&self) -> usize {
        self.coords.len()
    }

    /// Whether each row sees only earlier ones. Otherwise all must fit one pass.
    pub fn is_causal(&self) -> bool {
        self.is_causal
    }

    /// The values of all rows, concatenated.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Each row's coordinates, relative to the first row's position.
    pub(crate) fn coords(&self) -> &[i32] {
        self.coords.as_flattened().as_flattened()
    }

    /// Returns None if `index` is not below [`count`](Self::count).
    pub fn row(self: &Arc<Self>, index: usize) -> Option<MediaRow> {
        (index < self.count()).then(|| MediaRow { encoded: self.clone(), index })
    }
}

impl MediaRow {
    pub(super) fn values(&self) -> &[f32] {
        let width = self.encoded.values.len() / self.encoded.count();
        &self.encoded.values[self.index * width..][..width]
    }

    /// The row's position on the four axes of M-RoPE, when the first row is at `start`.
    pub(super) fn coords(&self, start: i32) -> [i32; 4] {
        let [at_zero, at_one] = self.encoded.coords[self.index];
        std::array::from_fn(|axis| at_zero[axis] + start * (at_one[axis] - at_zero[axis]))
    }

    pub(super) fn follows(&self, previous: &Self) -> bool {
        Arc::ptr_eq(&self.encoded, &previous.encoded) && self.index == previous.index + 1
    }
}

/// How to load a [`Projector`](super::Projector).
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ProjectorOptions {
    /// Whether to encode on a GPU. Default: if the model has layers on one. `Some(true)` is an error without a GPU.
    pub gpu: Option<bool>,
    /// The fewest rows that an image is scaled to give. Default: the projector's own.
    pub min_image_tokens: Option<u16>,
    /// The most rows that an image is scaled to give, not counting an overview beside its tiles. Default: the
    /// projector's own.
    pub max_image_tokens: Option<u16>,
}

/// One piece of a [`Split`](super::Split): text tokens, or a block of embeddings.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)] // The variants explain their fields.
#[non_exhaustive]
pub enum Part {
    /// Tokens that the model expects around the rows.
    Tokens(Vec<Token>),
    /// A block of `count` embeddings; see [`Encoded`].
    Rows { count: usize, is_causal: bool },
}

impl Part {
    pub(crate) fn rows(&self) -> usize {
        if let Self::Rows { count, .. } = self { *count } else { 0 }
    }
}
