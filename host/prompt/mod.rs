//! From a row of input to tokens that know their place in the text.

mod bounds;
mod builder;
mod chat;
mod columns;
mod media;
mod offsets;
mod printed;
mod recipe;
mod template;
mod utf8;
mod variants;
mod window;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

pub(crate) use builder::{Builder, DEFAULT_COLUMNS};
pub use chat::{Chat, ChatTemplate, Turn};
pub(crate) use chat::{is_conversation, thought_markers};
pub use columns::Columns;
pub(crate) use columns::{cell_text, column, is_same_name, missing_column, near_miss};
pub use media::{MEDIA_MARKER, Media, MediaItem, Placed, decode_media};
pub use recipe::{ChatUse, Recipe, Truncate};
pub use template::Template;
pub(crate) use utf8::Utf8Stream;
pub(crate) use variants::Variants;
pub(crate) use window::Prompts;
pub use window::Window;

use crate::llama::{self, Token};

/// One row of input.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    /// Its 0-based number in the input.
    pub number: u64,
    /// Its values.
    pub columns: Columns,
    /// Where it was written, for messages: `prompts.csv, line 3`.
    pub origin: String,
}

impl Record {
    /// A row whose only column is `text`.
    pub fn from_text(number: u64, text: impl Into<String>) -> Self {
        Self::with_column(number, "text", text.into().into())
    }

    /// A row with one column.
    pub fn with_column(number: u64, name: &str, value: serde_json::Value) -> Self {
        Self { number, columns: Columns::from_iter([(name.to_owned(), value)]), origin: String::new() }
    }
}

/// A tokenised prompt.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prompt {
    /// The row that it was made from.
    pub record: Record,
    /// The text that was tokenised, before any truncation.
    pub text: String,
    /// The tokens that the model sees, with [`MEDIA_TOKEN`](llama::MEDIA_TOKEN) for each row of media.
    pub tokens: Vec<Token>,
    /// Each token's text. A character that spans tokens belongs to the last of them.
    pub pieces: Vec<String>,
    /// Each token's bytes in `text`, empty for one that the tokenizer added. `None` if the
    /// tokenizer changes text in a way that cannot be traced.
    pub offsets: Option<Vec<Range<usize>>>,
    /// A chat's messages, if the recipe was asked to find them.
    pub turns: Vec<Turn>,
    /// Its media, in order.
    pub media: Vec<Placed>,
}

impl Prompt {
    /// The positions of the tokens that overlap any of the byte ranges of `text`, in order.
    pub(crate) fn overlapping(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Vec<usize>, Error> {
        let offsets = self.offsets.as_ref().ok_or(Error::Untraceable)?;
        let mut positions = Vec::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let first = offsets.partition_point(|token| token.end <= range.start);
            let candidates = (first..offsets.len()).take_while(|&position| offsets[position].start < range.end);
            positions.extend(candidates.filter(|&position| !offsets[position].is_empty()));
        }
        positions.sort_unstable();
        positions.dedup();
        Ok(positions)
    }
}

/// Logs a warning about the input once, however many rows it applies to.
fn warn_once(message: &str) {
    const REMEMBERED: usize = 1000;
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if !said.contains(message) {
        tracing::warn!("{message}");
        if said.len() >= REMEMBERED {
            said.clear();
        }
        said.insert(message.to_owned());
    }
}

/// Why a row gives no prompt.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum Error {
    #[error("{0}")]
    Template(String),
    #[error("{0}")]
    Column(String),
    #[error("{0}")]
    Media(String),
    #[error("the prompt is empty")]
    Empty,
    #[error("the prompt has {tokens} tokens, but the context holds {context}; {advice}")]
    TooLong { tokens: usize, context: usize, advice: &'static str },
    #[error("the prompt is {0} bytes long, which is far more than the context of {1} tokens holds")]
    FarTooLong(usize, usize),
    #[error("this tokenizer rewrites the prompt's text, so tokens cannot be selected by it; use positions")]
    Untraceable,
    #[error(transparent)]
    Llama(#[from] llama::Error),
}
