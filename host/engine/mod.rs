//! Scheduling, capture, steering and generation. Knows no YAML, WebAssembly, HTTP or files.
//!
//! A [`Job`] turns rows into [`Task`]s. An [`Engine`] decodes the tasks of any number of jobs and
//! returns [`Event`]s, from which each job commits [`Frame`]s to its [`Sink`]s in input order.
//! [`Capture`] is the small alternative, for programs that drive a session themselves.

mod capture;
mod collector;
mod decode;
mod generate;
mod hooks;
mod job;
mod options;
mod outcome;
mod pace;
mod pick;
mod plan;
mod resize;
mod router;
mod running;
mod scheduler;
mod site;
mod sizing;
mod steer;
mod stops;
mod stream;
mod task;
mod watch;

pub use capture::{Capture, CaptureError, Request, TokenSelector};
pub use collector::Collector;
pub(crate) use decode::SessionEstimate;
pub use decode::{Engine, FastPaths, Stats};
pub use generate::{EogRamp, Generation, Logprob, Markers, Thinking};
pub use hooks::{Fault, Frame, FramePhase, Generated, Origin, Selection, Selector, Sink, StopCondition, Verdict};
pub use job::{Hooks, Job, JobError, Spill, Totals};
pub(crate) use job::{Sieve, WINDOW_PROMPTS};
pub use options::EngineOptions;
pub use outcome::{Answer, Drafted, Finish, Injected, Latency, Outcome, Step, StoppedBy, Usage};
pub use pick::Pick;
pub(crate) use pick::resolve_index;
pub use plan::{CapturePlan, Dtype, OnError, Plan, Pool, Tokens};
pub use resize::MemoryUse;
pub use site::{Label, Point, Site, SiteError};
pub use steer::{SteerMode, Steering};
pub use stream::Stream;
pub use task::{Event, Task, TaskId};

pub use crate::units::Bytes;

/// The earlier name of [`Hooks`].
#[deprecated = "use `Hooks`"]
pub type Parts = Hooks;
