//! The GPT-2 family: its settings and tensor names in llama.cpp's terms.

use serde_json::json;

use super::{Config, ImportError, Layout, Piece, Step, TensorSpec, Value, size};

pub(super) fn layout(config: &Config) -> Result<Layout, ImportError> {
    // All three are the tanh approximation, which a GPT-2 GGUF is taken to have.
    config.expect("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
    config.expect("scale_attn_weights", &[json!(true)])?;
    config.expect("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    config.expect("add_cross_attention", &[json!(false)])?;
    let (width, layers) = (config.size("n_embd")?, config.layers("n_layer")?);
    let (context, vocab) = (config.size("n_positions")?, config.size("vocab_size")?);
    let hidden = config.size_or("n_inner", 4 * width)?;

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
            TensorSpec::new("position_embd.weight", "wpe.weight", &[context, width]).exact(),
            TensorSpec::new("output_norm.weight", "ln_f.weight", &[width]),
            TensorSpec::new("output_norm.bias", "ln_f.bias", &[width]),
        ],
        prefixes: vec!["transformer."],
        // Causal masks that old checkpoints saved as buffers.
        ignored_suffixes: vec![".attn.bias", ".attn.masked_bias"],
        ..Layout::default()
    };
    layout.add_output_head(config.flag("tie_word_embeddings", true), vocab, width);

    let modules: [(&str, &str, &[usize]); 6] = [
        ("attn_norm", "ln_1", &[width]),
        ("attn_qkv", "attn.c_attn", &[width, 3 * width]),
        ("attn_output", "attn.c_proj", &[width, width]),
        ("ffn_norm", "ln_2", &[width]),
        ("ffn_up", "mlp.c_fc", &[width, hidden]),
        ("ffn_down", "mlp.c_proj", &[hidden, width]),
    ];
    for (layer, (name, source, shape)) in (0..layers).flat_map(|layer| modules.map(|module| (layer, module))) {
        // `Conv1D` stores a matrix as (inputs, outputs).
        let transposed = Step::Permute((0..shape.len()).rev().collect());
        let weight = Piece::new(&format!("h.{layer}.{source}.weight"), shape).then(transposed);
        let bias = Piece::new(&format!("h.{layer}.{source}.bias"), &shape[shape.len() - 1..]);
        layout.tensors.push(TensorSpec::of(&format!("blk.{layer}.{name}.weight"), weight));
        layout.tensors.push(TensorSpec::of(&format!("blk.{layer}.{name}.bias"), bias));
    }
    Ok(layout)
}
