//! What a task will capture, before it is decoded.

use std::sync::Arc;

use super::Job;
use super::selector_set::SelectorSet;
use crate::engine::{CapturePlan, Task, Tokens};
use crate::prompt::Prompt;

impl Job {
    /// Returns a task's prompt, and the selected positions of each capture and then of each steering.
    pub(crate) fn selection(&self, task: &Task) -> Option<(Arc<Prompt>, Vec<Vec<usize>>)> {
        let mut positions = vec![Vec::new(); self.resources.plan.captures.len()];
        task.reads
            .iter()
            .for_each(|&(position, group)| positions[self.resources.selector_set.targets[group].0].push(position));
        let steered = |steering| task.steered.iter().find_map(|it| it.by(steering)).unwrap_or_default().to_vec();
        positions.extend(self.resources.plan.steer.iter().map(steered));
        Some((self.prompts.get(&task.id.prompt)?.prompt.clone(), positions))
    }

    /// After [`add`](Self::add) has failed, returns the index of the capture whose selectors were the cause, if any.
    pub(crate) fn take_failed_capture(&mut self) -> Option<usize> {
        self.resources.selector_set.failed_capture.take()
    }

    /// For each capture, the number of frames that a task gives if it generates `generated` tokens.
    /// It is `None` where a selector decides by the frames' values.
    pub(crate) fn forecast(&self, task: &Task, generated: usize) -> Vec<Option<usize>> {
        let SelectorSet { selectors, targets, .. } = &self.resources.selector_set;
        let frames = |(index, capture): (usize, &CapturePlan)| match capture.tokens {
            Tokens::Selected { pool: None, .. } if selectors[index].iter().any(|it| it.reads_frames()) => None,
            Tokens::Selected { pool: None, .. } => {
                let is_ours = |group: &usize| targets[*group].0 == index;
                let prompt = task.reads.iter().filter(|(_, group)| is_ours(group)).count();
                Some(prompt.saturating_add(if task.generated_reads.iter().any(is_ours) { generated } else { 0 }))
            }
            _ => Some(1),
        };
        self.resources.plan.captures.iter().enumerate().map(frames).collect()
    }
}
