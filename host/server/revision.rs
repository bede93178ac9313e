//! A revision is a pipeline as it was at one moment, with everything loaded that its jobs need.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use crate::engine::{Frame, FramePhase};
use crate::models::sha256_of;
use crate::output::CaptureInfo;
use crate::pipeline::{Pipeline, Sources};
use crate::plugin::Role;
use crate::prompt::ChatUse;
use crate::runner::{Error, Prepared, Runner};

/// The most values in a frame that an OpenAI response carries.
pub const MAX_READOUT_VALUES: u64 = 256;

pub struct Revision {
    /// A hash of the contents of everything that it was built from.
    pub id: String,
    /// When it was built, in seconds since 1970.
    pub built: i64,
    pub runner: Runner,
    pub prepared: Prepared,
}

impl Revision {
    pub fn build(mut runner: Runner, path: &Path, sources: &Sources) -> Result<Self, Error> {
        let mut pipeline = Pipeline::load_noting(path, &[], sources)?;
        pipeline.is_given_records = true;
        if pipeline.is_sweep() {
            return Err(pipeline.problem(&["sweep"], "a sweep cannot be served; use `tapline run`").into());
        }
        let mut prepared = runner.prepare(&pipeline)?;
        // A request must not be able to name a file as its media.
        Arc::make_mut(&mut prepared.resolved.plan).prompts.media.folder = None;

        let mut hashes = sources.hashes();
        hashes.extend(prepared.loaded.info.hashes());
        hashes.extend(prepared.plugins.info().into_values().flat_map(|it| it.files.into_values().chain([it.sha256])));
        // A plugin that refuses its configuration would fail every job, so the edit is refused.
        prepared.dry_run_plugins()?;
        let id = sha256_of(hashes.concat().as_bytes())[..12].to_owned();
        Ok(Self { id, built: jiff::Timestamp::now().as_second(), runner, prepared })
    }

    /// What a client needs to know in order to use the pipeline.
    pub fn describe(&self) -> Json {
        let Prepared { pipeline, resolved, loaded, .. } = &self.prepared;
        let takes_messages = match resolved.plan.prompts.chat {
            ChatUse::Always(_) => true,
            ChatUse::Never => false,
            ChatUse::ForMessages => loaded.model.chat_template(false).is_some(),
        };
        let readout = |(_, name, info): (usize, &str, &CaptureInfo)| {
            (name.to_owned(), json!({"rows": info.rows, "width": info.shape[2]}))
        };
        json!({
            "generates": resolved.plan.generate.is_some(),
            "takes_messages": takes_messages && resolved.plan.prompts.template.is_none(),
            "parameters": pipeline.variants().parameters,
            "readouts": Json::from_iter(self.small().map(readout)),
        })
    }

    /// The saved captures that are small enough for an OpenAI response to carry as numbers.
    pub fn small(&self) -> impl Iterator<Item = (usize, &str, &CaptureInfo)> {
        self.saved().filter(|(_, _, info)| info.shape[1] * info.shape[2] <= MAX_READOUT_VALUES)
    }

    /// Whether a frame can be sent with its token. One that a selector plugin judges must wait for its prompt's end.
    pub fn is_live(&self, frame: &Frame) -> bool {
        let mut uses = self.prepared.pipeline.wiring().uses.iter();
        frame.origin.phase == FramePhase::Generated
            && !uses.any(|it| it.role == Role::Selector && it.captures == [frame.capture])
    }

    /// The captures that clients are sent, each with its index in the plan.
    pub fn saved(&self) -> impl Iterator<Item = (usize, &str, &CaptureInfo)> {
        let all = self.prepared.resolved.captures.iter().enumerate();
        all.filter(|(_, (_, info))| info.file.is_some()).map(|(index, (name, info))| (index, name.as_str(), info))
    }
}
