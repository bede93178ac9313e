//! The tokenizer classes of Transformers 5. Most keep only the vocabulary and merges of `tokenizer.json`, and replace
//! its other rules by their own.

use serde_json::{Value as Json, json};

use super::{content, steps};

const QWEN2_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Follows `tokenizer.json` as it is.
    File,
    Bert,
    Gemma,
    Gpt2,
    GptNeoX,
    Llama,
    Qwen2,
    Qwen3_5,
    Roberta,
    XlmRoberta,
}

impl Class {
    /// Returns the class that `AutoTokenizer` chooses.
    pub fn of(checkpoint: &Json, settings: &Json, tokenizer: &Json) -> Self {
        let named = settings["tokenizer_class"].as_str().or(checkpoint["tokenizer_class"].as_str());
        let named = named.map(|name| match name.trim_end_matches("Fast").trim_end_matches("Tokenizer") {
            "Bert" => Self::Bert,
            "Gemma" => Self::Gemma,
            "GPT2" => Self::Gpt2,
            "GPTNeoX" => Self::GptNeoX,
            "Llama" if !is_byte_level(tokenizer) => Self::Llama,
            "Qwen2" => Self::Qwen2,
            "Qwen3_5" => Self::Qwen3_5,
            "Roberta" => Self::Roberta,
            "XLMRoberta" => Self::XlmRoberta,
            _ => Self::File,
        });
        match checkpoint["model_type"].as_str().unwrap_or_default() {
            // For these, Transformers disregards the class that the checkpoint names.
            "granite" | "granitemoe" | "ministral" | "mistral" | "mistral3" | "mixtral" | "olmo2" | "olmo3"
            | "phi3" | "smolvlm" => Self::File,
            "qwen2" => Self::Qwen2,
            "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => Self::Qwen3_5,
            kind => named.unwrap_or(match kind {
                "bert" => Self::Bert,
                "gemma" | "gemma2" | "gemma3" | "gemma3_text" => Self::Gemma,
                "gpt2" | "phi" => Self::Gpt2,
                "gpt_neox" | "olmo" | "olmoe" => Self::GptNeoX,
                "qwen2_moe" | "qwen3" | "qwen3_moe" => Self::Qwen2,
                "qwen3_5_text" => Self::Qwen3_5,
                "roberta" => Self::Roberta,
                "xlm-roberta" => Self::XlmRoberta,
                _ => Self::File,
            }),
        }
    }

    /// Gives `settings` the class's special tokens where it names none, and `tokenizer` the class's rules.
    pub fn apply(self, tokenizer: &mut Json, settings: &mut Json) {
        for (role, text) in self.default_tokens() {
            if settings.get(format!("{role}_token")).is_none() {
                settings[format!("{role}_token")] = json!(text);
            }
        }
        let flag = |key: &str, default| settings[key].as_bool().unwrap_or(default);
        let unknown = content(&settings["unk_token"]);
        let bytes = |splits: bool| {
            let space = flag("add_prefix_space", false);
            json!({"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": true, "use_regex": splits})
        };
        let spaces = |later: &str, splits: bool| {
            let scheme = if flag("add_prefix_space", true) { later } else { "never" };
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits})
        };
        let sequence = |steps: [Json; 2]| json!({"type": "Sequence", "pretokenizers": steps});
        let qwen = |regex: &str| {
            let split = json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
            sequence([split, bytes(false)])
        };
        let (nfc, bpe) = (json!({"type": "NFC"}), json!({"type": "BPE"}));
        let with_bytes = |unknown: Option<&str>| json!({"type": "BPE", "fuse_unk": true, "byte_fallback": true, "unk_token": unknown});

        let (normalizer, pre_tokenizer, mut model, decoder) = match self {
            Self::File => return,
            Self::Gpt2 | Self::Roberta => (Json::Null, bytes(true), bpe, "ByteLevel"),
            Self::GptNeoX => (nfc, bytes(true), bpe, "ByteLevel"),
            Self::Qwen2 => (nfc, qwen(QWEN2_SPLIT), bpe, "ByteLevel"),
            Self::Qwen3_5 => (nfc, qwen(QWEN3_5_SPLIT), bpe, "ByteLevel"),
            Self::Llama => {
                let scheme = if flag("legacy", false) { "always" } else { "first" };
                (Json::Null, spaces(scheme, false), with_bytes(None), "ByteFallback")
            }
            Self::Gemma => {
                let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
                (replace, Json::Null, with_bytes(unknown), "ByteFallback")
            }
            Self::Bert => (
                json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": flag("tokenize_chinese_chars", true),
                    "strip_accents": settings["strip_accents"],
                    "lowercase": flag("do_lower_case", true),
                }),
                json!({"type": "BertPreTokenizer"}),
                json!({
                    "type": "WordPiece",
                    "unk_token": unknown,
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100,
                }),
                "WordPiece",
            ),
            Self::XlmRoberta => {
                let normalizers = steps(&tokenizer["normalizer"], "normalizers");
                (
                    json!(normalizers.iter().find(|step| step["type"] == "Precompiled")),
                    sequence([json!({"type": "WhitespaceSplit"}), spaces("always", true)]),
                    json!({"type": "Unigram", "unk_id": 3}),
                    "Metaspace",
                )
            }
        };
        model["vocab"] = tokenizer["model"]["vocab"].take();
        if model["type"] == "BPE" {
            model["merges"] = Some(tokenizer["model"]["merges"].take()).filter(Json::is_array).unwrap_or(json!([]));
        }
        tokenizer["normalizer"] = normalizer;
        tokenizer["pre_tokenizer"] = pre_tokenizer;
        tokenizer["model"] = model;
        tokenizer["decoder"] = json!({"type": decoder});
    }

    /// The settings that name the tokens before and after a text, if the class disregards the file's post-processor.
    pub fn affixes(self) -> Option<[&'static [&'static str]; 2]> {
        match self {
            Self::Bert | Self::Roberta => Some([&["cls_token"], &["sep_token"]]),
            Self::XlmRoberta => Some([&["bos_token"], &["eos_token"]]),
            Self::GptNeoX => Some([&[], &[]]),
            _ => None,
        }
    }

    fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::File => &[],
            Self::Bert => &[("unk", "[UNK]"), ("sep", "[SEP]"), ("pad", "[PAD]"), ("cls", "[CLS]"), ("mask", "[MASK]")],
            Self::Gemma => {
                &[("bos", "<bos>"), ("eos", "<eos>"), ("unk", "<unk>"), ("pad", "<pad>"), ("mask", "<mask>")]
            }
            Self::Gpt2 => &[("bos", END), ("eos", END), ("unk", END)],
            Self::GptNeoX => &[("bos", END), ("eos", END), ("unk", END), ("pad", "<|padding|>")],
            Self::Llama => &[("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>")],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos", END), ("unk", END), ("pad", END)],
            Self::Roberta | Self::XlmRoberta => &[
                ("bos", "<s>"),
                ("eos", "</s>"),
                ("unk", "<unk>"),
                ("sep", "</s>"),
                ("pad", "<pad>"),
                ("cls", "<s>"),
                ("mask", "<mask>"),
            ],
        }
    }
}

/// Whether tokens are written in the alphabet that has one printable character for each byte.
pub(super) fn is_byte_level(tokenizer: &Json) -> bool {
    let all = [steps(&tokenizer["pre_tokenizer"], "pretokenizers"), steps(&tokenizer["decoder"], "decoders")];
    all.into_iter().flatten().any(|step| step["type"] == "ByteLevel")
}
