//! What a job does, with nothing left to resolve.

use std::sync::Arc;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::{Generation, Patching, Pick, Scoring, Site, Steering};
use crate::prompt::Recipe;

/// What a job does with each input record.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// How a record becomes a prompt.
    pub prompts: Recipe,
    /// What is captured.
    pub captures: Vec<CapturePlan>,
    /// How rows are changed, in this order, before they are captured.
    pub steer: Vec<Steering>,
    /// How to generate. Without it, prompts are only read.
    pub generate: Option<Arc<Generation>>,
    /// Which tokens get their log-probabilities.
    pub score: Option<Arc<Scoring>>,
    /// The grid of patches that is tried on each prompt. It fills one of the captures.
    pub patch: Option<Arc<Patching>>,
    /// The precision at which sinks see values.
    pub dtype: Dtype,
    /// What a prompt's error does to the job.
    pub on_error: OnError,
}

impl Plan {
    /// Every site that is captured or scored.
    pub(super) fn sites(&self) -> impl Iterator<Item = &Site> {
        let groups = self.captures.iter().map(|capture| &capture.sites).chain(self.score.iter().map(|it| &it.group));
        groups.flat_map(|sites| sites.iter())
    }

    /// The most tokens in an answer. None if it does not generate.
    pub(crate) fn longest_answer(&self) -> Option<usize> {
        self.generate.as_ref().map(|generation| generation.most_tokens().unwrap_or(usize::MAX))
    }

    /// The longest prompt for a context. One that is truncated must leave room for its answer.
    pub(crate) fn prompt_limit(&self, context: usize) -> usize {
        let generation = self.generate.as_ref().filter(|_| self.prompts.truncate.is_some());
        context - generation.map_or(0, |generation| generation.most_tokens().unwrap_or(usize::MAX).min(context / 2))
    }
}

/// A capture, resolved against a model. It gives one array of `(frames, rows, width)`.
#[derive(Debug, Clone)]
pub struct CapturePlan {
    /// The capture's name, which its files get.
    pub name: String,
    /// The site of each row of a frame. There is at least one, and all are equally wide.
    pub sites: Arc<[Site]>,
    /// Which tokens make frames.
    pub tokens: Tokens,
}

impl CapturePlan {
    /// Captures a frame of these sites' rows for each token that is picked.
    pub fn new(name: &str, sites: impl IntoIterator<Item = Site>, pick: Pick) -> Self {
        let tokens = Tokens::Selected { picks: vec![pick], skip_special: false, pool: None };
        Self { name: name.to_owned(), sites: sites.into_iter().collect(), tokens }
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.sites.first().map_or(0, Site::width)
    }

    /// A frame's values, and after them its ids if it has any.
    pub(crate) fn split<'a>(&self, values: &'a [f32]) -> (&'a [f32], &'a [f32]) {
        values.split_at(values.len().min(self.sites.len() * self.width()))
    }
}

/// Which tokens make a capture's frames.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Tokens {
    /// A frame for each selected token, or one for all of them pooled.
    Selected {
        /// A token is selected if any of these picks it, or any selector among the job's hooks.
        picks: Vec<Pick>,
        /// Leave out control tokens.
        skip_special: bool,
        /// How a prompt's frames are pooled into one, if they are.
        pool: Option<Pool>,
    },
    /// One frame for each prompt, each row from the token in its site's label.
    PerRow,
}

/// How the frames of a prompt become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pool {
    /// Each value's mean.
    Mean,
    /// Each value's maximum.
    Max,
    /// The first frame.
    First,
    /// The last frame.
    Last,
}

/// What a prompt's error does to the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnError {
    /// The job ends.
    #[default]
    Fail,
    /// The error is recorded in the prompt's result, and the prompt gives no frames.
    Skip,
}

/// How values are stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dtype {
    /// The values as they were computed.
    #[default]
    F32,
    /// Half the size. Values beyond ±65,504 are an error.
    F16,
    /// Half the size, with the range of `f32` and less precision than `f16`.
    Bf16,
}

impl Dtype {
    /// The nearest value that can be stored, which is infinite on overflow.
    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    /// The bytes of one value.
    pub(crate) fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Reads values from little-endian bytes.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
        }
    }

    /// Appends values as little-endian bytes.
    pub(crate) fn encode(self, values: &[f32], bytes: &mut Vec<u8>) {
        match self {
            Self::F32 => bytes.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            Self::F16 => bytes.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
            Self::Bf16 => bytes.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
        }
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
