//! Asynchronous copies from a GPU. Each is queued behind the node that it reads, so the GPU need not stop.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::ptr::NonNull;
use std::rc::Rc;

use super::tensor::FLOAT;
use super::{Error, Node, backend, shim, sys};

/// The pinned host memory that copies go to. When it is full we wait for the GPU, and start over.
pub(super) const STAGING_BYTES: usize = 16 << 20;

/// Rows whose copy from a GPU is queued, and may not have finished.
pub(crate) struct Later(Rc<OnceCell<Vec<f32>>>);

impl Later {
    /// Returns None until the copy has finished, and always if the GPU has failed.
    pub fn get(&self) -> Option<&[f32]> {
        self.0.get().map(Vec::as_slice)
    }
}

/// A context's queued copies.
#[derive(Default)]
pub(super) struct Transfers(RefCell<State>);

#[derive(Default)]
struct State {
    /// The backend that may still be computing, since ggml was told not to wait for it.
    busy: Option<NonNull<sys::ggml_backend>>,
    /// Whether the node that is being shown is that backend's.
    can_queue: bool,
    staging: Option<Staging>,
    used: usize,
    /// Each pending result, with the byte ranges of the staging buffer that make up its rows.
    queued: Vec<(Later, Vec<Range<usize>>)>,
}

impl Transfers {
    /// Has ggml show a wanted node without waiting for it, if its backend allows that.
    ///
    /// # Safety
    /// `context` is asking about `node` just now.
    pub unsafe fn skip_wait(&self, context: *const sys::llama_context, node: Node<'_>) -> Result<(), Error> {
        // SAFETY: the caller's contract. The shim does not change the node.
        let backend = NonNull::new(unsafe { shim::tl_skip_wait(context, std::ptr::from_ref(node.0).cast_mut()) });
        if backend.is_some() && backend != self.0.borrow().busy {
            self.wait()?;
        }
        let state = &mut *self.0.borrow_mut();
        (state.busy, state.can_queue) = (backend.or(state.busy), backend.is_some());
        Ok(())
    }

    /// Queues a copy for each series of byte ranges. Returns None if the node has to be read at once instead.
    ///
    /// # Safety
    /// Each series ascends, and lies within `node`, which is being shown to a tap.
    pub unsafe fn queue<'a>(
        &self,
        node: Node<'_>,
        series: impl Iterator<Item = &'a [Range<usize>]> + Clone,
    ) -> Result<Option<Later>, Error> {
        // An input of the graph is read with the node that uses it, and may be on the host.
        let busy = self.0.borrow().busy.filter(|_| self.0.borrow().can_queue && node.op() != super::Op::NONE);
        let span = |series: &[Range<usize>]| series[0].start..series[series.len() - 1].end;
        let bytes: usize = series.clone().map(|series| span(series).len()).sum();
        let Some(backend) = busy.filter(|_| bytes <= STAGING_BYTES) else { return Ok(None) };
        if self.0.borrow().used + bytes > STAGING_BYTES {
            self.wait()?;
        }
        let state = &mut *self.0.borrow_mut();
        state.staging = state.staging.take().or_else(|| Staging::new(backend));
        let Some(staging) = &state.staging else { return Ok(None) };

        let mut pieces = Vec::new();
        for series in series {
            let (span, at) = (span(series), state.used);
            // SAFETY: the caller's contract, and the staging buffer has room, which nothing touches before `wait`.
            unsafe {
                let to = staging.base().add(at).cast();
                sys::ggml_backend_tensor_get_async(backend.as_ptr(), node.0, to, span.start, span.len());
            }
            pieces.extend(series.iter().map(|it| at + it.start - span.start..at + it.end - span.start));
            state.used += span.len();
        }
        let rows = Rc::new(OnceCell::new());
        state.queued.push((Later(rows.clone()), pieces));
        state.busy = Some(backend);
        Ok(Some(Later(rows)))
    }

    /// Waits until the GPU is idle, and delivers the rows that were queued.
    pub fn wait(&self) -> Result<(), Error> {
        let state = &mut *self.0.borrow_mut();
        let Some(busy) = state.busy.take() else { return Ok(()) };
        // SAFETY: the backend is the context's, which outlives its passes.
        unsafe { sys::ggml_backend_synchronize(busy.as_ptr()) };
        let (queued, used) = (std::mem::take(&mut state.queued), std::mem::take(&mut state.used));
        backend::check_log().map_err(Error::Decode)?;
        let Some(staging) = &state.staging else { return Ok(()) };
        // SAFETY: the buffer is aligned for any type, and the GPU has written so many bytes and is done with them.
        let values = unsafe { std::slice::from_raw_parts(staging.base().cast::<f32>(), used / FLOAT) };
        for (later, pieces) in queued {
            let pieces =
                Vec::from_iter(pieces.into_iter().map(|bytes| &values[bytes.start / FLOAT..bytes.end / FLOAT]));
            later.0.get_or_init(|| pieces.concat());
        }
        Ok(())
    }

    /// Waits for all copies, and restores ggml's own waiting. Call it after every pass, even one that failed.
    pub fn finish(&self) -> Result<(), Error> {
        // SAFETY: takes no arguments.
        unsafe { shim::tl_restore_wait() };
        self.wait()
    }
}

struct Staging(NonNull<sys::ggml_backend_buffer>);

impl Staging {
    /// Returns None if the backend has no pinned memory.
    fn new(backend: NonNull<sys::ggml_backend>) -> Option<Self> {
        // SAFETY: the backend is live, and the buffer's type is checked for null.
        unsafe {
            let kind =
                NonNull::new(sys::ggml_backend_dev_host_buffer_type(sys::ggml_backend_get_device(backend.as_ptr())))?;
            NonNull::new(sys::ggml_backend_buft_alloc_buffer(kind.as_ptr(), STAGING_BYTES)).map(Self)
        }
    }

    fn base(&self) -> *mut u8 {
        // SAFETY: a getter on a live buffer.
        unsafe { sys::ggml_backend_buffer_get_base(self.0.as_ptr()) }.cast()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: we own the buffer, and every pass has waited for its copies.
        unsafe { sys::ggml_backend_buffer_free(self.0.as_ptr()) }
    }
}
