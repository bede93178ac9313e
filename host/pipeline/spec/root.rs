//! The top-level keys.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capture::CaptureSpec;
use super::forms::choices;
use super::generate::GenerateSpec;
use super::lenient::{List, Named, Opt, or_default};
use super::model::ModelSpec;
use super::output::OutputSpec;
use super::parameter::ParameterSpec;
use super::patch::PatchSpec;
use super::plugins::PluginSpec;
use super::prompts::PromptsSpec;
use super::score::ScoreSpec;
use super::session::SessionSpec;
use super::steer::SteerSpec;

/// A tapline pipeline.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "tapline pipeline")]
pub struct Spec {
    /// The version of these keys.
    #[serde(default = "first_version", deserialize_with = "or_default")]
    pub version: u32,
    /// The model to run.
    // It is required, but the loader says so itself, in order to check the other keys too.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(!default)]
    pub model: ModelSpec,
    /// How the work is batched. It changes speed, memory and rounding only.
    #[serde(default, deserialize_with = "or_default")]
    pub session: SessionSpec,
    /// Where rows come from, and how each becomes a prompt.
    #[serde(default, deserialize_with = "or_default")]
    pub prompts: PromptsSpec,
    /// Values that a request may set, by name. Each is a column of every row.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "IndexMap::is_empty")]
    pub parameters: Named<ParameterSpec>,
    /// The arrays to save, by name.
    #[serde(default, deserialize_with = "or_default")]
    pub capture: Named<CaptureSpec>,
    /// How to generate. Without it, prompts are only read.
    pub generate: Opt<GenerateSpec>,
    /// The log-probabilities to compute: of the prompt, or of choices that could follow it.
    pub score: Opt<ScoreSpec>,
    /// Changes to the rows of chosen tokens, by name. They apply in this order.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "IndexMap::is_empty")]
    pub steer: Named<SteerSpec>,
    /// A grid of interventions, each of which is tried alone and measured.
    pub patch: Opt<PatchSpec>,
    /// WebAssembly plugins, by the names under which they are used.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "IndexMap::is_empty")]
    pub plugins: Named<PluginSpec>,
    /// Where and how the run is stored.
    #[serde(default, deserialize_with = "or_default")]
    pub output: OutputSpec,
    /// What one prompt's error does to the run.
    #[serde(default, deserialize_with = "or_default")]
    pub on_error: OnError,
    /// Lists of values by dotted key. Each combination is a run of its own.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "IndexMap::is_empty")]
    pub sweep: Named<List<serde_json::Value>>,
}

choices! {
    /// What a prompt's error does to the run.
    #[derive(Default)]
    OnError => crate::engine::OnError {
        /// The error ends the run.
        #[default]
        Fail,
        /// The error is recorded in the prompt's result. The prompt gives no frames.
        Skip,
    }
}

fn first_version() -> u32 {
    1
}
