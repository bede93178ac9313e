//! Tasks that take more than one round of decoding: they need rows of another prompt first, or they try a grid of patches.
//!
//! Such a task waits here, while sequences that work for it go through the engine. Only a few tasks are under way at
//! a time, so the rows that they hold stay bounded.

mod fetch;
mod grid;

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use self::fetch::Fetch;
use self::grid::Grid;
use super::task::{EventKind, SequenceId};
use super::{Event, Task};

/// The sequences that work for a task have branches from this number on. Its choices have lower ones.
pub(super) const FIRST_BRANCH: usize = 1 << 20;
/// About the most values in the rows that a job's tasks hold at once, unless one layer of one prompt has more.
const MOST_VALUES: usize = 16 << 20;
/// About the most tokens of prompts that are patched together. They stay in the cache beside a batch.
const MOST_BASE_TOKENS: usize = 192;

#[derive(Default)]
pub(super) struct Stages(BTreeMap<u64, JobStages>);

/// What the engine can do at once.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub sequences: usize,
    pub is_fast: bool,
}

/// What the engine is to do next.
#[derive(Default)]
pub(super) struct Progress {
    pub start: Vec<Task>,
    /// Sequences that were kept for their prefix, and are no longer needed.
    pub release: Vec<SequenceId>,
    pub events: Vec<Event>,
}

#[derive(Default)]
struct JobStages {
    unfetched: VecDeque<Task>,
    fetching: Vec<Fetch>,
    unpatched: VecDeque<Grid>,
    patching: Vec<Grid>,
}

impl Stages {
    /// Keeps a task that needs several rounds, and returns any other.
    pub fn add(&mut self, task: Task) -> Option<Task> {
        if Fetch::values_of(&task) > 0 {
            self.0.entry(task.id.job).or_default().unfetched.push_back(task);
        } else if let Some(patch) = task.patch.clone() {
            self.0.entry(task.id.job).or_default().unpatched.push_back(Grid::new(task, patch));
        } else {
            return Some(task);
        }
        None
    }

    /// The jobs that have tasks here.
    pub fn jobs(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    pub fn cancel(&mut self, job: u64, prompts: &RangeInclusive<u64>) {
        let Some(stages) = self.0.get_mut(&job) else { return };
        let stays = |task: &Task| !prompts.contains(&task.id.prompt);
        stages.unfetched.retain(stays);
        stages.fetching.retain(|fetch| stays(&fetch.task));
        stages.unpatched.retain(|grid| stays(&grid.task));
        stages.patching.retain(|grid| stays(&grid.task));
        self.0.retain(|_, stages| !stages.is_empty());
    }

    /// Takes an event of a sequence that works for a task.
    pub fn receive(&mut self, id: SequenceId, event: EventKind) {
        let (Some(stages), EventKind::Read { group, values, .. }) = (self.0.get_mut(&id.job), event) else { return };
        if let Some(grid) = stages.patching.iter_mut().find(|grid| grid.task.id.prompt == id.prompt) {
            grid.receive(id.branch, group, values);
        } else if let Some(fetch) = stages.fetching.iter_mut().find(|fetch| fetch.task.id.prompt == id.prompt) {
            fetch.receive(id.branch, group, values);
        }
    }

    /// Moves a job's tasks on. `running` is the number of its sequences in the engine.
    pub fn advance(&mut self, job: u64, running: usize, room: Room, progress: &mut Progress) {
        let Some(stages) = self.0.get_mut(&job) else { return };
        stages.fetch(running, room, progress);
        stages.patch(room, progress);
        self.0.retain(|_, stages| !stages.is_empty());
    }
}

impl JobStages {
    fn is_empty(&self) -> bool {
        self.unfetched.is_empty() && self.fetching.is_empty() && self.unpatched.is_empty() && self.patching.is_empty()
    }

    fn fetch(&mut self, running: usize, room: Room, progress: &mut Progress) {
        let before = progress.start.len();
        for fetch in self.fetching.extract_if(.., |fetch| fetch.is_done()) {
            match fetch.finish(&mut progress.events).map(|task| (task.patch.clone(), task)) {
                Some((Some(patch), task)) => self.unpatched.push_back(Grid::new(task, patch)),
                Some((None, task)) => progress.start.push(task),
                None => {}
            }
        }
        let Some(next) = self.unfetched.front() else { return };
        let under_way = running + progress.start.len() - before + self.unpatched.len() + self.patching.len();
        if under_way < (MOST_VALUES / Fetch::values_of(next)).clamp(1, room.sequences) {
            let (mut values, most) = (0, self.fetching.len() + room.sequences);
            while let Some(task) = self.unfetched.pop_front_if(|_| values < MOST_VALUES && self.fetching.len() < most) {
                values += Fetch::values_of(&task);
                self.fetching.push(Fetch::start(task, &mut progress.start));
            }
        }
    }

    /// Patches go in waves. All of a wave's sequences enter at one layer, and they leave slots for the prompts themselves.
    fn patch(&mut self, room: Room, progress: &mut Progress) {
        if self.patching.iter().any(Grid::is_waiting) {
            return;
        }
        self.patching.retain_mut(|grid| grid.plan_cells(room.is_fast, progress));
        if let Some(entry) = self.patching.iter().filter_map(Grid::next_entry).min() {
            let mut slots = room.sequences.saturating_sub(self.patching.len()).max(1);
            return self
                .patching
                .iter_mut()
                .for_each(|grid| slots -= grid.start_cells(entry, slots, &mut progress.start));
        }
        for grid in self.patching.drain(..).rev() {
            grid.finish_lines(progress).into_iter().for_each(|unfinished| self.unpatched.push_front(unfinished));
        }
        let (mut values, mut tokens) = (0, 0);
        while let Some(mut grid) = self.unpatched.pop_front_if(|grid| {
            tokens += grid.task.tokens.len();
            let fits = values < MOST_VALUES && tokens <= MOST_BASE_TOKENS && 4 * self.patching.len() < room.sequences;
            fits || self.patching.is_empty()
        }) {
            values += grid.start_lines(MOST_VALUES, &mut progress.start);
            self.patching.push(grid);
        }
    }
}
