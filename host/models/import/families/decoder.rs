//! Decoders whose settings and tensors are named as Llama's are, in llama.cpp's terms.

use serde_json::json;

use super::experts::Experts;
use super::rope::Rope;
use super::window::Sliding;
use super::{Config, ImportError, Layout, TensorSpec, Value, gelu, refuse, size};

/// How a family differs from the usual decoder.
pub(super) struct Decoder {
    /// llama.cpp's name for it.
    pub architecture: &'static str,
    /// The norms of a block, by llama.cpp's name and by Transformers'.
    pub norms: &'static [(&'static str, &'static str)],
    pub qk_norm: QkNorm,
    /// Whether Q, K and V are one matrix.
    pub fuses_qkv: bool,
    /// Whether Q, K and V always have biases.
    pub has_qkv_bias: bool,
    /// Whether `attention_bias` and `mlp_bias` give each matrix of their half a bias.
    pub has_bias_keys: bool,
    /// Whether llama.cpp allows heads that do not add up to the width.
    pub has_free_head_size: bool,
    /// Whether llama.cpp wants the output head as a tensor even if it is tied.
    pub needs_own_head: bool,
    /// Whether llama.cpp rotates neighbouring values against each other, where Transformers rotates a head's halves.
    pub interleaves_rope: bool,
    /// Whether a part of each head can be left unrotated.
    pub has_partial_rope: bool,
    pub rope_scalings: &'static [&'static str],
    /// Further RoPE settings, which `finish` deals with.
    pub rope_keys: &'static [&'static str],
    pub sliding: Sliding,
    pub mlp: Mlp,
    /// Whether the MLP's gate is the GELU that `hidden_activation` names, in place of SiLU.
    pub has_gelu: bool,
    /// Positive numbers that default to 1, by llama.cpp's key and by Transformers'.
    pub numbers: &'static [(&'static str, &'static str)],
    /// Adds or checks what is odd about the family.
    pub finish: fn(&Config, &Sizes, &mut Layout) -> Result<(), ImportError>,
}

/// The norms of queries and keys.
#[derive(PartialEq)]
pub(super) enum QkNorm {
    None,
    /// Each head is normed by itself.
    PerHead,
    /// All heads are normed together.
    Whole,
}

pub(super) enum Mlp {
    Gated,
    /// The gate's matrix and the up projection are one.
    Fused,
    Experts(Experts),
    /// `finish` adds it.
    Odd,
}

pub(super) struct Sizes {
    pub vocab: usize,
    pub width: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head: usize,
}

impl Sizes {
    pub fn read(config: &Config) -> Result<Self, ImportError> {
        let (width, hidden) = (config.size("hidden_size")?, config.size("intermediate_size")?);
        let (layers, vocab) = (config.layers("num_hidden_layers")?, config.size("vocab_size")?);
        let heads = config.size("num_attention_heads")?;
        let (kv_heads, head) =
            (config.size_or("num_key_value_heads", heads)?, config.size_or("head_dim", width / heads)?);
        if head == 0 || head % 2 != 0 || heads % kv_heads != 0 {
            return refuse(format!("{heads} heads of size {head} over {kv_heads} key heads do not fit together"));
        }
        Ok(Self { vocab, width, hidden, layers, heads, kv_heads, head })
    }

    /// Refuses heads that do not add up to the width.
    pub fn require_whole_heads(&self) -> Result<(), ImportError> {
        let Self { heads, head, width, .. } = self;
        match heads * head == *width {
            true => Ok(()),
            false => refuse(format!("{heads} heads of size {head} are not its width of {width}, as llama.cpp needs")),
        }
    }
}

impl Decoder {
    pub const USUAL: Self = Self {
        architecture: "",
        norms: &[("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")],
        qk_norm: QkNorm::None,
        fuses_qkv: false,
        has_qkv_bias: false,
        has_bias_keys: false,
        has_free_head_size: true,
        needs_own_head: false,
        interleaves_rope: false,
        has_partial_rope: false,
        rope_scalings: &["linear", "yarn"],
        rope_keys: &[],
        sliding: Sliding::None,
        mlp: Mlp::Gated,
        has_gelu: false,
        numbers: &[],
        finish: |_, _, _| Ok(()),
    };

    /// The prefixes that the language model's tensors have, alone or in a multimodal checkpoint.
    pub const PREFIXES: [&str; 5] =
        ["model.language_model.", "language_model.model.", "language_model.", "model.text_model.", "model."];

