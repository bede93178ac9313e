//! How each row becomes a prompt.

use serde_json::Value as Json;

use super::{Chat, Columns, Media, Template, column};
use crate::llama::{Special, Token};

/// Which end of a prompt to drop when it is too long.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Truncate {
    /// Drop the beginning.
    Left,
    /// Drop the end.
    Right,
}

/// Which rows become chats.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant)] // A box would change the API, and a plan has only one.
pub enum ChatUse {
    /// Those that have `messages`, by the model's own template.
    #[default]
    ForMessages,
    /// All: a text is the user's message.
    Always(Chat),
    /// None.
    Never,
}

/// How rows are cut into prompts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// The tokens of each, `bos` included. There must be room for one more.
    pub size: usize,
    /// Whether one may span rows.
    pub pack: bool,
    /// Begins each.
    pub bos: Option<Token>,
}

/// How each row becomes a prompt.
#[derive(Debug, Clone)]
pub struct Recipe {
    /// Makes the text. Without one, the prompt is the row's `text`, `prompt`, `messages`, `token_ids`,
    /// `conversations` or `conversation`.
    pub template: Option<Template>,
    /// The column that holds each row's messages, in place of those and of `template`.
    pub messages: Option<String>,
    /// Which rows become chats.
    pub chat: ChatUse,
    /// The column that names a row. Without one, the column `id` does if there is one.
    pub id: Option<String>,
    /// What to do about special tokens in text. Token ids are taken as they are, and in a chat's
    /// messages control tokens are never parsed.
    pub special: Special,
    /// Without it, a prompt that is too long is an error.
    pub truncate: Option<Truncate>,
    /// Images and sounds.
    pub media: Media,
    /// Cuts rows into windows.
    pub window: Option<Window>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            template: None,
            messages: None,
            chat: ChatUse::default(),
            id: None,
            special: Special::ALL,
            truncate: None,
            media: Media::default(),
            window: None,
        }
    }
}

impl Recipe {
    /// The value that names a row; null if there is none.
    pub(crate) fn id(&self, columns: &Columns) -> Json {
        column(columns, self.id.as_deref().unwrap_or("id")).cloned().unwrap_or_default()
    }
}
