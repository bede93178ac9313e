//! The architectures that differ from Llama by more than a norm or two.

use super::*;

const EXPERTS: usize = 4;

impl Tiny {
    /// A Llama with experts.
    pub fn mixtral() -> Self {
        let mut model = Self::new("llama");
        model.experts();
        model
    }

    pub(super) fn mixture_of_experts(&mut self) {
        self.transformer();
        self.experts();
    }

    fn experts(&mut self) {
        self.remove(&["ffn_up", "ffn_gate", "ffn_down"]);
        self.sizes(&[("expert_count", EXPERTS), ("expert_used_count", 2), ("expert_feed_forward_length", HIDDEN)]);
        self.add_to_blocks("ffn_gate_inp.weight", &[WIDTH, EXPERTS]);
        self.add_to_blocks("ffn_gate_exps.weight", &[WIDTH, HIDDEN, EXPERTS]);
        self.add_to_blocks("ffn_up_exps.weight", &[WIDTH, HIDDEN, EXPERTS]);
        self.add_to_blocks("ffn_down_exps.weight", &[HIDDEN, WIDTH, EXPERTS]);
    }

    pub(super) fn gpt_oss(&mut self) {
        self.mixture_of_experts();
        self.remove(&["ffn_norm"]);
        self.sizes(&[("attention.sliding_window", 8)]);
        let blocks: [(&str, &[usize]); 7] = [
            ("post_attention_norm.weight", &[WIDTH]),
            ("attn_sinks.weight", &[WIDTH / HEAD]),
            ("attn_output.bias", &[WIDTH]),
            ("ffn_gate_inp.bias", &[EXPERTS]),
            ("ffn_gate_exps.bias", &[HIDDEN, EXPERTS]),
            ("ffn_up_exps.bias", &[HIDDEN, EXPERTS]),
            ("ffn_down_exps.bias", &[WIDTH, EXPERTS]),
        ];
        blocks.into_iter().for_each(|(name, shape)| self.add_to_blocks(name, shape));
        self.add("output.weight", &[WIDTH, VOCAB]);
    }

    pub(super) fn olmo2(&mut self) {
        self.transformer();
        self.remove(&["attn_norm", "ffn_norm"]);
        for norm in ["attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"] {
            self.add_to_blocks(&format!("{norm}.weight"), &[WIDTH]);
        }
        self.add("output.weight", &[WIDTH, VOCAB]);
    }

    pub(super) fn granite(&mut self) {
        self.transformer();
        for (key, scale) in [("logit_scale", 2.0), ("residual_scale", 0.25), ("embedding_scale", 3.0)] {
            self.set(&format!("granite.{key}"), Value::F32(scale));
        }
    }

    pub(super) fn phi3(&mut self) {
        self.transformer();
        self.remove(&["ffn_gate", "ffn_up"]);
        self.add_to_blocks("ffn_up.weight", &[WIDTH, 2 * HIDDEN]);
    }

    /// GPT-NeoX, Phi-2 or Falcon. The MLP's width is no multiple of a vector register's.
    pub(super) fn parallel_branches(&mut self) {
        let hidden = HIDDEN + 3;
        self.sizes(&[("feed_forward_length", hidden), ("attention.head_count", WIDTH / HEAD)]);
        self.set("gptneox.use_parallel_residual", Value::Bool(true));
        let products = [
            ("attn_qkv", [WIDTH, 3 * WIDTH]),
            ("attn_output", [WIDTH, WIDTH]),
            ("ffn_up", [WIDTH, hidden]),
            ("ffn_down", [hidden, WIDTH]),
        ];
        for (name, shape) in products {
            self.add_to_blocks(&format!("{name}.weight"), &shape);
            if self.architecture != "falcon" {
                self.add_to_blocks(&format!("{name}.bias"), &shape[1..]);
            }
        }
        for part in ["weight", "bias"] {
            self.add(&format!("output_norm.{part}"), &[WIDTH]);
            self.add_to_blocks(&format!("attn_norm.{part}"), &[WIDTH]);
            if self.architecture == "gptneox" {
                self.add_to_blocks(&format!("ffn_norm.{part}"), &[WIDTH]);
            }
        }
        self.add("output.weight", &[WIDTH, VOCAB]);
        if self.architecture == "phi2" {
            self.add("output.bias", &[VOCAB]);
        }
    }

