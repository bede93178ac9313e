//! One prompt's grid of patches.
//!
//! Some lines of the grid are done at a time. First the prompt (the *base*) and the source run untouched, and give their rows.
//! Then each *cell* is a sequence of its own. It shares the tokens before its patch with the base, which stays in the
//! cache, and enters at its layer with the base's residual stream. A cell that changes nothing takes the base's metric.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{FIRST_BRANCH, Progress};
use crate::engine::derive::first_not_finite;
use crate::engine::patch::{Line, PatchTask};
use crate::engine::steer::{SiteRows, Steered, mix};
use crate::engine::task::{EventKind, SequenceId};
use crate::engine::{Each, Event, Replacement, Task, Unpatched};

const BASE: usize = FIRST_BRANCH;
const SOURCE: usize = FIRST_BRANCH + 1;
/// A cell's branch is this plus its index in `Grid::metrics`.
const FIRST_CELL: usize = FIRST_BRANCH + 2;
/// The index of the metric in the plan's groups.
const METRIC: usize = 0;

pub struct Grid {
    pub task: Task,
    patch: PatchTask,
    /// The tokens that are patched.
    positions: Vec<usize>,
    /// The lines under way. Those before them are done.
    lines: Range<usize>,
    /// What the base and the source have given, by the plan's group and by token.
    base: Vec<Vec<Arc<[f32]>>>,
    source: Vec<Vec<Arc<[f32]>>>,
    /// The cells that have yet to start, by entry. None until the base has run.
    cells: Option<VecDeque<Cell>>,
    /// The number of rows that are still to come of the sequences under way.
    awaited: usize,
    /// By frame, line and head.
    metrics: Vec<f32>,
    unpatched: Unpatched,
}

struct Cell {
    /// Its index in `Grid::metrics`.
    index: usize,
    line: usize,
    /// The index of its head, or 0.
    part: usize,
    /// The tokens that it changes, as indices into `Grid::positions`.
    tokens: Arc<[usize]>,
}

impl Grid {
    pub fn new(mut task: Task, patch: PatchTask) -> Self {
        let positions = task.reads.extract_if(.., |(_, group)| *group == patch.group).map(|(at, _)| at).collect();
        task.patch = None;
        let (base, source, metrics, unpatched) = Default::default();
        Self { task, patch, positions, lines: 0..0, base, source, cells: None, awaited: 0, metrics, unpatched }
    }

    pub fn is_waiting(&self) -> bool {
        self.awaited > 0
    }

    /// Starts the base and the source for as many more lines as hold about `most` values. Returns their number of values.
    pub fn start_lines(&mut self, most: usize, start: &mut Vec<Task>) -> usize {
        let (plan, length, mut values) = (self.patch.plan.clone(), self.task.tokens.len(), 0);
        self.lines.start = self.lines.end;
        while let Some(line) = plan.lines.get(self.lines.end).filter(|_| values < most) {
            let of_entry = line.entry.as_ref().map_or(0, |entry| length * entry[0].site.width());
            (values, self.lines.end) =
                (values + 2 * self.positions.len() * line.site.width() + of_entry, self.lines.end + 1);
        }
        (self.base, self.source) = (vec![Vec::new(); plan.groups.len()], vec![Vec::new(); plan.groups.len()]);
        (self.cells, self.awaited) = (None, 0);
        self.metrics.resize(self.frames() * self.frame_length(), 0.0);

        let of_sites = |positions: &[usize]| {
            Vec::from_iter(self.lines.clone().flat_map(|line| positions.iter().map(move |&at| (at, site_group(line)))))
        };
        let entered = self.lines.clone().filter(|&line| plan.lines[line].entry.is_some());
        let of_entries = entered.flat_map(|line| (0..length).map(move |at| (at, entry_group(line))));
        let base = self.own_run(BASE, of_sites(&self.positions).into_iter().chain(of_entries).collect());
        let source = self.patch.source.as_ref().map(|source| {
            let run =
                self.task.helper(SOURCE, (&source.tokens, &source.media), &plan.groups, of_sites(&source.positions));
            self.measured(run)
        });
        for run in [Task { is_kept: true, ..base }].into_iter().chain(source) {
            self.awaited += run.reads.len();
            start.push(run);
        }
        values
    }

