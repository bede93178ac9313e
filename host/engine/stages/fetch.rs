//! Reads the rows that a task's steerings take from other prompts.

use std::sync::Arc;

use super::FIRST_BRANCH;
use crate::engine::derive::first_not_finite;
use crate::engine::task::EventKind;
use crate::engine::{Event, Task};

pub struct Fetch {
    pub task: Task,
    /// By steering, site and token.
    rows: Vec<Vec<Vec<Arc<[f32]>>>>,
    awaited: usize,
}

impl Fetch {
    /// The number of values that a task has yet to get from other prompts.
    pub fn values_of(task: &Task) -> usize {
        let sources = task.steered.iter().filter_map(|steered| steered.source.as_ref());
        sources
            .map(|(prompt, groups)| prompt.positions.len() * groups.iter().map(|it| it[0].width()).sum::<usize>())
            .sum()
    }

    /// Adds a task for each other prompt to `start`.
    pub fn start(task: Task, start: &mut Vec<Task>) -> Self {
        let (mut rows, mut awaited) = (vec![Vec::new(); task.steered.len()], 0);
        for (index, steered) in task.steered.iter().enumerate() {
            let Some((prompt, groups)) = &steered.source else { continue };
            let reads =
                Vec::from_iter(prompt.positions.iter().flat_map(|&at| (0..groups.len()).map(move |it| (at, it))));
            (rows[index], awaited) = (vec![Vec::new(); groups.len()], awaited + reads.len());
            start.push(task.helper(FIRST_BRANCH + index, (&prompt.tokens, &prompt.media), groups, reads));
        }
        Self { task, rows, awaited }
    }

    pub fn receive(&mut self, branch: usize, group: usize, values: Arc<[f32]>) {
        self.rows[branch - FIRST_BRANCH][group].push(values);
        self.awaited -= 1;
    }

    pub fn is_done(&self) -> bool {
        self.awaited == 0
    }

    /// Returns the task with its vectors. If a value is not finite, it fails the task instead.
    pub fn finish(self, events: &mut Vec<Event>) -> Option<Task> {
        let Self { mut task, rows, .. } = self;
        if rows.iter().flatten().flatten().any(|row| first_not_finite(row).is_some()) {
            let message = "the prompt of a steering's `from` has a value that is not finite".into();
            events.push(Event { task: task.id, kind: EventKind::Failed(message) });
            return None;
        }
        for (steered, rows) in task.steered.iter_mut().zip(rows) {
            (steered.source, steered.vectors) = (None, rows.into_iter().map(Into::into).collect());
        }
        Some(task)
    }
}
