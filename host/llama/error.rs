use std::path::PathBuf;

use super::Token;

/// Any error that a tap reports.
pub type TapError = Box<dyn std::error::Error + Send + Sync>;

/// What can go wrong with a model or a session.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum Error {
    #[error("cannot load the model {}: {cause}", path.display())]
    Load { path: PathBuf, cause: String },
    #[error("cannot load the LoRA {}: {cause}", path.display())]
    Lora { path: PathBuf, cause: String },
    #[error("the model's architecture is `{found}`, not `{expected}`")]
    Architecture { expected: String, found: String },
    #[error("{wanted} was asked for, but {cause}")]
    NoGpu { wanted: String, cause: String },
    #[error("the model has no tokenizer; give it token ids")]
    NoTokenizer,
    #[error("cannot tokenise the text: {0}")]
    Tokenize(String),
    #[error("token id {token} is outside the vocabulary, 0 to {}", size.saturating_sub(1))]
    BadToken { token: Token, size: usize },
    #[error("`{name}` is {value}, but must be {allowed}")]
    Setting { name: &'static str, value: String, allowed: String },
    #[error("cannot create a session: {0}")]
    Session(String),
    #[error("there is no sequence {sequence}: the session has {count}")]
    BadSequence { sequence: usize, count: usize },
    #[error("{tokens} tokens do not fit a context of {context}")]
    ContextFull { tokens: usize, context: usize },
    #[error("the session's cache of {0} tokens is full")]
    CacheFull(usize),
    #[error("cannot decode: {0}")]
    Decode(String),
    #[error("there are no logits: {0}")]
    NoLogits(&'static str),
    #[error("tensor `{name}` {problem}")]
    Tensor { name: String, problem: String },
    #[error(transparent)]
    Tap(TapError),
    #[error("the tap panicked: {0}")]
    TapPanicked(String),
    #[error("stage {index} of the sampler: {problem}")]
    Stage { index: usize, problem: String },
    #[error("the JSON schema cannot be used: {0}")]
    Schema(String),
    #[error("cannot sample: {0}")]
    Sampling(String),
    #[error("cannot use the draft: {0}")]
    Draft(String),
    #[error("cannot load the projector {}: {cause}", path.display())]
    Projector { path: PathBuf, cause: String },
    #[error("{0}")]
    Media(String),
    #[error("cannot write GGUF: {0}")]
    Gguf(String),
}

impl Error {
    pub(super) fn setting(name: &'static str, value: impl ToString, allowed: impl Into<String>) -> Self {
        Self::Setting { name, value: value.to_string(), allowed: allowed.into() }
    }
}
