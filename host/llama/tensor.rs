//! Checked views of a graph's tensors.

use std::ffi::CStr;
use std::ops::Range;

use super::context::Devices;
use super::transfer::{Later, Transfers};
use super::{Error, backend, shim, sys};

pub(super) const FLOAT: usize = size_of::<f32>();
/// Rows within this many bytes of each other come from a GPU in one copy, since a copy's latency costs about as much.
const GAP: usize = 256 << 10;

/// A ggml operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Op(pub(super) sys::ggml_op);

#[allow(missing_docs)] // Named as in ggml.
impl Op {
    pub const NONE: Self = Self(sys::GGML_OP_NONE);
    pub const ADD: Self = Self(sys::GGML_OP_ADD);
    pub const MUL: Self = Self(sys::GGML_OP_MUL);
    pub const NORM: Self = Self(sys::GGML_OP_NORM);
    pub const RMS_NORM: Self = Self(sys::GGML_OP_RMS_NORM);
    pub const GET_ROWS: Self = Self(sys::GGML_OP_GET_ROWS);
    pub(crate) const MUL_MAT: Self = Self(sys::GGML_OP_MUL_MAT);
    pub(crate) const SCALE: Self = Self(sys::GGML_OP_SCALE);
    pub(crate) const SET_ROWS: Self = Self(sys::GGML_OP_SET_ROWS);
    pub(crate) const FLASH_ATTENTION: Self = Self(sys::GGML_OP_FLASH_ATTN_EXT);

    /// Whether it only copies its operand, or gives it another shape or type.
    pub(crate) fn only_moves(self) -> bool {
        let views = [sys::GGML_OP_VIEW, sys::GGML_OP_RESHAPE, sys::GGML_OP_PERMUTE, sys::GGML_OP_TRANSPOSE];
        views.contains(&self.0) || [sys::GGML_OP_CONT, sys::GGML_OP_CPY].contains(&self.0)
    }
}

/// A tensor's description. Its values may not exist yet.
#[derive(Clone, Copy)]
pub struct Node<'graph>(pub(super) &'graph sys::ggml_tensor);

impl<'graph> Node<'graph> {
    /// The name that the graph gave it, such as `l_out-3`. A copy on another device has its original's.
    pub fn name(self) -> &'graph str {
        self.original().unwrap_or_else(|| self.own_name())
    }

    /// If this is a copy of another device's tensor, the original's name. ggml names copies `DEVICE#NAME#NUMBER`.
    pub(super) fn original(self) -> Option<&'graph str> {
        let name = (self.op() == Op::NONE).then(|| self.own_name())?;
        Some(name.split_once('#')?.1.rsplit_once('#')?.0)
    }

    fn own_name(self) -> &'graph str {
        let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&self.0.name));
        name.ok().and_then(|name| name.to_str().ok()).unwrap_or_default()
    }

    /// Its extents, innermost first.
    pub fn shape(self) -> [usize; 4] {
        self.0.ne.map(|extent| extent.max(0) as usize)
    }

    /// The operation that computes it.
    pub fn op(self) -> Op {
        // SAFETY: the call only reads the node.
        Op(unsafe { shim::tl_node_op(self.0) })
    }

    /// The operand at `index`. Returns None if the operation has no such operand.
    pub fn source(self, index: usize) -> Option<Node<'graph>> {
        // SAFETY: a node's operands are null or live as long as its graph.
        self.0.src.get(index).and_then(|source| unsafe { source.as_ref() }).map(Node)
    }

    pub(super) fn type_name(self) -> String {
        // SAFETY: a tensor's type is one of ggml's, whose names are static C strings.
        unsafe { backend::text(sys::ggml_type_name(self.0.type_)) }
    }

    pub(super) fn is_f32(self) -> bool {
        self.0.type_ == sys::GGML_TYPE_F32
    }

    /// Whether it is in the CPU's own memory.
    pub(super) fn is_on_host(self) -> bool {
        // SAFETY: a buffer lives as long as its tensors.
        !self.buffer().is_null() && unsafe { sys::ggml_backend_buffer_is_host(self.buffer()) }
    }

    /// Whether it is a weight that the CPU keeps in an order of its own, from which no row can be read back.
    pub(super) fn is_repacked(self) -> bool {
        // SAFETY: a weight has a buffer, and every type of buffer that is not the host's has a device.
        !self.is_on_host()
            && unsafe {
                let device = sys::ggml_backend_buft_get_device(sys::ggml_backend_buffer_get_type(self.buffer()));
                sys::ggml_backend_dev_type(device) == sys::GGML_BACKEND_DEVICE_TYPE_CPU
            }
    }

    /// Null until it is allocated.
    fn buffer(self) -> sys::ggml_backend_buffer_t {
        // SAFETY: a view's source lives as long as the view.
        unsafe { self.0.view_src.as_ref() }.unwrap_or(self.0).buffer
    }

    pub(super) fn error(self, problem: String) -> Error {
        Error::Tensor { name: self.name().to_owned(), problem }
    }
}

