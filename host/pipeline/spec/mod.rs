//! A pipeline as it is written, with a file for each section. docs/pipeline.md describes each key.
//!
//! These types only read and write keys. The doc comments on them are the descriptions in `tapline schema`, so they
//! use the manual's words.

mod capture;
mod forms;
mod generate;
mod lenient;
mod model;
mod output;
mod parameter;
mod patch;
mod plugins;
mod prompts;
mod readout;
mod root;
mod sampler;
mod schema;
mod score;
mod session;
mod steer;

pub use capture::{CaptureSpec, Point, RowSpec, SelectorSpec, Selectors};
pub use forms::{Indices, Never, NumberOr, RangeSpec, Shape};
pub use generate::{DraftKind, DraftSpec, GenerateSpec, ThinkingSpec};
pub use lenient::{List, Named, Opt};
pub use model::{BoundsSpec, LoraSpec, ModelSpec, Weights};
pub use output::SinkSpec;
pub use parameter::{ParameterSpec, ParameterType};
pub use patch::{Baseline, MetricSpec, PatchSpec};
pub use plugins::PluginSpec;
pub use prompts::{ChatSpec, PromptsSpec, WindowSpec};
pub use readout::{ReadoutSpec, SaeSpec, TokenSpec};
pub use root::Spec;
pub use sampler::{CutSpec, GrammarSpec, StageSpec};
pub use schema::schema;
pub use score::ScoreSpec;
pub use session::SessionSpec;
pub use steer::{FeatureSpec, FromSpec, ScaleSpec, SteerMode, SteerSpec};
