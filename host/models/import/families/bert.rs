//! BERT, RoBERTa and XLM-R: their settings and tensor names in llama.cpp's terms. Only the encoder is imported.

use super::{Config, ImportError, Layout, Piece, Step, TensorSpec, Value, gelu, refuse, size};

pub(super) const FIXED: &str =
    r#"{"position_embedding_type": "absolute", "is_decoder": false, "add_cross_attention": false}"#;

pub(super) fn layout(config: &Config) -> Result<Layout, ImportError> {
    encoder(config, 0)
}

/// RoBERTa numbers its positions from one after the padding token's id.
pub(super) fn roberta_layout(config: &Config) -> Result<Layout, ImportError> {
    match config.0["pad_token_id"]
        .as_u64()
        .filter(|&id| id + 1 < config.0["max_position_embeddings"].as_u64().unwrap_or(0))
    {
        Some(id) => encoder(config, id as usize + 1),
        None => refuse("`pad_token_id` leaves it no positions"),
    }
}

fn encoder(config: &Config, first_position: usize) -> Result<Layout, ImportError> {
    let (width, hidden) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let (layers, vocab) = (config.layers("num_hidden_layers")?, config.size("vocab_size")?);
    let (positions, types) = (config.size("max_position_embeddings")?, config.size_or("type_vocab_size", 2)?);
    let heads = config.size("num_attention_heads")?;
    if width % heads != 0 {
        return refuse(format!("{heads} heads do not divide its width of {width}"));
    }
    let used_positions = Piece::new("embeddings.position_embeddings.weight", &[positions, width])
        .then(Step::Slice(0, first_position..positions));
    let mut layout = Layout {
        architecture: "bert",
        metadata: vec![
            ("context_length", size(positions - first_position)),
            ("embedding_length", size(width)),
            ("block_count", size(layers)),
            ("feed_forward_length", size(hidden)),
            ("attention.head_count", size(heads)),
            ("attention.layer_norm_epsilon", Value::F32(config.number("layer_norm_eps", Some(1e-12))? as f32)),
            ("attention.causal", Value::Bool(false)),
        ],
        other_metadata: vec![
            gelu(config.0.get("hidden_act").unwrap_or(&"gelu".into()))?,
            ("tokenizer.ggml.token_type_count", size(types)),
        ],
        tensors: vec![
            TensorSpec::new("token_embd.weight", "embeddings.word_embeddings.weight", &[vocab, width]),
            TensorSpec::new("token_types.weight", "embeddings.token_type_embeddings.weight", &[types, width]).exact(),
            TensorSpec::of("position_embd.weight", used_positions).exact(),
        ],
        prefixes: vec!["bert.", "roberta."],
        ignored_suffixes: vec!["embeddings.position_ids", "embeddings.token_type_ids"],
        // The heads of the tasks that such models are trained for.
        ignored_prefixes: vec!["pooler.", "cls.", "lm_head.", "classifier.", "qa_outputs."],
        ..Layout::default()
    };
    add_norm(&mut layout, "token_embd_norm", "embeddings", width);
    let matrices = [
        ("attn_q", "attention.self.query", [width, width]),
        ("attn_k", "attention.self.key", [width, width]),
        ("attn_v", "attention.self.value", [width, width]),
        ("attn_output", "attention.output.dense", [width, width]),
        ("ffn_up", "intermediate.dense", [hidden, width]),
        ("ffn_down", "output.dense", [width, hidden]),
    ];
    for layer in 0..layers {
        let (block, module) = (format!("blk.{layer}"), format!("encoder.layer.{layer}"));
        for (name, source, shape) in matrices {
            layout.add_with_bias(&format!("{block}.{name}"), &format!("{module}.{source}"), &shape);
        }
        add_norm(&mut layout, &format!("{block}.attn_output_norm"), &format!("{module}.attention.output"), width);
        add_norm(&mut layout, &format!("{block}.layer_output_norm"), &format!("{module}.output"), width);
    }
    Ok(layout)
}

/// The first BERT checkpoints call a norm's weight and bias `gamma` and `beta`.
fn add_norm(layout: &mut Layout, name: &str, module: &str, width: usize) {
    for (part, old_name) in [("weight", "gamma"), ("bias", "beta")] {
        let spec = TensorSpec::new(&format!("{name}.{part}"), &format!("{module}.LayerNorm.{part}"), &[width]);
        layout.tensors.push(spec.or(vec![Piece::new(&format!("{module}.LayerNorm.{old_name}"), &[width])]));
    }
}
