//! `capture`, and the token selectors that `steer` shares with it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{Indices, Never, Shape, choices, last};
use super::lenient::{List, Named, Opt, or_default};
use super::readout::ReadoutSpec;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CaptureSpec {
    /// 0-based blocks, with negatives from the end: one, a list, `all`, or a range.
    pub layers: Opt<Indices>,
    /// Where in a block. Default: `resid_post`.
    pub point: Opt<Point>,
    /// Instead of `point`: a tensor's name, with `{layer}` for each layer.
    pub tensor: Opt<String>,
    /// A selector, or a list for their union. Default: `last`.
    pub tokens: Opt<Selectors>,
    /// Makes one frame for each prompt.
    pub pool: Opt<Pool>,
    /// Leave out control tokens. Default: false.
    pub skip_special: Opt<bool>,
    /// Keep only these heads of a point that has some.
    pub heads: Opt<Indices>,
    /// Keep only these values of each row, such as neurons or experts.
    pub units: Opt<Indices>,
    /// For `attn_pattern`: a number of positions, or selectors by name. Default: the longest sequence's positions.
    pub keys: Opt<Shape<usize, Never, Named<Selectors>>>,
    /// Replaces each row by something smaller.
    pub readout: Opt<ReadoutSpec>,
    /// Instead of `layers` and `tokens`: one frame for each prompt, whose rows each have their own token.
    pub rows: Opt<List<RowSpec>>,
    /// Write the array. Default: true.
    pub save: Opt<bool>,
    /// Write the index of its frames. Default: true.
    pub index: Opt<bool>,
}

impl CaptureSpec {
    pub fn selectors(&self) -> &[SelectorSpec] {
        self.tokens.as_ref().map_or(&[], Shape::items)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RowSpec {
    /// The 0-based block.
    pub layer: Opt<i64>,
    /// Where in the block. Default: `resid_post`.
    pub point: Opt<Point>,
    /// Instead of `point`: a tensor's name.
    pub tensor: Opt<String>,
    /// The token's position, with negatives from the end.
    #[serde(default = "last", deserialize_with = "or_default")]
    pub token: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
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
    /// The tokens that this plugin picks.
    Plugin(String),
}

/// A selector, or a list for their union.
pub type Selectors = Shape<SelectorSpec, List<SelectorSpec>, SelectorSpec>;

choices! {
    /// A place that means the same on every architecture.
    Point => crate::engine::Point {
        /// Block 0's input.
        Embed,
        /// A block's input.
        ResidPre,
        /// What attention adds to the residual, after any post-norm.
        AttnOut,
        /// The residual between attention and the MLP.
        ResidMid,
        /// What the MLP adds to the residual, after any post-norm.
        MlpOut,
        /// A block's output.
        ResidPost,
        /// The last block's output after the final norm.
        FinalNorm,
        /// Each head's query, after any norm and RoPE.
        AttnQ,
        /// Each K/V head's key, after any norm and RoPE.
        AttnK,
        /// Each K/V head's value.
        AttnV,
        /// Each head's attention probabilities, by the position of the key.
        AttnPattern,
        /// Each head's result: the input of the output projection.
        AttnZ,
        /// Each head's share of `attn_out`, without the bias.
        HeadOut,
        /// The MLP's neurons: the input of its down projection.
        MlpAct,
        /// The weight that each expert gets, which is 0 for those that are not chosen.
        Router,
        /// The router's score for each expert.
        RouterLogits,
    }
}

choices! {
    /// How the frames of a prompt become one.
    Pool => crate::engine::Pool {
        /// Each value's mean.
        Mean,
        /// Each value's maximum.
        Max,
        /// The first frame.
        First,
        /// The last frame.
        Last,
    }
}
