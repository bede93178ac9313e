//! The field `readouts`, with which a response carries the frames of small captures as numbers.

use std::sync::Arc;

use super::response::Readout;
use crate::engine::{Frame, Origin};
use crate::llama::Token;
use crate::server::ApiError;
use crate::server::http::request::Fields;
use crate::server::revision::{MAX_READOUT_VALUES, Revision};

pub struct Readouts {
    revision: Arc<Revision>,
    /// The indices of the captures that the request names.
    pub captures: Vec<usize>,
}

impl Readouts {
    pub fn read(revision: &Arc<Revision>, fields: &mut Fields) -> Result<Self, ApiError> {
        let index = |name: String| {
            let found = revision.small().find(|(_, known, _)| *known == name).map(|(index, ..)| index);
            found.ok_or_else(|| {
                let small = Vec::from_iter(revision.small().map(|(_, name, _)| name));
                let rule = format!("a saved capture of up to {MAX_READOUT_VALUES} values a frame");
                ApiError::field("readouts", format!("names `{name}`, but each must be {rule}. These are: {small:?}"))
            })
        };
        let names = fields.take::<Vec<String>>("readouts")?.unwrap_or_default();
        Ok(Self { revision: revision.clone(), captures: names.into_iter().map(index).collect::<Result<_, _>>()? })
    }

    /// Describes the named captures' frames that are due: with their token if `is_live`, or else at the prompt's end.
    /// `halted` is the position of the token at which a plugin halted, of which only the values are told.
    pub fn of(&self, frames: &[Frame], is_live: bool, halted: Option<usize>) -> Vec<Readout> {
        let is_due = |frame: &&Frame| self.captures.contains(&frame.capture) && self.revision.is_live(frame) == is_live;
        let describe = |Frame { capture, origin, values }: &Frame| {
            let (name, info) = self.revision.prepared.resolved.captures.get_index(*capture)?;
            let (Origin { position, token_id, text, phase, .. }, (values, ids)) = (origin.clone(), info.split(values));
            let is_shown = halted.is_none() || position != halted;
            Some(Readout {
                capture: name.clone(),
                position,
                phase,
                token_id: token_id.filter(|_| is_shown),
                text: text.filter(|_| is_shown),
                values: values.iter().map(|&value| info.dtype.round(value).into()).collect(),
                ids: ids.iter().map(|&id| id as Token).collect(),
            })
        };
        frames.iter().filter(is_due).filter_map(describe).collect()
    }
}
