//! A raw context with the trampoline installed. It computes one pass, and checks nothing.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::tap::{Active, Slot, trampoline};
use super::{CacheType, Error, Keep, Model, Row, backend, shim, sys};

/// How a model remembers earlier tokens, which decides what can share a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    /// A K/V cache. Sequences can be packed into one pass and can share a prefix.
    Plain,
    /// A K/V cache with a sliding window. Sequences can be packed, but old cells get reused,
    /// so a prefix cannot be shared.
    Sliding,
    /// Recurrent, hybrid or any other state. Only equally long runs share a pass.
    Stateful,
    /// Every token sees every other, as in BERT. A sequence is decoded whole, once.
    Bidirectional,
}

/// Sizes that llama.cpp accepts; see `SessionOptions::resolve`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sizes {
    pub cache: usize,
    pub cache_type: CacheType,
    pub ubatch: usize,
    pub kept: usize,
    pub sequences: usize,
    pub threads: usize,
    pub threads_batch: usize,
}

pub(super) struct Context {
    raw: NonNull<sys::llama_context>,
    /// Without a pool, ggml starts its threads anew after every tensor that a tap reads.
    pool: *mut sys::ggml_threadpool,
    /// An `Rc` only because its address is in C's hands, which a `Box` does not allow.
    slot: Rc<Slot>,
    pub model: Model,
}

// SAFETY: a context and its pool may be used from any one thread at a time, and the `Rc` is
// never cloned, so it moves with its only owner.
unsafe impl Send for Context {}

impl Context {
    pub fn new(model: &Model, sizes: Sizes) -> Result<Self, Error> {
        backend::enter();
        let slot = Rc::new(Slot::empty());
        // SAFETY: takes no arguments.
        let mut params = unsafe { sys::llama_context_default_params() };
        params.n_ctx = sizes.cache as u32;
        params.n_batch = sizes.ubatch.max(sizes.sequences) as u32;
        params.n_ubatch = sizes.ubatch as u32;
        params.n_outputs_max = sizes.kept.max(sizes.sequences) as u32;
        params.n_seq_max = sizes.sequences as u32;
        params.n_threads = sizes.threads as i32;
        params.n_threads_batch = sizes.threads_batch as i32;
        params.kv_unified = true;
        params.swa_full = true;
        params.pooling_type = sys::LLAMA_POOLING_TYPE_NONE;
        params.cb_eval = Some(on_node);
        params.cb_eval_user_data = slot.user_data();
        sizes.cache_type.configure(model, &mut params);

        // SAFETY: the model and the slot are stored beside the context, and dropped after it.
        let raw = unsafe { shim::tl_context_new(model.as_raw(), params) };
        let raw = NonNull::new(raw).ok_or_else(|| Error::Session(backend::failure()))?;
        // SAFETY: the thread count is within ggml's limit, and the pool is freed after the context.
        let pool = unsafe {
            let mut params = sys::ggml_threadpool_params_default(params.n_threads.max(params.n_threads_batch));
            let pool = sys::ggml_threadpool_new(&mut params);
            sys::llama_attach_threadpool(raw.as_ptr(), pool, pool);
            pool
        };
        Ok(Self { raw, pool, slot, model: model.clone() })
    }

    pub fn as_raw(&self) -> *mut sys::llama_context {
        self.raw.as_ptr()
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

    /// Makes every later pass give up after its first node, and return 2.
    pub fn abort_passes(&mut self) {
        extern "C" fn always(_: *mut c_void) -> bool {
            true
        }
        // SAFETY: the callback ignores its user data.
        unsafe { sys::llama_set_abort_callback(self.as_raw(), Some(always), ptr::null_mut()) }
    }

    /// Computes one pass and returns `llama_decode`'s status.
    ///
    /// # Safety
    /// The rows are not empty, fit the context's `Sizes`, and have one position each, all
    /// within the model's trained context if it has a table of positions.
    pub unsafe fn pass(&mut self, rows: &[Row], positions: &[i32], tap: Option<&mut Active<'_>>) -> i32 {
        let mut tokens: Vec<_> = rows.iter().map(|row| row.token).collect();
        let mut kept: Vec<_> = rows.iter().map(|row| i8::from(row.keep > Keep::Cache)).collect();
        let mut counts: Vec<_> = rows.iter().map(|row| row.sequences.len() as i32).collect();
        let mut ids: Vec<Vec<_>> = rows.iter().map(|row| row.sequences.iter().map(|&id| id as i32).collect()).collect();
        let mut id_lists: Vec<_> = ids.iter_mut().map(Vec::as_mut_ptr).chain([ptr::null_mut()]).collect();
        let batch = sys::llama_batch {
            n_tokens: rows.len() as i32,
            token: tokens.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: positions.as_ptr().cast_mut(),
            n_seq_id: counts.as_mut_ptr(),
            seq_id: id_lists.as_mut_ptr(),
            logits: kept.as_mut_ptr(),
        };
        backend::enter();
        // SAFETY: llama.cpp only reads the arrays, which outlive the call. The caller has ruled
        // out the conditions on which it aborts.
        let decode = || unsafe { shim::tl_decode(self.as_raw(), batch) };
        match tap {
            Some(active) => self.slot.lend(active, decode),
            None => decode(),
        }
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
/// As for [`trampoline`], in a context of ours.
unsafe extern "C" fn on_node(node: *mut sys::ggml_tensor, ask: bool, slot: *mut c_void) -> bool {
    // SAFETY: the caller's contract. While ggml asks about a node, it computes nothing.
    unsafe {
        if ask {
            super::attention::bypass_casts(node);
        }
        trampoline(node, ask, slot)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the context goes first because it refers to the pool.
        unsafe {
            sys::llama_free(self.as_raw());
            sys::ggml_threadpool_free(self.pool);
        }
    }
}