/// A tensor that has just been computed. Its buffer is reused once the tap returns.
pub struct Tensor<'graph>(pub(super) Node<'graph>, pub(super) Option<&'graph Devices>);

impl<'graph> Tensor<'graph> {
    /// The tensor's name, shape and operation.
    pub fn node(&self) -> Node<'graph> {
        self.0
    }

    /// An operand that is an input of the graph, and so is never offered itself.
    pub fn input(&self, operand: usize) -> Option<Self> {
        self.0.source(operand).filter(|source| source.op() == Op::NONE).map(|source| Self(source, self.1))
    }

    /// Views it as rows of `f32`. The first `inner` axes make a row, and the rest count rows:
    /// 1 for `(width, tokens)`, and 2 for `(head size, heads, tokens)`.
    pub fn rows(&self, inner: usize) -> Result<Rows<'_>, Error> {
        self.typed_rows(inner, &[sys::GGML_TYPE_F32])
    }

    /// Like [`rows`](Self::rows), but it may also hold `i32`, whose bits are then read as those of `f32`.
    pub(crate) fn rows_of_bits(&self, inner: usize) -> Result<Rows<'_>, Error> {
        self.typed_rows(inner, &[sys::GGML_TYPE_F32, sys::GGML_TYPE_I32])
    }

    fn typed_rows(&self, inner: usize, types: &[sys::ggml_type]) -> Result<Rows<'_>, Error> {
        let node = self.0;
        let (shape, strides) = (node.shape(), node.0.nb);
        if !types.contains(&node.0.type_) {
            return Err(node.error(format!("holds {}, and only f32 can be read", node.type_name())));
        }
        if inner >= shape.len() || shape[..inner].contains(&0) {
            return Err(node.error(format!("of shape {shape:?} has no rows of {inner} axes")));
        }
        if (inner > 0 && shape[0] > 1 && strides[0] != FLOAT) || strides.iter().any(|stride| stride % FLOAT != 0) {
            return Err(node.error(format!("has strides {strides:?}, so a row's values are not adjacent")));
        }
        let rows = Rows { node, inner, transfers: self.1.map(|devices| &devices.transfers) };
        if rows.count() > 0 && !self.is_backed() {
            return Err(node.error("does not lie within an allocated buffer".to_owned()));
        }
        Ok(rows)
    }

    fn is_backed(&self) -> bool {
        let (tensor, buffer) = (self.0.0, self.0.buffer());
        // SAFETY: the buffer is checked for null.
        unsafe {
            if buffer.is_null() || tensor.data.is_null() {
                return false;
            }
            let base = sys::ggml_backend_buffer_get_base(buffer).addr();
            let end = tensor.data.addr().saturating_add(sys::ggml_nbytes(tensor));
            base <= tensor.data.addr() && end <= base.saturating_add(sys::ggml_backend_buffer_get_size(buffer))
        }
    }
}

/// A computed tensor as rows, checked for type, strides and backing.
pub struct Rows<'graph> {
    node: Node<'graph>,
    inner: usize,
    transfers: Option<&'graph Transfers>,
}

