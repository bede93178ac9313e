//! Tiny random-weight GGUFs. A token is a byte, and 256 to 258 are control tokens.

mod families;
mod projectors;

use std::fs::File;
use std::path::Path;

use tapline::llama::gguf::{self, Storage, TensorInfo, Value};

pub const WIDTH: usize = 32;
pub const LAYERS: usize = 3;
pub const BOS: i32 = 256;
const VOCAB: usize = 259;
const HIDDEN: usize = 48;
const HEAD: usize = 16;
const CONTEXT: usize = 2048;

pub struct Tiny {
    pub metadata: Vec<(String, Value)>,
    pub tensors: Vec<(TensorInfo, Vec<f32>)>,
    architecture: &'static str,
    random: u32,
}

impl Tiny {
    pub fn new(architecture: &'static str) -> Self {
        let mut model = Self::empty(architecture);
        model.tokenizer();
        model.sizes(&[("context_length", CONTEXT), ("embedding_length", WIDTH), ("block_count", LAYERS)]);
        for epsilon in ["layer_norm_rms_epsilon", "layer_norm_epsilon"] {
            model.set(&format!("{architecture}.attention.{epsilon}"), Value::F32(1e-5));
        }
        model.add("token_embd.weight", &[WIDTH, VOCAB]);
        match architecture {
            "mamba" => model.mamba(),
            "bert" | "jina-bert-v2" => model.bert(),
            "gptneox" | "phi2" | "falcon" => model.parallel_branches(),
            "olmo2" => model.olmo2(),
            "granite" => model.granite(),
            "phi3" => model.phi3(),
            "gpt-oss" => model.gpt_oss(),
            "t5encoder" => model.t5_encoder(),
            "qwen3moe" => model.mixture_of_experts(),
            "gemma4" => model.gemma4(),
            "gemma4-assistant" => model.gemma4_assistant(),
            "qwen35" => model.qwen35(),
            _ => model.transformer(),
        }
        model
    }

    fn empty(architecture: &'static str) -> Self {
        let mut model = Self { metadata: Vec::new(), tensors: Vec::new(), architecture, random: 1 };
        model.set("general.architecture", Value::Text(architecture.into()));
        model
    }

    /// It only ever says `a` or `b`, so that another such model guesses right half the time.
    pub fn laconic(mut self) -> Self {
        if self.architecture != "gemma4-assistant" {
            self.add("output.weight", &[WIDTH, VOCAB]);
        }
        let head =
            if self.architecture == "gemma4-assistant" { self.tensors.first_mut() } else { self.tensors.last_mut() };
        let (info, values) = head.unwrap();
        let (width, row) = (info.shape[0], values[..info.shape[0]].to_vec());
        values.fill(0.0);
        for (index, value) in row.into_iter().enumerate() {
            (values[97 * width + index], values[98 * width + index]) = (value, -value);
        }
        self
    }

    /// A Llama whose logits are all zero.
    pub fn flat() -> Self {
        let mut model = Self::new("llama");
        model.tensors.iter_mut().find(|(info, _)| info.name == "output_norm.weight").unwrap().1.fill(0.0);
        model
    }

    /// With a SentencePiece tokenizer, which puts a space before each text. Its only pieces are
    /// `▁`, `a`, `b`, `▁a` and `▁b`, in place of bytes that UTF-8 never uses.
    pub fn with_sentence_piece(mut self) -> Self {
        let pieces = ["▁", "a", "b", "▁a", "▁b", "<s>", "</s>", "<|turn|>"].map(String::from);
        self.metadata.retain(|(key, _)| !key.ends_with(".pre") && !key.ends_with(".merges"));
        self.set("tokenizer.ggml.model", Value::Text("llama".into()));
        self.set(
            "tokenizer.ggml.tokens",
            Value::Texts((0..251).map(|byte| format!("<0x{byte:02X}>")).chain(pieces).collect()),
        );
        self.set("tokenizer.ggml.token_type", Value::I32s([vec![6; 251], vec![1; 5], vec![3; 3]].concat()));
        self
    }

    pub fn set(&mut self, key: &str, value: Value) -> &mut Self {
        self.metadata.retain(|(name, _)| name != key);
        self.metadata.push((key.into(), value));
        self
    }

    pub fn embedding(&mut self, token: u8) -> &mut [f32] {
        &mut self.tensors[0].1[usize::from(token) * WIDTH..][..WIDTH]
    }

    pub fn write(&self, path: &Path) {
        write(path, &self.metadata, &self.tensors);
    }

