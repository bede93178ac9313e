//! `steer`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capture::{Point, Selectors};
use super::forms::{Indices, choices};
use super::lenient::Opt;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("required" = ["vector"]))]
pub struct SteerSpec {
    /// An `.npy`, an `.npz` or `.safetensors` with `vectors` and `layers`, a probe, or a control-vector GGUF.
    pub vector: Opt<PathBuf>,
    /// Instead of `vector`: the name of a function that the caller has given with the pipeline.
    #[schemars(skip)]
    pub call: Opt<String>,
    /// Where rows are changed. Default: `resid_post`.
    pub point: Opt<Point>,
    /// The blocks in which they are changed. Default: those that the file names.
    pub layers: Opt<Indices>,
    /// Use the file's vector for this layer at every one of `layers`.
    pub from_layer: Opt<i64>,
    /// The factor on the vector. Default: 1.
    pub scale: Opt<f32>,
    /// What is done with the vector. Default: `add`.
    pub mode: Opt<SteerMode>,
    /// A selector, or a list for their union. Default: `all`.
    pub tokens: Opt<Selectors>,
}

choices! {
    /// What steering does with its vector.
    #[derive(Default)]
    SteerMode => crate::engine::SteerMode {
        /// Adds scale × the vector.
        #[default]
        Add,
        /// Removes scale × the row's projection on the vector.
        Ablate,
    }
}
