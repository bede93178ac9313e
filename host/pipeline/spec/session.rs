//! `session`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::choices;
use super::lenient::Opt;
use crate::engine::EngineOptions;
use crate::units::Bytes;

/// How the work is batched. What is left open is chosen from the work.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SessionSpec {
    /// The most tokens in one sequence. Default: the model's trained context.
    pub context: Opt<usize>,
    /// The most memory that a session takes beyond the weights, such as `4GiB`. Default: a share of the device's.
    pub memory: Opt<Bytes>,
    /// The most tokens that all sequences together may hold. Default: as many as the work needs.
    pub cache: Opt<usize>,
    /// Default: `exact`.
    pub precision: Opt<Precision>,
    /// Default: `f32` for the exact precision, unless Metal has every layer, and else `f16`.
    pub cache_type: Opt<CacheType>,
    /// `stock` turns tapline's own CPU kernels off.
    pub kernels: Opt<Kernels>,
    /// The most tokens scheduled in one step. Default: `ubatch`.
    pub batch: Opt<usize>,
    /// The most tokens in one pass through the graph.
    pub ubatch: Opt<usize>,
    /// The most prompts in flight.
    pub sequences: Opt<usize>,
    /// Threads for a pass of one token.
    pub threads: Opt<usize>,
    /// Threads for a longer pass.
    pub threads_batch: Opt<usize>,
    /// `false` is the plain path: one prompt at a time, every token and every layer.
    pub fast: Opt<bool>,
}

impl From<&SessionSpec> for EngineOptions {
    fn from(spec: &SessionSpec) -> Self {
        Self {
            context: *spec.context,
            memory: *spec.memory,
            cache: *spec.cache,
            precision: spec.precision.map(Into::into),
            cache_type: spec.cache_type.map(Into::into),
            kernels: spec.kernels.map(Into::into),
            batch: *spec.batch,
            ubatch: *spec.ubatch,
            sequences: *spec.sequences,
            threads: *spec.threads,
            threads_batch: *spec.threads_batch,
            fast: *spec.fast,
        }
    }
}

choices! {
    /// How much rounding a session may trade for speed and memory.
    Precision => crate::llama::Precision {
        /// Products are summed in `f32`, and the cache is as wide as the device can make use of.
        Exact,
        /// The device may round states to 16 bits, or to 8 for quantised weights. The cache is `f16`.
        Fast,
    }
}

choices! {
    /// The type in which the cache holds keys and values.
    CacheType => crate::llama::CacheType {
        /// Exact. On a GPU it turns flash attention off.
        F32,
        /// Half the memory, and faster on a GPU. Rows of long sequences can be several percent off.
        F16,
        /// About a quarter of the memory. It needs flash attention, and heads of a multiple of 32 values.
        Q8_0,
    }
}

choices! {
    /// Whose code computes on the CPU.
    Kernels => crate::llama::Kernels {
        /// tapline's own, wherever they are faster or more exact.
        Tapline,
        /// Only llama.cpp's.
        Stock,
    }
}