    /// The prompt itself, with its steering and these reads.
    fn own_run(&self, branch: usize, reads: Vec<(usize, usize)>) -> Task {
        let Task { tokens, media, steered, .. } = &self.task;
        let groups = if reads.is_empty() { &self.patch.plan.groups[..=METRIC].into() } else { &self.patch.plan.groups };
        self.measured(Task { steered: steered.clone(), ..self.task.helper(branch, (tokens, media), groups, reads) })
    }

    /// Adds the metric to what is read of a run.
    fn measured(&self, mut run: Task) -> Task {
        run.reads.push((run.tokens.len() - 1, METRIC));
        run.reads.sort_unstable();
        run.arguments[METRIC].tokens = self.patch.named.clone();
        run
    }

    pub fn receive(&mut self, branch: usize, group: usize, values: Arc<[f32]>) {
        match branch {
            BASE => self.base[group].push(values),
            SOURCE => self.source[group].push(values),
            cell => self.metrics[cell - FIRST_CELL] = self.metric(&values),
        }
        self.awaited -= 1;
    }

    fn metric(&self, values: &[f32]) -> f32 {
        self.patch.plan.metric.of(values, self.source[METRIC].first().unwrap_or(&self.base[METRIC][0]))
    }

    /// Finds the cells of the lines under way, unless it has. Returns false if it has failed the task instead.
    pub fn plan_cells(&mut self, skips: bool, progress: &mut Progress) -> bool {
        if self.cells.is_some() {
            return true;
        }
        let lacks_mean =
            matches!(&self.patch.plan.replacement, Replacement::Mean(means) if means.len() < self.lines.end);
        if lacks_mean || self.base.iter().chain(&self.source).flatten().any(|row| first_not_finite(row).is_some()) {
            let why = if lacks_mean { "no mean is known" } else { "the model computed a value that is not finite" };
            progress.events.push(Event { task: self.task.id, kind: EventKind::Failed(format!("`patch`: {why}")) });
            progress.release.push(self.base_id());
            return false;
        }
        let source = self.source[METRIC].first().map(|values| self.metric(values));
        self.unpatched = Unpatched { base: self.metric(&self.base[METRIC][0]), source };

        let (mut cells, parts) = (Vec::new(), self.line(0).parts.len());
        for (line, part) in self.lines.clone().flat_map(|line| (0..parts).map(move |part| (line, part))) {
            for frame in 0..self.frames() {
                let all = if self.patch.plan.each == Each::Token { frame..frame + 1 } else { 0..self.positions.len() };
                let tokens = Arc::<[usize]>::from_iter(all.filter(|&token| !skips || self.matters(line, part, token)));
                let index = frame * self.frame_length() + line * parts + part;
                self.metrics[index] = self.unpatched.base;
                cells.extend((!tokens.is_empty()).then_some(Cell { index, line, part, tokens }));
            }
        }
        cells.sort_by_key(|cell| self.entry_of(cell));
        self.cells = Some(cells.into());
        true
    }

    /// Whether patching a token could change the metric.
    fn matters(&self, line: usize, part: usize, token: usize) -> bool {
        let (Task { tokens, steered, media, .. }, position) = (&self.task, self.positions[token]);
        // Past the last layer's attention, no token reaches another.
        let is_too_late = self.line(line).site.layout.kept_only && position + 1 < tokens.len();
        // Such rows are the same, even if two batches have rounded them differently.
        let has_same_past = self
            .patch
            .source
            .as_ref()
            .filter(|_| steered.is_empty() && media.is_empty())
            .is_some_and(|it| it.media.is_empty() && it.tokens[..=it.positions[token]] == tokens[..=position]);
        let own = self.part_of(&self.base[site_group(line)][token], line, part);
        !is_too_late && !has_same_past && *own != *self.replacement(line, part, token)
    }

