//! What a runner tells its caller.

use std::path::PathBuf;

use crate::engine::{Frame, Outcome, Stats, Step};
use crate::output::Manifest;

/// Something that has happened in a job.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// In a sweep, the run with this folder name is next.
    SweepPoint(String),
    /// The model is loaded and the pipeline is checked. Decoding is next.
    Started {
        /// The number of prompts, if it is known. With `prompts.window` it is an estimate.
        total: Option<u64>,
    },
    /// A token was generated, or a generation ended. The steps of different prompts are interleaved.
    Step(Step),
    /// A prompt's result, and the frames of its saved captures. Prompts come in input order.
    /// A run into a folder sends no such event.
    Finished(Box<Outcome>, Vec<Frame>),
    /// A batch was decoded.
    Progress {
        /// The number of prompts that have finished.
        done: u64,
    },
    /// A run folder is complete.
    Written(Box<Report>),
}

/// A run that has finished.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Report {
    /// The run folder, which [`Reader`](crate::output::Reader) opens.
    pub dir: PathBuf,
    /// The folder's manifest.
    pub manifest: Manifest,
    /// What the engine did in this call. The manifest of a resumed run also counts the earlier calls.
    pub stats: Stats,
    /// Whether the run was to be resumed, and had finished already.
    pub was_complete: bool,
}
