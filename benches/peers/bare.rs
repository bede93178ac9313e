//! Loops over llama.cpp's C API with its defaults and a thread pool, as its own programs have.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::time::Instant;

use tapline::llama::sys;

use super::{Captured, Generated, Reading, Writing};

/// Unlike tapline's, it has the weights that llama.cpp repacks for its own kernels.
struct Model(*mut sys::llama_model);

/// Loads a model afresh, so that the pages of its file are mapped anew, as they are for a run of tapline's.
fn load(path: &Path) -> Model {
    unsafe extern "C" fn ignore(_: sys::ggml_log_level, _: *const c_char, _: *mut c_void) {}
    let path = CString::new(path.to_str().unwrap()).unwrap();
    // SAFETY: the path outlives the call.
    let raw = unsafe {
        sys::llama_log_set(Some(ignore), std::ptr::null_mut());
        sys::llama_backend_init();
        let params = sys::llama_model_params { n_gpu_layers: 0, ..sys::llama_model_default_params() };
        sys::llama_model_load_from_file(path.as_ptr(), params)
    };
    assert!(!raw.is_null());
    Model(raw)
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its contexts are gone.
        unsafe { sys::llama_model_free(self.0) };
    }
}

struct Context(*mut sys::llama_context, *mut sys::ggml_threadpool);

impl Context {
    /// # Safety
    /// The model, and whatever `adjust` points the parameters at, outlive the context.
    unsafe fn new(model: &Model, threads: usize, adjust: impl FnOnce(&mut sys::llama_context_params)) -> Self {
        // SAFETY: the caller's contract.
        unsafe {
            let mut params = sys::llama_context_default_params();
            (params.n_threads, params.n_threads_batch) = (threads as i32, threads as i32);
            adjust(&mut params);
            let raw = sys::llama_init_from_model(model.0, params);
            assert!(!raw.is_null());
            let pool = sys::ggml_threadpool_new(&mut sys::ggml_threadpool_params_default(threads as i32));
            sys::llama_attach_threadpool(raw, pool, pool);
            Self(raw, pool)
        }
    }

    /// Decodes each sequence's tokens from its position on, with logits for the last of each.
    fn decode<'a>(&self, sequences: impl Iterator<Item = (usize, &'a [i32])> + Clone) {
        let count = sequences.clone().map(|(_, tokens)| tokens.len()).sum::<usize>();
        // SAFETY: the batch has room for `count` tokens of one sequence each.
        unsafe {
            let mut batch = sys::llama_batch_init(count as i32, 0, 1);
            for (sequence, (start, tokens)) in sequences.enumerate() {
                for (offset, &token) in tokens.iter().enumerate() {
                    let row = batch.n_tokens as usize;
                    (*batch.token.add(row), *batch.pos.add(row)) = (token, (start + offset) as i32);
                    (*batch.n_seq_id.add(row), **batch.seq_id.add(row)) = (1, sequence as i32);
                    *batch.logits.add(row) = i8::from(offset + 1 == tokens.len());
                    batch.n_tokens += 1;
                }
            }
            assert_eq!(sys::llama_decode(self.0, batch), 0);
            sys::llama_batch_free(batch);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the pool goes last.
        unsafe {
            sys::llama_free(self.0);
            sys::ggml_threadpool_free(self.1);
        }
    }
}

struct Wanted {
    name: CString,
    whole: bool,
    exits_early: bool,
    values: Vec<f32>,
}

unsafe extern "C" fn on_node(node: *mut sys::ggml_tensor, ask: bool, wanted: *mut c_void) -> bool {
    // SAFETY: ggml passes a live node, and our `Wanted`. A block's output is contiguous f32.
    unsafe {
        let wanted = &mut *wanted.cast::<Wanted>();
        if ask {
            return CStr::from_ptr((*node).name.as_ptr()) == wanted.name.as_c_str();
        }
        let (all, start) = (sys::ggml_nelements(node) as usize, wanted.values.len());
        let count = if wanted.whole { all } else { (*node).ne[0] as usize };
        wanted.values.resize(start + count, 0.0);
        sys::ggml_backend_tensor_get(node, wanted.values[start..].as_mut_ptr().cast(), (all - count) * 4, count * 4);
        !wanted.exits_early
    }
}

/// One prompt at a time, through the evaluation callback.
pub fn capture(path: &Path, threads: usize, work: &Reading) -> Captured {
    let (model, numbers) = (load(path), work.singles());
    let name = CString::new(format!("l_out-{}", work.layer)).unwrap();
    let (clock, mut wanted) =
        (Instant::now(), Wanted { name, whole: work.whole, exits_early: work.exits_early, values: Vec::new() });
    // SAFETY: the context is dropped before `wanted` is used again, and before the model.
    unsafe {
        let context = Context::new(&model, threads, |params| {
            params.n_ctx = work.prompts.iter().map(Vec::len).max().unwrap_or(1) as u32;
            (params.n_batch, params.n_ubatch) = (params.n_ctx, params.n_ubatch.min(params.n_ctx));
            params.cb_eval = Some(on_node);
            params.cb_eval_user_data = (&raw mut wanted).cast();
        });
        for &number in &numbers {
            sys::llama_memory_clear(sys::llama_get_memory(context.0), false);
            context.decode([(0, &work.prompts[number][..])].into_iter());
        }
    }
    Captured { seconds: clock.elapsed().as_secs_f64(), numbers, values: wanted.values }
}

/// All streams in one batch, with no callback.
pub fn generate(path: &Path, threads: usize, Writing { prompts, tokens, banned }: &Writing) -> Generated {
    let (model, mut texts) = (load(path), prompts.clone());
    let bias = Vec::from_iter(banned.iter().map(|&token| sys::llama_logit_bias { token, bias: f32::NEG_INFINITY }));
    let clock = Instant::now();
    // SAFETY: the context is dropped before the model, and only rows that have logits are sampled.
    unsafe {
        let context = Context::new(&model, threads, |params| {
            params.n_seq_max = prompts.len() as u32;
            params.n_ctx = (prompts.len() * (prompts.iter().map(Vec::len).max().unwrap_or(0) + tokens)) as u32;
        });
        let (sampler, size) = (sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params()), bias.len());
        let vocab = sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(model.0));
        let banning = sys::llama_sampler_init_logit_bias(vocab, size as i32, bias.as_ptr());
        sys::llama_sampler_chain_add(sampler, banning);
        sys::llama_sampler_chain_add(sampler, sys::llama_sampler_init_greedy());
        for step in 0..*tokens {
            let start = |text: &[i32]| if step == 0 { 0 } else { text.len() - 1 };
            context.decode(texts.iter().map(|text| (start(text), &text[start(text)..])));
            for (text, row) in texts.iter_mut().zip(-(prompts.len() as i32)..) {
                text.push(sys::llama_sampler_sample(sampler, context.0, row));
            }
        }
        sys::llama_sampler_free(sampler);
    }
    let answers = texts.iter().map(|text| text[text.len() - tokens..].to_vec()).collect();
    Generated { seconds: clock.elapsed().as_secs_f64(), answers }
}
