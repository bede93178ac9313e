//! gpt-oss, with its attention sinks, and its experts that have biases and may be stored as MXFP4.

use super::decoder::{Decoder, Mlp, Sizes};
use super::window::Sliding;
use super::{Config, ImportError, Layout, Piece, Step, TensorSpec, experts};

pub(super) const DEFAULTS: &str = r#"{"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
    "rms_norm_eps": 1e-5, "attention_bias": true, "num_experts_per_tok": 4, "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}}"#;
pub(super) const FIXED: &str = r#"{"attention_bias": true, "swiglu_limit": 7}"#;

pub(super) const GPT_OSS: Decoder = Decoder {
    architecture: "gpt-oss",
    norms: &[("attn_norm", "input_layernorm"), ("post_attention_norm", "post_attention_layernorm")],
    has_bias_keys: true,
    needs_own_head: true,
    sliding: Sliding::AllButEvery(2),
    mlp: Mlp::Odd,
    finish,
    ..Decoder::USUAL
};

fn finish(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    let Sizes { width, hidden, heads, .. } = *sizes;
    let count = experts::add_settings(config, "num_experts_per_tok", hidden, layout)?;
    let is_mxfp4 = config.0["quantization_config"]["quant_method"] == "mxfp4";
    for layer in 0..sizes.layers {
        let name = |name: &str| format!("blk.{layer}.{name}");
        let source = |source: &str| format!("layers.{layer}.{source}");
        layout.tensors.extend([
            TensorSpec::new(&name("attn_sinks.weight"), &source("self_attn.sinks"), &[heads]),
            TensorSpec::new(&name("ffn_gate_inp.weight"), &source("mlp.router.weight"), &[count, width]).exact(),
            TensorSpec::new(&name("ffn_gate_inp.bias"), &source("mlp.router.bias"), &[count]),
        ]);
        // The rows of the gate alternate with those of the up projection.
        for (kind, stored, rows, columns, turn, turns) in [
            ("gate", "gate_up", hidden, width, 0, 2),
            ("up", "gate_up", hidden, width, 1, 2),
            ("down", "down", width, hidden, 0, 1),
        ] {
            let piece = |ending: &str, shape: &[usize]| {
                Piece::new(&source(&format!("mlp.experts.{stored}_proj{ending}")), shape)
            };
            let own = |it: Piece| it.then(Step::Split(1, vec![rows, turns])).then(Step::Slice(2, turn..turn + 1));
            let matrices = match is_mxfp4 {
                true => piece("_blocks", &[count, rows * turns, columns]),
                false => piece("", &[count, columns, rows * turns]).then(Step::Permute(vec![0, 2, 1])),
            };
            let (stem, biases) = (name(&format!("ffn_{kind}_exps")), own(piece("_bias", &[count, rows * turns])));
            let matrices = TensorSpec::joined(&format!("{stem}.weight"), &[count, rows, columns], vec![own(matrices)]);
            layout.tensors.extend([
                TensorSpec { is_mxfp4, ..matrices },
                TensorSpec::joined(&format!("{stem}.bias"), &[count, rows], vec![biases]).exact(),
            ]);
        }
    }
    Ok(())
}
