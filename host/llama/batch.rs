//! The rows of a decode, and how they are cut into passes.

use std::ptr;
use std::sync::Arc;

use super::{Encoded, MEDIA_TOKEN, MediaRow, Token, sys};

/// The kind of cache in which a model keeps earlier tokens, which decides what can share a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// A K/V cache. Sequences can be packed into one pass and can share a prefix.
    Plain,
    /// A K/V cache with a sliding window. Old cells get reused, so a sequence can be forked or cut
    /// only while it is shorter than the window.
    Sliding,
    /// Recurrent, hybrid or any other state. Only equally long runs share a pass.
    Stateful,
    /// Every token sees every other, as in BERT. A sequence is decoded whole, once, and several can share a pass.
    Bidirectional,
}

/// How far through the model a token is computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Keep {
    /// Far enough to fill the cache. Most models drop it after the last attention.
    Cache,
    /// Through the last block and the final norm.
    State,
    /// To the end, with its logits.
    Logits,
}

/// One token, or one embedding of an image or sound, in the input of a decode.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Row {
    /// The token's id. It is ignored if `media` is set.
    pub token: Token,
    /// The sequences that it continues. If several, they must hold the same tokens.
    pub sequences: Vec<usize>,
    /// How far through the model this row is computed.
    pub keep: Keep,
    /// An embedding that the model takes in place of the token.
    pub media: Option<MediaRow>,
}

impl Row {
    /// A text token that continues one sequence.
    pub fn new(token: Token, sequence: usize, keep: Keep) -> Self {
        Self { token, sequences: vec![sequence], keep, media: None }
    }

    /// Whether it is the next row of the same media, for the same sequences.
    pub(super) fn continues_media(&self, previous: &Self) -> bool {
        let pair = self.media.as_ref().zip(previous.media.as_ref());
        pair.is_some_and(|(row, previous)| row.follows(previous)) && self.sequences == previous.sequences
    }
}

impl Encoded {
    /// All the rows as input for [`Session::decode_rows`](super::Session::decode_rows), continuing `sequence`.
    pub fn rows(self: &Arc<Self>, sequence: usize, keep: Keep) -> impl Iterator<Item = Row> {
        (0..self.count()).map(move |index| Row { media: self.row(index), ..Row::new(MEDIA_TOKEN, sequence, keep) })
    }
}

/// One pass's rows, in the arrays of a `llama_batch`.
pub(super) struct Batch {
    tokens: Vec<Token>,
    /// Empty unless the rows are media.
    values: Vec<f32>,
    /// Every row's first coordinate, then every row's second, and so on.
    coords: Vec<i32>,
    kept: Vec<i8>,
    counts: Vec<i32>,
    _ids: Vec<Vec<i32>>,
    id_lists: Vec<*mut i32>,
    pub is_causal: bool,
}

impl Batch {
    /// `rows` must be all tokens or all media. `coords` has each row's position on the four axes of M-RoPE.
    pub fn new(rows: &[Row], coords: &[[i32; 4]]) -> Self {
        let mut ids: Vec<Vec<_>> = rows.iter().map(|row| row.sequences.iter().map(|&id| id as i32).collect()).collect();
        let media = || rows.iter().filter_map(|row| row.media.as_ref());
        Self {
            tokens: rows.iter().map(|row| row.token).collect(),
            values: media().flat_map(MediaRow::values).copied().collect(),
            coords: (0..4).flat_map(|axis| coords.iter().map(move |place| place[axis])).collect(),
            kept: rows.iter().map(|row| i8::from(row.keep > Keep::Cache)).collect(),
            counts: rows.iter().map(|row| row.sequences.len() as i32).collect(),
            id_lists: ids.iter_mut().map(Vec::as_mut_ptr).chain([ptr::null_mut()]).collect(),
            _ids: ids,
            is_causal: media().all(|row| row.encoded.is_causal),
        }
    }