    pub(super) fn t5_encoder(&mut self) {
        self.transformer();
        self.sizes(&[("attention.relative_buckets_count", 32)]);
        self.add("blk.0.attn_rel_b.weight", &[WIDTH / HEAD, 32]);
        for (info, _) in &mut self.tensors[1..] {
            info.name = format!("enc.{}", info.name.replace("attn_output", "attn_o"));
        }
    }

    pub(super) fn bert(&mut self) {
        self.attention_and_mlp();
        self.set(&format!("{}.attention.causal", self.architecture), Value::Bool(false));
        self.set("tokenizer.ggml.token_type_count", Value::U32(2));
        self.add("token_types.weight", &[WIDTH, 2]);
        self.add_to_blocks("attn_output.bias", &[WIDTH]);
        self.add_to_blocks("ffn_down.bias", &[WIDTH]);
        if self.architecture == "bert" {
            self.add("position_embd.weight", &[WIDTH, CONTEXT]);
        } else {
            // Jina's has ALiBi, and one product for the gate and for what that multiplies.
            self.remove(&["ffn_up"]);
            self.add_to_blocks("ffn_up.weight", &[WIDTH, 2 * HIDDEN]);
        }
        for part in ["weight", "bias"] {
            self.add(&format!("token_embd_norm.{part}"), &[WIDTH]);
            self.add_to_blocks(&format!("attn_output_norm.{part}"), &[WIDTH]);
            self.add_to_blocks(&format!("layer_output_norm.{part}"), &[WIDTH]);
        }
    }

    pub(super) fn mamba(&mut self) {
        let (inner, state, rank, kernel) = (2 * WIDTH, 16, 4, 4);
        self.sizes(&[("ssm.inner_size", inner), ("ssm.state_size", state), ("ssm.time_step_rank", rank)]);
        self.sizes(&[("ssm.conv_kernel", kernel), ("feed_forward_length", 0), ("attention.head_count", 0)]);
        self.add("output_norm.weight", &[WIDTH]);
        let blocks: [(&str, &[usize]); 10] = [
            ("attn_norm.weight", &[WIDTH]),
            ("ssm_in.weight", &[WIDTH, 2 * inner]),
            ("ssm_conv1d.weight", &[kernel, inner]),
            ("ssm_conv1d.bias", &[inner]),
            ("ssm_x.weight", &[inner, rank + 2 * state]),
            ("ssm_dt.weight", &[rank, inner]),
            ("ssm_dt.bias", &[inner]),
            ("ssm_a", &[state, inner]),
            ("ssm_d", &[inner]),
            ("ssm_out.weight", &[inner, WIDTH]),
        ];
        blocks.into_iter().for_each(|(name, shape)| self.add_to_blocks(name, shape));
    }

    pub(super) fn gemma4(&mut self) {
        self.transformer();
        self.gemma4_attention();
        self.sizes(&[("embedding_length_per_layer_input", 0)]);
    }

    /// As the small trained ones: an embedding for each layer, a scale on each, and a last layer that
    /// reads the first one's cache.
    pub fn gemma4_with_extras() -> Self {
        let mut model = Self::new("gemma4");
        model.sizes(&[("embedding_length_per_layer_input", 8), ("attention.shared_kv_layers", 1)]);
        model.set("gemma4.attention.sliding_window_pattern", Value::Bools(vec![true, false, true]));
        model.add("per_layer_token_embd.weight", &[8 * LAYERS, VOCAB]);
        model.add("per_layer_model_proj.weight", &[WIDTH, 8 * LAYERS]);
        model.add("per_layer_proj_norm.weight", &[8]);
        model.add_to_blocks("inp_gate.weight", &[WIDTH, 8]);
        model.add_to_blocks("proj.weight", &[8, WIDTH]);
        model.add_to_blocks("post_norm.weight", &[WIDTH]);
        model.add_to_blocks("layer_output_scale.weight", &[1]);
        model
    }

