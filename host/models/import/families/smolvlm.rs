//! The SigLIP vision encoder of SmolVLM and Idefics 3, which becomes the projector of their Llama.

use serde_json::json;

use super::{Config, ImportError, Layout, TensorSpec, Value, refuse, size};

/// Returns the layout of the projector. `images` is `preprocessor_config.json`.
pub(super) fn projector_layout(config: &Config, images: &Config) -> Result<Layout, ImportError> {
    let vision = Config(config.0["vision_config"].clone());
    vision.expect("hidden_act", &[json!("gelu_pytorch_tanh")])?;
    vision.expect("num_channels", &[json!(3)])?;
    for step in ["do_image_splitting", "do_normalize", "do_rescale", "do_resize"] {
        images.expect(step, &[json!(true)])?;
    }
    images.expect("resample", &[json!(1)])?;
    images.expect("rescale_factor", &[json!(1.0 / 255.0)])?;
    let channels = |key: &str| match serde_json::from_value::<[f32; 3]>(images.0[key].clone()) {
        Ok(values) => Ok(Value::F32s(values.into())),
        Err(_) => refuse(format!("`{key}` is not three numbers")),
    };

    // The defaults are those of Transformers' configuration class.
    let (width, hidden) = (vision.size_or("hidden_size", 1152)?, vision.size_or("intermediate_size", 3072)?);
    let layers = if vision.0["num_hidden_layers"].is_null() { 12 } else { vision.layers("num_hidden_layers")? };
    let (image, patch, merge) =
        (vision.size("image_size")?, vision.size("patch_size")?, config.size_or("scale_factor", 2)?);
    let output = Config(config.0["text_config"].clone()).size("hidden_size")?;
    if merge > 64 || image % (patch * merge) != 0 || images.0["max_image_size"]["longest_edge"] != image {
        return refuse("its tiles are not whole numbers of merged patches, or not the size that the tower takes");
    }

    let mut layout = Layout {
        architecture: "clip",
        metadata: vec![
            ("has_vision_encoder", Value::Bool(true)),
            ("projector_type", Value::Text("idefics3".into())),
            ("use_gelu", Value::Bool(true)),
            ("vision.embedding_length", size(width)),
            ("vision.feed_forward_length", size(hidden)),
            ("vision.block_count", size(layers)),
            ("vision.projection_dim", size(output)),
            ("vision.attention.head_count", size(vision.size_or("num_attention_heads", 16)?)),
            ("vision.attention.layer_norm_epsilon", Value::F32(vision.number("layer_norm_eps", Some(1e-6))? as f32)),
            ("vision.image_size", size(image)),
            ("vision.patch_size", size(patch)),
            ("vision.preproc_image_size", size(Config(images.0["size"].clone()).size("longest_edge")?)),
            ("vision.projector.scale_factor", size(merge)),
            ("vision.image_mean", channels("image_mean")?),
            ("vision.image_std", channels("image_std")?),
        ],
        tensors: vec![
            TensorSpec::new(
                "mm.model.fc.weight",
                "connector.modality_projection.proj.weight",
                &[output, width * merge * merge],
            ),
            TensorSpec::new(
                "v.position_embd.weight",
                "vision_model.embeddings.position_embedding.weight",
                &[(image / patch).pow(2), width],
            )
            .exact(),
        ],
        prefixes: vec!["model."],
        ignored_prefixes: vec!["text_model.", "lm_head."],
        ..Layout::default()
    };
    let mut add = |gguf_name: &str, hf_name: &str, shape: &[usize]| {
        layout.add_with_bias(&format!("v.{gguf_name}"), &format!("vision_model.{hf_name}"), shape);
    };
    add("patch_embd", "embeddings.patch_embedding", &[width, 3, patch, patch]);
    add("post_ln", "post_layernorm", &[width]);
    let modules: [(&str, &str, &[usize]); 8] = [
        ("ln1", "layer_norm1", &[width]),
        ("attn_q", "self_attn.q_proj", &[width, width]),
        ("attn_k", "self_attn.k_proj", &[width, width]),
        ("attn_v", "self_attn.v_proj", &[width, width]),
        ("attn_out", "self_attn.out_proj", &[width, width]),
        ("ln2", "layer_norm2", &[width]),
        ("ffn_up", "mlp.fc1", &[hidden, width]),
        ("ffn_down", "mlp.fc2", &[width, hidden]),
    ];
    for (layer, (gguf_name, hf_name, shape)) in (0..layers).flat_map(|layer| modules.map(|module| (layer, module))) {
        add(&format!("blk.{layer}.{gguf_name}"), &format!("encoder.layers.{layer}.{hf_name}"), shape);
    }
    Ok(layout)
}
