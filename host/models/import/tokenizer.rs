//! Converts a byte-level BPE `tokenizer.json` to GGUF metadata.

use std::path::PathBuf;

use serde_json::{Value as Json, json};

use super::config::{Config, read_json};
use super::error::{ImportError, refuse};
use super::files::CheckpointFiles;
use super::layout::Metadata;
use crate::llama::gguf::Value;
use crate::models::Error;

/// llama.cpp's `llama_token_type`.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// The pattern by which `llama-bpe` splits text.
const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) struct TokenizerFiles {
    tokenizer: PathBuf,
    settings: Option<PathBuf>,
    generation: Option<PathBuf>,
    template: Option<PathBuf>,
}

impl TokenizerFiles {
    pub fn find(files: &mut dyn CheckpointFiles) -> Result<Self, ImportError> {
        let Some(tokenizer) = files.find("tokenizer.json")? else {
            return refuse(format!("it has no fast tokenizer ({})", files.missing("tokenizer.json")));
        };
        Ok(Self {
            tokenizer,
            settings: files.find("tokenizer_config.json")?,
            generation: files.find("generation_config.json")?,
            template: files.find("chat_template.jinja")?,
        })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        [&self.settings, &self.generation, &self.template]
            .into_iter()
            .flatten()
            .chain([&self.tokenizer])
            .cloned()
            .collect()
    }

    pub fn metadata(&self, config: &Config) -> Result<Metadata, ImportError> {
        let optional = |path: &Option<PathBuf>| path.as_deref().map_or(Ok(Json::Null), read_json);
        let (tokenizer, settings) = (read_json(&self.tokenizer)?, Config(optional(&self.settings)?));
        let pre = pre_tokenizer(&tokenizer)?;
        let (tokens, types) = vocabulary(&tokenizer, config.size("vocab_size")?)?;
        let (first, last) = bos_and_eos(&tokenizer["post_processor"])?;
        settings.expect("add_prefix_space", &[json!(false)])?;
        settings.expect("add_bos_token", &[json!(first.is_some())])?;
        settings.expect("add_eos_token", &[json!(last.is_some())])?;

        let id_of = |text: &str| tokens.iter().position(|token| token == text).map(|id| id as u32);
        let named = |key: &str| settings.0[key].as_str().or(settings.0[key]["content"].as_str()).and_then(id_of);
        let ids = |json: &Json| -> Vec<u32> {
            let listed = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
            listed.iter().filter_map(Json::as_u64).filter(|&id| id < tokens.len() as u64).map(|id| id as u32).collect()
        };
        let added = |text: Option<&str>| match text.map(id_of) {
            Some(None) => refuse("its post-processor adds a token that is not in the vocabulary"),
            id => Ok(id.flatten()),
        };
        let bos = added(first)?.or(named("bos_token")).or(ids(&config.0["bos_token_id"]).first().copied());
        let mut ends = indexmap::IndexSet::<u32>::from_iter(added(last)?.or(named("eos_token")));
        ends.extend(ids(&optional(&self.generation)?["eos_token_id"]));
        ends.extend(ids(&config.0["eos_token_id"]));
        if ends.len() > 3 {
            return refuse("it has more than three end-of-generation tokens");
        }

        let mut metadata = vec![
            ("model", Value::Text("gpt2".into())),
            ("pre", Value::Text(pre.into())),
            ("merges", Value::Texts(merges(&tokenizer["model"]["merges"])?)),
            ("add_bos_token", Value::Bool(first.is_some())),
            ("add_eos_token", Value::Bool(last.is_some())),
        ];
        let specials =
            [("bos_token_id", bos), ("unknown_token_id", named("unk_token")), ("padding_token_id", named("pad_token"))];
        metadata.extend(specials.into_iter().filter_map(|(key, id)| Some((key, Value::U32(id?)))));
        metadata
            .extend(["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().zip(ends.into_iter().map(Value::U32)));
        metadata.extend([("tokens", Value::Texts(tokens)), ("token_type", Value::I32s(types))]);
        let metadata = metadata.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        Ok(metadata.chain(self.chat_templates(&settings.0)?).collect())
    }

    fn chat_templates(&self, settings: &Json) -> Result<Metadata, Error> {
        let entry = |name: &str, template: &str| {
            let suffix = if name == "default" { String::new() } else { format!(".{name}") };
            (format!("tokenizer.chat_template{suffix}"), Value::Text(template.into()))
        };
        Ok(match (&self.template, &settings["chat_template"]) {
            (Some(path), _) => vec![entry("default", &std::fs::read_to_string(path).map_err(Error::file(path))?)],
            (None, Json::String(template)) => vec![entry("default", template)],
            (None, Json::Array(list)) => {
                list.iter().filter_map(|it| Some(entry(it["name"].as_str()?, it["template"].as_str()?))).collect()
            }
            (None, _) => Vec::new(),
        })
    }
}

/// Returns the steps of a `Sequence`, which are under the key `list`, or else the single step or none.
fn steps<'a>(step: &'a Json, list: &str) -> &'a [Json] {
    match step[list].as_array() {
        Some(steps) => steps,
        None if step.is_null() => &[],
        None => std::slice::from_ref(step),
    }
}

