//! A prompt's text and tokens, as they are before media is expanded and before truncation.

use std::ops::Range;

use super::{Error, MEDIA_MARKER};
use crate::llama::{MEDIA_TOKEN, Special, Token};

#[derive(Default)]
pub(super) struct Body {
    pub text: String,
    /// The tokens that spell the text, with one [`MEDIA_TOKEN`] for each marker.
    pub tokens: Vec<Token>,
    /// The tokens that the tokenizer adds before and after the text, such as BOS.
    pub before: Vec<Token>,
    pub after: Vec<Token>,
    pub turns: Vec<Turn>,
    /// The tools that a chat offers.
    pub tools: Option<Vec<serde_json::Value>>,
}

/// The place of one chat message in a prompt's text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Turn {
    /// The message's role, such as `user`.
    pub role: String,
    /// The byte range of the content, without the template's headers. `None` if it cannot be located.
    pub content: Option<Range<usize>>,
}

#[derive(Clone, Copy)]
pub(super) struct TokenizeOptions {
    pub special: Special,
    pub turns: bool,
    /// Whether the record has messages, as opposed to a text that is wrapped in one.
    pub is_stored_chat: bool,
    /// The number of images and sounds in the prompt.
    pub media: usize,
    /// The context length in tokens, and the most bytes that they could spell. `None` if prompts are truncated.
    pub limit: Option<(usize, usize)>,
}

impl TokenizeOptions {
    /// Applies `tokenize` to the text between the markers.
    pub fn tokenize(
        self,
        text: &str,
        tokenize: impl Fn(&str) -> Result<Vec<Token>, Error>,
    ) -> Result<Vec<Token>, Error> {
        // Tokenising takes some 200 bytes of memory for each byte of text.
        if let Some((tokens, _)) = self.limit.filter(|&(_, bytes)| text.len() > bytes.max(1 << 16)) {
            return Err(Error::FarTooLong(text.len(), tokens));
        } else if self.media == 0 {
            return tokenize(text);
        }
        let stretches = text.split(MEDIA_MARKER).map(tokenize).collect::<Result<Vec<_>, _>>()?;
        match stretches.len() - 1 {
            places if places == self.media => Ok(stretches.join(&MEDIA_TOKEN)),
            places => {
                Err(Error::Media(format!("the chat template leaves {places} places for {} items of media", self.media)))
            }
        }
    }
}
