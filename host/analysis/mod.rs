//! Analyses a finished run: linear probes, steering directions and reports.

mod dataset;
mod direction;
mod labels;
mod logistic;
mod pca;
mod probe;
mod report;
mod requests;
mod saved;

use dataset::{Classes, Dataset};
pub use direction::Method;
pub use labels::Labelling;
pub use probe::{LayerScore, ProbeOptions};
pub use report::ReportOptions;
pub use requests::{DirectionRequest, Notes, PredictRequest, ProbeRequest, ReportRequest};
use saved::Probe;

use crate::output::Error;

fn unfit(message: impl ToString) -> Error {
    Error::Unfit(message.to_string())
}

/// SplitMix64 of a seed and an item. Sorting by it gives a shuffle that is the same in every version.
fn random_key(seed: u64, item: u64) -> u64 {
    let scramble = |state: u64| {
        let state = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let state = (state ^ (state >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        state ^ (state >> 31)
    };
    scramble(scramble(seed).wrapping_add(item.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)))
}
