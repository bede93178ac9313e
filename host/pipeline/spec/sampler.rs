//! `generate.sampler`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::forms::{Never, Shape};
use super::lenient::{List, Named, Opt, or_default};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum StageSpec {
    /// Picks the likeliest token.
    Greedy,
    /// Divides the logits.
    Temperature(f32),
    /// Keeps the likeliest k tokens.
    TopK(usize),
    /// Keeps the likeliest tokens whose probabilities add up to p.
    TopP(Shape<f32, Never, CutSpec>),
    /// Keeps tokens at least p times as likely as the likeliest.
    MinP(Shape<f32, Never, CutSpec>),
    /// Keeps the tokens nearest the expected surprise, up to p.
    Typical(Shape<f32, Never, CutSpec>),
    /// Lowers the logits of recent tokens.
    Penalties {
        /// How many tokens back it looks; -1 is all.
        last_n: Opt<i64>,
        /// Divides their logits.
        repeat: Opt<f32>,
        /// Subtracted for each occurrence.
        frequency: Opt<f32>,
        /// Subtracted once.
        presence: Opt<f32>,
    },
    /// Penalises extending a repeated phrase.
    Dry {
        /// The penalty at the allowed length.
        multiplier: Opt<f32>,
        /// Its growth with each token more.
        base: Opt<f32>,
        /// The longest repetition that is free.
        allowed_length: Opt<usize>,
        /// How many tokens back it looks; -1 is all.
        last_n: Opt<i64>,
        /// Texts that no repetition spans.
        breakers: Opt<List<String>>,
    },
    /// Sometimes removes the likeliest tokens.
    Xtc {
        /// How often it applies.
        probability: Opt<f32>,
        /// The probability above which tokens are removed.
        threshold: Opt<f32>,
        /// The fewest tokens that it leaves.
        min_keep: Opt<usize>,
    },
    /// Picks the token, aiming for a steady surprise.
    Mirostat {
        /// The surprise to aim for, in bits.
        tau: Opt<f32>,
        /// The learning rate.
        eta: Opt<f32>,
    },
    // Biases stay text, because JSON could not record `-.inf`.
    /// Adds to the logits of tokens, given by text or id. `-.inf` bans.
    LogitBias(Named<String>),
    /// Allows only what a grammar or a JSON schema does.
    Grammar(GrammarSpec),
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CutSpec {
    /// From 0 to 1.
    pub p: f32,
    /// The fewest tokens that it leaves.
    pub min_keep: Opt<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GrammarSpec {
    /// A grammar in llama.cpp's GBNF.
    pub gbnf: Opt<String>,
    /// Instead: a JSON Schema.
    pub json_schema: Opt<Json>,
    /// Instead: a file of GBNF, or of JSON Schema if it ends in `.json`.
    pub file: Opt<PathBuf>,
    /// The rule to start from. Default: `root`.
    pub root: Opt<String>,
    /// The grammar applies only once one of these regexes has matched.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub trigger_patterns: List<String>,
    /// The grammar applies only from one of these tokens on.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub trigger_tokens: List<String>,
}
