//! Qwen 3.5, most of whose layers have a gated delta net in place of attention.

use serde_json::json;

use super::decoder::{Decoder, Mlp, QkNorm, Sizes};
use super::rope::Rope;
use super::{Config, ImportError, Layout, Piece, Step, TensorSpec, Value, experts, refuse, size};

pub(super) const DEFAULTS: &str = r#"{"head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 4}"#;
/// A mixture has no MLP that `intermediate_size` would describe.
pub(super) const MOE_DEFAULTS: &str =
    r#"{"head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 2, "intermediate_size": 1}"#;
/// llama.cpp normalises the delta net's queries and keys with `rms_norm_eps`, and Transformers always with 1e-6.
pub(super) const FIXED: &str = r#"{"attention_bias": false, "attn_output_gate": true, "rms_norm_eps": 1e-6,
    "mlp_only_layers": [], "norm_topk_prob": true}"#;

pub(super) const DENSE: Decoder = Decoder {
    architecture: "qwen35",
    norms: &[("attn_norm", "input_layernorm"), ("post_attention_norm", "post_attention_layernorm")],
    qk_norm: QkNorm::PerHead,
    has_partial_rope: true,
    rope_keys: &["mrope_section", "mrope_interleaved"],
    finish,
    ..Decoder::USUAL
};

pub(super) const MOE: Decoder =
    Decoder { architecture: "qwen35moe", mlp: Mlp::Experts(experts::QWEN), finish: finish_moe, ..DENSE };

/// The sizes of a gated delta net.
#[derive(Clone, Copy)]
struct DeltaNet {
    key_heads: usize,
    value_heads: usize,
    head: usize,
    /// The tokens that its convolution spans.
    kernel: usize,
}

fn finish(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    let (net, is_recurrent) = (DeltaNet::read(config)?, recurrent_layers(config, sizes.layers)?);
    // These norms multiply by 1 + their weight. The delta net's own, which is added below, does not.
    layout.change("norm.weight", |norm| norm.map(|weight| 1.0 + weight));
    for (layer, &is_recurrent) in is_recurrent.iter().enumerate() {
        let name = |name: &str| format!("blk.{layer}.{name}.weight");
        layout.tensors.retain(|it| it.name != name("attn_q"));
        if is_recurrent {
            let attention = ["attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm"].map(name);
            layout.tensors.retain(|it| !attention.contains(&it.name));
            net.add_block(layer, sizes.width, layout);
        } else {
            // Each head's queries are followed by the gate of its output.
            let (source, rows) = (format!("layers.{layer}.self_attn.q_proj.weight"), 2 * sizes.heads * sizes.head);
            layout.tensors.push(TensorSpec::new(&name("attn_q"), &source, &[rows, sizes.width]));
        }
    }
    layout.metadata.extend([
        ("rope.dimension_sections", rope_sections(config, sizes.head)?),
        ("attention.recurrent_layers", Value::Bools(is_recurrent)),
        ("ssm.conv_kernel", size(net.kernel)),
        ("ssm.inner_size", size(net.value_heads * net.head)),
        ("ssm.state_size", size(net.head)),
        ("ssm.time_step_rank", size(net.value_heads)),
        ("ssm.group_count", size(net.key_heads)),
    ]);
    // This is the head that drafts tokens, which Transformers leaves out too.
    layout.ignored_prefixes.push("mtp.");
    Ok(())
}

/// Adds the expert that every token goes through.
fn finish_moe(config: &Config, sizes: &Sizes, layout: &mut Layout) -> Result<(), ImportError> {
    let (hidden, width) = (config.size("shared_expert_intermediate_size")?, sizes.width);
    layout.metadata.push(("expert_shared_feed_forward_length", size(hidden)));
    for layer in 0..sizes.layers {
        let name = |name: &str| format!("blk.{layer}.ffn_{name}_shexp.weight");
        let source = |source: &str| format!("layers.{layer}.mlp.shared_expert{source}.weight");
        layout.tensors.extend([
            TensorSpec::new(&name("gate"), &source(".gate_proj"), &[hidden, width]),
            TensorSpec::new(&name("up"), &source(".up_proj"), &[hidden, width]),
            TensorSpec::new(&name("down"), &source(".down_proj"), &[width, hidden]),
            TensorSpec::joined(&name("gate_inp"), &[width], vec![Piece::new(&source("_gate"), &[1, width])]),
        ]);
    }
    finish(config, sizes, layout)
}