    fn replacement(&self, line: usize, part: usize, token: usize) -> Arc<[f32]> {
        match &self.patch.plan.replacement {
            Replacement::Prompt(_) => self.part_of(&self.source[site_group(line)][token], line, part).into(),
            Replacement::Mean(means) => self.part_of(&means[line], line, part).into(),
            Replacement::Zero => vec![0.0; self.line(line).parts[part][0].site.width()].into(),
        }
    }

    fn part_of<'a>(&self, row: &'a [f32], line: usize, part: usize) -> &'a [f32] {
        let width = row.len() / self.line(line).parts.len();
        &row[part * width..][..width]
    }

    /// The layer at which the next cell enters.
    pub fn next_entry(&self) -> Option<usize> {
        self.cells.as_ref()?.front().map(|cell| self.entry_of(cell))
    }

    fn entry_of(&self, cell: &Cell) -> usize {
        self.line(cell.line).entry.as_ref().and_then(|entry| entry[0].site.label.layer).unwrap_or(0)
    }

    /// Starts up to `most` of the cells that enter at this layer, and returns their number.
    pub fn start_cells(&mut self, entry: usize, most: usize, start: &mut Vec<Task>) -> usize {
        while self.awaited < most && self.next_entry() == Some(entry) {
            start.extend(self.cells.as_mut().and_then(VecDeque::pop_front).map(|cell| self.run_of(&cell)));
            self.awaited += 1;
        }
        self.awaited
    }

    fn run_of(&self, Cell { index, line, part, tokens }: &Cell) -> Task {
        let mut run = self.own_run(FIRST_CELL + index, Vec::new());
        if let Some(entry) = &self.line(*line).entry {
            let rows = SiteRows::from(&self.base[entry_group(*line)][..]);
            run.steered.push(Steered::replacing(entry, (0, None), (0..rows.len()).collect(), rows));
            run.entry = Some(entry.clone());
        }
        let source = self.patch.source.as_ref().map_or(0, |source| source.hash);
        let of_cell = [source, *line as u64, *part as u64].into_iter().chain(tokens.iter().map(|&it| it as u64));
        let hash = of_cell.fold(self.patch.plan.hash, |hash, next| mix(hash, next.wrapping_add(1)));
        let positions = tokens.iter().map(|&token| self.positions[token]).collect();
        let rows = tokens.iter().map(|&token| self.replacement(*line, *part, token)).collect();
        run.steered.push(Steered::replacing(&self.line(*line).parts[*part], (usize::MAX, Some(hash)), positions, rows));
        run
    }

    /// Ends the lines under way. Returns the grid if it has more, and otherwise reports its metrics.
    pub fn finish_lines(mut self, progress: &mut Progress) -> Option<Self> {
        progress.release.push(self.base_id());
        (self.base, self.source) = Default::default();
        if self.lines.end < self.patch.plan.lines.len() {
            return Some(self);
        }
        let frames = Vec::from_iter(self.metrics.chunks(self.frame_length()).map(Arc::<[f32]>::from));
        let (task, group) = (self.task.id, self.patch.group);
        let reads = self.positions.iter().zip(frames.into_iter().cycle());
        let reads = reads.map(|(&position, values)| EventKind::Read { group, position, values });
        // The prompt runs once more if anything is captured of it.
        let done = self.task.reads.is_empty().then_some(EventKind::Done);
        let kinds = [EventKind::Unpatched(self.unpatched)].into_iter().chain(reads).chain(done);
        progress.events.extend(kinds.map(|kind| Event { task, kind }));
        progress.start.extend(Some(self.task).filter(|task| !task.reads.is_empty()));
        None
    }

    fn base_id(&self) -> SequenceId {
        SequenceId { branch: BASE, ..self.task.sequence_id() }
    }

    fn line(&self, line: usize) -> &Line {
        &self.patch.plan.lines[line]
    }

    fn frames(&self) -> usize {
        if self.patch.plan.each == Each::Token { self.positions.len() } else { 1 }
    }

    fn frame_length(&self) -> usize {
        self.patch.plan.lines.len() * self.line(0).parts.len()
    }
}

fn site_group(line: usize) -> usize {
    METRIC + 1 + 2 * line
}

fn entry_group(line: usize) -> usize {
    site_group(line) + 1
}
