//! The families of models that are imported. A new one that is not odd takes one entry in [`FAMILIES`].

mod bert;
mod decoder;
mod experts;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod qwen3_5;
mod rope;
mod smolvlm;
mod window;

use serde_json::Value as Json;

use self::decoder::{Decoder, Mlp, QkNorm};
use self::window::Sliding;
use super::config::Config;
use super::error::{ImportError, refuse};
use super::layout::{Layout, Piece, TensorSpec, size};
use super::view::Step;
use crate::llama::gguf::Value;

struct Family {
    /// Its `model_type` in `config.json`, and any other that the same model has.
    model_types: &'static [&'static str],
    /// As JSON, the values that Transformers gives the keys which a `config.json` may leave out.
    defaults: &'static str,
    /// As JSON, the keys that would change the arithmetic, with the only value that is implemented.
    fixed: &'static str,
    body: Body,
}

enum Body {
    /// A decoder whose tensors are named as Llama's are.
    Decoder(Decoder),
    /// Any other model, by a function of its own.
    Odd(fn(&Config) -> Result<Layout, ImportError>),
}

const LLAMA: Decoder = Decoder {
    architecture: "llama",
    interleaves_rope: true,
    rope_scalings: &["linear", "llama3", "yarn", "longrope"],
    has_bias_keys: true,
    ..Decoder::USUAL
};
const QWEN3: Decoder =
    Decoder { architecture: "qwen3", qk_norm: QkNorm::PerHead, sliding: Sliding::Qwen, ..Decoder::USUAL };
const OLMO2: Decoder = Decoder {
    architecture: "olmo2",
    norms: &[("post_attention_norm", "post_attention_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")],
    qk_norm: QkNorm::Whole,
    has_free_head_size: false,
    needs_own_head: true,
    ..Decoder::USUAL
};

