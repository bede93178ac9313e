//! Qwen 3.5, Gemma 4 and gpt-oss: the settings that are refused, and YaRN's own frequencies. `gpu-kit/families.py` compares
//! their rows with Transformers.

use serde_json::{Value as Json, json};

use crate::import::{PIPELINE, edit, with_checkpoint};
use crate::support::*;

#[test]
fn a_setting_that_llama_cpp_would_not_follow_is_refused() {
    let (sliding, full) = ("sliding_attention", "full_attention");
    let rope = |settings: Json| json!({"rope_parameters": {"full_attention": settings}});
    let cases = [
        ("qwen3_5_text", json!({"rms_norm_eps": 1e-5}), "`rms_norm_eps: "),
        ("qwen3_5_text", json!({"attn_output_gate": false}), "`attn_output_gate: false`"),
        ("qwen3_5_text", json!({"linear_value_head_dim": 64}), "value heads of size 64"),
        ("qwen3_5_text", json!({"layer_types": vec![full; 6]}), "all of one type"),
        ("qwen3_5_text", json!({"layer_types": vec![sliding; 6]}), "`layer_types` is not"),
        ("qwen3_5_text", json!({"rope_parameters": {"mrope_section": [8, 8, 8]}}), "`mrope_section: [8,8,8]`"),
        ("qwen3_5_text", json!({"quantization_config": {"quant_method": "mxfp4"}}), "already quantised"),
        ("gemma4_text", json!({"use_bidirectional_attention": "all"}), "`use_bidirectional_attention: \"all\"`"),
        ("gemma4_text", json!({"num_hidden_layers": 5}), "its last layer has a sliding window"),
        ("gemma4_text", json!({"num_kv_shared_layers": 2}), "2 layers with shared keys"),
        ("gemma4_text", json!({"num_kv_shared_layers": 9}), "9 layers with shared keys"),
        ("gemma4_text", json!({"per_layer_config": {"1": {"head_dim": 8}}}), "changes a sliding layer"),
        ("gemma4_text", json!({"per_layer_config": {"5": {"hidden_size": 8}}}), "`hidden_size` in `per_layer_config`"),
        ("gemma4_text", json!({"vocab_size_per_layer_input": 7}), "`vocab_size_per_layer_input: 7`"),
        ("gemma4_text", rope(json!({"rope_type": "proportional", "factor": 2})), "the RoPE setting `factor`"),
        ("gemma4_text", rope(json!({"rope_type": "linear", "factor": 2})), "RoPE scaling is `linear`"),
        ("gpt_oss", json!({"swiglu_limit": 5.0}), "`swiglu_limit: 5.0`"),
        ("gpt_oss", json!({"attention_bias": false}), "`attention_bias: false`"),
        ("gpt_oss", json!({"quantization_config": {"quant_method": "fp8"}}), "already quantised"),
        ("gpt_oss", json!({"rope_scaling": {"rope_type": "yarn", "beta_fast": 0.01}}), "no range of frequencies"),
    ];
    let work = Work::new().with_own_caches();
    for (model_type, settings, reason) in cases {
        let mut config = json!({
            "model_type": model_type, "vocab_size": 384, "hidden_size": 64, "intermediate_size": 64,
            "num_hidden_layers": 6, "num_attention_heads": 8, "max_position_embeddings": 256, "num_local_experts": 4,
        });
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        work.write("checkpoint/config.json", config.to_string());
        assert_mentions(&work.refused(2, PIPELINE, &[]), &[reason]);
    }
}

#[test]
fn yarn_that_is_not_rounded_holds_with_any_kernels_and_on_a_gpu() {
    let work = with_checkpoint();
    let rows = |work: &Work, truncate: bool, sets: &[&str]| {
        let rope = json!({"rope_type": "yarn", "rope_theta": 100, "factor": 8, "truncate": truncate});
        edit(work, "config.json", &["rope_parameters"], rope);
        edit(work, "config.json", &["max_position_embeddings"], json!(256));
        work.run(PIPELINE, &[&[id_prompts(&[ids(1, 90)]).as_str(), "model.weights=f32"], sets].concat())
    };
    let error = |run: &Run, other: &Run| {
        row_errors(run.array("x").view(), other.array("x").view()).into_iter().fold(0.0, f32::max)
    };
    let expected = rows(&work, false, &[]);
    assert!(error(&rows(&work, true, &[]), &expected) > 1e-2);
    assert!(error(&rows(&work, false, &["session={kernels: stock, precision: fast}"]), &expected) < 5e-3);

    #[cfg(all(target_os = "linux", not(any(feature = "cuda", feature = "vulkan"))))]
    {
        let work = with_checkpoint().with_mock_gpus(&[mock_gpu::GIB]);
        let split = rows(&work, false, &["model.gpu_layers=3"]);
        assert_eq!(split.manifest()["device"], "CUDA0 (mock), CPU");
        assert!(error(&split, &expected) < 1e-4);
    }
}
