//! Values of our own in a device's memory, as a tensor that its operations can read.

use std::ptr;

use super::sys;

pub(super) struct Constant {
    /// Null for the host.
    pub device: sys::ggml_backend_dev_t,
    context: *mut sys::ggml_context,
    buffer: sys::ggml_backend_buffer_t,
    pub tensor: *mut sys::ggml_tensor,
}

impl Constant {
    /// Copies whole rows of `width` values to one of a model's devices. Returns None if it has no room.
    pub fn new(device: sys::ggml_backend_dev_t, values: &[f32], width: usize) -> Option<Self> {
        let height = values.len().checked_div(width).filter(|&height| height > 0 && height * width == values.len())?;
        // SAFETY: the device is a model's or null. The context has room for one tensor, which is as large as the values.
        unsafe {
            let mem_size = sys::ggml_tensor_overhead();
            let context =
                sys::ggml_init(sys::ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true });
            let tensor = sys::ggml_new_tensor_2d(context, sys::GGML_TYPE_F32, width as i64, height as i64);
            let kind = match device.is_null() {
                true => sys::ggml_backend_cpu_buffer_type(),
                false => sys::ggml_backend_dev_buffer_type(device),
            };
            let buffer = sys::ggml_backend_alloc_ctx_tensors_from_buft(context, kind);
            let constant = Self { device, context, buffer, tensor };
            (!buffer.is_null()).then(|| {
                // ggml computes a product on the device that holds its weights.
                sys::ggml_backend_buffer_set_usage(buffer, sys::GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
                sys::ggml_backend_tensor_set(tensor, values.as_ptr().cast(), 0, size_of_val(values));
                constant
            })
        }
    }
}

impl Drop for Constant {
    fn drop(&mut self) {
        // SAFETY: we own both, and a null buffer is allowed.
        unsafe {
            sys::ggml_backend_buffer_free(self.buffer);
            sys::ggml_free(self.context);
        }
    }
}
