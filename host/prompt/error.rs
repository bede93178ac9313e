//! Errors and warnings about the input.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use crate::llama;

/// Why a record gives no prompt.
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

impl Error {
    /// Whether a prompt's error is that of one which is longer than the context.
    pub(crate) fn means_too_long(message: &str) -> bool {
        let Some(rest) = message.strip_prefix("the prompt ") else { return false };
        rest.contains(" tokens, but the context holds ") || rest.contains(" far more than the context of ")
    }
}

/// Logs a warning about the input once, however many records it applies to.
pub(super) fn warn_once(message: &str) {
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