const FAMILIES: &[Family] = &[
    Family {
        model_types: &["llama"],
        defaults: "{}",
        fixed: r#"{"rope_interleaved": false}"#,
        body: Body::Decoder(LLAMA),
    },
    Family {
        model_types: &["mistral"],
        defaults: r#"{"sliding_window": 4096}"#,
        fixed: "{}",
        body: Body::Decoder(Decoder { sliding: Sliding::All, ..LLAMA }),
    },
    Family {
        model_types: &["mixtral"],
        defaults: r#"{"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}"#,
        fixed: "{}",
        body: Body::Decoder(Decoder { sliding: Sliding::All, mlp: Mlp::Experts(experts::MIXTRAL), ..LLAMA }),
    },
    Family {
        model_types: &["qwen2"],
        defaults: r#"{"sliding_window": 4096, "max_window_layers": 28}"#,
        fixed: r#"{"dual_chunk_attention_config": null}"#,
        body: Body::Decoder(Decoder {
            architecture: "qwen2",
            has_qkv_bias: true,
            has_free_head_size: false,
            sliding: Sliding::Qwen,
            ..Decoder::USUAL
        }),
    },
    Family {
        model_types: &["qwen3"],
        defaults: r#"{"head_dim": 128, "sliding_window": 4096, "max_window_layers": 28}"#,
        fixed: r#"{"attention_bias": false}"#,
        body: Body::Decoder(QWEN3),
    },
    Family {
        model_types: &["qwen3_moe"],
        defaults: r#"{"norm_topk_prob": false, "num_experts_per_tok": 8, "moe_intermediate_size": 768}"#,
        fixed: r#"{"attention_bias": false, "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": [],
            "use_sliding_window": false}"#,
        body: Body::Decoder(Decoder { architecture: "qwen3moe", mlp: Mlp::Experts(experts::QWEN), ..QWEN3 }),
    },
    Family {
        model_types: &["qwen3_5_text"],
        defaults: qwen3_5::DEFAULTS,
        fixed: qwen3_5::FIXED,
        body: Body::Decoder(qwen3_5::DENSE),
    },
    Family {
        model_types: &["qwen3_5_moe_text"],
        defaults: qwen3_5::MOE_DEFAULTS,
        fixed: qwen3_5::FIXED,
        body: Body::Decoder(qwen3_5::MOE),
    },
    Family {
        model_types: &["gemma2"],
        defaults: r#"{"vocab_size": 256000, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "final_logit_softcapping": 30, "attn_logit_softcapping": 50}"#,
        fixed: r#"{"attention_bias": false, "use_bidirectional_attention": false, "tie_word_embeddings": true}"#,
        body: Body::Decoder(gemma::GEMMA2),
    },
    Family {
        model_types: &["gemma3_text"],
        defaults: r#"{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "max_position_embeddings": 131072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "rope_theta": 1e6}"#,
        fixed: r#"{"attention_bias": false, "use_bidirectional_attention": false, "attn_logit_softcapping": null}"#,
        body: Body::Decoder(gemma::GEMMA3),
    },
    Family {
        model_types: &["gemma4_text"],
        defaults: gemma4::DEFAULTS,
        fixed: gemma4::FIXED,
        body: Body::Odd(gemma4::layout),
    },
    Family {
        model_types: &["gemma4_unified_text"],
        defaults: gemma4::UNIFIED_DEFAULTS,
        fixed: gemma4::FIXED,
        body: Body::Odd(gemma4::layout),
    },
    Family {
        model_types: &["gpt_oss"],
        defaults: gpt_oss::DEFAULTS,
        fixed: gpt_oss::FIXED,
        body: Body::Decoder(gpt_oss::GPT_OSS),
    },
    Family {
        model_types: &["olmo2"],
        defaults: r#"{"rms_norm_eps": 1e-5}"#,
        fixed: r#"{"attention_bias": false}"#,
        body: Body::Decoder(OLMO2),
    },
    Family {
        model_types: &["olmo3"],
        defaults: r#"{"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096}"#,
        fixed: r#"{"attention_bias": false}"#,
        body: Body::Decoder(Decoder { sliding: Sliding::AllButEvery(4), finish: decoder::finish_olmo3, ..OLMO2 }),
    },
    Family {
        model_types: &["phi3"],
        defaults: r#"{"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}"#,
        fixed: r#"{"attention_bias": false, "mlp_bias": false, "lm_head_bias": false}"#,
        body: Body::Decoder(Decoder {
            architecture: "phi3",
            fuses_qkv: true,
            mlp: Mlp::Fused,
            has_free_head_size: false,
            has_partial_rope: true,
            rope_scalings: &["longrope"],
            sliding: Sliding::All,
            ..Decoder::USUAL
        }),
    },
    Family {
        model_types: &["granite"],
        defaults: "{}",
        fixed: "{}",
        body: Body::Decoder(Decoder {
            architecture: "granite",
            numbers: &[
                ("attention.scale", "attention_multiplier"),
                ("embedding_scale", "embedding_multiplier"),
                ("residual_scale", "residual_multiplier"),
                ("logit_scale", "logits_scaling"),
            ],
            ..LLAMA
        }),
    },
    Family {
        model_types: &["smollm3"],
        defaults: r#"{"rope_theta": 2e6, "tie_word_embeddings": true}"#,
        fixed: r#"{"attention_bias": false, "mlp_bias": false, "use_sliding_window": false}"#,
        body: Body::Decoder(Decoder {
            architecture: "smollm3",
            interleaves_rope: true,
            finish: decoder::finish_smollm3,
            ..Decoder::USUAL
        }),
    },
    Family { model_types: &["gpt2"], defaults: "{}", fixed: "{}", body: Body::Odd(gpt2::layout) },
    Family {
        model_types: &["gpt_neox"],
        defaults: r#"{"rotary_pct": 0.25, "rotary_emb_base": 10000}"#,
        fixed: r#"{"attention_bias": true}"#,
        body: Body::Odd(gpt_neox::layout),
    },
    Family { model_types: &["bert"], defaults: "{}", fixed: bert::FIXED, body: Body::Odd(bert::layout) },
    Family {
        model_types: &["roberta", "xlm-roberta"],
        defaults: r#"{"pad_token_id": 1}"#,
        fixed: bert::FIXED,
        body: Body::Odd(bert::roberta_layout),
    },
];

/// A multimodal checkpoint, whose language model is described by its `text_config`.
struct Multimodal {
    model_types: &'static [&'static str],
    text_model_type: &'static str,
    /// The prefixes of the other parts' tensors.
    other_parts: &'static [&'static str],
    /// Without it, only the language model is imported.
    projector: Option<ProjectorLayout>,
}

/// Returns a projector's layout, given `config.json` and `preprocessor_config.json`.
type ProjectorLayout = fn(&Config, &Config) -> Result<Layout, ImportError>;

