//! The type in which each tensor of an imported model is stored.
//!
//! A mix such as `q4_k_m` gives the same tensors more bits as llama.cpp's own tool does for a dense model.

use super::layout::TensorSpec;
use crate::llama::gguf::{Storage, TensorInfo};
use crate::models::Weights;

/// Describes each tensor for the GGUF's header.
pub(super) fn describe(tensors: &[TensorSpec], weights: Weights) -> Vec<TensorInfo> {
    let layers = tensors.iter().filter_map(|it| in_block(&it.name)).map(|(layer, _)| layer + 1).max().unwrap_or(0);
    let has_head = tensors.iter().any(|tensor| tensor.name == "output.weight");
    let head = if has_head { "output.weight" } else { "token_embd.weight" };
    let is_quantised = !matches!(weights, Weights::F32 | Weights::F16 | Weights::Bf16);
    let describe = |tensor: &TensorSpec| {
        let shape = Vec::from_iter(tensor.shape.iter().rev().copied());
        let storage = match tensor.is_exact || shape.len() == 1 {
            true => Storage::F32,
            false if tensor.is_mxfp4 && is_quantised => Storage::Mxfp4,
            false => fitting(preferred(weights, tensor.name == head, in_block(&tensor.name), layers), shape[0]),
        };
        TensorInfo { name: tensor.name.clone(), shape, storage }
    };
    tensors.iter().map(describe).collect()
}

/// Returns llama.cpp's `llama_ftype`.
pub(super) fn file_type(weights: Weights) -> u32 {
    match weights {
        Weights::F32 => 0,
        Weights::F16 => 1,
        Weights::Q4_0 => 2,
        Weights::Q8_0 => 7,
        Weights::Q4KM => 15,
        Weights::Q5KM => 17,
        Weights::Q6K => 18,
        Weights::Bf16 => 32,
    }
}

/// `blk.3.attn_v.weight` is 3 and `attn_v`.
fn in_block(name: &str) -> Option<(usize, &str)> {
    let mut parts = name.strip_prefix("blk.")?.split('.');
    parts.next()?.parse().ok().zip(parts.next())
}

fn preferred(weights: Weights, is_head: bool, in_block: Option<(usize, &str)>, layers: usize) -> Storage {
    let (layer, kind) = in_block.unwrap_or_default();
    // These are the first and the last eighth of the layers, and every third one between.
    let is_chosen_layer = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    let is_sensitive = is_chosen_layer && ["attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"].contains(&kind);
    match weights {
        Weights::F32 => Storage::F32,
        Weights::F16 => Storage::F16,
        Weights::Bf16 => Storage::Bf16,
        Weights::Q8_0 => Storage::Q8_0,
        Weights::Q6K => Storage::Q6K,
        _ if is_head => Storage::Q6K,
        Weights::Q4_0 => Storage::Q4_0,
        _ if is_sensitive => Storage::Q6K,
        Weights::Q5KM => Storage::Q5K,
        Weights::Q4KM => Storage::Q4K,
    }
}

/// A row must be whole blocks. If it is not, the next type that has at least as many bits and smaller blocks is taken.
fn fitting(storage: Storage, row: usize) -> Storage {
    match storage {
        _ if row.is_multiple_of(storage.block()) => storage,
        Storage::Q4K => fitting(Storage::Q5_0, row),
        Storage::Q5K => fitting(Storage::Q5_1, row),
        Storage::Q6K => fitting(Storage::Q8_0, row),
        _ => Storage::F16,
    }
}
