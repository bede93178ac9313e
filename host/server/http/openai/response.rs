//! The bodies of OpenAI's responses. A field that is None is written as null, unless it is marked to be skipped.
//!
//! Numbers are widened to `f64`, so that a client that parses doubles gets the exact value of the `f32`.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::engine::{FramePhase, Outcome, StoppedBy};
use crate::llama::Token;

/// A chat or text completion, or one chunk of a streamed one.
#[derive(Serialize)]
pub struct Completion<'a> {
    #[serde(flatten)]
    pub header: &'a CompletionHeader,
    pub choices: Vec<Choice>,
    /// Some(None) is the null in each chunk of a stream whose last chunk has the usage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Option<CompletionUsage>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<PromptLogprobs>,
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
    pub prompt_logprobs: Option<PromptLogprobs>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub readouts: Vec<Readout>,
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

#[derive(Default, Serialize)]
pub struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    /// Some(None) is the null of a message that has only calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCallBody>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
pub struct ToolCallBody {
    /// Only a chunk has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    pub id: String,
    pub function: FunctionCall,
}

#[derive(Serialize)]
pub struct FunctionCall {
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

/// A frame of a small capture.
#[derive(Serialize)]
pub struct Readout {
    pub capture: String,
    pub position: Option<usize>,
    pub phase: FramePhase,
    pub token_id: Option<Token>,
    pub text: Option<String>,
    /// Its rows, end to end.
    pub values: Vec<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ids: Vec<Token>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat { content: Vec<TokenLogprob> },
    Text(TextLogprobs),
}

/// Equally long lists. A prompt's first token has no log-probability.
#[derive(Default, Serialize)]
pub struct TextLogprobs {
    pub tokens: Vec<String>,
    pub token_logprobs: Vec<Option<f64>>,
    pub top_logprobs: Vec<Option<IndexMap<String, f64>>>,
    pub text_offset: Vec<usize>,
}

/// For each token of a prompt, itself and then its alternatives, by their ids.
pub type PromptLogprobs = Vec<Option<IndexMap<Token, RankedToken>>>;

#[derive(Serialize)]
pub struct RankedToken {
    pub logprob: f64,
    pub rank: usize,
    pub decoded_token: String,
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
    pub prompt_tokens_details: PromptTokensDetails,
    pub completion_tokens_details: CompletionTokensDetails,
}

impl CompletionUsage {
    /// A prompt counts only with its first choice.
    pub fn add(&mut self, outcome: &Outcome, is_first_choice: bool) {
        if is_first_choice {
            self.prompt_tokens += outcome.usage.prompt;
            self.prompt_tokens_details.cached_tokens += outcome.cached_tokens;
        }
        self.completion_tokens += outcome.usage.generated;
        self.completion_tokens_details.reasoning_tokens += outcome.usage.thinking;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct PromptTokensDetails {
    pub cached_tokens: u64,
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
