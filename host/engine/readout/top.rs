//! The largest values of a row, with their ids.

use std::sync::Arc;

/// The `count` largest values with their indices, largest first. Of equal values, the first wins. A NaN counts as the largest.
pub(super) fn largest(values: &[f32], count: usize) -> Vec<(f32, usize)> {
    if count == 0 {
        return Vec::new();
    }
    let rank = |value: f32| if value.is_nan() { f32::NAN } else { value + 0.0 };
    let order = |a: &(f32, usize), b: &(f32, usize)| rank(b.0).total_cmp(&rank(a.0)).then(a.1.cmp(&b.1));
    let (room, mut least) = (2 * count + 32, f32::NAN);
    let mut best = Vec::with_capacity(room);
    for (start, run) in (0..).step_by(16).zip(values.chunks(16)) {
        // Most runs have nothing above the least that is kept, which one vector comparison shows.
        if run.iter().fold(true, |is_below, &value| is_below & (value <= least)) {
            continue;
        }
        best.extend(run.iter().copied().zip(start..));
        if best.len() >= room {
            least = best.select_nth_unstable_by(count - 1, order).1.0;
            best.truncate(count);
        }
    }
    best.sort_unstable_by(order);
    best.truncate(count);
    best
}

pub(super) fn write(largest: &[(f32, usize)], values: &mut [f32], ids: &mut [f32]) {
    for ((value, id), &(largest, index)) in values.iter_mut().zip(ids).zip(largest) {
        (*value, *id) = (largest, index as f32);
    }
}

/// A frame of the `count` largest values of each row, followed by their ids.
pub(in crate::engine) fn keep_largest(rows: &[f32], width: usize, count: usize) -> Arc<[f32]> {
    let mut frame = vec![0.0; 2 * rows.len() / width * count];
    let (values, ids) = frame.split_at_mut(rows.len() / width * count);
    for ((row, values), ids) in rows.chunks(width).zip(values.chunks_mut(count)).zip(ids.chunks_mut(count)) {
        write(&largest(row, count), values, ids);
    }
    frame.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn the_largest_are_those_of_a_stable_sort(values in prop::collection::vec(-9..9i8, 1..400), count in 1..40usize) {
            let values = Vec::from_iter(values.into_iter().map(f32::from));
            let mut sorted = Vec::from_iter(values.iter().copied().zip(0..));
            sorted.sort_by(|a, b| b.0.total_cmp(&a.0));
            sorted.truncate(count);
            prop_assert_eq!(super::largest(&values, count), sorted);
        }
    }
}