    pub(super) fn gemma4_assistant(&mut self) {
        const OWN: usize = 24;
        self.tensors.clear();
        self.add("token_embd.weight", &[OWN, VOCAB]);
        self.gemma4_attention();
        self.sizes(&[("embedding_length", OWN), ("embedding_length_out", WIDTH), ("nextn_predict_layers", LAYERS)]);
        self.sizes(&[("feed_forward_length", HIDDEN), ("attention.head_count", WIDTH / HEAD)]);
        self.add("output_norm.weight", &[OWN]);
        self.add("nextn.pre_projection.weight", &[2 * WIDTH, OWN]);
        self.add("nextn.post_projection.weight", &[OWN, WIDTH]);
        for norm in ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"] {
            self.add_to_blocks(&format!("{norm}.weight"), &[OWN]);
        }
        let blocks: [(&str, &[usize]); 7] = [
            ("attn_q", &[OWN, WIDTH]),
            ("attn_q_norm", &[HEAD]),
            ("attn_output", &[WIDTH, OWN]),
            ("ffn_gate", &[OWN, HIDDEN]),
            ("ffn_up", &[OWN, HIDDEN]),
            ("ffn_down", &[HIDDEN, OWN]),
            ("layer_output_scale", &[1]),
        ];
        blocks.into_iter().for_each(|(name, shape)| self.add_to_blocks(&format!("{name}.weight"), shape));
    }

    fn gemma4_attention(&mut self) {
        self.sizes(
            &["key_length", "value_length", "key_length_swa", "value_length_swa"]
                .map(|key| format!("attention.{key}"))
                .each_ref()
                .map(|key| (key.as_str(), HEAD)),
        );
        self.sizes(&[("attention.sliding_window", 8)]);
        self.set(
            &format!("{}.attention.sliding_window_pattern", self.architecture),
            Value::Bools(vec![true, true, false]),
        );
        self.add("rope_freqs.weight", &[HEAD / 2]);
        self.tensors.last_mut().unwrap().1.fill(1.0);
    }

    /// Linear attention, full attention and linear attention, and then an MTP head.
    pub(super) fn qwen35(&mut self) {
        let (heads, kernel) = (WIDTH / HEAD, 4);
        self.sizes(&[("block_count", LAYERS + 1), ("nextn_predict_layers", 1), ("full_attention_interval", 2)]);
        self.sizes(&[("feed_forward_length", HIDDEN), ("attention.head_count", heads), ("rope.dimension_count", HEAD)]);
        self.sizes(&[("ssm.conv_kernel", kernel), ("ssm.inner_size", WIDTH), ("ssm.state_size", HEAD)]);
        self.sizes(&[("ssm.time_step_rank", heads), ("ssm.group_count", heads)]);
        self.set("qwen35.rope.dimension_sections", Value::I32s(vec![3, 3, 2, 0]));
        self.add("output_norm.weight", &[WIDTH]);
        let shared: [(&str, &[usize]); 5] = [
            ("attn_norm.weight", &[WIDTH]),
            ("post_attention_norm.weight", &[WIDTH]),
            ("ffn_gate.weight", &[WIDTH, HIDDEN]),
            ("ffn_up.weight", &[WIDTH, HIDDEN]),
            ("ffn_down.weight", &[HIDDEN, WIDTH]),
        ];
        let linear: [(&str, &[usize]); 9] = [
            ("attn_qkv.weight", &[WIDTH, 3 * WIDTH]),
            ("attn_gate.weight", &[WIDTH, WIDTH]),
            ("ssm_conv1d.weight", &[kernel, 3 * WIDTH]),
            ("ssm_dt.bias", &[heads]),
            ("ssm_a", &[heads]),
            ("ssm_beta.weight", &[WIDTH, heads]),
            ("ssm_alpha.weight", &[WIDTH, heads]),
            ("ssm_norm.weight", &[HEAD]),
            ("ssm_out.weight", &[WIDTH, WIDTH]),
        ];
        let full: [(&str, &[usize]); 6] = [
            ("attn_q.weight", &[WIDTH, 2 * WIDTH]),
            ("attn_k.weight", &[WIDTH, WIDTH]),
            ("attn_v.weight", &[WIDTH, WIDTH]),
            ("attn_output.weight", &[WIDTH, WIDTH]),
            ("attn_q_norm.weight", &[HEAD]),
            ("attn_k_norm.weight", &[HEAD]),
        ];
        for layer in 0..=LAYERS {
            for (name, shape) in shared.iter().chain(if layer % 2 == 0 { &linear[..] } else { &full }) {
                self.add(&format!("blk.{layer}.{name}"), shape);
            }
        }
        self.add(&format!("blk.{LAYERS}.nextn.eh_proj.weight"), &[2 * WIDTH, WIDTH]);
        ["enorm", "hnorm"].iter().for_each(|norm| self.add(&format!("blk.{LAYERS}.nextn.{norm}.weight"), &[WIDTH]));
    }
}
