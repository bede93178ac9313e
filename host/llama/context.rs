//! A llama.cpp context with our evaluation callback installed. It computes one pass, and leaves all checks to
//! `Session`.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::arithmetic::NodeSetup;
use super::batch::Batch;
use super::multiplier::Multiplier;
use super::tap::{ActiveTap, TapCell, trampoline};
use super::transfer::Transfers;
use super::{Arithmetic, Error, Keep, Memory, Model, Row, backend, shim, sys};

/// Sizes that llama.cpp accepts; see `SessionOptions::resolve`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sizes {
    pub cache: usize,
    pub arithmetic: Arithmetic,
    /// Whether layers with a sliding window get only that window for each sequence.
    pub slides: bool,
    pub ubatch: usize,
    /// The most rows of a pass that can have logits.
    pub kept: usize,
    pub sequences: usize,
    pub threads: usize,
    pub threads_batch: usize,
    /// How many tokens a recurrent state must be able to roll back, for rejected drafts.
    pub rollback: usize,
}

/// The user data of the evaluation callback.
struct Callback {
    setup: Rc<NodeSetup>,
    tap_cell: TapCell,
}

/// The work that we give a context's backends beside its passes.
pub(super) struct Devices {
    pub transfers: Transfers,
    pub multiplier: Multiplier,
}

impl Devices {
    pub fn context(&self) -> *mut sys::llama_context {
        self.multiplier.context.as_ptr()
    }
}

pub(super) struct Context {
    raw: NonNull<sys::llama_context>,
    pool: Rc<ThreadPool>,
    /// An `Rc` only because C holds its address, which a `Box`'s aliasing rules do not allow.
    callback: Rc<Callback>,
    pub devices: Rc<Devices>,
    /// The flag that C reads in order to abort a pass.
    abort: Option<Arc<AtomicBool>>,
    pub model: Model,
}

// SAFETY: a context and its pool may be used from any one thread at a time, and the `Rc`s are
// shared at most with a pass, or with a drafting context, which lives in the same session and so moves with it.
unsafe impl Send for Context {}

impl Context {
    pub fn new(model: &Model, sizes: Sizes) -> Result<Self, Error> {
        Self::create(model, sizes, None, |_| {})
    }

    /// Creates a context whose passes offer every node to the tap, and compute none.
    pub fn dry(model: &Model, sizes: Sizes) -> Result<Self, Error> {
        // Offloading a product with host weights to a GPU would read the chosen experts, which were never computed.
        Self::create(model, sizes, None, |params| {
            params.cb_eval = Some(on_dry_node);
            params.op_offload = false;
        })
    }

    /// Creates a context that drafts for this one, and shares its threads. The result must be dropped first.
    pub fn for_draft(&self, model: &Model, sizes: Sizes, is_mtp: bool) -> Result<Self, Error> {
        Self::create(model, sizes, Some(self), |params| {
            if is_mtp {
                (params.ctx_type, params.ctx_other) = (sys::LLAMA_CONTEXT_TYPE_MTP, self.as_raw());
            }
        })
    }

