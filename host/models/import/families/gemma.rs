//! What is odd about Gemma 2 and 3.

use super::decoder::{Decoder, QkNorm, Sizes};
use super::rope::Rope;
use super::window::Sliding;
use super::{Config, ImportError, Layout, Value, refuse};

pub(super) const GEMMA2: Decoder = Decoder {
    architecture: "gemma2",
    norms: &[
        ("attn_norm", "input_layernorm"),
        ("post_attention_norm", "post_attention_layernorm"),
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("post_ffw_norm", "post_feedforward_layernorm"),
    ],
    sliding: Sliding::AllButEvery(2),
    has_gelu: true,
    finish: finish_gemma2,
    ..Decoder::USUAL
};

pub(super) const GEMMA3: Decoder = Decoder {
    architecture: "gemma3",
    qk_norm: QkNorm::PerHead,
    rope_scalings: &["linear"],
    // Its period is a setting, so `finish` adds the window.
    sliding: Sliding::None,
    finish: finish_gemma3,
    ..GEMMA2
};

fn finish_gemma2(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        layout.metadata.push((key, Value::F32(config.number(key, None)? as f32)));
    }
    finish(config, sizes, layout, "attn_q.weight", 46)
}

fn finish_gemma3(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    Sliding::AllButEvery(config.size_or("sliding_window_pattern", 6)?).add(config, sizes.layers, layout)?;
    let local = Rope::of_sliding_layers(config, config.number("rope_local_base_freq", Some(10_000.0))?)?;
    if local.kind != "default" || local.share != 1.0 {
        return refuse("its sliding layers have a RoPE scaling");
    }
    layout.metadata.push(("rope.freq_base_swa", Value::F32(local.base as f32)));
    let key = "final_logit_softcapping";
    if !config.0[key].is_null() {
        layout.metadata.push((key, Value::F32(config.number(key, None)? as f32)));
    }
    finish(config, sizes, layout, "attn_q_norm.weight", 62)
}

/// `queries` is the last tensor that the queries are multiplied by, and `layers_of_27b` the depth of the largest model.
fn finish(
    config: &Config,
    sizes: &Sizes,
    layout: &mut Layout,
    queries: &str,
    layers_of_27b: usize,
) -> Result<(), ImportError> {
    // Gemma's norms multiply by 1 + their weight.
    layout.change("norm.weight", |norm| norm.map(|weight| 1.0 + weight));
    // llama.cpp guesses the scale of attention's scores. That is right for the published models, and is corrected for others.
    let guessed = if sizes.layers == layers_of_27b { sizes.width / sizes.heads } else { sizes.head };
    let correction = (guessed as f64 / config.number("query_pre_attn_scalar", None)?).sqrt() as f32;
    layout.change(queries, |tensor| tensor.map(move |value| value * correction));
    if correction != 1.0 {
        layout.other_metadata.push((crate::llama::QUERY_FACTOR_KEY, crate::llama::gguf::Value::F32(correction)));
    }
    Ok(())
}
