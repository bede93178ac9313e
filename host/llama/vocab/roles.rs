//! What an imported checkpoint says about its special tokens. It replaces llama.cpp's guesses from their texts.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::llama::{Token, sys};

/// The tokens that have a role.
#[derive(Serialize, Deserialize)]
pub(crate) struct Roles {
    /// The tokens that are added before a text.
    pub before: Vec<Token>,
    /// The tokens that are added after a text.
    pub after: Vec<Token>,
    pub bos: Option<Token>,
    /// The tokens that end generation, of which the first is EOS.
    pub ends: Vec<Token>,
    pub controls: Vec<Control>,
    /// The control token that only stands for text which the vocabulary lacks.
    pub unknown: Option<Token>,
    /// The texts that a chat template gets as `bos_token`, `pad_token` and so on.
    pub named: IndexMap<String, String>,
}

/// A control token, and whether it swallows the white space on its left and on its right.
#[derive(Serialize, Deserialize)]
pub(crate) struct Control(pub Token, pub bool, pub bool);

impl Roles {
    /// The GGUF key of the roles, which are JSON.
    pub const KEY: &str = "tapline.tokenizer.roles";

    /// Fails unless every token is below `size`.
    pub fn check(&self, size: usize) -> Result<(), String> {
        let listed = [&self.before, &self.after, &self.ends].into_iter().flatten().chain(&self.bos);
        match listed.chain(self.controls.iter().map(|it| &it.0)).find(|&&token| token as usize >= size) {
            Some(token) => Err(format!("the special token {token} is not among the model's {size} tokens")),
            None => Ok(()),
        }
    }

    /// Each token's attributes, in llama.cpp's terms.
    pub(super) fn attributes(&self, size: usize) -> Vec<sys::llama_token_attr> {
        let mut attributes = vec![sys::LLAMA_TOKEN_ATTR_NORMAL; size];
        for &Control(token, left, right) in &self.controls {
            let is_unknown = self.unknown == Some(token);
            let flags = [
                (is_unknown, sys::LLAMA_TOKEN_ATTR_UNKNOWN),
                (!is_unknown, sys::LLAMA_TOKEN_ATTR_CONTROL),
                (left, sys::LLAMA_TOKEN_ATTR_LSTRIP),
                (right, sys::LLAMA_TOKEN_ATTR_RSTRIP),
            ];
            attributes[token as usize] = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum();
        }
        attributes
    }
}

/// Where llama.cpp's end-of-generation tokens, which its grammars go by, differ from the model's.
#[derive(Clone, Default)]
pub(in crate::llama) struct MisreadEnds {
    /// Ordinary tokens that llama.cpp takes for ends, such as the HTML tag `</s>`.
    pub wrong: Vec<Token>,
    /// Each end that llama.cpp does not know, with one that it does.
    missed: Vec<(Token, Token)>,
}

impl MisreadEnds {
    pub(super) fn between(ends: &[Token], guessed: &[Token]) -> Self {
        let missed = ends.iter().filter(|end| !guessed.contains(end));
        Self {
            wrong: guessed.iter().copied().filter(|token| !ends.contains(token)).collect(),
            missed: missed.filter_map(|&end| Some((end, *guessed.first()?))).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wrong.is_empty() && self.missed.is_empty()
    }

    /// The token that llama.cpp must be shown in place of an end that it does not know.
    pub fn stand_in(&self, token: Token) -> Option<Token> {
        self.missed.iter().find(|(end, _)| *end == token).map(|&(_, known)| known)
    }
}
