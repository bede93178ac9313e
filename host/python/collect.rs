//! Gathers a job's output in memory, in the formats of a run folder's files.

use std::time::Instant;

use pyo3::prelude::*;

use super::buffer::Buffer;
use super::failure::to_json;
use crate::engine::{Frame, Outcome, Stats, Totals};
use crate::output::{Manifest, npy};
use crate::pipeline::RecordHasher;

/// The manifest's JSON, the lines of `results.jsonl`, and each saved capture.
#[derive(IntoPyObject)]
pub struct CollectedRun(String, Vec<u8>, Vec<CollectedCapture>);

/// Its name, its array, its ids and the lines of its index.
#[derive(IntoPyObject)]
struct CollectedCapture(String, Buffer, Option<Buffer>, Option<Vec<u8>>);

/// The prompts that have finished since the last were taken.
pub struct Collector {
    empty_manifest: Manifest,
    /// What the engine had done before them.
    before: Stats,
    began: Instant,
    pub totals: Totals,
    inputs: RecordHasher,
    results: Vec<u8>,
    /// Each capture's values, ids and index.
    captures: Vec<[Vec<u8>; 3]>,
}

impl Collector {
    pub fn new(empty_manifest: Manifest, before: Stats) -> Self {
        let count = empty_manifest.captures.len();
        Self {
            empty_manifest,
            before,
            began: Instant::now(),
            totals: Totals { frames: vec![0; count], ..Totals::default() },
            inputs: RecordHasher::default(),
            results: Vec::new(),
            captures: vec![Default::default(); count],
        }
    }

    pub fn add(&mut self, mut outcome: Outcome, frames: Vec<Frame>) {
        outcome.frames.values_mut().zip(&self.totals.frames).for_each(|((first, _), &before)| *first = before);
        self.totals.add(&outcome);
        self.inputs.add(&outcome.columns);
        append_line(&mut self.results, &outcome);
        for frame in frames {
            let (info, [values, ids, index]) =
                (&self.empty_manifest.captures[frame.capture], &mut self.captures[frame.capture]);
            let (rows, their_ids) = info.split(&frame.values);
            values.extend_from_slice(&npy::stored_bytes(info.dtype, rows));
            ids.extend(npy::id_bytes(their_ids));
            info.index.iter().for_each(|_| append_line(index, &frame.origin));
        }
    }

    pub fn prompts(&self) -> u64 {
        self.totals.prompts
    }

    /// The bytes of the arrays.
    pub fn bytes(&self) -> usize {
        self.captures.iter().map(|[values, ids, _]| values.len() + ids.len()).sum()
    }

    /// Returns what it has as a run, and starts over. `stats` are those of the whole job so far.
    pub fn take(&mut self, stats: &Stats, dropped_tokens: Option<u64>) -> CollectedRun {
        let taken = std::mem::replace(self, Self::new(self.empty_manifest.clone(), stats.clone()));
        let (steps, tokens) = (stats.steps - taken.before.steps, stats.tokens - taken.before.tokens);
        let since = Stats { steps, tokens, ..stats.clone() };
        let mut manifest = taken.empty_manifest.after(&taken.totals, &since, taken.began.elapsed());
        (manifest.inputs.rows, manifest.inputs.sha256) = (taken.totals.prompts, taken.inputs.finish());
        manifest.counts.dropped_tokens = dropped_tokens;

        let captures = manifest.captures.iter().zip(taken.captures);
        let captures =
            captures.filter(|((_, info), _)| info.file.is_some()).map(|((name, info), [values, ids, index])| {
                let shape = || info.shape.map(|extent| extent as usize).into();
                let (array, ids) =
                    (Buffer::new(values, info.dtype, shape()), info.top.map(|_| Buffer::of_ids(ids, shape())));
                CollectedCapture(name.clone(), array, ids, info.index.as_ref().map(|_| index))
            });
        CollectedRun(to_json(&manifest), taken.results, captures.collect())
    }
}

pub fn append_line(lines: &mut Vec<u8>, value: &impl serde::Serialize) {
    lines.extend_from_slice(to_json(value).as_bytes());
    lines.push(b'\n');
}
