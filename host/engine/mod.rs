//! Scheduling, capture, steering and generation. It knows no YAML, WebAssembly, HTTP or files.
//!
//! A [`Job`] turns input records into [`Task`]s. An [`Engine`] decodes the tasks of any number of jobs and
//! returns [`Event`]s, from which each job gives [`Frame`]s to its [`Sink`]s in input order.
//! [`Capture`] is the small alternative, for programs that drive a session themselves.

mod blocks;
mod branches;
mod capture;
mod chain;
mod collector;
mod decode;
mod derive;
mod frame;
mod generate;
mod hooks;
mod job;
mod matcher;
mod options;
mod outcome;
mod pace;
mod patch;
mod patterns;
mod pick;
mod plan;
mod point;
mod readout;
mod resize;
mod scheduler;
mod score;
mod site;
mod sizing;
mod source;
mod stages;
mod stats;
mod steer;
mod step_tap;
mod stops;
mod stream;
mod task;
mod task_state;
mod view;

pub use capture::{Capture, CaptureError, Request, TokenSelector};
pub use collector::Collector;
pub use decode::Engine;
pub use frame::{Frame, FramePhase, Origin};
pub use generate::{EogRamp, Generation, Markers, Thinking};
pub use hooks::{Fault, Generated, Hooks, Selection, Selector, Sink, StopCondition, Verdict};
pub(crate) use job::{CHUNK_PROMPTS, FrameFilter};
pub use job::{Job, JobError, Spill, Totals};
pub use options::EngineOptions;
pub use outcome::{Answer, Drafted, Finish, Injected, Latency, Logprob, Outcome, Step, StoppedBy, Usage};
pub(crate) use patch::{Each, Metric, Replacement};
pub use patch::{Patching, Unpatched};
pub use pick::Pick;
pub(crate) use pick::resolve_index;
pub use plan::{CapturePlan, Dtype, OnError, Plan, Pool, Tokens};
pub use point::Point;
pub use readout::Reconstruction;
pub(crate) use readout::{Activation, Kept, NamedToken, Normalisation, Readout, Sae, one_token};
pub(crate) use resize::{Reuse, SessionEstimate};
pub(crate) use score::Choices;
pub use score::{Score, ScoreSums, ScoredChoice, Scoring};
pub use site::{Label, Site, SiteError};
pub(crate) use source::Source;
pub use stats::{FastPaths, MemoryUse, Stats};
#[cfg(feature = "python")]
pub(crate) use steer::SteeredToken;
pub(crate) use steer::{Operation, RowFunction, Scale};
pub use steer::{SteerMode, Steering};
pub use stream::Stream;
pub use task::{Event, Task, TaskId};
pub(crate) use view::Keys;

pub use crate::units::Bytes;

/// The earlier name of [`Hooks`].
#[deprecated = "use `Hooks`"]
pub type Parts = Hooks;
