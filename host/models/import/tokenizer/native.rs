//! The byte-level BPEs that version 0.1 imported, which llama.cpp tokenises itself.
//!
//! A run is resumed only if its GGUF has the same hash, so neither what is accepted here nor its metadata may change.

use serde_json::{Value as Json, json};

use super::super::layout::Metadata;
use super::pieces::{CONTROL, NORMAL, UNUSED, USER_DEFINED};
use super::{content, ids_below, steps};
use crate::llama::gguf::Value;

/// The pattern by which `llama-bpe` splits text.
const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Whether `config.json` names one of that version's families.
pub(super) fn is_family(checkpoint: &Json) -> bool {
    let name = checkpoint["architectures"][0].as_str().or(checkpoint["model_type"].as_str()).unwrap_or_default();
    matches!(name, "LlamaForCausalLM" | "llama" | "MistralForCausalLM" | "GPT2LMHeadModel" | "GPT2Model" | "gpt2")
        || matches!(name, "Idefics3ForConditionalGeneration" | "SmolVLMForConditionalGeneration")
}

/// Returns None for any other tokenizer.
pub(super) fn metadata(
    tokenizer: &Json,
    settings: &Json,
    generation: &Json,
    config: &Json,
    size: usize,
) -> Option<Metadata> {
    let pre = pre_tokenizer(tokenizer)?;
    let (tokens, types) = vocabulary(tokenizer, size)?;
    let (first, last) = bos_and_eos(&tokenizer["post_processor"])?;
    let flags = [("add_prefix_space", false), ("add_bos_token", first.is_some()), ("add_eos_token", last.is_some())];
    if !flags.into_iter().all(|(key, flag)| settings[key].is_null() || settings[key] == flag) {
        return None;
    }

    let id_of = |text: &str| tokens.iter().position(|token| token == text).map(|id| id as u32);
    let named = |key: &str| content(&settings[key]).and_then(id_of);
    let added = |text: Option<&str>| text.map_or(Some(None), |text| id_of(text).map(Some));
    let bos = added(first)?.or(named("bos_token")).or(ids_below(size, &config["bos_token_id"]).next());
    let mut ends = indexmap::IndexSet::<u32>::from_iter(added(last)?.or(named("eos_token")));
    ends.extend([generation, config].into_iter().flat_map(|it| ids_below(size, &it["eos_token_id"])));
    if ends.len() > 3 {
        return None;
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
    metadata.extend(["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().zip(ends.into_iter().map(Value::U32)));
    metadata.extend([("tokens", Value::Texts(tokens)), ("token_type", Value::I32s(types))]);
    Some(metadata.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect())
}

/// Returns llama.cpp's name for the pre-tokenizer, if llama.cpp can reproduce the tokenizer.
fn pre_tokenizer(tokenizer: &Json) -> Option<&'static str> {
    let model = &tokenizer["model"];
    let plain = [
        ("type", json!("BPE")),
        ("byte_fallback", json!(false)),
        ("unk_token", Json::Null),
        ("continuing_subword_prefix", json!("")),
        ("end_of_word_suffix", json!("")),
    ];
    let is_plain = plain.into_iter().all(|(key, value)| model[key].is_null() || model[key] == value)
        && model["dropout"].as_f64().is_none_or(|dropout| dropout == 0.0)
        && tokenizer["decoder"]["type"] == "ByteLevel"
        && steps(&tokenizer["normalizer"], "normalizers").is_empty();

    let byte_level = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel"
            && step["add_prefix_space"] == false
            && step["use_regex"].as_bool().unwrap_or(true) == splits
    };
    let digits = json!({"type": "Digits", "individual_digits": true});
    let llama3 = json!({"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": false});
    match (steps(&tokenizer["pre_tokenizer"], "pretokenizers"), model["ignore_merges"] == true) {
        _ if !is_plain => None,
        ([bytes], false) if byte_level(bytes, true) => Some("gpt-2"),
        ([first, bytes], false) if *first == digits && byte_level(bytes, true) => Some("smollm"),
        ([first, bytes], true) if *first == llama3 && byte_level(bytes, false) => Some("llama-bpe"),
        _ => None,
    }
}

/// Returns each id's text and type. Ids that only the embedding has get a placeholder.
fn vocabulary(tokenizer: &Json, size: usize) -> Option<(Vec<String>, Vec<i32>)> {
    let mut tokens: Vec<_> = (0..size).map(|id| format!("[PAD{id}]")).collect();
    let mut types = vec![UNUSED; size];
    let mut set = |id: &Json, text: &str, kind| {
        let id = id.as_u64().filter(|&id| id < size as u64 && !text.is_empty())? as usize;
        (tokens[id], types[id]) = (text.to_owned(), kind);
        Some(())
    };
    for (text, id) in tokenizer["model"]["vocab"].as_object().into_iter().flatten() {
        set(id, text, NORMAL)?;
    }
    for added in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        if ["lstrip", "rstrip", "single_word"].iter().any(|&flag| added[flag] == true) {
            return None;
        }
        let kind = if added["special"] == true { CONTROL } else { USER_DEFINED };
        set(&added["id"], added["content"].as_str()?, kind)?;
    }
    Some((tokens, types))
}

/// Older files write a merge as `"a b"`, and newer ones as `["a", "b"]`.
fn merges(merges: &Json) -> Option<Vec<String>> {
    let merge = |merge: &Json| match (merge.as_str(), merge[0].as_str(), merge[1].as_str()) {
        (Some(joined), ..) => Some(joined.to_owned()),
        (_, Some(left), Some(right)) if !left.contains(' ') && !right.contains(' ') => Some(format!("{left} {right}")),
        _ => None,
    };
    merges.as_array()?.iter().map(merge).collect()
}

/// Returns the tokens that the post-processor puts before and after a text, if there is at most one of each.
fn bos_and_eos(processor: &Json) -> Option<(Option<&str>, Option<&str>)> {
    let templates: Vec<_> = steps(processor, "processors").iter().filter(|step| step["type"] != "ByteLevel").collect();
    let pieces: Vec<_> = match templates[..] {
        [] => return Some((None, None)),
        [template] if template["type"] == "TemplateProcessing" => {
            steps(template, "single").iter().map(|piece| piece["SpecialToken"]["id"].as_str()).collect()
        }
        _ => return None,
    };
    match pieces[..] {
        [None] => Some((None, None)),
        [first @ Some(_), None] => Some((first, None)),
        [None, last @ Some(_)] => Some((None, last)),
        [first @ Some(_), None, last @ Some(_)] => Some((first, last)),
        _ => None,
    }
}
