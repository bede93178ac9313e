//! Scheduling and capture. Knows no YAML, WebAssembly, HTTP or files.
//!
//! A [`Job`] turns rows into [`Task`]s. An [`Engine`] decodes the tasks of any number of jobs and
//! returns [`Event`]s, from which each job commits [`Frame`]s to its [`Sink`]s in input order.
//! [`Capture`] is the small alternative, for programs that drive a session themselves.

mod capture;
mod decode;
mod job;
mod parts;
mod pick;
mod plan;
mod router;
mod scheduler;
mod site;
mod sizing;
mod task;
mod watch;

pub use capture::{Capture, CaptureError, Request, TokenSelector};
pub use decode::{Engine, FastPaths, Stats};
pub use job::{Job, JobError, Parts, Spill, Totals};
pub use parts::{Fault, Frame, FramePhase, Origin, Outcome, Selection, Selector, Sink, Usage};
pub use pick::Pick;
pub(crate) use pick::resolve_index;
pub use plan::{CapturePlan, Dtype, OnError, Plan, Pool, Tokens};
pub use site::{Label, Point, Site, SiteError};
pub use sizing::EngineOptions;
pub use task::{Event, Task, TaskId};
