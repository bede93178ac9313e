//! The contexts in which an SAE's features are most active.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::display::{pieces, rounded, shortened};
use crate::engine::Frame;
use crate::output::{CaptureInfo, Error, Reader};

const MOST_FEATURES: usize = 200;
const CONTEXTS: usize = 8;
const TOKENS_BEFORE: usize = 16;
const TOKENS_AFTER: usize = 4;

/// A feature's number and the row that has it.
type Feature = (usize, usize);

/// Reads the run twice: to find the features whose activations have the largest sums, and then for their contexts.
pub fn contexts(open: impl Fn() -> Result<Reader, Error>, info: &CaptureInfo) -> Result<Json, Error> {
    let mut totals = BTreeMap::<Feature, (f64, u64)>::new();
    for read in open()? {
        for (feature, value) in read?.1.iter().flat_map(|frame| active(frame, info)) {
            let (sum, count) = totals.entry(feature).or_default();
            (*sum, *count) = (*sum + f64::from(value), *count + 1);
        }
    }
    let (seen, mut totals) = (totals.len(), Vec::from_iter(totals));
    totals.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
    totals.truncate(MOST_FEATURES);

    let mut best = BTreeMap::from_iter(totals.iter().map(|&(feature, _)| (feature, Vec::<(f32, Json)>::new())));
    for read in open()? {
        let (outcome, frames) = read?;
        let pieces = pieces(&outcome);
        for frame in &frames {
            for (feature, value) in active(frame, info) {
                let Some(kept) = best.get_mut(&feature) else { continue };
                let rank = kept.partition_point(|(other, _)| *other >= value);
                if rank < CONTEXTS {
                    let text = around(&pieces, frame.origin.position);
                    kept.insert(
                        rank,
                        (value, json!({"prompt": outcome.prompt, "value": rounded(value), "text": text})),
                    );
                    kept.truncate(CONTEXTS);
                }
            }
        }
    }
    let describe = |&(feature, (_, count)): &(Feature, (f64, u64))| {
        let contexts = Vec::from_iter(best[&feature].iter().map(|(_, context)| context));
        json!({"id": feature.0, "row": feature.1, "frames": count, "contexts": contexts})
    };
    Ok(json!({"seen": seen, "features": Vec::from_iter(totals.iter().map(describe))}))
}

fn active<'a>(frame: &'a Frame, info: &'a CaptureInfo) -> impl Iterator<Item = (Feature, f32)> + 'a {
    let ((values, ids), width) = (info.split(&frame.values), (info.shape[2] as usize).max(1));
    values.iter().enumerate().filter(|(_, value)| **value > 0.0).map(move |(at, &value)| {
        let chosen = || info.units.as_ref()?.get(at % width).copied();
        ((ids.get(at).map(|&id| id as usize).or_else(chosen).unwrap_or(at % width), at / width), value)
    })
}

/// The text before a token, its own, and the text after it. A pooled frame has all its text first.
fn around(pieces: &[&str], position: Option<usize>) -> [String; 3] {
    match position.filter(|&at| at < pieces.len()) {
        Some(at) => [at.saturating_sub(TOKENS_BEFORE)..at, at..at + 1, at + 1..pieces.len().min(at + 1 + TOKENS_AFTER)]
            .map(|range| pieces[range].concat()),
        None => [shortened(&pieces.concat()), String::new(), String::new()],
    }
}
