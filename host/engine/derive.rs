//! After a step, turns what the tap has read into the rows of points and read-outs, a block of tokens at a time.

use std::sync::Arc;

use super::readout::Block;
use super::step_tap::SiteGroup;
use crate::llama::{Error, Session, Token};

/// About the most values that a block's rows have before their read-out.
const BLOCK_VALUES: usize = 4 << 20;

/// The readings that are to be derived for one group of sites.
pub(super) struct Derivation {
    pub group: SiteGroup,
    pub requests: Vec<Request>,
}

pub(super) struct Request {
    /// The reading that the tap fills. Prompts that share a row share it.
    pub read: usize,
    /// The reading that the result becomes.
    pub result: usize,
    /// The tokens that the prompt names to the read-out.
    pub tokens: Arc<[Token]>,
}

impl Derivation {
    pub fn run(mut self, session: &Session, readings: &mut [Arc<[f32]>]) -> Result<(), Error> {
        self.requests.sort_by_key(|request| request.read);
        let by_token = Vec::from_iter(self.requests.chunk_by(|a, b| a.read == b.read));
        let (width, frame) = (self.group[0].point_width(), self.group.len() * self.group[0].point_width());
        let mut rows = Vec::new();
        for requests in by_token.chunks((BLOCK_VALUES / frame).max(1)) {
            let read = Vec::from_iter(requests.iter().map(|it| std::mem::take(&mut readings[it[0].read])));
            rows.resize(read.len() * frame, 0.0);
            let mut offset = 0;
            for (number, site) in self.group.iter().enumerate() {
                let parts = Vec::from_iter(read.iter().map(|read| &read[offset..][..site.read_width()]));
                let mut outs =
                    Vec::from_iter(rows.chunks_mut(frame).map(|frame| &mut frame[number * width..][..width]));
                site.view.write(session, &parts, &mut outs)?;
                offset += site.read_width();
            }
            let Some(readout) = &self.group[0].readout else {
                for (requests, rows) in requests.iter().zip(rows.chunks(frame).map(Arc::<[f32]>::from)) {
                    requests.iter().for_each(|request| readings[request.result] = rows.clone());
                }
                continue;
            };
            let faults = take_faults(&mut rows, width);
            let residuals = Vec::from_iter(read.iter().map(|read| &read[offset..]));
            let block =
                Block { rows: &mut rows, width: self.group[0].segment_width(), requests, residuals: &residuals };
            let mut results = readout.apply(session, block)?;
            for (row, value) in faults {
                let results = &mut results[row / self.group.len()];
                results.iter_mut().for_each(|result| result[row % self.group.len() * self.group[0].width()] = value);
            }
            for (request, result) in requests.iter().copied().flatten().zip(results.into_iter().flatten()) {
                readings[request.result] = result.into();
            }
        }
        Ok(())
    }
}

/// Zeroes each row that has a value which is not finite, and returns its number with that value. A read-out could hide such
/// a value, so it is put back into the result, where the job finds it.
fn take_faults(rows: &mut [f32], width: usize) -> Vec<(usize, f32)> {
    let fault = |(number, row): (usize, &mut [f32])| {
        let value = row[first_not_finite(row)?];
        row.fill(0.0);
        Some((number, value))
    };
    rows.chunks_mut(width).enumerate().filter_map(fault).collect()
}

pub(super) fn first_not_finite(values: &[f32]) -> Option<usize> {
    // A fold has no early exit, so the usual case is vectorised.
    let any = values.iter().fold(false, |any, value| any | !value.is_finite());
    any.then(|| values.iter().position(|value| !value.is_finite()))?
}
