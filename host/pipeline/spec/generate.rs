//! `generate`, apart from its sampler.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{Never, NumberOr, Shape};
use super::lenient::{List, Opt, or_default};
use super::model::Weights;
use super::sampler::StageSpec;
use crate::engine::EogRamp;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GenerateSpec {
    /// The most tokens in the answer. Thoughts do not count.
    pub max_tokens: Opt<usize>,
    /// Stages, applied in order. Default: greedy.
    pub sampler: Opt<List<StageSpec>>,
    /// Draw so many answers for each row. Each is a prompt of its own.
    pub samples: Opt<u64>,
    /// Default: drawn, and recorded in the manifest.
    pub seed: Opt<u64>,
    /// Strings before which the answer ends, and plugins that can halt it.
    pub stop: Opt<Shape<StopSpec, List<StopSpec>, StopSpec>>,
    /// The answer ends after the first section between these markers.
    pub tool_calls: Opt<MarkersSpec>,
    /// Eases the answer to an end as it nears `max_tokens`.
    pub eog_ramp: Opt<EogRampSpec>,
    /// Report each token's log-probability, with so many of the likeliest.
    pub logprobs: Opt<usize>,
    /// A budget and markers for thought blocks.
    pub thinking: Opt<ThinkingSpec>,
    /// Speculative decoding: guesses tokens ahead, which changes only the speed.
    pub draft: Opt<DraftSpec>,
}

impl GenerateSpec {
    pub fn stops(&self) -> &[StopSpec] {
        self.stop.as_ref().map_or(&[], Shape::items)
    }
}

/// A string, or a plugin.
pub type StopSpec = Shape<String, Never, StopPluginSpec>;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StopPluginSpec {
    /// The plugin's name under `plugins`.
    pub plugin: String,
}

/// The texts around a section. Neither is empty.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MarkersSpec {
    /// Opens the section.
    pub open: String,
    /// Closes the section.
    pub close: String,
}

/// A bias towards end of generation, which grows quadratically from `start` to the cap.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct EogRampSpec {
    /// The share of `max_tokens` past which the bias grows, from 0 up to but not including 1.
    #[serde(deserialize_with = "or_default")]
    pub start: f64,
    /// The bias on the last token that `max_tokens` allows.
    #[serde(deserialize_with = "or_default")]
    pub max_bias: f32,
}

impl Default for EogRampSpec {
    fn default() -> Self {
        let EogRamp { start, max_bias } = EogRamp::default();
        Self { start, max_bias }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ThinkingSpec {
    /// The most tokens inside thought blocks.
    pub budget: Opt<usize>,
    /// Opens a block. Default: the chat template's.
    pub open: Opt<String>,
    /// Closes a block. Default: the chat template's.
    pub close: Opt<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DraftSpec {
    /// What makes the guesses.
    pub kind: DraftKind,
    /// The most tokens in a draft. Default: 7 for `ngram`, and else 3.
    pub tokens: Opt<usize>,
    /// The smaller model, or the MTP head if it is not inside the model.
    pub source: Opt<String>,
    /// How a checkpoint is imported. Default: `f16`.
    pub weights: Opt<Weights>,
    /// The layers to put on the model's GPUs. Default: all, unless the model is kept on the CPU.
    pub gpu_layers: Opt<NumberOr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DraftKind {
    /// What followed the latest tokens when they last occurred.
    Ngram,
    /// A smaller model with the same vocabulary.
    Model,
    /// A head that reads the model's states.
    Mtp,
}
