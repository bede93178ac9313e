//! `steer`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capture::Selectors;
use super::forms::{Indices, choices};
use super::lenient::{Opt, or_default};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SteerSpec {
    /// An `.npy`, an `.npz` or `.safetensors` with `vectors` and `layers`, a probe, or a control-vector GGUF.
    pub vector: PathBuf,
    /// The blocks whose output is changed. Default: those that the file names.
    pub layers: Opt<Indices>,
    /// Use the file's vector for this layer at every one of `layers`.
    pub from_layer: Opt<i64>,
    /// The factor on the vector. Default: 1.
    #[serde(default = "one", deserialize_with = "or_default")]
    pub scale: f32,
    /// What is done with the vector.
    #[serde(default, deserialize_with = "or_default")]
    pub mode: SteerMode,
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

fn one() -> f32 {
    1.0
}
