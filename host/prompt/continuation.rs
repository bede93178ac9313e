//! Tokenises a text that follows a prompt, as lm-evaluation-harness does.
//!
//! The prompt's trailing white space moves to the text, and the two are tokenised together. The text's tokens are those
//! beyond the number that the prompt has without that white space.

use super::Prompt;
use crate::llama::{Error, MEDIA_TOKEN, Model, Special, Token};

/// What follows a prompt changes only its last few tokens, so no more than these are tokenised again.
const TAIL_TOKENS: usize = 64;

pub(crate) struct Continuer<'a> {
    model: &'a Model,
    special: Special,
    /// Without its trailing white space, the prompt is its first `kept` tokens and then `rest`.
    pub kept: usize,
    pub rest: Vec<Token>,
    /// The end of the prompt's text, and the number of its tokens without the white space.
    tail: (String, usize),
}

impl<'a> Continuer<'a> {
    /// With `parse`, a text can spell control tokens.
    pub fn new(model: &'a Model, prompt: &Prompt, parse: bool) -> Result<Self, Error> {
        let (tokens, special) = (&prompt.tokens, Special { add: false, parse });
        let is_text = |&&token: &&Token| token != MEDIA_TOKEN && !model.is_control(token);
        let tail =
            prompt.pieces[tokens.len() - tokens.iter().rev().take(TAIL_TOKENS).take_while(is_text).count()..].concat();
        let (whole, trimmed) =
            (model.tokenize_fragment(&tail, special)?, model.tokenize_fragment(tail.trim_end(), special)?);
        let common = whole.iter().zip(&trimmed).take_while(|(a, b)| a == b).count();
        Ok(match tokens.ends_with(&whole[common.saturating_sub(1)..]) {
            true => {
                let (kept, rest) = (tokens.len() - (whole.len() - common), trimmed[common..].to_vec());
                Self { model, special, kept, rest, tail: (tail, trimmed.len()) }
            }
            // Token ids that no text gives stay as they are.
            false => Self { model, special, kept: tokens.len(), rest: Vec::new(), tail: Default::default() },
        })
    }

    pub fn tokens(&self, text: &str) -> Result<Vec<Token>, Error> {
        let together = self.model.tokenize_fragment(&format!("{}{text}", self.tail.0), self.special)?;
        Ok(together.get(self.tail.1..).unwrap_or_default().to_vec())
    }
}
