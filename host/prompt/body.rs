//! A prompt's text and tokens, as they are before media is expanded and before truncation.

use std::ops::Range;

use super::{Error, MEDIA_MARKER};
use crate::llama::{MEDIA_TOKEN, Special, Token};

/// A prompt before truncation.
#[derive(Default)]
pub(super) struct Body {
    pub text: String,
    /// The tokens that spell the text, with one [`MEDIA_TOKEN`] for each marker.
    pub tokens: Vec<Token>,
    /// The tokenizer's additions.
    pub before: Vec<Token>,
    pub after: Vec<Token>,
    pub turns: Vec<Turn>,
}

/// Where a message's content is in a prompt's text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Turn {
    /// Its role.
    pub role: String,
    /// Its bytes, without the template's headers. `None` if the template moves it beyond tracing.
    pub content: Option<Range<usize>>,
}

/// How one prompt's text is to be tokenised.
#[derive(Clone, Copy)]
pub(super) struct TokenizeOptions {
    pub special: Special,
    pub turns: bool,
    /// The row brings messages, and not a text that is made into one.
    pub is_stored_chat: bool,
    /// The number of its media items.
    pub media: usize,
    /// Unless it will be truncated, the most tokens, and the most bytes that so many could spell.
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
