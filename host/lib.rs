//! Exact hidden states from language models running on llama.cpp.

pub mod engine;
pub mod llama;
pub mod models;
pub mod output;
pub mod pipeline;
pub mod prompt;
