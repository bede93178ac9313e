//! A pipeline as it is written. docs/pipeline.md describes each key.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::generate::GenerateSpec;
use super::model::ModelSpec;
use super::plugins::{PluginSpec, SinkSpec};
use super::records::Format;
use super::steer::SteerSpec;
use super::yaml::{Never, Shape};
use crate::engine::{Dtype, EngineOptions, OnError, Point, Pool};

use crate::prompt::{Columns, Truncate};

/// A tapline pipeline.
#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "tapline pipeline")]
pub struct Spec {
    /// The version of these keys.
    #[serde(default = "first_version")]
    pub version: u32,
    /// The model to run.
    pub model: ModelSpec,
    /// How the work is batched. It changes speed, memory and rounding only.
    #[serde(default)]
    pub session: EngineOptions,
    /// Where rows come from, and how each becomes a prompt.
    #[serde(default)]
    pub prompts: PromptsSpec,
    /// The arrays to save, by name.
    #[serde(default)]
    pub capture: IndexMap<String, CaptureSpec>,
    /// How to generate. Without it, prompts are only read.
    pub generate: Option<GenerateSpec>,
    /// Changes to the residual stream, by name. They apply in this order.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub steer: IndexMap<String, SteerSpec>,
    /// WebAssembly plugins, by the names under which they are used.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub plugins: IndexMap<String, PluginSpec>,
    /// Where and how the run is stored.
    #[serde(default)]
    pub output: OutputSpec,
    /// What one prompt's error does to the run.
    #[serde(default)]
    pub on_error: OnError,
    /// Lists of values by dotted key. Each combination is a run of its own.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub sweep: IndexMap<String, Vec<serde_json::Value>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PromptsSpec {
    /// A file, a glob, a list of them, or `-` for standard input.
    pub file: Option<Shape<String, Vec<String>, Never>>,
    /// The files' format. Default: by the extension, or by the content if there is none.
    pub format: Option<Format>,
    /// The files' encoding, such as `windows-1251`. Default: UTF-8, UTF-16 or Windows-1252, by the content.
    pub encoding: Option<String>,
    /// Instead of `file`: texts, or rows such as `{text: hello, label: 1}`.
    pub items: Option<Vec<Shape<String, Never, Columns>>>,
    /// Jinja over the row's columns. Default: its `text`, `prompt`, `messages` or `token_ids`.
    pub template: Option<String>,
    /// Instead of `template`: the column that holds each row's messages.
    pub messages: Option<String>,
    /// Makes a prompt of each row for each name here, with these further columns, which are templates over the row.
    pub variants: Option<IndexMap<String, IndexMap<String, String>>>,
    /// Makes the text a user's message in the model's chat template.
    pub chat: Option<Shape<bool, Never, ChatSpec>>,
    /// Templates that each give an image's or a sound's path or data URL.
    pub media: Option<Shape<String, Vec<String>, Never>>,
    /// The column that names a row. Default: `id`.
    pub id: Option<String>,
    /// Read only so many rows.
    pub limit: Option<usize>,
    /// Which end to drop of a prompt that is too long. Without it, that is an error.
    pub truncate: Option<Truncate>,
    /// Add the tokens that the model expects around a text, such as BOS. Default: true.
    pub add_special: Option<bool>,
    /// Read control tokens that are spelled out. Default: true.
    pub parse_special: Option<bool>,
    /// Cuts the rows into prompts of equally many tokens.
    pub window: Option<WindowSpec>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowSpec {
    /// The tokens in each window, BOS included.
    pub size: usize,
    /// Let a window span rows. Default: false.
    pub pack: Option<bool>,
    /// Begin each with BOS. Default: if the tokenizer adds one to a text.
    pub bos: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChatSpec {
    /// A system message, as a template over the row.
    pub system: Option<String>,
    /// The template's `enable_thinking`.
    pub thinking: Option<bool>,
    /// A Jinja file to use in place of the model's template.
    pub template: Option<PathBuf>,
    /// Tool definitions for the template. Default: the row's `tools`.
    pub tools: Option<Vec<Columns>>,
    /// The start of the assistant's reply, as a template over the row.
    pub reply: Option<String>,
    /// The template's other variables, such as `{reasoning_effort: low}`.
    pub variables: Option<Columns>,
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CaptureSpec {
    /// 0-based blocks, with negatives from the end: one, a list, `all`, or a range.
    pub layers: Option<Indices>,
    /// Where in a block. Default: `resid_post`.
    pub point: Option<Point>,
    /// Instead of `point`: a tensor's name, with `{layer}` for each layer.
    pub tensor: Option<String>,
    /// A selector, or a list for their union. Default: `last`.
    pub tokens: Option<Selectors>,
    /// Makes one frame for each prompt.
    pub pool: Option<Pool>,
    /// Leave out control tokens. Default: false.
    pub skip_special: Option<bool>,
    /// Instead of the other keys: one frame for each prompt, whose rows each have their own token.
    pub rows: Option<Vec<RowSpec>>,
    /// Write the array. Default: true.
    pub save: Option<bool>,
    /// Write the index of its frames. Default: true.
    pub index: Option<bool>,
}

impl CaptureSpec {
    pub fn selectors(&self) -> &[SelectorSpec] {
        self.tokens.as_ref().map_or(&[], Shape::items)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RowSpec {
    /// The 0-based block.
    pub layer: Option<i64>,
    /// Where in the block. Default: `resid_post`.
    pub point: Option<Point>,
    /// Instead of `point`: a tensor's name.
    pub tensor: Option<String>,
    /// The token's position, with negatives from the end.
    #[serde(default = "last")]
    pub token: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SelectorSpec {
    /// The prompt's last token.
    Last,
    /// The prompt's first token.
    First,
    /// Every token of the prompt.
    Prompt,
    /// Every generated token.
    Generated,
    /// Every token of the prompt and the answer.
    All,
    /// Every row of the prompt's images and audio.
    Media,
    /// By position, with negatives from the end.
    Positions(Indices),
    /// Every token that overlaps this text, which is a template over the row.
    Text(String),
    /// Every token that overlaps a match.
    Regex(String),
    /// The content of a chat's messages with this role.
    Role(String),
    /// Those that this plugin picks.
    Plugin(String),
}

/// A selector, or a list for their union.
pub type Selectors = Shape<SelectorSpec, Vec<SelectorSpec>, SelectorSpec>;

/// Layers or positions: one, `all`, a list, or an inclusive range.
pub type Indices = Shape<NumberOr, Vec<i64>, RangeSpec>;

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RangeSpec {
    /// The first.
    #[serde(default)]
    pub from: i64,
    /// The last, which is included.
    #[serde(default = "last")]
    pub to: i64,
    /// The distance between them. Default: 1.
    pub step: Option<usize>,
}

/// A whole number, or a word such as `all` or `auto`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "String", untagged)]
pub enum NumberOr {
    Number(i64),
    Word(String),
}

impl From<String> for NumberOr {
    fn from(text: String) -> Self {
        text.parse().map_or(Self::Word(text), Self::Number)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OutputSpec {
    /// The run folder, which must not exist. Default: a new one under `runs/`.
    pub dir: Option<PathBuf>,
    /// How values are stored.
    #[serde(default)]
    pub dtype: Dtype,
    /// Plugins that are given the output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sinks: Vec<SinkSpec>,
    /// The longest time between checkpoints, or `false` for none. Default: `30s`.
    pub checkpoint: Option<String>,
}

fn first_version() -> u32 {
    1
}

fn last() -> i64 {
    -1
}