    fn create(
        model: &Model,
        sizes: Sizes,
        target: Option<&Self>,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Self, Error> {
        backend::enter();
        let setup = Rc::new(NodeSetup::new(model, sizes.arithmetic, sizes.ubatch)?);
        let callback = Rc::new(Callback { setup: setup.clone(), tap_cell: TapCell::empty() });
        // SAFETY: takes no arguments.
        let mut params = unsafe { sys::llama_context_default_params() };
        params.n_ctx = sizes.cache as u32;
        params.n_batch = sizes.ubatch.max(sizes.sequences) as u32;
        params.n_ubatch = sizes.ubatch as u32;
        params.n_outputs_max = sizes.kept.max(sizes.sequences) as u32;
        params.n_seq_max = sizes.sequences as u32;
        params.n_threads = sizes.threads as i32;
        params.n_threads_batch = sizes.threads_batch as i32;
        params.n_rs_seq = sizes.rollback as u32;

        params.kv_unified = true;
        params.swa_full = !sizes.slides;
        params.pooling_type = sys::LLAMA_POOLING_TYPE_NONE;
        params.cb_eval = Some(on_node);
        params.cb_eval_user_data = Rc::as_ptr(&callback).cast_mut().cast();
        sizes.arithmetic.configure(target.map_or(model, |target| &target.model), &mut params);
        adjust(&mut params);

        // SAFETY: the model and the callback's data are stored beside the context, and dropped after it.
        let raw = backend::quietly(|| unsafe { shim::tl_context_new(model.as_raw(), params) });
        let raw = NonNull::new(raw).ok_or_else(|| Error::Session(backend::take_error()))?;
        // SAFETY: the thread count is within ggml's limit, and the pool is freed after the context.
        let pool = unsafe {
            let mut params = sys::ggml_threadpool_params_default(params.n_threads.max(params.n_threads_batch));
            // Idle threads spin for about 2 ms, which spans the gaps within a job. ggml's default is 50 times that, and
            // slows down whatever needs the cores next.
            params.poll = 1;
            let pool =
                target.map_or_else(|| Rc::new(ThreadPool(sys::ggml_threadpool_new(&mut params))), |it| it.pool.clone());
            sys::llama_attach_threadpool(raw.as_ptr(), pool.0, pool.0);
            pool
        };
        // SAFETY: dropping the context releases it first.
        let multiplier = unsafe { Multiplier::new(raw, setup) };
        let devices = Rc::new(Devices { transfers: Transfers::default(), multiplier });
        let context = Self { raw, pool, callback, devices, abort: None, model: model.clone() };
        // SAFETY: the context is this model's.
        unsafe { model.adapters().apply(context.as_raw()) }.map(|()| context)
    }

    pub fn as_raw(&self) -> *mut sys::llama_context {
        self.raw.as_ptr()
    }

    /// While the flag is set, a pass fails after the CPU's next operation. A GPU finishes what it was given.
    pub fn abort_on(&mut self, flag: Arc<AtomicBool>) {
        unsafe extern "C" fn is_set(flag: *mut c_void) -> bool {
            // SAFETY: it is the flag below, which the context keeps.
            unsafe { &*flag.cast::<AtomicBool>() }.load(Ordering::Relaxed)
        }
        let flag = Arc::as_ptr(self.abort.insert(flag)).cast_mut().cast();
        // SAFETY: the context is live and idle, and is freed before the flag.
        unsafe { sys::llama_set_abort_callback(self.as_raw(), Some(is_set), flag) }
    }

    pub fn memory(&self) -> Memory {
        // SAFETY: getters on a live context and model.
        let (kind, causal, encoder) = unsafe {
            (
                shim::tl_context_memory(self.as_raw()),
                sys::llama_get_causal_attn(self.as_raw()),
                sys::llama_model_has_encoder(self.model.as_raw()),
            )
        };
        match kind {
            _ if !causal || encoder => Memory::Bidirectional,
            shim::TL_MEMORY_NONE => Memory::Bidirectional,
            shim::TL_MEMORY_PLAIN => Memory::Plain,
            shim::TL_MEMORY_SLIDING => Memory::Sliding,
            _ => Memory::Stateful,
        }
    }

    pub fn splits(&self) -> usize {
        // SAFETY: a getter on a live context.
        unsafe { shim::tl_context_splits(self.as_raw()) as usize }
    }

    pub fn buffers(&self) -> shim::tl_buffers {
        // SAFETY: a getter on a live context.
        unsafe { shim::tl_context_buffers(self.as_raw()) }
    }

    /// Computes one pass. Returns false if the cache has no room for it.
    ///
    /// With `narrow`, the output head takes only the rows that have [`Keep::Logits`], and their logits are
    /// appended there. Without it, every row that is kept has [`logits`](Self::logits).
    ///
    /// # Safety
    /// The batch is not empty and fits the context's `Sizes`. Its media is as wide as the model's
    /// input. Its positions are within the model's trained context if that has a table of them.
    /// With `narrow`, which has the batch's rows, the model is causal.
    pub unsafe fn pass(
        &mut self,
        batch: &mut Batch,
        narrow: Option<(&[Row], &mut Vec<f32>)>,
        mut tap: Option<&mut ActiveTap<'_>>,
    ) -> Result<bool, Error> {
        backend::enter();
        let (raw, vocab) = (self.as_raw(), self.model.vocab_size());
        // SAFETY: llama.cpp only reads the arrays, which outlive the call, and there is room for a row of logits for
        // each pick. The caller has ruled out the conditions on which llama.cpp aborts.
        let decode = || unsafe {
            let was_causal = sys::llama_get_causal_attn(raw);
            sys::llama_set_causal_attn(raw, was_causal && batch.is_causal);
            let status = match narrow {
                Some((rows, logits)) => {
                    let kept = rows.iter().filter(|row| row.keep > Keep::Cache).zip(0..);
                    let picks = Vec::from_iter(kept.filter(|(row, _)| row.keep == Keep::Logits).map(|(_, at)| at));
                    let start = logits.len();
                    logits.resize(start + picks.len() * vocab, 0.0);
                    let logits = logits[start..].as_mut_ptr();
                    shim::tl_decode_narrow(raw, batch.as_raw(), picks.as_ptr(), picks.len(), logits)
                }
                None => shim::tl_decode(raw, batch.as_raw()),
            };
            sys::llama_set_causal_attn(raw, was_causal);
            status
        };
        let status = match &mut tap {
            Some(active) => {
                active.devices = Some(self.devices.clone());
                self.callback.tap_cell.lend(active, decode)
            }
            None => decode(),
        };
        let arrived = self.devices.transfers.finish();
        match (status, tap.and_then(|active| active.failure.take())) {
            (_, Some(error)) => Err(error),
            (0, None) => arrived.and_then(|()| backend::check_log().map_err(Error::Decode)).map(|()| true),
            (1, None) => Ok(false),
            _ => Err(Error::Decode(backend::take_error())),
        }
    }

    /// Frees the cells that lie behind each sequence's sliding window.
    pub fn slide(&mut self) {
        // SAFETY: the context is live, and the shim checks its kind of memory.
        unsafe { shim::tl_context_slide(self.as_raw()) }
    }

    /// Removes a sequence's tokens from a position on. Returns whether the memory could.
    pub fn remove(&mut self, sequence: usize, from: i32) -> bool {
        let raw = self.as_raw();
        // SAFETY: the memory is the context's own, and the id is in range.
        self.with_memory(|memory| unsafe {
            sequence < sys::llama_n_seq_max(raw) as usize && sys::llama_memory_seq_rm(memory, sequence as i32, from, -1)
        })
    }

    /// Empties every sequence. With `zero`, it also overwrites the cache's data with zeros.
    pub fn clear(&mut self, zero: bool) {
        // SAFETY: the memory is the context's own.
        self.with_memory(|memory| unsafe { sys::llama_memory_clear(memory, zero) });
    }

    /// How many tokens a recurrent state can roll back.
    pub fn rollback(&self) -> usize {
        // SAFETY: a getter on a live context.
        unsafe { sys::llama_n_rs_seq(self.as_raw()) as usize }
    }

    /// The logits of a row of the last pass, if it was kept.
    pub fn logits(&mut self, row: usize) -> Option<&[f32]> {
        // SAFETY: a bad index gives null. Otherwise there is one value per token id, unchanged
        // until the next pass, which the borrow of `self` rules out.
        unsafe {
            let logits = sys::llama_get_logits_ith(self.as_raw(), row as i32);
            (!logits.is_null()).then(|| std::slice::from_raw_parts(logits, self.model.vocab_size()))
        }
    }

    /// Calls a `llama_memory_*` function, all of which accept a model that has no memory.
    pub fn with_memory<T>(&mut self, call: impl FnOnce(sys::llama_memory_t) -> T) -> T {
        // SAFETY: a getter on a live context.
        call(unsafe { sys::llama_get_memory(self.as_raw()) })
    }
}

/// # Safety
/// As for [`trampoline`], in a context of ours, whose [`Callback`] it is given.
unsafe extern "C" fn on_node(node: *mut sys::ggml_tensor, ask: bool, callback: *mut c_void) -> bool {
    // SAFETY: the caller's contract. While ggml asks about a node, it has yet to compute it, and the inputs are set.
    unsafe {
        let Callback { setup, tap_cell } = &*callback.cast();
        if ask {
            setup.prepare(node);
        }
        trampoline(node, ask, tap_cell.user_data())
    }
}

/// # Safety
/// As for [`on_node`].
unsafe extern "C" fn on_dry_node(node: *mut sys::ggml_tensor, ask: bool, callback: *mut c_void) -> bool {
    // SAFETY: the caller's contract. Every backend passes over a node that lacks the flag.
    unsafe {
        (*node).flags &= !(sys::GGML_TENSOR_FLAG_COMPUTE as i32);
        on_node(node, ask, callback)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.devices.multiplier.release();
        // SAFETY: we own the context, and free it before the pool that it refers to.
        unsafe { sys::llama_free(self.as_raw()) }
    }
}

/// Without a pool, ggml starts its threads anew after every tensor that a tap reads.
struct ThreadPool(*mut sys::ggml_threadpool);

impl Drop for ThreadPool {
    fn drop(&mut self) {
        // SAFETY: every context that it was attached to held it, and is gone.
        unsafe { sys::ggml_threadpool_free(self.0) }
    }
}
