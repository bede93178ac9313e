//! Which jobs a step is for, and how many rows each may have.
//!
//! A pass runs to its deepest row. So only jobs of one depth share a step, and the depths take turns. The same holds for the
//! layer at which a pass enters, which for a job is that of its oldest sequence that has work.

use std::collections::{BTreeMap, BTreeSet};

use super::{Scheduler, Sequence};
use crate::engine::site::Depth;

pub(super) struct Turn {
    pub depth: Depth,
    pub entry: usize,
    pub jobs: BTreeSet<u64>,
    /// The most rows for all its jobs together.
    pub rows: usize,
    /// The most rows for one job.
    pub share: usize,
    /// Whether these limits were lowered to keep streams going. The streams' own next tokens then go in regardless.
    pub is_paced: bool,
}

/// What a job could use of a step.
#[derive(Clone, Copy)]
struct JobDemand {
    rows: usize,
    /// The number of its sequences that are generating.
    streams: usize,
    depth: Depth,
    entry: usize,
}

impl Scheduler {
    /// A turn for each depth that has work, in the order in which they are due.
    ///
    /// While one job generates beside another, a step of some depth gets only `pace(depth)` rows of prompts.
    pub(super) fn turns(&self, pace: impl Fn(Depth) -> usize) -> Vec<Turn> {
        let demands = self.demands();
        let keeps_streams_going = demands.len() > 1 && demands.values().any(|demand| demand.streams > 0);
        let turn = |(depth, entry): (Depth, usize)| {
            let jobs =
                Vec::from_iter(demands.iter().filter(|(_, demand)| (demand.depth, demand.entry) == (depth, entry)));
            let streams = jobs.iter().map(|(_, demand)| demand.streams).sum();
            let paced = if keeps_streams_going { pace(depth).max(1).saturating_add(streams) } else { usize::MAX };
            let rows = self.capacity.rows.min(paced);
            let share = share(jobs.iter().map(|(_, demand)| demand.rows).collect(), rows);
            Turn {
                depth,
                entry,
                jobs: jobs.iter().map(|(job, _)| **job).collect(),
                rows,
                share,
                is_paced: rows < self.capacity.rows,
            }
        };
        let mut depths =
            Vec::from_iter(BTreeSet::from_iter(demands.values().map(|demand| (demand.depth, demand.entry))));
        let served = depths.partition_point(|&depth| Some(depth) <= self.last_turn);
        depths.rotate_left(served);
        depths.into_iter().map(turn).collect()
    }

    /// The demands of the jobs that have work and are not paused.
    fn demands(&self) -> BTreeMap<u64, JobDemand> {
        let member = self.running.iter().map(|it| (&it.sequence, it.cells.len(), it.is_streaming()));
        let waiting = self.waiting.values().flat_map(|queue| queue.iter().take(self.capacity.rows));
        let mut demands = BTreeMap::new();
        for (sequence, fed, is_streaming) in member.chain(waiting.map(|it| (it, 0, false))) {
            if fed < sequence.tokens.len() && !self.is_paused(sequence.id.job) {
                let Sequence { depth, entry, .. } = *sequence;
                let demand = demands.entry(sequence.id.job).or_insert(JobDemand { rows: 0, streams: 0, depth, entry });
                demand.rows += sequence.tokens.len() - fed;
                demand.streams += usize::from(is_streaming);
                demand.depth = demand.depth.max(sequence.depth);
            }
        }
        demands
    }
}

/// The most rows that one job may have: the rows that the small jobs leave, divided among the others.
fn share(mut demands: Vec<usize>, mut rows: usize) -> usize {
    demands.sort_unstable_by(|a, b| b.cmp(a));
    while let Some(&least) = demands.last().filter(|&&least| least * demands.len() < rows) {
        rows -= least;
        demands.pop();
    }
    if demands.is_empty() { usize::MAX } else { rows.div_ceil(demands.len()) }
}
