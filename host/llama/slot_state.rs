//! What a session tracks for each of its sequences. A row's index is its position, except after M-RoPE media.

use std::ops::Range;

use super::Row;

#[derive(Clone, Default)]
pub(super) struct SlotState {
    /// The number of rows in the cache.
    pub length: usize,
    /// Whether a pass exited early, which leaves the later layers' cache invalid.
    pub stale: bool,
    /// The index of the first drafted token, while a draft is being checked.
    pub draft_start: Option<usize>,
    /// The rows of each piece of media, and by how much positions lag behind indices after it.
    media: Vec<(Range<usize>, i32)>,
}

impl SlotState {
    /// The position of the row at `index`, unless that is inside a piece of media.
    pub fn position(&self, index: usize) -> Option<i32> {
        match self.media.iter().rfind(|(rows, _)| rows.start < index) {
            Some((rows, lag)) => (index >= rows.end).then(|| index as i32 - lag),
            None => Some(index as i32),
        }
    }

    /// Appends a row, and returns its coordinates. Returns None if it interrupts a piece of media.
    pub fn push(&mut self, row: &Row) -> Option<[i32; 4]> {
        let start = self.length.checked_sub(row.media.as_ref().map_or(0, |media| media.index))?;
        let position = self.position(start)?;
        self.length += 1;
        let Some(media) = &row.media else { return Some([position; 4]) };
        if media.index == 0 {
            let end = start + media.encoded.count();
            self.media.push((start..end, end as i32 - position - media.encoded.advance as i32));
        }
        Some(media.coords(position))
    }

    /// The state that the sequence has when it is cut to `length` rows.
    pub fn prefix(&self, length: usize) -> Self {
        let media = self.media.iter().filter(|(rows, _)| rows.start < length).cloned().collect();
        Self { length, stale: self.stale && length > 0, draft_start: None, media }
    }
}
