//! The leading principal components, by orthogonal iteration.

use ndarray::{Array1, Array2, ArrayView2, Axis};

use super::random_key;

/// The mean of the chosen rows, summed in `f64`. It is zero if none is chosen.
pub fn mean(rows: ArrayView2<f32>, chosen: impl IntoIterator<Item = usize>) -> Array1<f64> {
    let (mut sum, mut count) = (Array1::<f64>::zeros(rows.ncols()), 0.0f64);
    for row in chosen {
        sum.zip_mut_with(&rows.row(row), |sum, &value| *sum += f64::from(value));
        count += 1.0;
    }
    sum / count.max(1.0)
}

/// The first `count` principal components of the uncentred rows, as unit vectors. It stops when they move by less than
/// `tolerance`, or after `rounds`. A vector is zero if the rows have no such direction.
pub fn components(rows: ArrayView2<f32>, count: usize, rounds: usize, tolerance: f32) -> Array2<f32> {
    let largest = rows.fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
    let rows = &rows / largest;
    let mut basis = Array2::from_shape_fn((count, rows.ncols()), |(row, column)| {
        (random_key(row as u64, column as u64) >> 40) as f32 / 8e6 - 1.0
    });
    for _ in 0..rounds {
        let mut next = basis.dot(&rows.t()).dot(&rows);
        for index in 0..count {
            let (done, mut rest) = next.view_mut().split_at(Axis(0), index);
            let mut vector = rest.row_mut(0);
            // Orthogonalises twice, since a much larger earlier component leaves a rounding error as large as this one.
            for earlier in done.rows().into_iter().chain(done.rows()) {
                let overlap = vector.dot(&earlier);
                vector.scaled_add(-overlap, &earlier);
            }
            let norm = vector.dot(&vector).sqrt();
            vector.mapv_inplace(|value| if norm > 0.0 { value / norm } else { 0.0 });
        }
        let moved = (&next - &basis).pow2().sum().sqrt();
        basis = next;
        if moved < tolerance {
            break;
        }
    }
    basis
}
