//! Multiplies a block's rows with a read-out's matrix, and reduces the products before it computes more of them.

use super::top::largest;
use super::{Block, Kept, Readout, Results};
use crate::llama::{Error, Session};

/// About the most products that are held at once.
const MOST_PRODUCTS: usize = 8 << 20;
/// Fewer values are not worth a thread.
const VALUES_FOR_A_THREAD: usize = 1 << 17;

impl Readout {
    /// `finish` takes a row's number and turns its products into the read-out's values. What it returns comes back for each row.
    pub(super) fn multiply<T: Send>(
        &self,
        session: &Session,
        block: &Block,
        finish: impl Fn(usize, &mut [f32]) -> T + Sync,
    ) -> Result<(Results, Vec<T>), Error> {
        let (dense, width, rows) = (self.dense_width(), self.width(), block.rows.len() / block.width);
        let rows_each = rows / block.requests.len();
        let (ranked, length) = match self.kept {
            Kept::Top(count) => (count, 2 * rows_each * width),
            Kept::Next(top) => (top.unwrap_or(1).max(1), rows_each * width),
            _ => (0, rows_each * width),
        };
        let mut results = Vec::from_iter(block.requests.iter().map(|requests| vec![vec![0.0; length]; requests.len()]));
        let (mut products, mut returned) = (Vec::new(), Vec::with_capacity(rows));
        // The parts are equally large, so that the last is not left with a few rows.
        let part_rows = rows.div_ceil(rows.div_ceil((MOST_PRODUCTS / dense).max(1)));
        for part in block.rows.chunks(part_rows * block.width) {
            session.multiply(self.matrix(), part, &mut products)?;
            let first = returned.len();
            let finished = each_row(&mut products, dense, session.threads().1, |row, values| {
                (finish(first + row, values), largest(values, ranked))
            });
            for (values, (own, top)) in products.chunks(dense).zip(finished) {
                let (token, row) = (returned.len() / rows_each, returned.len() % rows_each);
                returned.push(own);
                for (request, result) in block.requests[token].iter().zip(&mut results[token]) {
                    let (result, ids) = result.split_at_mut(rows_each * width);
                    let (out, named) =
                        (&mut result[row * width..][..width], request.tokens.iter().map(|&it| it as usize));
                    match &self.kept {
                        Kept::All => out.copy_from_slice(values),
                        Kept::Indices(indices) => out.iter_mut().zip(indices).for_each(|(out, &at)| *out = values[at]),
                        Kept::Tokens(_) => out.iter_mut().zip(named).for_each(|(out, at)| *out = values[at]),
                        Kept::Top(_) => super::top::write(&top, out, &mut ids[row * width..][..width]),
                        Kept::Next(_) => named.for_each(|next| write_next(values, next, &top, out)),
                    }
                }
            }
        }
        Ok((results, returned))
    }
}

/// Fills `out` as [`Kept::Next`] says.
fn write_next(values: &[f32], next: usize, top: &[(f32, usize)], out: &mut [f32]) {
    out[..2].copy_from_slice(&[values[next], f32::from(top[0].1 == next)]);
    if let [_, _, rank, ranked @ ..] = out {
        *rank = 1.0 + values.iter().filter(|&&value| value > values[next]).count() as f32;
        let (largest, ids) = ranked.split_at_mut(ranked.len() / 2);
        super::top::write(top, largest, ids);
    }
}

/// Calls `work` with each row and its number, on up to so many threads, and returns the results in order.
fn each_row<T: Send>(
    values: &mut [f32],
    width: usize,
    threads: usize,
    work: impl Fn(usize, &mut [f32]) -> T + Sync,
) -> Vec<T> {
    let rows_each = (values.len() / width).div_ceil(threads.min(values.len() / VALUES_FOR_A_THREAD).max(1));
    let of_part = |(part, values): (usize, &mut [f32])| {
        Vec::from_iter((part * rows_each..).zip(values.chunks_mut(width)).map(|(row, values)| work(row, values)))
    };
    std::thread::scope(|scope| {
        let mut parts = values.chunks_mut(rows_each * width).enumerate();
        let (own, of_part) = (parts.next(), &of_part);
        let others = Vec::from_iter(parts.map(|part| scope.spawn(move || of_part(part))));
        let mut results = own.map(of_part).unwrap_or_default();
        results.extend(
            others.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        results
    })
}
