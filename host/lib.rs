//! Exact hidden states from language models running on llama.cpp.

pub mod llama;
pub mod models;
pub mod prompt;
