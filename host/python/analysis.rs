//! Starts the jobs that work on run folders and need no model.

use std::path::PathBuf;

use pyo3::prelude::*;
use serde::Deserialize;

use super::failure::{parse, to_json};
use super::{Failure, Job};
use crate::analysis::{DirectionRequest, Notes, PredictRequest, ProbeRequest, ReportRequest};
use crate::output::NewFile;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Probe {
        #[serde(flatten)]
        request: ProbeRequest,
        /// Where the probe is left for Python, if it has a layer and so can be saved.
        scratch: PathBuf,
    },
    Predict(PredictRequest),
    Direction(DirectionRequest),
    Report(ReportRequest),
    Merge {
        shards: Vec<PathBuf>,
        out: PathBuf,
    },
}

/// Logs warnings, which Python then raises.
struct Log;

impl Notes for Log {
    fn inform(&self, text: &str) {
        tracing::info!("{text}");
    }

    fn warn(&self, text: &str) {
        tracing::warn!("{text}");
    }
}

/// The job's result is JSON.
#[pyfunction]
pub fn analyse(request: &[u8]) -> Result<Job, Failure> {
    let request = parse(request)?;
    Job::start(move |_| {
        Ok(match request {
            Request::Probe { request, scratch } => {
                let scores = request.run(&Log)?;
                if scores.layers[scores.best].row.layer.is_some() {
                    scores.probe.save(NewFile::create(&scratch)?)?;
                }
                to_json(&(&scores, scores.best, scores.probe.parameters()))
            }
            Request::Predict(request) => to_json(&request.run(&Log)?.collect::<Result<Vec<_>, _>>()?),
            Request::Direction(request) => request.run(&Log).map(|_| to_json(&()))?,
            Request::Report(request) => to_json(&request.run(&Log)?),
            Request::Merge { shards, out } => crate::runner::merge(&shards, &[], &out).map(|_| to_json(&()))?,
        })
    })
}