    /// The result points into `self`, and must not outlive it.
    pub fn as_raw(&mut self) -> sys::llama_batch {
        let is_media = !self.values.is_empty();
        sys::llama_batch {
            n_tokens: self.tokens.len() as i32,
            token: if is_media { ptr::null_mut() } else { self.tokens.as_mut_ptr() },
            embd: if is_media { self.values.as_mut_ptr() } else { ptr::null_mut() },
            pos: self.coords.as_mut_ptr(),
            n_seq_id: self.counts.as_mut_ptr(),
            seq_id: self.id_lists.as_mut_ptr(),
            logits: self.kept.as_mut_ptr(),
        }
    }
}

/// How many of `rows` go into the next pass.
///
/// A pass is a batch that llama.cpp computes as one micro-batch in the order given, so that
/// row N of a tensor is token N. A K/V cache does that for any batch that fits. Other kinds of
/// memory regroup tokens, unless the batch is equally long runs of consecutive sequences.
/// A bidirectional model takes as many whole runs as fit. Media has passes of its own. At most `max_kept` rows may go as far as `counted`, or further.
pub(super) fn first_pass(rows: &[Row], memory: Memory, max_rows: usize, (max_kept, counted): (usize, Keep)) -> usize {
    let is_alike = |a: &Row, b: &Row| a.media.is_none() && b.media.is_none() || b.continues_media(a);
    if memory == Memory::Bidirectional {
        let ends = rows.chunk_by(|a, b| a.sequences == b.sequences).scan(0, |end, run| {
            *end += run.len();
            Some(*end)
        });
        return ends.take_while(|&end| end <= max_rows).last().unwrap_or(0);
    }
    let rows = rows[..rows.len().min(max_rows)].chunk_by(is_alike).next().unwrap_or_default();
    let mut kept = 0;
    let fits = |row: &&Row| {
        kept += usize::from(row.keep >= counted);
        kept <= max_kept
    };
    let length = rows.iter().take_while(fits).count();
    if matches!(memory, Memory::Plain | Memory::Sliding) {
        return length;
    }
    let mut runs = rows[..length].chunk_by(|a, b| a.sequences == b.sequences);
    let Some(first) = runs.next() else { return 0 };
    let alike = runs
        .zip(first[0].sequences[0] + 1..)
        .take_while(|(run, sequence)| run.len() == first.len() && run[0].sequences == [*sequence]);
    first.len() * (1 + alike.count())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(sequences: &[usize], keep: Keep) -> Vec<Row> {
        sequences.iter().map(|&sequence| Row::new(0, sequence, keep)).collect()
    }

    #[test]
    fn a_pass_is_bounded_by_rows_and_by_kept_rows() {
        assert_eq!(first_pass(&rows(&[0, 1, 1, 3, 0], Keep::Cache), Memory::Plain, 4, (1, Keep::State)), 4);
        assert_eq!(first_pass(&rows(&[0, 1, 1, 3, 0], Keep::State), Memory::Plain, 4, (2, Keep::State)), 2);
        assert_eq!(first_pass(&rows(&[0, 1, 1, 3, 0], Keep::State), Memory::Plain, 4, (2, Keep::Logits)), 4);
    }

    #[test]
    fn a_bidirectional_model_takes_only_whole_sequences() {
        let rows = rows(&[3, 3, 0, 0, 0, 1], Keep::State);
        let passes = [2, 4, 5, 9].map(|most| first_pass(&rows, Memory::Bidirectional, most, (most, Keep::State)));
        assert_eq!(passes, [2, 2, 5, 6]);
    }

    #[test]
    fn stateful_memory_takes_only_rectangles_of_consecutive_sequences() {
        let pass = |sequences| first_pass(&rows(sequences, Keep::Cache), Memory::Stateful, 8, (8, Keep::State));
        assert_eq!(pass(&[2, 2, 3, 3, 4]), 4);
        assert_eq!(pass(&[0, 1, 3]), 2);
        assert_eq!(pass(&[1, 0]), 1);
    }
}
