//! `parameters`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lenient::{List, Opt};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ParameterSpec {
    /// The kind of value. Default: `number`.
    pub r#type: Opt<ParameterType>,
    /// The value where a request or an input row gives none.
    pub default: serde_json::Value,
    /// The least value of a number or an integer.
    pub min: Opt<f64>,
    /// The greatest value of a number or an integer.
    pub max: Opt<f64>,
    /// The texts that are allowed. Default: any.
    pub choices: Opt<List<String>>,
    /// What the host's page says of it.
    pub description: Opt<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ParameterType {
    /// A number from `min` to `max`.
    Number,
    /// A whole number from `min` to `max`.
    Integer,
    /// True or false.
    Boolean,
    /// A text.
    Text,
}
