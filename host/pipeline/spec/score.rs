//! `score`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{Never, Shape};
use super::lenient::{List, Opt};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScoreSpec {
    /// Give each token's log-probability, given those before it. Default: false.
    pub prompt: Opt<bool>,
    /// Texts that could follow the prompt: a list of templates over the row, or a column that holds a list.
    pub choices: Opt<Shape<Never, List<String>, ColumnSpec>>,
    /// A template over the row that gives the right choice's index, from 0.
    pub correct: Opt<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ColumnSpec {
    /// The column's name.
    pub column: String,
}