    /// As `STEM-00001-of-00002.gguf` and its second part.
    pub fn write_split(&self, folder: &Path, stem: &str) {
        for (part, tensors) in (0..).zip(self.tensors.chunks(self.tensors.len().div_ceil(2))) {
            let mut metadata = if part == 0 { self.metadata.clone() } else { Vec::new() };
            metadata.push(("split.no".into(), Value::U16(part)));
            metadata.push(("split.count".into(), Value::U16(2)));
            metadata.push(("split.tensors.count".into(), Value::I32(self.tensors.len() as i32)));
            write(&folder.join(format!("{stem}-{:05}-of-00002.gguf", part + 1)), &metadata, tensors);
        }
    }

    fn tokenizer(&mut self) {
        // Byte-level BPE spells unprintable bytes with the characters from U+0100 up.
        let mut stand_ins = '\u{100}'..;
        let spell = |byte: u8| match byte {
            b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
            _ => stand_ins.next().unwrap().to_string(),
        };
        let tokens = (0..=255).map(spell).chain(["<s>", "</s>", "<|turn|>"].map(String::from)).collect();
        self.set("tokenizer.ggml.model", Value::Text("gpt2".into()));
        self.set("tokenizer.ggml.pre", Value::Text("gpt-2".into()));
        self.set("tokenizer.ggml.tokens", Value::Texts(tokens));
        self.set("tokenizer.ggml.token_type", Value::I32s([vec![1; 256], vec![3; 3]].concat()));
        self.set("tokenizer.ggml.merges", Value::Texts(vec!["ÿ ÿ".into()]));
        self.set("tokenizer.ggml.bos_token_id", Value::U32(BOS as u32));
        self.set("tokenizer.ggml.eos_token_id", Value::U32(BOS as u32 + 1));
        self.set("tokenizer.ggml.add_bos_token", Value::Bool(true));
    }

    fn transformer(&mut self) {
        self.attention_and_mlp();
        self.add("output_norm.weight", &[WIDTH]);
        self.add_to_blocks("attn_norm.weight", &[WIDTH]);
        self.add_to_blocks("ffn_gate.weight", &[WIDTH, HIDDEN]);
        if self.architecture != "command-r" {
            self.add_to_blocks("ffn_norm.weight", &[WIDTH]);
        }
        if ["qwen3", "qwen3moe", "gemma3", "gemma4"].contains(&self.architecture) {
            self.add_to_blocks("attn_q_norm.weight", &[HEAD]);
            self.add_to_blocks("attn_k_norm.weight", &[HEAD]);
        }
        if self.architecture.starts_with("gemma") {
            self.sizes(&[("attention.sliding_window", 8)]);
            self.add_to_blocks("post_attention_norm.weight", &[WIDTH]);
            self.add_to_blocks("post_ffw_norm.weight", &[WIDTH]);
        }
    }

    fn attention_and_mlp(&mut self) {
        self.sizes(&[("feed_forward_length", HIDDEN), ("attention.head_count", WIDTH / HEAD)]);
        for name in ["attn_q", "attn_k", "attn_v", "attn_output"] {
            self.add_to_blocks(&format!("{name}.weight"), &[WIDTH, WIDTH]);
        }
        self.add_to_blocks("ffn_up.weight", &[WIDTH, HIDDEN]);
        self.add_to_blocks("ffn_down.weight", &[HIDDEN, WIDTH]);
    }

    fn sizes(&mut self, sizes: &[(&str, usize)]) {
        for (key, size) in sizes {
            self.set(&format!("{}.{key}", self.architecture), Value::U32(*size as u32));
        }
    }

    /// Removes the tensors whose names contain any of `parts`.
    fn remove(&mut self, parts: &[&str]) {
        self.tensors.retain(|(info, _)| !parts.iter().any(|part| info.name.contains(part)));
    }

    fn add_to_blocks(&mut self, name: &str, shape: &[usize]) {
        (0..LAYERS).for_each(|layer| self.add(&format!("blk.{layer}.{name}"), shape));
    }

    fn add(&mut self, name: &str, shape: &[usize]) {
        let (mean, spread) = match name {
            _ if name.ends_with("norm.weight") => (1.0, 0.2),
            _ if name.ends_with("ssm_a") => (-0.5, 0.4),
            "token_embd.weight" => (0.0, 1.0),
            _ => (0.0, 1.5 / (shape[0] as f32).sqrt()),
        };
        let next = |_| {
            self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            mean + spread * ((self.random >> 8) as f32 / (1 << 23) as f32 - 1.0)
        };
        let values = (0..shape.iter().product()).map(next).collect();
        self.tensors.push((TensorInfo { name: name.into(), shape: shape.into(), storage: Storage::F32 }, values));
    }
}

fn write(path: &Path, metadata: &[(String, Value)], tensors: &[(TensorInfo, Vec<f32>)]) {
    let infos: Vec<_> = tensors.iter().map(|(info, _)| info.clone()).collect();
    let values = |index: usize| Ok(tensors[index].1.clone());
    gguf::write::<Box<dyn std::error::Error>>(&mut File::create(path).unwrap(), metadata, &infos, values).unwrap();
}
