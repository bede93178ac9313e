//! How a checkpoint's tensor is cut and reordered into llama.cpp's layout, without reading it.

use std::ops::Range;

/// One step from a tensor towards a view of it. Axes count from the outermost.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Step {
    /// Makes several axes of one. Their extents multiply to its own.
    Split(usize, Vec<usize>),
    /// Puts the axes in this order.
    Permute(Vec<usize>),
    /// Keeps a part of an axis.
    Slice(usize, Range<usize>),
}

/// Some of a stored tensor's elements, in some order.
#[derive(Debug, Clone)]
pub(super) struct View {
    /// The index of its first element among those that are stored.
    pub first: usize,
    /// Each axis's extent, and its stride in elements.
    pub axes: Vec<(usize, usize)>,
}

impl View {
    /// All of a tensor that is stored row by row.
    pub fn contiguous(shape: &[usize]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().product();
        Self { first: 0, axes: (0..shape.len()).map(|axis| (shape[axis], stride(axis))).collect() }
    }

    pub fn after(mut self, steps: &[Step]) -> Self {
        for step in steps {
            match step {
                Step::Split(axis, extents) => {
                    let (whole, stride) = self.axes[*axis];
                    assert_eq!(extents.iter().product::<usize>(), whole, "a family splits an axis wrongly");
                    let parts = Self::contiguous(extents).axes.into_iter().map(|(extent, by)| (extent, by * stride));
                    self.axes.splice(*axis..=*axis, parts);
                }
                Step::Permute(order) => self.axes = order.iter().map(|&axis| self.axes[axis]).collect(),
                Step::Slice(axis, range) => {
                    self.first += range.start * self.axes[*axis].1;
                    self.axes[*axis].0 = range.len();
                }
            }
        }
        self
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|&(extent, _)| extent).collect()
    }

    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The number of stored elements from its first to its last.
    pub fn span(&self) -> usize {
        1 + self.axes.iter().map(|(extent, stride)| (extent - 1) * stride).sum::<usize>()
    }

    /// Cuts it into views that follow each other and have at most `most` elements. The innermost axis is never cut.
    pub fn chunks(self, most: usize) -> Vec<Self> {
        let outer = self.axes.iter().take(self.axes.len() - 1).position(|&(extent, _)| extent > 1);
        let Some(axis) = outer.filter(|_| self.count() > most) else { return vec![self] };
        let extent = self.axes[axis].0;
        let step = (most / (self.count() / extent)).max(1);
        let part = |start: usize| self.clone().after(&[Step::Slice(axis, start..extent.min(start + step))]);
        (0..extent).step_by(step).flat_map(|start| part(start).chunks(most)).collect()
    }

    /// Picks its elements from the `span` that begins at its first.
    pub fn gather(&self, span: Vec<f32>) -> Vec<f32> {
        if self.axes == Self::contiguous(&self.shape()).axes {
            return span;
        }
        let strides = Vec::from_iter(self.axes.iter().map(|&(_, stride)| stride));
        let layout = ndarray::ShapeBuilder::strides(self.shape(), strides);
        let view = ndarray::ArrayViewD::from_shape(layout, &span).expect("the span holds the view");
        view.as_standard_layout().into_owned().into_raw_vec_and_offset().0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_has_the_same_elements_in_chunks_of_any_size() {
        let steps = [Step::Split(0, vec![2, 3]), Step::Permute(vec![1, 0, 2]), Step::Slice(2, 1..3)];
        let view = View::contiguous(&[6, 4]).after(&steps);
        for most in 1..14 {
            let read = |it: View| it.gather((it.first..it.first + it.span()).map(|at| at as f32).collect());
            let chunks = Vec::from_iter(view.clone().chunks(most).into_iter().map(read));
            assert!(chunks.iter().all(|chunk| chunk.len() <= most.max(2)));
            assert_eq!(chunks.concat(), [1., 2., 13., 14., 5., 6., 17., 18., 9., 10., 21., 22.]);
        }
    }
}
