//! GPT-NeoX and Pythia: their settings and tensor names in llama.cpp's terms.

use super::decoder::Sizes;
use super::rope::Rope;
use super::{Config, ImportError, Layout, Piece, TensorSpec, Value, gelu, size};

pub(super) fn layout(config: &Config) -> Result<Layout, ImportError> {
    let sizes @ Sizes { vocab, width, hidden, layers, heads, head, .. } = Sizes::read(config)?;
    sizes.require_whole_heads()?;
    // It has names of its own for these two.
    let mut renamed = config.clone();
    renamed.0["rope_theta"] = config.0["rotary_emb_base"].clone();
    renamed.0["partial_rotary_factor"] = config.0["rotary_pct"].clone();
    let rope = Rope::read(&renamed)?;

    let head_source = if config.flag("tie_word_embeddings", false) { "embed_in.weight" } else { "embed_out.weight" };
    let mut layout = Layout {
        architecture: "gptneox",
        metadata: vec![
            ("context_length", size(config.size("max_position_embeddings")?)),
            ("embedding_length", size(width)),
            ("block_count", size(layers)),
            ("feed_forward_length", size(hidden)),
            ("attention.head_count", size(heads)),
            ("attention.layer_norm_epsilon", Value::F32(config.number("layer_norm_eps", Some(1e-5))? as f32)),
            ("use_parallel_residual", Value::Bool(config.flag("use_parallel_residual", true))),
            ("rope.dimension_count", size(rope.dimensions(head)?)),
        ],
        other_metadata: vec![gelu(config.0.get("hidden_act").unwrap_or(&"gelu".into()))?],
        tensors: vec![
            TensorSpec::new("token_embd.weight", "embed_in.weight", &[vocab, width]),
            TensorSpec::new("output.weight", head_source, &[vocab, width])
                .or(vec![Piece::new("lm_head.weight", &[vocab, width])]),
        ],
        prefixes: vec!["gpt_neox."],
        // Buffers that old checkpoints saved, and a head that is tied.
        ignored_suffixes: vec![".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq", "embed_out.weight"],
        ..Layout::default()
    };
    rope.add(&mut layout, head, &["linear", "yarn"], &[])?;
    layout.add_with_bias("output_norm", "final_layer_norm", &[width]);
    let modules: [(&str, &str, &[usize]); 6] = [
        ("attn_norm", "input_layernorm", &[width]),
        ("attn_qkv", "attention.query_key_value", &[3 * width, width]),
        ("attn_output", "attention.dense", &[width, width]),
        ("ffn_norm", "post_attention_layernorm", &[width]),
        ("ffn_up", "mlp.dense_h_to_4h", &[hidden, width]),
        ("ffn_down", "mlp.dense_4h_to_h", &[width, hidden]),
    ];
    for (layer, (name, source, shape)) in (0..layers).flat_map(|layer| modules.map(|module| (layer, module))) {
        layout.add_with_bias(&format!("blk.{layer}.{name}"), &format!("layers.{layer}.{source}"), shape);
    }
    // The checkpoint has each head's query, key and value together, and llama.cpp all queries first.
    for ending in ["attn_qkv.weight", "attn_qkv.bias"] {
        layout.change(ending, |tensor| tensor.reorder_rows(&[heads, 3, head], &[1, 0, 2]));
    }
    Ok(layout)
}
