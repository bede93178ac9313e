//! Computes matrix products on a context's backends and threads, between its passes or in the middle of one.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::arithmetic::NodeSetup;
use super::{Error, Matrix, Node, backend, shim, sys};

pub(super) struct Multiplier {
    pub context: NonNull<sys::llama_context>,
    setup: Rc<NodeSetup>,
    /// Null until the first product.
    scheduler: Cell<sys::ggml_backend_sched_t>,
}

impl Multiplier {
    /// # Safety
    /// [`release`](Self::release) is called before the context is freed, and nothing after that.
    pub unsafe fn new(context: NonNull<sys::llama_context>, setup: Rc<NodeSetup>) -> Self {
        Self { context, setup, scheduler: Cell::new(ptr::null_mut()) }
    }

    /// The product of each of some rows, which lie end to end.
    pub fn multiply(&self, matrix: &Matrix, rows: &[f32], products: &mut Vec<f32>) -> Result<(), Error> {
        // SAFETY: the tensor lives as long as the matrix.
        self.run(Node(unsafe { &*matrix.tensor }), &matrix.adapters, rows, 1, products)
    }

    /// Multiplies each head's queries, which lie head after head, with the keys of that head's group.
    pub fn score(&self, keys: Node, queries: &[f32], heads: usize, products: &mut Vec<f32>) -> Result<(), Error> {
        self.run(keys, &[], queries, heads, products)
    }

    fn run(
        &self,
        weights: Node,
        adapters: &[shim::tl_low_rank],
        rows: &[f32],
        heads: usize,
        products: &mut Vec<f32>,
    ) -> Result<(), Error> {
        let [width, height, groups, streams] = weights.shape();
        let count = rows.len().checked_div(width * heads).unwrap_or(0);
        let is_by_row = weights.0.nb[0] <= weights.0.nb[1];
        if count == 0
            || count * width * heads != rows.len()
            || !heads.is_multiple_of(groups)
            || streams != 1
            || !is_by_row
        {
            return Err(weights.error(format!("cannot be multiplied with {} values", rows.len())));
        }
        backend::enter();
        if self.scheduler.get().is_null() {
            // SAFETY: the context is live.
            self.scheduler.set(unsafe { shim::tl_scheduler_new(self.context.as_ptr()) });
        }
        products.resize(count * heads * height, 0.0);
        // SAFETY: the shapes were checked above, and the buffers are as long as they say. The backends are idle, since a
        // context computes only within its own calls and waits while it shows a tensor.
        let is_done = !self.scheduler.get().is_null()
            && unsafe {
                shim::tl_multiply(
                    self.scheduler.get(),
                    Some(on_node),
                    Rc::as_ptr(&self.setup).cast_mut().cast(),
                    weights.0,
                    adapters.as_ptr(),
                    adapters.len(),
                    rows.as_ptr(),
                    count as i64,
                    heads as i64,
                    products.as_mut_ptr(),
                )
            };
        if is_done { backend::check_log().map_err(Error::Decode) } else { Err(Error::Decode(backend::take_error())) }
    }

    /// Frees its buffers.
    pub fn release(&self) {
        // SAFETY: we own the scheduler, and null is allowed.
        unsafe { sys::ggml_backend_sched_free(self.scheduler.replace(ptr::null_mut())) }
    }
}

/// Gives a product the session's precision and kernels.
///
/// # Safety
/// `setup` is a live [`NodeSetup`], and ggml is asking about `node`.
unsafe extern "C" fn on_node(node: *mut sys::ggml_tensor, _ask: bool, setup: *mut c_void) -> bool {
    // SAFETY: the caller's contract. No node is wanted, so ggml only ever asks.
    unsafe { (*setup.cast::<NodeSetup>()).prepare(node) };
    false
}