const MULTIMODAL: &[Multimodal] = &[
    Multimodal {
        model_types: &["idefics3", "smolvlm"],
        text_model_type: "llama",
        other_parts: &["vision_model.", "connector."],
        projector: Some(smolvlm::projector_layout),
    },
    Multimodal {
        model_types: &["gemma3"],
        text_model_type: "gemma3_text",
        other_parts: &["vision_tower.", "multi_modal_projector."],
        projector: None,
    },
    Multimodal {
        model_types: &["gemma4"],
        text_model_type: "gemma4_text",
        other_parts: gemma4::OTHER_PARTS,
        projector: None,
    },
    Multimodal {
        model_types: &["gemma4_unified"],
        text_model_type: "gemma4_unified_text",
        other_parts: gemma4::OTHER_PARTS,
        projector: None,
    },
    Multimodal {
        model_types: &["qwen3_5"],
        text_model_type: "qwen3_5_text",
        other_parts: &["visual."],
        projector: None,
    },
    Multimodal {
        model_types: &["qwen3_5_moe"],
        text_model_type: "qwen3_5_moe_text",
        other_parts: &["visual."],
        projector: None,
    },
];

/// What a checkpoint's `config.json` turned out to describe.
pub(super) struct Recognised {
    /// The language model's GGUF.
    pub layout: Layout,
    /// The language model's settings, with their defaults.
    pub text_config: Config,
    pub projector: Option<ProjectorLayout>,
}

/// Finds a checkpoint's family. Refuses one that has none here, or that has a setting which is not implemented.
pub(super) fn recognise(config: &Config) -> Result<Recognised, ImportError> {
    let Some(name) = model_type(config) else { return refuse("config.json names no architecture") };
    // Phi-3's repositories still have the code from before Transformers had it, which Transformers does not run.
    if !config.0["auto_map"].is_null() && name != "phi3" {
        return refuse("it brings its own modelling code (`auto_map`)");
    }
    let quantization = &config.0["quantization_config"];
    if !(quantization.is_null() || name == "gpt_oss" && quantization["quant_method"] == "mxfp4") {
        return refuse("its weights are already quantised (`quantization_config`)");
    }
    let multimodal = MULTIMODAL.iter().find(|it| it.model_types.contains(&name.as_str()));
    let text_name = multimodal.map_or(name.as_str(), |it| it.text_model_type);
    let Some(family) = FAMILIES.iter().find(|it| it.model_types.contains(&text_name)) else {
        let class = config.0["architectures"][0].as_str().map(|class| format!("{class}, of the model type "));
        let known = Vec::from_iter(FAMILIES.iter().flat_map(|it| it.model_types).copied()).join(", ");
        return refuse(format!(
            "its architecture is {}`{name}`, and these are imported: {known}",
            class.unwrap_or_default()
        ));
    };
    let text =
        multimodal.map_or_else(|| Ok(config.clone()), |it| text_config(config, it))?.with_defaults(family.defaults);
    text.expect_all(family.fixed)?;
    let mut layout = match &family.body {
        Body::Decoder(decoder) => decoder.layout(&text)?,
        Body::Odd(layout) => layout(&text)?,
    };
    layout.ignored_prefixes.extend(multimodal.iter().flat_map(|it| it.other_parts));
    Ok(Recognised { layout, text_config: text, projector: multimodal.and_then(|it| it.projector) })
}

/// The `model_type`. A few classes count for more than that, or stand in for it.
fn model_type(config: &Config) -> Option<String> {
    let by_class = match config.0["architectures"][0].as_str() {
        Some("LlamaForCausalLM") => Some("llama"),
        Some("MistralForCausalLM") => Some("mistral"),
        Some("GPT2LMHeadModel" | "GPT2Model") => Some("gpt2"),
        Some("Idefics3ForConditionalGeneration" | "SmolVLMForConditionalGeneration") => Some("idefics3"),
        _ => None,
    };
    by_class.or(config.0["model_type"].as_str()).or(config.0["architectures"][0].as_str()).map(str::to_owned)
}

fn text_config(config: &Config, multimodal: &Multimodal) -> Result<Config, ImportError> {
    let mut text = Config(config.0["text_config"].clone());
    text.expect("model_type", &[multimodal.text_model_type.into()])?;
    if let (Some(tied), Some(text)) = (config.0.get("tie_word_embeddings"), text.0.as_object_mut()) {
        text.insert("tie_word_embeddings".into(), tied.clone());
    }
    Ok(text)
}

/// The key that says which form of GELU an activation function of Transformers is.
fn gelu(activation: &Json) -> Result<(&'static str, Value), ImportError> {
    let form = match activation.as_str() {
        Some("gelu" | "gelu_python") => "erf",
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_accurate") => "tanh",
        _ => {
            return refuse(format!("its activation function is {activation}, and this family is imported with a GELU"));
        }
    };
    Ok(("tapline.gelu", Value::Text(form.into())))
}
