//! Gemma 4, whose layers differ in their sizes, and may share keys or have embeddings and experts of their own.

use serde_json::{Value as Json, json};

use super::decoder::{Decoder, Sizes};
use super::rope::Rope;
use super::window::Sliding;
use super::{Config, ImportError, Layout, Piece, Step, TensorSpec, Value, experts, gemma, refuse, size};

pub(super) const DEFAULTS: &str = r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "tie_word_embeddings": true, "max_position_embeddings": 131072, "sliding_window": 512,
    "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}"#;
pub(super) const UNIFIED_DEFAULTS: &str = r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "tie_word_embeddings": true, "max_position_embeddings": 262144, "sliding_window": 1024}"#;
/// With `vision`, only an image's tokens see later ones.
pub(super) const FIXED: &str = r#"{"attention_bias": false, "use_bidirectional_attention": "vision"}"#;
pub(super) const OTHER_PARTS: &[&str] =
    &["vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio."];

const GEMMA4: Decoder = Decoder {
    architecture: "gemma4",
    rope_scalings: &[],
    sliding: Sliding::AllButEvery(6),
    finish: |_, _, _| Ok(()),
    ..gemma::GEMMA3
};

/// A divisor that stops a RoPE frequency from rotating.
const UNROTATED: f32 = 1e30;

pub(super) fn layout(config: &Config) -> Result<Layout, ImportError> {
    let local = Sizes::read(config)?;
    let slides = GEMMA4.sliding.layers(config, local.layers)?;
    if slides.last() == Some(&true) {
        return refuse("its last layer has a sliding window");
    }
    let (global, shared) = (global_sizes(config, &slides)?, shared_layers(config, &slides)?);
    let (mut config, share) = with_plain_rope(config)?;
    config.0["head_dim"] = global.head.into();
    let config = &config;

    // The usual layout gives all but the blocks and the sizes that differ between them.
    let mut layout = GEMMA4.layout(config)?;
    layout.tensors.retain(|it| !it.name.starts_with("blk."));
    layout.metadata.retain(|(key, _)| !["feed_forward_length", "attention.head_count_kv"].contains(key));
    let (mut hidden_sizes, mut kv_heads) = (Vec::new(), Vec::new());
    for (layer, &slides) in slides.iter().enumerate() {
        let (usual, is_shared) = (if slides { &local } else { &global }, layer + shared >= local.layers);
        let is_wide = is_shared && config.flag("use_double_wide_mlp", false);
        let sizes = Sizes { hidden: usual.hidden << u8::from(is_wide), ..*usual };
        GEMMA4.add_block(config, &sizes, layer, &mut layout)?;
        let name = |name: &str| format!("blk.{layer}.{name}.weight");
        if is_shared {
            // The published checkpoints have these tensors, although nothing reads them.
            layout.tensors.retain(|it| !["attn_k", "attn_v", "attn_k_norm"].map(name).contains(&it.name));
            let unread = ["k_proj", "v_proj", "k_norm"].map(|it| format!("layers.{layer}.self_attn.{it}.weight"));
            layout.ignored_names.extend(unread);
        } else if !slides && config.flag("attention_k_eq_v", false) {
            layout.tensors.retain(|it| it.name != name("attn_v"));
        }
        layout.tensors.push(TensorSpec::new(
            &name("layer_output_scale"),
            &format!("layers.{layer}.layer_scalar"),
            &[1],
        ));
        hidden_sizes.push(sizes.hidden as i32);
        kv_heads.push(sizes.kv_heads as i32);
    }

    let rotated = (share * global.head as f64 / 2.0) as usize;
    let divisors = (0..global.head / 2).map(|pair| if pair < rotated { 1.0 } else { UNROTATED });
    layout.tensors.push(TensorSpec::computed("rope_freqs.weight", divisors.collect()));
    let local_rope = Rope::of_sliding_layers(config, 10_000.0)?;
    if local_rope.kind != "default" || local_rope.share != 1.0 {
        return refuse("its sliding layers have a RoPE scaling");
    }
    // llama.cpp would cap at 30 if the key were missing, and takes 0 for no cap.
    let cap = "final_logit_softcapping";
    layout.metadata.extend([
        (cap, Value::F32(if config.0[cap].is_null() { 0.0 } else { config.number(cap, None)? as f32 })),
        ("feed_forward_length", Value::I32s(hidden_sizes)),
        ("attention.head_count_kv", Value::I32s(kv_heads)),
        ("attention.shared_kv_layers", size(shared)),
        ("attention.key_length_swa", size(local.head)),
        ("attention.value_length_swa", size(local.head)),
        ("rope.dimension_count_swa", size(local.head)),
        ("rope.freq_base_swa", Value::F32(local_rope.base as f32)),
    ]);
    add_layer_embeddings(config, &local, &mut layout)?;
    if config.flag("enable_moe_block", false) {
        add_experts(config, &local, &mut layout)?;
    }
    Ok(layout)
}

/// A size for which 0 means that the part is absent.
fn size_or_zero(config: &Config, key: &str) -> Result<usize, ImportError> {
    if config.0[key] == 0 { Ok(0) } else { config.size_or(key, 0) }
}

