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

impl Report {
    /// For a run that was to be verified: why it was not, if it was not.
    pub(crate) fn unverified(&self) -> Option<&'static str> {
        let is_unverified = self.was_complete || self.manifest.verified.is_none();
        is_unverified.then_some("--verify checks only prompts that are run now and succeed, and there were none")
    }

    /// Why the run did not pass `--verify`, if it did not.
    pub(crate) fn objection(&self) -> Option<&'static str> {
        let verified = self.manifest.verified.as_ref().filter(|verified| !verified.passed)?;
        Some(match verified.worst <= verified.bound {
            true => {
                "--verify found nothing to compare: the prompts have no frames, or their answers part before the first"
            }
            false => {
                "the run does not agree with the plain path. If `session.precision` or `session.cache_type` is set, \
             remove it; else use `session: {fast: false, kernels: stock}` for this model and device"
            }
        })
    }
}