    pub fn layout(&self, config: &Config) -> Result<Layout, ImportError> {
        let sizes @ Sizes { vocab, width, hidden, layers, heads, kv_heads, head } = Sizes::read(config)?;
        let mut rope = Rope::read(config)?;
        if self.architecture == "phi3" && ["su", "yarn"].contains(&rope.kind.as_str()) {
            // These are its first checkpoints' names for LongRoPE.
            rope.kind = "longrope".into();
        }
        if rope.share != 1.0 && !self.has_partial_rope {
            return refuse(format!("`partial_rotary_factor: {}` is not supported", rope.share));
        }
        if !self.has_free_head_size {
            sizes.require_whole_heads()?;
        }
        let mut layout = Layout {
            architecture: self.architecture,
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
                ("rope.dimension_count", size(rope.dimensions(head)?)),
            ],
            tensors: vec![
                TensorSpec::new("token_embd.weight", "embed_tokens.weight", &[vocab, width]),
                TensorSpec::new("output_norm.weight", "norm.weight", &[width]),
            ],
            prefixes: Self::PREFIXES.into(),
            ignored_suffixes: vec!["rotary_emb.inv_freq"],
            ..Layout::default()
        };
        let is_tied = config.flag("tie_word_embeddings", false);
        layout.add_output_head(is_tied, vocab, width);
        if is_tied && self.needs_own_head {
            layout.tensors.push(TensorSpec::new("output.weight", "embed_tokens.weight", &[vocab, width]));
        }
        rope.add(&mut layout, head, self.rope_scalings, self.rope_keys)?;
        self.sliding.add(config, layers, &mut layout)?;
        match self.has_gelu {
            true => layout.other_metadata.push(gelu(
                config.0.get("hidden_activation").filter(|it| !it.is_null()).unwrap_or(&json!("gelu_pytorch_tanh")),
            )?),
            false => config.expect("hidden_act", &[json!("silu"), json!("swish")])?,
        }
        for (name, key) in self.numbers {
            layout.metadata.push((name, Value::F32(config.number(key, Some(1.0))? as f32)));
        }
        if let Mlp::Experts(experts) = &self.mlp {
            experts.add_settings(config, &mut layout)?;
        }
        (0..layers).try_for_each(|layer| self.add_block(config, &sizes, layer, &mut layout))?;
        (self.finish)(config, &sizes, &mut layout)?;
        Ok(layout)
    }

    pub fn add_block(
        &self,
        config: &Config,
        sizes: &Sizes,
        layer: usize,
        layout: &mut Layout,
    ) -> Result<(), ImportError> {
        let Sizes { width, hidden, heads, kv_heads, head, .. } = *sizes;
        let (queries, keys) = (heads * head, kv_heads * head);
        let [attention_bias, mlp_bias] =
            ["attention_bias", "mlp_bias"].map(|it| self.has_bias_keys && config.flag(it, false));
        let qkv_bias = attention_bias || self.has_qkv_bias;

        let mut add = |name: &str, source: &str, shape: &[usize], has_bias: bool| {
            for (part, shape) in [("weight", shape)].into_iter().chain(has_bias.then_some(("bias", &shape[..1]))) {
                let spec = TensorSpec::new(
                    &format!("blk.{layer}.{name}.{part}"),
                    &format!("layers.{layer}.{source}.{part}"),
                    shape,
                );
                let is_interleaved = self.interleaves_rope && ["attn_q", "attn_k"].contains(&name);
                layout.tensors.push(match is_interleaved {
                    true => spec.reorder_rows(&[shape[0] / head, 2, head / 2], &[0, 2, 1]),
                    false => spec,
                });
            }
        };
        self.norms.iter().for_each(|(name, source)| add(name, source, &[width], false));
        if self.fuses_qkv {
            add("attn_qkv", "self_attn.qkv_proj", &[queries + 2 * keys, width], qkv_bias);
        } else {
            add("attn_q", "self_attn.q_proj", &[queries, width], qkv_bias);
            add("attn_k", "self_attn.k_proj", &[keys, width], qkv_bias);
            add("attn_v", "self_attn.v_proj", &[keys, width], qkv_bias);
        }
        add("attn_output", "self_attn.o_proj", &[width, queries], attention_bias);
        if self.qk_norm != QkNorm::None {
            let [queries, keys] = if self.qk_norm == QkNorm::PerHead { [head; 2] } else { [queries, keys] };
            add("attn_q_norm", "self_attn.q_norm", &[queries], false);
            add("attn_k_norm", "self_attn.k_norm", &[keys], false);
        }
        match &self.mlp {
            Mlp::Gated => {
                add("ffn_gate", "mlp.gate_proj", &[hidden, width], mlp_bias);
                add("ffn_up", "mlp.up_proj", &[hidden, width], mlp_bias);
            }
            Mlp::Fused => add("ffn_up", "mlp.gate_up_proj", &[2 * hidden, width], mlp_bias),
            Mlp::Experts(experts) => return experts.add_block(config, layer, layout),
            Mlp::Odd => return Ok(()),
        }
        add("ffn_down", "mlp.down_proj", &[width, hidden], mlp_bias);
        Ok(())
    }
}

/// llama.cpp gives OLMo 3's sliding layers the base of the others, and no scaling.
pub(super) fn finish_olmo3(config: &Config, _: &Sizes, _: &mut Layout) -> Result<(), ImportError> {
    let (full, sliding) = (Rope::read(config)?, Rope::of_sliding_layers(config, 500_000.0)?);
    match sliding.kind == "default" && (sliding.base, sliding.share) == (full.base, full.share) {
        true => Ok(()),
        false => refuse("its sliding layers have a RoPE scaling, or another `rope_theta` than the others"),
    }
}

/// llama.cpp leaves RoPE out of every fourth layer of SmolLM3, whatever the GGUF says.
pub(super) fn finish_smollm3(config: &Config, sizes: &Sizes, _: &mut Layout) -> Result<(), ImportError> {
    match config.0["no_rope_layers"].is_null() {
        true => config.expect("no_rope_layer_interval", &[json!(4)]),
        false => config.expect("no_rope_layers", &[(1..=sizes.layers).map(|it| u8::from(it % 4 != 0)).collect()]),
    }
}