/// The sizes of the layers without a sliding window. Later versions of Transformers list them for each such layer.
fn global_sizes(config: &Config, slides: &[bool]) -> Result<Sizes, ImportError> {
    let mut global = config.clone();
    let Some(listed) = config.0.get("per_layer_config") else {
        global.0["head_dim"] = config.size_or("global_head_dim", 512)?.into();
        if config.flag("attention_k_eq_v", false) && !config.0["num_global_key_value_heads"].is_null() {
            global.0["num_key_value_heads"] = config.size("num_global_key_value_heads")?.into();
        }
        return Sizes::read(&global);
    };
    let of = |layer: usize| {
        let mut layers = listed.as_object().into_iter().flatten();
        layers.find(|(number, _)| number.parse() == Ok(layer)).map_or(&Json::Null, |(_, settings)| settings)
    };
    let last = of(slides.len() - 1);
    if (0..slides.len()).any(|layer| of(layer) != if slides[layer] { &Json::Null } else { last }) {
        return refuse("its `per_layer_config` changes a sliding layer, or is not the same for all the others");
    }
    for (key, value) in last.as_object().into_iter().flatten() {
        if !["head_dim", "num_key_value_heads"].contains(&key.as_str()) {
            return refuse(format!("`{key}` in `per_layer_config` is not supported"));
        }
        global.0[key] = value.clone();
    }
    Sizes::read(&global)
}

/// The number of last layers that read the keys and values of an earlier layer of their type. llama.cpp takes the two
/// layers before them for those, the sliding one first.
fn shared_layers(config: &Config, slides: &[bool]) -> Result<usize, ImportError> {
    let shared = size_or_zero(config, "num_kv_shared_layers")?;
    match shared == 0 || slides[..slides.len().saturating_sub(shared)].ends_with(&[true, false]) {
        true => Ok(shared),
        false => refuse(format!("its {shared} layers with shared keys do not follow a sliding layer and a full one")),
    }
}

/// `proportional` RoPE is the plain one with its slow frequencies stopped. Returns the settings without it, and the share
/// of the frequencies that rotate.
fn with_plain_rope(config: &Config) -> Result<(Config, f64), ImportError> {
    let mut config = config.clone();
    if config.0["rope_parameters"].is_null() {
        let full = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6});
        config.0["rope_parameters"] = json!({"full_attention": full});
    }
    let rope = Rope::read(&config)?;
    match config.0.pointer_mut("/rope_parameters/full_attention").and_then(Json::as_object_mut) {
        Some(settings) if rope.kind == "proportional" => {
            settings.extend([("rope_type".into(), json!("default")), ("partial_rotary_factor".into(), json!(1))]);
            Ok((config, rope.share))
        }
        Some(_) => Ok((config, 1.0)),
        None => refuse("its `rope_parameters` lack `full_attention`"),
    }
}

/// Adds the embedding that each layer of the small models adds to its output.
fn add_layer_embeddings(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    let Sizes { vocab, width, layers, .. } = *sizes;
    let each = size_or_zero(config, "hidden_size_per_layer_input")?;
    layout.metadata.push(("embedding_length_per_layer_input", size(each)));
    if each == 0 {
        return Ok(());
    }
    config.expect("vocab_size_per_layer_input", &[vocab.into()])?;
    let mut add = |name: &str, source: &str, shape: &[usize]| {
        layout.tensors.push(TensorSpec::new(&format!("{name}.weight"), &format!("{source}.weight"), shape));
    };
    add("per_layer_token_embd", "embed_tokens_per_layer", &[vocab, layers * each]);
    add("per_layer_model_proj", "per_layer_model_projection", &[layers * each, width]);
    add("per_layer_proj_norm", "per_layer_projection_norm", &[each]);
    for layer in 0..layers {
        add(&format!("blk.{layer}.inp_gate"), &format!("layers.{layer}.per_layer_input_gate"), &[each, width]);
        add(&format!("blk.{layer}.proj"), &format!("layers.{layer}.per_layer_projection"), &[width, each]);
        add(&format!("blk.{layer}.post_norm"), &format!("layers.{layer}.post_per_layer_input_norm"), &[width]);
    }
    Ok(())
}

/// Adds the experts that run beside each layer's MLP.
fn add_experts(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    let (hidden, width) = (config.size("moe_intermediate_size")?, sizes.width);
    let count = experts::add_settings(config, "top_k_experts", hidden, layout)?;
    for layer in 0..sizes.layers {
        let (name, source) = (|it: &str| format!("blk.{layer}.{it}"), |it: &str| format!("layers.{layer}.{it}"));
        let whole = |to: &str, from: &str, shape: &[usize]| TensorSpec::new(&name(to), &source(from), shape);
        let both = Piece::new(&source("experts.gate_up_proj"), &[count, 2 * hidden, width]);
        layout.tensors.extend([
            whole("ffn_gate_inp.weight", "router.proj.weight", &[count, width]).exact(),
            whole("ffn_gate_inp.scale", "router.scale", &[width]),
            whole("pre_ffw_norm_2.weight", "pre_feedforward_layernorm_2.weight", &[width]),
            whole("post_ffw_norm_1.weight", "post_feedforward_layernorm_1.weight", &[width]),
            whole("post_ffw_norm_2.weight", "post_feedforward_layernorm_2.weight", &[width]),
            TensorSpec::of(&name("ffn_gate_exps.weight"), both.clone().then(Step::Slice(1, 0..hidden))),
            TensorSpec::of(&name("ffn_up_exps.weight"), both.then(Step::Slice(1, hidden..2 * hidden))),
            whole("ffn_down_exps.weight", "experts.down_proj", &[count, width, hidden]),
            whole("ffn_down_exps.scale", "router.per_expert_scale", &[count]),
        ]);
    }
    Ok(())
}
