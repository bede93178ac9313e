//! Wraps llama.cpp's libmtmd. We pass it decoded pixels and samples, since its own decoders may start ffmpeg.

use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use crate::llama::arithmetic::NodeSetup;
use crate::llama::{Encoded, Gpu, Model, Part, ProjectorOptions, Signal, backend, default_threads, device, shim, sys};

pub struct RawProjector {
    context: NonNull<sys::mtmd_context>,
    /// Held while encoding, since the context has only one output buffer.
    encoding: Mutex<()>,
    /// Kept alive because the context refers to its vocabulary.
    model: Model,
}

// SAFETY: libmtmd documents splitting as thread-safe, the getters only read, and `encoding` guards the rest.
unsafe impl Send for RawProjector {}
// SAFETY: as above.
unsafe impl Sync for RawProjector {}

pub struct Chunks(NonNull<sys::mtmd_input_chunks>);

impl RawProjector {
    pub fn load(path: &Path, model: &Model, options: &ProjectorOptions) -> Result<Self, String> {
        let path = backend::c_path(path)?;
        backend::enter();
        // SAFETY: takes no arguments.
        let mut params = unsafe { sys::mtmd_context_params_default() };
        params.use_gpu = options.gpu.unwrap_or(model.gpu_layers() > 0);
        if params.use_gpu && Gpu::all().is_empty() {
            return Err(device::missing("a GPU").to_string());
        }
        params.device = model.devices().next().filter(|_| params.use_gpu).map_or(params.device, |device| device.0);
        params.n_threads = default_threads() as i32;
        params.print_timings = false;
        params.cb_eval = Some(on_node);
        // Builds the graph once, while a failed assert can still be caught.
        params.warmup = true;
        params.image_min_tokens = options.min_image_tokens.map_or(-1, i32::from);
        params.image_max_tokens = options.max_image_tokens.map_or(-1, i32::from);
        // SAFETY: the path outlives the call, and the model is stored beside the result.
        let context = unsafe { shim::tl_projector_new(path.as_ptr(), model.as_raw(), params) };
        let advice = |cause: String| format!("{cause}. Is it the `mmproj` file that was made for this model?");
        let context = NonNull::new(context).ok_or_else(backend::take_error).map_err(advice)?;
        Ok(Self { context, encoding: Mutex::new(()), model: model.clone() })
    }

    pub fn supports_vision(&self) -> bool {
        // SAFETY: a getter on a live context.
        unsafe { sys::mtmd_support_vision(self.context.as_ptr()) }
    }

    pub fn sample_rate(&self) -> Option<u32> {
        // SAFETY: a getter on a live context.
        u32::try_from(unsafe { sys::mtmd_get_audio_sample_rate(self.context.as_ptr()) }).ok().filter(|&rate| rate > 0)
    }

    /// An image's bytes must match its size.
    pub fn split(&self, signal: &Signal) -> Result<Chunks, String> {
        backend::enter();
        // SAFETY: each buffer is as long as stated. The bitmap copies it, and the chunks copy from the bitmap.
        unsafe {
            let chunks = Chunks(NonNull::new(sys::mtmd_input_chunks_init()).ok_or_else(backend::take_error)?);
            let bitmap = match signal {
                Signal::Image { width, height, rgb } => sys::mtmd_bitmap_init(*width, *height, rgb.as_ptr()),
                Signal::Audio { samples } => sys::mtmd_bitmap_init_from_audio(samples.len(), samples.as_ptr()),
            };
            let is_split = shim::tl_projector_split(self.context.as_ptr(), bitmap, chunks.0.as_ptr());
            sys::mtmd_bitmap_free(bitmap);
            if is_split { Ok(chunks) } else { Err(format!("the projector cannot take it: {}", backend::take_error())) }
        }
    }
}

impl Drop for RawProjector {
    fn drop(&mut self) {
        // SAFETY: we own the context.
        unsafe { sys::mtmd_free(self.context.as_ptr()) }
    }
}

impl Chunks {
    pub fn parts(&self, projector: &RawProjector) -> Vec<Part> {
        self.each(projector).map(|(_, part)| part).collect()
    }

    pub fn encode(&self, projector: &RawProjector) -> Result<Vec<Arc<Encoded>>, String> {
        let mut encoded = Vec::new();
        for (chunk, part) in self.each(projector) {
            let Part::Rows { count, is_causal } = part else { continue };
            let _alone = projector.encoding.lock().unwrap_or_else(PoisonError::into_inner);
            backend::enter();
            // SAFETY: the chunk is this projector's, and we hold the lock until the output is copied.
            // libmtmd has checked that a row is as wide as the model's input.
            unsafe {
                if !shim::tl_projector_encode(projector.context.as_ptr(), chunk) {
                    return Err(backend::take_error());
                }
                backend::check_log()?;
                let length = count * sys::llama_model_n_embd_inp(projector.model.as_raw()) as usize;
                let values = std::slice::from_raw_parts(sys::mtmd_get_output_embd(projector.context.as_ptr()), length);
                if !values.iter().all(|value| value.is_finite()) {
                    return Err("its output is not finite".into());
                }
                let image = sys::mtmd_input_chunk_get_tokens_image(chunk);
                let place = |row: usize, start: i32| match image.is_null() {
                    true => [start + row as i32; 4],
                    false => {
                        let place = sys::mtmd_image_tokens_get_decoder_pos(image, start, row);
                        [place.t, place.y, place.x, place.z].map(u32::cast_signed)
                    }
                };
                let coords = (0..count).map(|row| [place(row, 0), place(row, 1)]).collect();
                let advance = sys::mtmd_input_chunk_get_n_pos(chunk) as usize;
                encoded.push(Arc::new(Encoded { values: values.to_vec(), coords, advance, is_causal }));
            }
        }
        Ok(encoded)
    }

    fn each(&self, projector: &RawProjector) -> impl Iterator<Item = (*const sys::mtmd_input_chunk, Part)> {
        // SAFETY: getters on live chunks, with indices and lengths that they report themselves.
        let describe = move |index| unsafe {
            let chunk = sys::mtmd_input_chunks_get(self.0.as_ptr(), index);
            let mut count = sys::mtmd_input_chunk_get_n_tokens(chunk);
            let part = match sys::mtmd_input_chunk_get_type(chunk) {
                _ if count == 0 => return None,
                sys::MTMD_INPUT_CHUNK_TYPE_TEXT => {
                    let tokens = sys::mtmd_input_chunk_get_tokens_text(chunk, &mut count);
                    Part::Tokens(std::slice::from_raw_parts(tokens, count).to_vec())
                }
                _ => {
                    Part::Rows { count, is_causal: !sys::mtmd_decode_use_non_causal(projector.context.as_ptr(), chunk) }
                }
            };
            Some((chunk, part))
        };
        // SAFETY: a getter on live chunks.
        (0..unsafe { sys::mtmd_input_chunks_size(self.0.as_ptr()) }).filter_map(describe)
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        // SAFETY: we own the chunks.
        unsafe { sys::mtmd_input_chunks_free(self.0.as_ptr()) }
    }
}

/// # Safety
/// `node` belongs to the graph that is being scheduled.
unsafe extern "C" fn on_node(node: *mut sys::ggml_tensor, ask: bool, _: *mut std::ffi::c_void) -> bool {
    if ask {
        // SAFETY: while ggml asks about a node, it computes nothing.
        unsafe { NodeSetup::for_projector().prepare(node) };
    }
    !ask
}
