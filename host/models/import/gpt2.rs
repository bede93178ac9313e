//! The GPT-2 family: its settings and tensor names in llama.cpp's terms.

use serde_json::json;

use super::config::Config;
use super::error::ImportError;
use super::layout::{Layout, TensorSpec, Transform};
use crate::llama::gguf::Value;

pub(super) fn layout(config: &Config) -> Result<Layout, ImportError> {
    // All three are the tanh approximation, which is what ggml computes.
    config.expect("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
    config.expect("scale_attn_weights", &[json!(true)])?;
    config.expect("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    config.expect("add_cross_attention", &[json!(false)])?;
    let (width, layers) = (config.size("n_embd")?, config.layers("n_layer")?);
    let (context, vocab) = (config.size("n_positions")?, config.size("vocab_size")?);
    let hidden = config.size_or("n_inner", 4 * width)?;

    let size = |size: usize| Value::U32(size as u32);
    let mut layout = Layout {
        architecture: "gpt2",
        metadata: vec![
            ("context_length", size(context)),
            ("embedding_length", size(width)),
            ("block_count", size(layers)),
            ("feed_forward_length", size(hidden)),
            ("attention.head_count", size(config.size("n_head")?)),
            ("attention.layer_norm_epsilon", Value::F32(config.number("layer_norm_epsilon", Some(1e-5))? as f32)),
        ],
        tensors: vec![
            TensorSpec::new("token_embd.weight", "wte.weight", &[vocab, width]),
            TensorSpec::new("position_embd.weight", "wpe.weight", &[context, width]),
            TensorSpec::new("output_norm.weight", "ln_f.weight", &[width]),
            TensorSpec::new("output_norm.bias", "ln_f.bias", &[width]),
        ],
        prefix: "transformer.",
        // Causal masks that old checkpoints saved as buffers.
        ignored_suffixes: vec![".attn.bias", ".attn.masked_bias"],
        other_file_prefixes: Vec::new(),
    };
    layout.add_output_head(config.flag("tie_word_embeddings", true), vocab, width);

    // `Conv1D` stores a matrix as (inputs, outputs).
    let modules: [(&str, &str, &[usize], Transform); 6] = [
        ("attn_norm", "ln_1", &[width], Transform::None),
        ("attn_qkv", "attn.c_attn", &[width, 3 * width], Transform::Transpose),
        ("attn_output", "attn.c_proj", &[width, width], Transform::Transpose),
        ("ffn_norm", "ln_2", &[width], Transform::None),
        ("ffn_up", "mlp.c_fc", &[width, hidden], Transform::Transpose),
        ("ffn_down", "mlp.c_proj", &[hidden, width], Transform::Transpose),
    ];
    for layer in 0..layers {
        for (gguf_name, hf_name, shape, transform) in modules {
            let spec = |part: &str, shape| {
                TensorSpec::new(
                    &format!("blk.{layer}.{gguf_name}.{part}"),
                    &format!("h.{layer}.{hf_name}.{part}"),
                    shape,
                )
            };
            layout
                .tensors
                .extend([spec("weight", shape).transformed(transform), spec("bias", &shape[shape.len() - 1..])]);
        }
    }
    Ok(layout)
}
