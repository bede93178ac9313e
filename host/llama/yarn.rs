//! YaRN with the frequencies that the model was trained with.
//!
//! ggml blends scaled and unscaled frequencies along a ramp whose ends it rounds to whole numbers, and llama.cpp does not
//! let a GGUF move them. gpt-oss was trained without that rounding. So the importer records a divisor for each frequency,
//! and we turn each YaRN node into plain RoPE with those divisors, which every backend computes.

use std::ptr;

use super::constant::Constant;
use super::{Error, Model, sys};

const KEY: &str = "tapline.yarn_divisors";

// Indices in a RoPE node's parameters.
const ROTATED: usize = 1;
const FREQUENCY_SCALE: usize = 6;
const BLEND: usize = 7;
const MAGNITUDE: usize = 8;

/// A model's divisors, on the host and on each of its devices. It is empty if the model has none.
#[derive(Default)]
pub(super) struct Yarn(Vec<Constant>);

impl Yarn {
    pub fn of(model: &Model) -> Result<Self, Error> {
        let Some(text) = model.metadata(KEY) else { return Ok(Self::default()) };
        let rotated = model.metadata(&format!("{}.rope.dimension_count", model.architecture()));
        let values = Vec::from_iter(text.split(' ').map(|it| it.parse().unwrap_or(0f32)));
        if rotated != Some((2 * values.len()).to_string()) || !values.iter().all(|&value| value > 0.0) {
            let cause = format!("its `{KEY}` is not a positive number for each frequency of RoPE");
            return Err(Error::Load { path: model.path().to_owned(), cause });
        }
        let devices = [ptr::null_mut()].into_iter().chain(model.devices().map(|device| device.0));
        let copies = devices.map(|device| Constant::new(device, &values, values.len())).collect::<Option<_>>();
        copies.map(Self).ok_or_else(|| Error::Session("a device has no memory left for RoPE's frequencies".into()))
    }

    /// If `node` is RoPE with YaRN, gives it the divisors.
    ///
    /// # Safety
    /// `node` belongs to an allocated graph, which is not being computed just now, nor once `self` is gone.
    pub unsafe fn apply(&self, node: &mut sys::ggml_tensor) {
        let number = |index: usize| f32::from_bits(node.op_params[index] as u32);
        if self.0.is_empty() || node.op != sys::GGML_OP_ROPE || number(BLEND) == 0.0 || node.buffer.is_null() {
            return;
        }
        // SAFETY: getters on a live buffer.
        let device = unsafe {
            match sys::ggml_backend_buffer_is_host(node.buffer) {
                true => ptr::null_mut(),
                false => sys::ggml_backend_buft_get_device(sys::ggml_backend_buffer_get_type(node.buffer)),
            }
        };
        // SAFETY: we own the tensors.
        let fits = |it: &&Constant| unsafe { 2 * (*it.tensor).ne[0] == i64::from(node.op_params[ROTATED]) };
        if let Some(divisors) = self.0.iter().filter(fits).find(|it| it.device == device) {
            // While it blends, ggml multiplies by YaRN's usual magnitude by itself.
            let magnitude = number(MAGNITUDE) * (1.0 - 0.1 * number(FREQUENCY_SCALE).ln());
            for (index, value) in [(FREQUENCY_SCALE, 1f32), (BLEND, 0.0), (MAGNITUDE, magnitude)] {
                node.op_params[index] = value.to_bits() as i32;
            }
            node.src[2] = divisors.tensor;
        }
    }
}
