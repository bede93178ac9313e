//! `prompts`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{Never, Shape, choices};
use super::lenient::{List, Named, Opt};
use crate::pipeline::records::Format;
use crate::prompt::Columns;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PromptsSpec {
    /// A file, a glob, a list of them, or `-` for standard input.
    pub file: Opt<Shape<String, List<String>, Never>>,
    /// The files' format. Default: by the extension, or by the content if there is none.
    pub format: Opt<Format>,
    /// The files' encoding, such as `windows-1251`. Default: UTF-8, UTF-16 or Windows-1252, by the content.
    pub encoding: Opt<String>,
    /// Instead of `file`: texts, or rows such as `{text: hello, label: 1}`.
    pub items: Opt<List<Shape<String, Never, Columns>>>,
    /// Jinja over the row's columns. Default: its `text`, `prompt`, `messages` or `token_ids`.
    pub template: Opt<String>,
    /// Instead of `template`: the column that holds each row's messages.
    pub messages: Opt<String>,
    /// Makes a prompt of each row for each name here, with these further columns, which are templates over the row.
    pub variants: Opt<Named<Named<String>>>,
    /// Makes the text a user's message in the model's chat template.
    pub chat: Opt<Shape<bool, Never, ChatSpec>>,
    /// Templates that each give an image's or a sound's path or data URL.
    pub media: Opt<Shape<String, List<String>, Never>>,
    /// The column that names a row. Default: `id`.
    pub id: Opt<String>,
    /// Read only so many rows.
    pub limit: Opt<usize>,
    /// Which end to drop of a prompt that is too long. Without it, that is an error.
    pub truncate: Opt<Truncate>,
    /// Add the tokens that the model expects around a text, such as BOS. Default: true.
    pub add_special: Opt<bool>,
    /// Read control tokens that are spelled out. Default: true.
    pub parse_special: Opt<bool>,
    /// Cuts the rows into prompts of equally many tokens.
    pub window: Opt<WindowSpec>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WindowSpec {
    /// The tokens in each window, BOS included.
    pub size: usize,
    /// Let a window span rows. Default: false.
    pub pack: Opt<bool>,
    /// Begin each with BOS. Default: if the tokenizer adds one to a text.
    pub bos: Opt<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChatSpec {
    /// A system message, as a template over the row.
    pub system: Opt<String>,
    /// The template's `enable_thinking`.
    pub thinking: Opt<bool>,
    /// A Jinja file to use in place of the model's template.
    pub template: Opt<PathBuf>,
    /// Tool definitions for the template. Default: the row's `tools`.
    pub tools: Opt<List<Columns>>,
    /// The start of the assistant's reply, as a template over the row.
    pub reply: Opt<String>,
    /// The template's other variables, such as `{reasoning_effort: low}`.
    pub variables: Opt<Columns>,
    /// The template's variables that a request to the host may set. Default: `enable_thinking` and `reasoning_effort`,
    /// unless the pipeline sets them.
    pub request_variables: Opt<List<String>>,
}

choices! {
    /// Which end of a prompt to drop when it is too long.
    Truncate => crate::prompt::Truncate {
        /// Drop the beginning.
        Left,
        /// Drop the end.
        Right,
    }
}
