//! `steer`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capture::{Point, Selectors};
use super::forms::{Indices, Never, Shape, choices};
use super::lenient::Opt;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SteerSpec {
    /// An `.npy`, an `.npz` or `.safetensors` with `vectors` and `layers`, a probe, or a control-vector GGUF. Or a feature
    /// of a sparse autoencoder.
    pub vector: Opt<Shape<PathBuf, Never, FeatureSpec>>,
    /// Instead of `vector`: the rows that another prompt has at this point and layer.
    pub from: Opt<FromSpec>,
    /// Instead of `vector`: the number that every value is set to.
    pub value: Opt<f32>,
    /// Instead of `vector`: the name of a function that the caller has given with the pipeline.
    #[schemars(skip)]
    pub call: Opt<String>,
    /// Where rows are changed. Default: `resid_post`.
    pub point: Opt<Point>,
    /// The blocks in which they are changed. Default: those that the file names.
    pub layers: Opt<Indices>,
    /// Change only these heads of a point that has some.
    pub heads: Opt<Indices>,
    /// Change only these values of each row.
    pub units: Opt<Indices>,
    /// Use the file's vector for this layer at every one of `layers`.
    pub from_layer: Opt<i64>,
    /// The factor on the vector, or a template over the row that gives it. Default: 1.
    pub scale: Opt<ScaleSpec>,
    /// What is done with the vector. Default: `add`, or `set` with `from` or `value`.
    pub mode: Opt<SteerMode>,
    /// Rescale each row to the norm that it had. Default: false.
    pub preserve_norm: Opt<bool>,
    /// A selector, or a list for their union. Default: `all`, or `prompt` with `from`.
    pub tokens: Opt<Selectors>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FeatureSpec {
    /// A SAELens folder or a Gemma Scope `.npz`, on disk or as `hf:ORG/REPO/PATH`.
    pub sae: String,
    /// The feature whose row of the decoder is the vector.
    pub feature: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FromSpec {
    /// A Jinja template over the row that gives the other prompt.
    pub template: String,
    /// The tokens of it that give their rows. Default: the same selectors as of the prompt itself.
    pub tokens: Opt<Selectors>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number, or a template such as \"{{ alpha }}\"")]
pub enum ScaleSpec {
    Number(f32),
    Template(String),
}

choices! {
    /// What steering does with its vector.
    SteerMode => crate::engine::SteerMode {
        /// Adds scale × the vector.
        Add,
        /// Removes scale × the row's projection on the vector.
        Ablate,
        /// Replaces the row by zeros. It needs no vector.
        Zero,
        /// Replaces the row by scale × the vector.
        Set,
        /// Makes the row's projection on the unit vector equal to the scale.
        Clamp,
        /// Lowers the row's projection on the unit vector to the scale, if it is above.
        Cap,
    }
}

impl SteerSpec {
    pub fn mode(&self) -> SteerMode {
        self.mode.unwrap_or(if self.from.is_some() || self.value.is_some() { SteerMode::Set } else { SteerMode::Add })
    }

    pub fn tokens(&self) -> Selectors {
        let usual = if self.from.is_some() { super::SelectorSpec::Prompt } else { super::SelectorSpec::All };
        Option::clone(&self.tokens).unwrap_or(Shape::Scalar(usual))
    }

    /// The file that has its vectors.
    pub fn file(&self) -> Option<&PathBuf> {
        if let Some(Shape::Scalar(file)) = &*self.vector { Some(file) } else { None }
    }
}
