//! A safe layer over llama.cpp: a shared [`Model`], a [`Session`] per thread, and the [`Tap`]
//! through which a session shows its tensors. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

mod adapter;
mod arithmetic;
mod armed;
mod backend;
mod batch;
mod constant;
mod context;
mod cpu;
mod device;
mod draft;
mod error;
mod footprint;
mod gelu;
#[doc(hidden)] // The tests write their models with it.
pub mod gguf;
mod graph;
#[cfg(test)]
mod kernel_tests;
mod matrix;
mod media;
mod model;
mod modules;
mod multiplier;
mod options;
mod pattern;
mod placement;
mod projector;
mod sampler;
mod session;
mod skip;
mod slot_state;
mod snapshot;
mod tap;
mod tensor;
mod tools;
mod transfer;
mod vocab;
mod weights;
mod yarn;

#[doc(hidden)]
pub use adapter::ControlVector;
pub use adapter::Lora;
pub(crate) use arithmetic::Arithmetic;
pub use arithmetic::{CacheType, Kernels, Precision};
pub use armed::Armed;
pub use batch::{Keep, Memory, Row};
pub(crate) use cpu::has_fast_bf16;
pub use cpu::{cpu_variant, cpu_variants};
pub(crate) use cpu::{default_threads, trim_heap};
pub use device::Gpu;
pub use draft::{Draft, Drafter};
pub use error::{Error, TapError};
pub(crate) use footprint::Budget;
pub use graph::{Address, Graph, GraphNode, Layout};
pub(crate) use graph::{Detail, QUERY_FACTOR_KEY};
pub(crate) use matrix::Matrix;
pub use media::{Encoded, MEDIA_TOKEN, MediaRow, Part, ProjectorOptions, Signal};
pub use model::{GpuLayers, Model, ModelOptions};
#[cfg(feature = "python")]
pub(crate) use modules::add_backend_folder;
pub(crate) use options::MAX_UBATCH;
pub use options::SessionOptions;
pub(crate) use pattern::PatternRequest;
pub use projector::{Projector, Split};
pub use sampler::{Chain, Grammar, Stage};
pub(crate) use sampler::{Grammars, Sampler};
pub use session::Session;
pub(crate) use skip::BeforeEntry;
pub use tap::{Flow, Pass, Phase, Tap, observe};
pub use tensor::{Node, Op, Rows, Tensor};
pub(crate) use tools::ToolFormat;
pub(crate) use transfer::Later;
pub use vocab::Special;
pub(crate) use vocab::{Control, Encoder, Roles, template_beside};
#[cfg(feature = "python")]
pub(crate) use weights::StoredWeight;

/// The raw bindings, for use with [`Model::as_raw`] and [`Session::as_raw`].
pub use llama_cpp_sys_2 as sys;

/// An id in a model's vocabulary.
pub type Token = i32;

/// The version of `llama-cpp-sys-2`, and so of llama.cpp, that this crate is built on.
pub(crate) const BINDINGS_VERSION: &str = "0.1.161";

#[allow(non_camel_case_types, dead_code)]
mod shim {
    use super::sys::*;
    include!(concat!(env!("OUT_DIR"), "/shim.rs"));
}
