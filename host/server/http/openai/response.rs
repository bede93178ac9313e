//! The bodies of OpenAI's responses. A field that is None is written as null, unless it is marked to be skipped.
//!
//! Numbers are widened to `f64`, so that a client that parses doubles gets the exact value of the `f32`.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::engine::StoppedBy;

/// A chat or text completion, or one chunk of a streamed one.
#[derive(Serialize)]
pub struct Completion<'a> {
    #[serde(flatten)]
    pub header: &'a CompletionHeader,
    pub choices: Vec<Choice>,
    /// Some(None) is the null in each chunk of a stream whose last chunk has the usage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Option<CompletionUsage>>,
}

/// The fields that every chunk of a completion repeats.
#[derive(Serialize)]
pub struct CompletionHeader {
    pub id: String,
    pub object: &'static str,
    pub created: i64,
    pub model: String,
    /// The id of the pipeline's revision.
    pub system_fingerprint: String,
}

#[derive(Serialize)]
pub struct Choice {
    pub index: usize,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<&'static str>,
    #[serde(flatten)]
    pub content: Content,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<StoppedBy>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub plugins: Map<String, Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Content {
    Chat {
        message: Message,
    },
    ChatChunk {
        delta: Message,
    },
    Text {
        text: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        reasoning_content: String,
    },
}

#[derive(Serialize)]
pub struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<TokenLogprob>,
    },
    Text {
        tokens: Vec<String>,
        token_logprobs: Vec<f64>,
        top_logprobs: Vec<IndexMap<String, f64>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct TokenLogprob {
    pub token: String,
    pub logprob: f64,
    pub bytes: Option<Vec<u8>>,
    /// The likeliest alternatives to a generated token. They have none of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_logprobs: Option<Vec<TokenLogprob>>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct CompletionUsage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub total_tokens: u64,
    pub completion_tokens_details: CompletionTokensDetails,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct CompletionTokensDetails {
    pub reasoning_tokens: u64,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
pub struct EmbeddingList {
    pub model: String,
    pub data: Vec<Embedding>,
    pub usage: EmbeddingUsage,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
pub struct Embedding {
    pub index: u64,
    pub embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Vector {
    Float(Vec<f64>),
    /// Little-endian `f32`s.
    Base64(String),
}

#[derive(Serialize)]
pub struct EmbeddingUsage {
    pub prompt_tokens: u64,
    pub total_tokens: u64,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
pub struct ModelList {
    pub data: Vec<ModelCard>,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "model")]
pub struct ModelCard {
    pub id: String,
    pub created: i64,
    pub owned_by: &'static str,
}
