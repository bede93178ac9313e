//! Filters the frames of a capture whose selectors judge them by their values. The frames wait here, unrounded,
//! until the prompt has finished, since a selector may still drop any of them.

use std::sync::Arc;

use super::store::StoredValues;
use crate::engine::{Fault, Frame, FramePhase, Origin, Selection, Selector};
use crate::prompt::Prompt;

pub struct FrameFilter {
    /// For each selector: what it picked, with positions in order, and which of those it has kept.
    votes: Vec<(Selection, Vec<usize>)>,
    pub(super) waiting: Vec<(Origin, StoredValues)>,
}

impl FrameFilter {
    pub fn new(selections: Vec<Selection>) -> Self {
        let vote = |mut selection: Selection| {
            selection.positions.sort_unstable();
            (selection, Vec::new())
        };
        Self { votes: selections.into_iter().map(vote).collect(), waiting: Vec::new() }
    }

    /// Whether any selector that picked the frame's token keeps it. Each of them is asked.
    pub fn keeps(
        &mut self,
        selectors: &mut [Box<dyn Selector>],
        prompt: &Arc<Prompt>,
        frame: &Frame,
    ) -> Result<bool, Fault> {
        let (position, mut is_kept) = (frame.origin.position.unwrap_or_default(), false);
        for (selector, (selection, kept)) in selectors.iter_mut().zip(&mut self.votes) {
            let is_picked = match frame.origin.phase {
                FramePhase::Generated => selection.generated,
                _ => selection.positions.binary_search(&position).is_ok(),
            };
            if is_picked && (!selector.reads_frames() || selector.keep(prompt, frame)?) {
                kept.push(position);
                is_kept = true;
            }
        }
        Ok(is_kept)
    }

    /// The positions that some selector retains, in order.
    pub fn retained(&mut self, selectors: &mut [Box<dyn Selector>], prompt: &Arc<Prompt>) -> Result<Vec<usize>, Fault> {
        let mut retained = Vec::new();
        for (selector, (_, kept)) in selectors.iter_mut().zip(&mut self.votes) {
            if selector.reads_frames() {
                selector.retain(prompt, kept)?;
            }
            retained.append(kept);
        }
        retained.sort_unstable();
        Ok(retained)
    }
}
