//! The settings that turn records into prompts.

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

/// Which records are rendered with a chat template.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant)] // A box would change the API, and a plan has only one.
pub enum ChatUse {
    /// Only records that have messages, with the model's own template.
    #[default]
    ForMessages,
    /// All records. A text becomes the user's message.
    Always(Chat),
    /// No record. One that has messages is an error.
    Never,
}

/// How the records' tokens are cut into prompts of equal length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// The number of tokens in each window, including `bos`. It must leave room for at least one other token.
    pub size: usize,
    /// Whether a window may span records. If not, the tokens left over at the end of each record are dropped.
    pub pack: bool,
    /// A token to put at the start of each window.
    pub bos: Option<Token>,
}

/// How each record becomes a prompt.
#[derive(Debug, Clone)]
pub struct Recipe {
    /// Renders the prompt's text. Without it, the prompt is the first column that the record has of `text`, `prompt`,
    /// `messages`, `token_ids`, `conversations` and `conversation`.
    pub template: Option<Template>,
    /// The column that holds each record's messages. It overrides `template` and the default columns.
    pub messages: Option<String>,
    /// Which records are rendered with a chat template. Default: those that have messages.
    pub chat: ChatUse,
    /// The column that holds a record's id. Default: `id`, if there is such a column.
    pub id: Option<String>,
    /// Whether to add and to parse special tokens. Default: both. Token ids are taken as they are, and control tokens
    /// in a chat's messages are never parsed.
    pub special: Special,
    /// Which end to drop from a prompt that is too long. By default such a prompt is an error.
    pub truncate: Option<Truncate>,
    /// The prompts' images and sounds. Default: none.
    pub media: Media,
    /// Cuts the records' tokens into prompts of equal length. By default each record is one prompt.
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
    /// Whether a record becomes a chat only because it has messages. A template over it would then give plain text.
    pub(crate) fn is_chat_by_its_messages(&self, columns: &Columns) -> bool {
        let has_messages = || super::builder::default_column(columns).is_ok_and(super::builder::is_of_messages);
        matches!(self.chat, ChatUse::ForMessages)
            && (self.messages.is_some() || self.template.is_none() && has_messages())
    }

    /// A record's id, or null if it has none.
    pub(crate) fn id(&self, columns: &Columns) -> Json {
        column(columns, self.id.as_deref().unwrap_or("id")).cloned().unwrap_or_default()
    }
}