/// Returns llama.cpp's name for the pre-tokenizer. Refuses a tokenizer that llama.cpp cannot reproduce exactly.
fn pre_tokenizer(tokenizer: &Json) -> Result<&'static str, ImportError> {
    let model = Config(json!(tokenizer["model"].as_object().map(|model| {
        model.iter().filter(|(_, value)| !value.is_object() && !value.is_array()).collect::<indexmap::IndexMap<_, _>>()
    })));
    if tokenizer["decoder"]["type"] != "ByteLevel" || !tokenizer["model"]["merges"].is_array() {
        return refuse("its tokenizer is not a byte-level BPE");
    }
    model.expect("type", &[json!("BPE")])?;
    model.expect("byte_fallback", &[json!(false)])?;
    model.expect("dropout", &[json!(0), json!(0.0)])?;
    model.expect("unk_token", &[])?;
    model.expect("continuing_subword_prefix", &[json!("")])?;
    model.expect("end_of_word_suffix", &[json!("")])?;
    if !steps(&tokenizer["normalizer"], "normalizers").is_empty() {
        return refuse(format!("its tokenizer normalises text ({})", tokenizer["normalizer"]));
    }

    let byte_level = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel"
            && step["add_prefix_space"] == false
            && step["use_regex"].as_bool().unwrap_or(true) == splits
    };
    let digits = json!({"type": "Digits", "individual_digits": true});
    let llama3 = json!({"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": false});
    match (steps(&tokenizer["pre_tokenizer"], "pretokenizers"), model.flag("ignore_merges", false)) {
        ([bytes], false) if byte_level(bytes, true) => Ok("gpt-2"),
        ([first, bytes], false) if *first == digits && byte_level(bytes, true) => Ok("smollm"),
        ([first, bytes], true) if *first == llama3 && byte_level(bytes, false) => Ok("llama-bpe"),
        _ => refuse("its pre-tokenizer is none of GPT-2's, SmolLM's and Llama 3's"),
    }
}

/// Returns each id's text and type. Ids that only the embedding has get a placeholder.
fn vocabulary(tokenizer: &Json, size: usize) -> Result<(Vec<String>, Vec<i32>), ImportError> {
    let mut tokens: Vec<_> = (0..size).map(|id| format!("[PAD{id}]")).collect();
    let mut types = vec![UNUSED; size];
    let mut set = |id: &Json, text: &str, kind| match id.as_u64().filter(|&id| id < size as u64) {
        Some(id) if !text.is_empty() => {
            (tokens[id as usize], types[id as usize]) = (text.to_owned(), kind);
            Ok(())
        }
        _ => refuse(format!("the token {text:?} has id {id}, but the model has {size} embeddings")),
    };
    for (text, id) in tokenizer["model"]["vocab"].as_object().into_iter().flatten() {
        set(id, text, NORMAL)?;
    }
    for added in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        if let Some(flag) = ["lstrip", "rstrip", "single_word"].iter().find(|&&flag| added[flag] == true) {
            return refuse(format!("the added token {} has `{flag}`", added["content"]));
        }
        let kind = if added["special"] == true { CONTROL } else { USER_DEFINED };
        set(&added["id"], added["content"].as_str().unwrap_or_default(), kind)?;
    }
    Ok((tokens, types))
}

/// Older files write a merge as `"a b"`, and newer ones as `["a", "b"]`.
fn merges(merges: &Json) -> Result<Vec<String>, ImportError> {
    let merge = |merge: &Json| match (merge.as_str(), merge[0].as_str(), merge[1].as_str()) {
        (Some(joined), ..) => Ok(joined.to_owned()),
        (_, Some(left), Some(right)) if !left.contains(' ') && !right.contains(' ') => Ok(format!("{left} {right}")),
        _ => refuse(format!("the merge {merge} is not a pair of byte-level tokens")),
    };
    merges.as_array().into_iter().flatten().map(merge).collect()
}

/// Returns the tokens that the post-processor puts before and after a text.
fn bos_and_eos(processor: &Json) -> Result<(Option<&str>, Option<&str>), ImportError> {
    let templates: Vec<_> = steps(processor, "processors").iter().filter(|step| step["type"] != "ByteLevel").collect();
    let pieces: Vec<_> = match templates[..] {
        [] => return Ok((None, None)),
        [template] => steps(template, "single").iter().map(|piece| piece["SpecialToken"]["id"].as_str()).collect(),
        _ => Vec::new(),
    };
    match pieces[..] {
        _ if templates[0]["type"] != "TemplateProcessing" => {
            refuse(format!("its post-processor is {}", templates[0]["type"]))
        }
        [None] => Ok((None, None)),
        [first @ Some(_), None] => Ok((first, None)),
        [None, last @ Some(_)] => Ok((None, last)),
        [first @ Some(_), None, last @ Some(_)] => Ok((first, last)),
        _ => refuse("its post-processor adds more than one token at an end"),
    }
}
