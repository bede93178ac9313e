//! Turns input records into tokenised prompts, with each token's place in the text.

mod body;
mod bounds;
mod builder;
mod chat;
mod columns;
mod continuation;
mod error;
mod media;
mod offsets;
mod parameter;
mod printed;
mod recipe;
mod template;
mod to_json;
mod utf8;
mod variants;
mod window;

use std::ops::Range;

pub use body::Turn;
pub(crate) use builder::{Builder, DEFAULT_COLUMNS};
pub(crate) use chat::thought_markers;
pub use chat::{Chat, ChatTemplate, ToolCall};
pub(crate) use chat::{ToolParser, answer_header, answer_headers};
pub use columns::Columns;
pub(crate) use columns::{cell_text, column, is_conversation, is_same_name, missing_column, near_miss};
pub(crate) use continuation::Continuer;
pub use error::Error;
pub use media::{MEDIA_MARKER, Media, MediaItem, Placed, decode_media};
pub(crate) use parameter::{Allowed, Parameter};
pub use recipe::{ChatUse, Recipe, Truncate, Window};
pub use template::Template;
pub(crate) use utf8::Utf8Stream;
pub(crate) use variants::Variants;
pub(crate) use window::{Prompts, WindowIndex};

use crate::llama::Token;

/// One entry of the input, such as a line of a CSV file.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Record {
    /// The record's 0-based number in the input.
    pub number: u64,
    /// The record's values by column name.
    pub columns: Columns,
    /// Where it was written, for messages: `prompts.csv, line 3`.
    pub origin: String,
}

impl Record {
    /// A record whose only column is `text`.
    pub fn from_text(number: u64, text: impl Into<String>) -> Self {
        Self::with_column(number, "text", text.into().into())
    }

    /// A record with one column.
    pub fn with_column(number: u64, name: &str, value: serde_json::Value) -> Self {
        Self { number, columns: Columns::from_iter([(name.to_owned(), value)]), origin: String::new() }
    }
}

/// A tokenised prompt.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prompt {
    /// The record that it was made from.
    pub record: Record,
    /// The text that was tokenised, before any truncation.
    pub text: String,
    /// The tokens that the model sees, with [`MEDIA_TOKEN`](crate::llama::MEDIA_TOKEN) for each row of media.
    pub tokens: Vec<Token>,
    /// Each token's text. A character that spans tokens belongs to the last of them.
    pub pieces: Vec<String>,
    /// Each token's byte range in `text`, empty for one that the tokenizer added. `None` if the tokenizer changes text
    /// in a way that cannot be traced.
    pub offsets: Option<Vec<Range<usize>>>,
    /// Where each chat message is in `text`. Empty unless the job needs them, since finding them is slow.
    pub turns: Vec<Turn>,
    /// The prompt's encoded images and sounds, in order.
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
