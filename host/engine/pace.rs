//! How many rows of prompts a step can take without holding up streams for long.

use std::collections::BTreeMap;
use std::time::Duration;

use super::site::Depth;

/// Smaller steps would waste most of their time on reading the weights.
const LEAST_ROWS: usize = 32;

#[derive(Default)]
pub(super) struct Pace {
    /// How long a step should take while another job streams tokens. Without it, steps are as large as they can be.
    pub step: Option<Duration>,
    /// The seconds that a row took in the latest large step of each depth.
    row_costs: BTreeMap<Depth, f64>,
}

impl Pace {
    pub fn rows(&self, depth: Depth) -> usize {
        let Some(step) = self.step else { return usize::MAX };
        self.row_costs.get(&depth).map_or(0, |cost| (step.as_secs_f64() / cost) as usize).max(LEAST_ROWS)
    }

    pub fn record(&mut self, depth: Depth, rows: usize, took: Duration) {
        if rows >= LEAST_ROWS {
            self.row_costs.insert(depth, took.as_secs_f64() / rows as f64);
        }
    }
}
