//! A capture's `readout`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::forms::{Indices, Never, Shape};
use super::lenient::{List, Opt};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReadoutSpec {
    /// The logit lens: each row goes through the model's final norm and head.
    Logits(LogitsSpec),
    /// Direct logit attribution: each row's share of some tokens' logits.
    Attribution(AttributionSpec),
    /// The dot product with each vector of a file that `steer` could read. A probe's bias is added.
    Project(PathBuf),
    /// A sparse autoencoder's features.
    Sae(SaeSpec),
}

impl ReadoutSpec {
    /// The tokens that it names.
    pub fn of(&self) -> Option<&Tokens> {
        match self {
            Self::Logits(logits) => logits.of.as_ref(),
            Self::Attribution(attribution) => Some(&attribution.of),
            _ => None,
        }
    }
}

/// Without `of` or `top`, it gives the logit of every token.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogitsSpec {
    /// Only these tokens: each an id, or a template over the row that gives exactly one token.
    pub of: Opt<Tokens>,
    /// Only so many of the largest, with their ids.
    pub top: Opt<usize>,
    /// Give log-probabilities. Default: false.
    pub log_softmax: Opt<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AttributionSpec {
    /// The tokens: each an id, or a template over the row that gives exactly one token.
    pub of: Tokens,
}

/// Without `features` or `top`, it gives every feature.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SaeSpec {
    /// A SAELens folder or a Gemma Scope `.npz`, on disk or as `hf:ORG/REPO/PATH`.
    pub source: String,
    /// Only these features.
    pub features: Opt<Indices>,
    /// Only so many of the largest, with their ids.
    pub top: Opt<usize>,
    /// Subtract each row's mean first. Default: whether the SAE was trained on centred rows.
    pub center: Opt<bool>,
}

/// A token, or a list of them.
pub type Tokens = Shape<TokenSpec, List<TokenSpec>, Never>;

// A number without quotes is an id.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, try_from = "Json")]
#[schemars(!try_from)]
pub enum TokenSpec {
    Id(i64),
    Text(String),
}

impl TryFrom<Json> for TokenSpec {
    type Error = String;

    fn try_from(written: Json) -> Result<Self, String> {
        match written {
            Json::String(text) => Ok(Self::Text(text)),
            other => {
                other.as_i64().map(Self::Id).ok_or_else(|| format!("`{other}` is no token id; put a text in quotes"))
            }
        }
    }
}