impl Rows<'_> {
    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.node.shape()[..self.inner].iter().product()
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.node.shape()[self.inner..].iter().product()
    }

    /// Appends the given rows to `out`. Nearby rows come from a GPU in one copy. Fails if a row is out of bounds.
    pub fn read(&self, rows: impl IntoIterator<Item = usize>, out: &mut Vec<f32>) -> Result<(), Error> {
        self.read_now(&self.ranges(rows)?, out)
    }

    /// Like [`read`](Self::read), unless the GPU can go on computing while the rows are copied. Then `out`
    /// stays as it is, and the result has the rows by the time that [`Tap::end`](super::Tap::end) is called.
    pub(crate) fn read_or_queue(
        &self,
        rows: impl IntoIterator<Item = usize>,
        out: &mut Vec<f32>,
    ) -> Result<Option<Later>, Error> {
        let ranges = self.ranges(rows)?;
        // SAFETY: the ranges lie between elements of the tensor, which `Tensor::rows` found to lie in its buffer.
        let queued = self.transfers.map(|it| unsafe { it.queue(self.node, series(&ranges, GAP)) }).transpose()?;
        match queued.flatten() {
            Some(later) => Ok(Some(later)),
            None => self.read_now(&ranges, out).map(|()| None),
        }
    }

    fn read_now(&self, ranges: &[Range<usize>], out: &mut Vec<f32>) -> Result<(), Error> {
        self.transfers.map_or(Ok(()), Transfers::wait)?;
        gather(ranges, if self.node.is_on_host() { 0 } else { GAP }, out, |bytes, out| self.fetch(bytes, out));
        Ok(())
    }

    /// The byte ranges that hold these rows, in order.
    fn ranges(&self, rows: impl IntoIterator<Item = usize>) -> Result<Vec<Range<usize>>, Error> {
        let (width, count) = (self.width(), self.count());
        let line = if self.inner == 0 { 1 } else { self.node.shape()[0] };
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for row in rows {
            if row >= count {
                return Err(self.node.error(format!("has {count} rows, so row {row} is out of bounds")));
            }
            for element in (row * width..(row + 1) * width).step_by(line) {
                let offset = self.offset(element);
                match ranges.last_mut() {
                    Some(last) if last.end == offset => last.end += line * FLOAT,
                    _ => ranges.push(offset..offset + line * FLOAT),
                }
            }
        }
        Ok(ranges)
    }

    /// Overwrites adjacent rows from `first` on, before anything else is computed from them.
    ///
    /// Only a tensor that the graph computes can be written, and never weights or cache.
    pub fn write(&self, first: usize, values: &[f32]) -> Result<(), Error> {
        let (tensor, width) = (self.node.0, self.width());
        if !values.len().is_multiple_of(width) || first.saturating_add(values.len() / width) > self.count() {
            return Err(self.node.error(format!("has no room for {} values from row {first}", values.len())));
        }
        if values.is_empty() {
            return Ok(());
        }
        self.transfers.map_or(Ok(()), Transfers::wait)?;
        // SAFETY: `Tensor::rows` found that the tensor has a buffer.
        if unsafe { sys::ggml_backend_buffer_get_usage(self.node.buffer()) } != sys::GGML_BACKEND_BUFFER_USAGE_COMPUTE {
            return Err(self.node.error("is no result of the graph, so it cannot be written".into()));
        }
        let mut left = values;
        for bytes in self.ranges(first..first + values.len() / width)? {
            let (part, rest) = left.split_at(bytes.len() / FLOAT);
            left = rest;
            // SAFETY: the range lies between elements of the tensor, which lies in its buffer, and the backend is idle.
            unsafe {
                let tensor = std::ptr::from_ref(tensor).cast_mut();
                sys::ggml_backend_tensor_set(tensor, part.as_ptr().cast(), bytes.start, bytes.len());
            }
        }
        Ok(())
    }

    /// The byte offset of an element, counted in C order.
    fn offset(&self, mut element: usize) -> usize {
        let mut offset = 0;
        for (extent, stride) in self.node.shape().into_iter().zip(self.node.0.nb) {
            offset += element % extent * stride;
            element /= extent;
        }
        offset
    }

    fn fetch(&self, bytes: Range<usize>, out: &mut Vec<f32>) {
        let start = out.len();
        out.resize(start + bytes.len() / FLOAT, 0.0);
        // SAFETY: the range lies between elements of the tensor, which `Tensor::rows` found to lie in
        // its buffer. `out` has just grown by that many bytes.
        unsafe {
            sys::ggml_backend_tensor_get(self.node.0, out[start..].as_mut_ptr().cast(), bytes.start, bytes.len());
        }
    }
}

/// Groups byte ranges into ascending series with gaps of at most `gap`. One copy can fetch a series.
fn series(ranges: &[Range<usize>], gap: usize) -> impl Iterator<Item = &[Range<usize>]> + Clone {
    ranges.chunk_by(move |a, b| a.start <= b.start && a.end <= b.end && b.start <= a.end + gap)
}

/// Appends the values in `ranges` to `out`, with one `fetch` for each series.
fn gather(ranges: &[Range<usize>], gap: usize, out: &mut Vec<f32>, mut fetch: impl FnMut(Range<usize>, &mut Vec<f32>)) {
    let mut span = Vec::new();
    for series in series(ranges, gap) {
        let [first, .., last] = series else {
            fetch(series[0].clone(), out);
            continue;
        };
        span.clear();
        fetch(first.start..last.end, &mut span);
        for range in series {
            out.extend(&span[(range.start - first.start) / FLOAT..][..range.len() / FLOAT]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_rows_come_in_one_copy_whether_or_not_they_repeat() {
        let ranges = [1..2, 4..6, 4..6, 9..10, 30..31, 0..1].map(|it| it.start * FLOAT..it.end * FLOAT);
        for (gap, expected) in [(0, 5), (3 * FLOAT, 3), (GAP, 2)] {
            let (mut out, mut copies) = (Vec::new(), 0);
            gather(&ranges, gap, &mut out, |bytes, out| {
                copies += 1;
                out.extend(bytes.step_by(FLOAT).map(|offset| (offset / FLOAT) as f32));
            });
            assert_eq!((out, copies), (vec![1.0, 4.0, 5.0, 4.0, 5.0, 9.0, 30.0, 0.0], expected));
        }
    }
}
