//! The Llama family: its settings and tensor names in llama.cpp's terms.

use std::f64::consts::TAU;

use serde_json::json;

use super::config::Config;
use super::error::{ImportError, refuse};
use super::layout::{Layout, TensorSpec, Transform};
use crate::llama::gguf::Value;

pub(super) fn layout(config: &Config) -> Result<Layout, ImportError> {
    config.expect("hidden_act", &[json!("silu")])?;
    config.expect("rope_interleaved", &[json!(false)])?;
    config.expect("partial_rotary_factor", &[json!(1), json!(1.0)])?;
    let (width, hidden) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let (layers, vocab) = (config.layers("num_hidden_layers")?, config.size("vocab_size")?);
    let heads = config.size("num_attention_heads")?;
    let kv_heads = config.size_or("num_key_value_heads", heads)?;
    let head = config.size_or("head_dim", width / heads)?;
    if head == 0 || head % 2 != 0 || heads % kv_heads != 0 {
        return refuse(format!("{heads} heads of size {head} over {kv_heads} key heads do not fit together"));
    }

    let size = |size: usize| Value::U32(size as u32);
    let tied = config.flag("tie_word_embeddings", false);
    let mut layout = Layout {
        architecture: "llama",
        metadata: vec![
            ("vocab_size", size(vocab)),
            ("context_length", size(config.size("max_position_embeddings")?)),
            ("embedding_length", size(width)),
            ("block_count", size(layers)),
            ("feed_forward_length", size(hidden)),
            ("attention.head_count", size(heads)),
            ("attention.head_count_kv", size(kv_heads)),
            ("attention.key_length", size(head)),
            ("attention.value_length", size(head)),
            ("attention.layer_norm_rms_epsilon", Value::F32(config.number("rms_norm_eps", Some(1e-6))? as f32)),
            ("rope.dimension_count", size(head)),
        ],
        tensors: vec![
            TensorSpec::new("token_embd.weight", "embed_tokens.weight", &[vocab, width]),
            TensorSpec::new("output_norm.weight", "norm.weight", &[width]),
        ],
        prefix: "model.",
        ignored_suffixes: vec!["rotary_emb.inv_freq"],
        other_file_prefixes: Vec::new(),
    };
    layout.add_output_head(tied, vocab, width);
    add_rope(config, head, &mut layout)?;

    let (attention_bias, mlp_bias) = (config.flag("attention_bias", false), config.flag("mlp_bias", false));
    let rotated = Transform::Interleave { head };
    let projections = [
        ("attn_q", "self_attn.q_proj", [heads * head, width], attention_bias, rotated),
        ("attn_k", "self_attn.k_proj", [kv_heads * head, width], attention_bias, rotated),
        ("attn_v", "self_attn.v_proj", [kv_heads * head, width], attention_bias, Transform::None),
        ("attn_output", "self_attn.o_proj", [width, heads * head], attention_bias, Transform::None),
        ("ffn_gate", "mlp.gate_proj", [hidden, width], mlp_bias, Transform::None),
        ("ffn_up", "mlp.up_proj", [hidden, width], mlp_bias, Transform::None),
        ("ffn_down", "mlp.down_proj", [width, hidden], mlp_bias, Transform::None),
    ];
    for layer in 0..layers {
        let mut add = |gguf_name: &str, hf_name: &str, part: &str, shape: &[usize], transform| {
            let spec = TensorSpec::new(
                &format!("blk.{layer}.{gguf_name}.{part}"),
                &format!("layers.{layer}.{hf_name}.{part}"),
                shape,
            );
            layout.tensors.push(spec.transformed(transform));
        };
        add("attn_norm", "input_layernorm", "weight", &[width], Transform::None);
        add("ffn_norm", "post_attention_layernorm", "weight", &[width], Transform::None);
        for (gguf_name, hf_name, shape, has_bias, transform) in projections {
            add(gguf_name, hf_name, "weight", &shape, transform);
            if has_bias {
                add(gguf_name, hf_name, "bias", &shape[..1], transform);
            }
        }
    }
    Ok(layout)
}

/// Adds the RoPE settings. Transformers 5 writes `rope_parameters`; earlier versions, `rope_theta` and `rope_scaling`.
fn add_rope(config: &Config, head: usize, layout: &mut Layout) -> Result<(), ImportError> {
    let section = if config.0["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let rope = Config(config.0[section].clone());
    let base = rope.number("rope_theta", Some(config.number("rope_theta", Some(10_000.0))?))?;
    layout.metadata.push(("rope.freq_base", Value::F32(base as f32)));

    let kind = rope.0["rope_type"].as_str().or(rope.0["type"].as_str()).unwrap_or("default");
    let understood: &[&str] = match kind {
        "default" => &[],
        "linear" => {
            layout.metadata.push(("rope.scaling.type", Value::Text("linear".into())));
            layout.metadata.push(("rope.scaling.factor", Value::F32(rope.number("factor", None)? as f32)));
            &["factor"]
        }
        "llama3" => {
            layout.tensors.push(TensorSpec::computed("rope_freqs.weight", llama3_divisors(&rope, base, head)?));
            &["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
        }
        other => return refuse(format!("its RoPE scaling is `{other}`, and only `linear` and `llama3` are imported")),
    };
    let is_known = |key: &str| understood.contains(&key) || ["rope_type", "type", "rope_theta"].contains(&key);
    match rope.0.as_object().into_iter().flatten().find(|(key, _)| !is_known(key)) {
        Some((key, _)) => refuse(format!("the RoPE setting `{key}` is not supported")),
        None => Ok(()),
    }
}

/// Returns the divisor of each RoPE frequency in Llama 3: `factor` for slow rotations, 1 for fast ones, and a
/// blend for those that turn between `low` and `high` times over the original context.
fn llama3_divisors(rope: &Config, base: f64, head: usize) -> Result<Vec<f32>, ImportError> {
    let (factor, original) = (rope.number("factor", None)?, rope.number("original_max_position_embeddings", None)?);
    let (low, high) = (rope.number("low_freq_factor", None)?, rope.number("high_freq_factor", None)?);
    if high <= low {
        return refuse("`high_freq_factor` is not above `low_freq_factor`");
    }
    let divisor = |pair: usize| {
        let turns = original * base.powf(-2.0 * pair as f64 / head as f64) / TAU;
        let fast = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / (fast + (1.0 - fast) / factor)) as f32
    };
    Ok((0..head / 2).map(divisor).collect())
}
