//! A [`Pipeline`] says which model to run on which prompts, and what to capture, steer and generate.
//!
//! It is read from a YAML file, from YAML text or from values, with the keys that `docs/pipeline.md` describes.
//! Making one checks all that needs no model. Layers, points and tensors are checked when it is run.
//!
//! ```
//! # use tapline::Pipeline;
//! let pipeline = Pipeline::from_value(serde_json::json!({
//!     "model": {"source": "hf:openai-community/gpt2"},
//!     "prompts": {"items": ["The capital of France is"]},
//!     "capture": {"resid": {"layers": [-1]}},
//! }))?;
//! let all_layers = pipeline.with_overrides(&["capture.resid.layers=all"])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// `yaml` makes a tree, and deserialises it into the types of `spec`. `load` checks those without a model, and `resolve`
// against one, both through a file for each section. Every check adds to one `Problems` and goes on: `review` returns
// them all, and everything else returns the first.

mod capture;
mod cursor;
mod draft;
mod generate;
mod input;
mod load;
mod manifest;
mod mismatches;
mod model;
mod narrow;
mod parameters;
mod patch;
mod plugins;
mod problem;
mod prompts;
mod readout;
mod records;
mod resolve;
mod review;
mod sae;
mod sampler;
mod score;
mod session;
mod sources;
mod spec;
mod steer;
mod sweep;
mod vectors;
mod warnings;
mod yaml;

pub use load::Pipeline;
pub(crate) use model::{Companions, ModelChoice};
pub(crate) use plugins::{Use, Wiring};
pub use problem::{Place, Problem};
#[doc(hidden)]
pub use records::Input;
#[cfg(feature = "python")]
pub(crate) use records::RecordHasher;
pub(crate) use records::Survey;
pub(crate) use resolve::Resolved;
pub(crate) use review::Review;
pub(crate) use sources::{Change, Sources};
pub(crate) use spec::schema;
