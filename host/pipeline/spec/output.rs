//! `output`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::choices;
use super::lenient::{List, Opt, or_default};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OutputSpec {
    /// The run folder, which must not exist. Default: a new one under `runs/`.
    pub dir: Opt<PathBuf>,
    /// How values are stored.
    #[serde(default, deserialize_with = "or_default")]
    pub dtype: Dtype,
    /// Plugins that are given the output.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub sinks: List<SinkSpec>,
    /// The longest time between checkpoints, or `false` for none. Default: `30s`.
    pub checkpoint: Opt<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SinkSpec {
    /// The plugin's name under `plugins`.
    pub plugin: String,
    /// The captures that it is given. Default: all.
    pub captures: Opt<List<String>>,
}

choices! {
    /// How values are stored.
    #[derive(Default)]
    Dtype => crate::engine::Dtype {
        /// As computed.
        #[default]
        F32,
        /// Half the size. Values beyond ±65,504 are an error.
        F16,
        /// Half the size, with the range of `f32` and less precision than `f16`.
        Bf16,
    }
}
