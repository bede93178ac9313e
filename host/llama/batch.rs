//! The rows of a decode, and how they are cut into passes.

use super::{Memory, Token};

/// How far through the graph a token's row must survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keep {
    /// Far enough to fill the cache. Most models drop it after the last attention.
    Cache,
    /// Through the last block and the final norm.
    State,
    /// To the end, with its logits.
    Logits,
}

/// One token of a decode.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// The token.
    pub token: Token,
    /// The sequences that it continues. If several, they must hold the same tokens.
    pub sequences: Vec<usize>,
    /// How far it must survive.
    pub keep: Keep,
}

/// The length of the first pass of `rows`.
///
/// A pass is a batch that llama.cpp computes as one micro-batch in the order given, so that
/// row N of a tensor is token N. A K/V cache does that for any batch that fits. Other kinds of
/// memory regroup tokens, unless the batch is equally long runs of consecutive sequences.
pub(super) fn first_pass(rows: &[Row], memory: Memory, max_rows: usize, max_kept: usize) -> usize {
    let mut kept = 0;
    let fits = |row: &&Row| {
        kept += usize::from(row.keep > Keep::Cache);
        kept <= max_kept
    };
    let length = rows.iter().take(max_rows).take_while(fits).count();
    if matches!(memory, Memory::Plain | Memory::Sliding) {
        return length;
    }
    let mut runs = rows[..length].chunk_by(|a, b| a.sequences == b.sequences);
    let Some(first) = runs.next() else { return 0 };
    let alike = runs.zip(first[0].sequences[0] + 1..).take_while(|(run, sequence)| {
        memory == Memory::Stateful && run.len() == first.len() && run[0].sequences == [*sequence]
    });
    first.len() * (1 + alike.count())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(sequences: &[usize], keep: Keep) -> Vec<Row> {
        sequences.iter().map(|&sequence| Row { token: 0, sequences: vec![sequence], keep }).collect()
    }

    #[test]
    fn a_pass_is_bounded_by_rows_and_by_kept_rows() {
        assert_eq!(first_pass(&rows(&[0, 1, 1, 3, 0], Keep::Cache), Memory::Plain, 4, 1), 4);
        assert_eq!(first_pass(&rows(&[0, 1, 1, 3, 0], Keep::State), Memory::Plain, 4, 2), 2);
    }

    #[test]
    fn stateful_memory_takes_only_rectangles_of_consecutive_sequences() {
        let pass = |sequences| first_pass(&rows(sequences, Keep::Cache), Memory::Stateful, 8, 8);
        assert_eq!(pass(&[2, 2, 3, 3, 4]), 4);
        assert_eq!(pass(&[0, 1, 3]), 2);
        assert_eq!(pass(&[1, 0]), 1);
    }
}