fn recurrent_layers(config: &Config, layers: usize) -> Result<Vec<bool>, ImportError> {
    let period = config.size_or("full_attention_interval", 4)?;
    let is_recurrent: Vec<_> = match config.0["layer_types"].as_array() {
        None => (1..=layers).map(|count| count % period != 0).collect(),
        Some(types)
            if types.len() == layers && types.iter().all(|it| it == "linear_attention" || it == "full_attention") =>
        {
            types.iter().map(|it| it == "linear_attention").collect()
        }
        Some(_) => {
            return refuse(format!(
                "`layer_types` is not `linear_attention` or `full_attention` for each of {layers} layers"
            ));
        }
    };
    match is_recurrent.contains(&true) && is_recurrent.contains(&false) {
        true => Ok(is_recurrent),
        false => refuse("its layers are all of one type"),
    }
}

/// RoPE's frequencies are dealt in turn to an image's time, height and width, which are the same in a text.
/// llama.cpp leaves those unrotated that are not dealt so.
fn rope_sections(config: &Config, head: usize) -> Result<Value, ImportError> {
    let rope = Rope::read(config)?;
    let pairs = rope.dimensions(head)? as i32 / 2;
    let sections = [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3];
    rope.settings.expect("mrope_section", &[json!(sections)])?;
    rope.settings.expect("mrope_interleaved", &[json!(true)])?;
    Ok(Value::I32s([&sections[..], &[0]].concat()))
}

impl DeltaNet {
    fn read(config: &Config) -> Result<Self, ImportError> {
        let (key_heads, value_heads) =
            (config.size_or("linear_num_key_heads", 16)?, config.size_or("linear_num_value_heads", 32)?);
        let (head, value_head) =
            (config.size_or("linear_key_head_dim", 128)?, config.size_or("linear_value_head_dim", 128)?);
        if head != value_head || value_heads % key_heads != 0 || value_heads * head > u32::MAX as usize {
            return refuse(format!(
                "its delta net has {value_heads} value heads of size {value_head} over {key_heads} key heads of size \
                 {head}, which llama.cpp cannot run"
            ));
        }
        Ok(Self { key_heads, value_heads, head, kernel: config.size_or("linear_conv_kernel_dim", 4)? })
    }

    /// Transformers has the value heads that share a key head side by side, and llama.cpp has them `key_heads` apart.
    /// This reorders an axis that has `each` elements for a value head.
    fn regroup(self, piece: Piece, axis: usize, each: usize) -> Piece {
        let mut order = Vec::from_iter(0..piece.shape.len() + 2);
        order.swap(axis, axis + 1);
        let extents = vec![self.key_heads, self.value_heads / self.key_heads, each];
        piece.then(Step::Split(axis, extents)).then(Step::Permute(order))
    }

    fn add_block(self, layer: usize, width: usize, layout: &mut Layout) {
        let Self { key_heads, value_heads, head, kernel } = self;
        let (queries_and_keys, values) = (2 * key_heads * head, value_heads * head);
        let channels = queries_and_keys + values;
        let name = |name: &str| format!("blk.{layer}.{name}");
        let source = |source: &str| format!("layers.{layer}.linear_attn.{source}");
        let by_head = |to: &str, from: &str, shape: &[usize], axis: usize| {
            let piece = self.regroup(Piece::new(&source(from), shape), axis, shape[axis] / value_heads);
            TensorSpec::joined(&name(to), shape, vec![piece])
        };
        let by_channel = |to: &str, from: &str, shape: &[usize]| {
            let rows = |range| Piece::new(&source(from), shape).then(Step::Slice(0, range));
            let pieces = vec![rows(0..queries_and_keys), self.regroup(rows(queries_and_keys..channels), 0, head)];
            TensorSpec::joined(&name(to), &[channels, shape[shape.len() - 1]], pieces)
        };
        layout.tensors.extend([
            by_channel("attn_qkv.weight", "in_proj_qkv.weight", &[channels, width]),
            by_channel("ssm_conv1d.weight", "conv1d.weight", &[channels, 1, kernel]).exact(),
            by_head("attn_gate.weight", "in_proj_z.weight", &[values, width], 0),
            by_head("ssm_alpha.weight", "in_proj_a.weight", &[value_heads, width], 0).exact(),
            by_head("ssm_beta.weight", "in_proj_b.weight", &[value_heads, width], 0).exact(),
            by_head("ssm_dt.bias", "dt_bias", &[value_heads], 0),
            by_head("ssm_a", "A_log", &[value_heads], 0).map(|logarithm| -logarithm.exp()),
            by_head("ssm_out.weight", "out_proj.weight", &[width, values], 1),
            TensorSpec::new(&name("ssm_norm.weight"), &source("norm.weight"), &[head]),
        ]);
    }
}
