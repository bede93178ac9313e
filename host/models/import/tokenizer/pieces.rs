//! The vocabulary from which llama.cpp gets each token's bytes. It has no merges or scores, since it never tokenises
//! a prompt.

use std::collections::HashSet;

use serde_json::Value as Json;
use tokenizers::Model;

use super::super::error::{ImportError, refuse};
use super::super::layout::Metadata;
use super::class::is_byte_level;
use super::steps;
use crate::llama::gguf::Value;
use crate::llama::{Encoder, Roles};

/// llama.cpp's `llama_token_type`.
pub(super) const NORMAL: i32 = 1;
pub(super) const CONTROL: i32 = 3;
pub(super) const USER_DEFINED: i32 = 4;
pub(super) const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// How a vocabulary writes its tokens.
#[derive(Clone, Copy, PartialEq)]
enum Spelling<'a> {
    /// With one printable character for each byte.
    Bytes,
    /// With `▁` for a space, and perhaps with tokens such as `<0x0A>` for single bytes.
    Marked { has_bytes: bool },
    /// As words, of which those with the prefix continue the word before them.
    Words { prefix: Option<&'a str> },
}

impl<'a> Spelling<'a> {
    fn of(tokenizer: &'a Json) -> Result<Self, ImportError> {
        let decoders = steps(&tokenizer["decoder"], "decoders");
        let is_marked = |step: &Json| match step["type"].as_str() {
            Some("ByteFallback" | "Fuse" | "Strip") => true,
            Some("Metaspace") => step["replacement"].as_str().is_none_or(|mark| mark == "▁"),
            Some("Replace") => step["pattern"]["String"] == "▁" && step["content"] == " ",
            _ => false,
        };
        Ok(match decoders {
            _ if is_byte_level(tokenizer) => Self::Bytes,
            [] => Self::Words { prefix: None },
            [step] if step["type"] == "WordPiece" => Self::Words { prefix: step["prefix"].as_str().or(Some("##")) },
            _ if decoders.iter().all(is_marked) => {
                Self::Marked { has_bytes: decoders.iter().any(|step| step["type"] == "ByteFallback") }
            }
            _ => return refuse(format!("its tokenizer has the decoder {}", tokenizer["decoder"])),
        })
    }

    /// Returns llama.cpp's text and type for a token that is not special.
    fn entry(self, text: String, is_added: bool) -> (String, i32) {
        let hex = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        let is_byte = hex.is_some_and(|hex| hex.len() == 2 && u8::from_str_radix(hex, 16).is_ok());
        match self {
            Self::Marked { has_bytes: true } if is_byte => (text, BYTE),
            Self::Marked { .. } if text.contains('▁') => (text, NORMAL),
            Self::Words { prefix } => {
                (prefix.and_then(|it| text.strip_prefix(it)).map_or_else(|| format!("▁{text}"), String::from), NORMAL)
            }
            _ => (text, if is_added { USER_DEFINED } else { NORMAL }),
        }
    }
}

pub(super) fn metadata(
    tokenizer: &Json,
    encoder: &Encoder,
    roles: &Roles,
    size: usize,
) -> Result<Metadata, ImportError> {
    if let Some((text, id)) = encoder.model.get_vocab().into_iter().filter(|&(_, id)| id as usize >= size).min() {
        return refuse(format!("the token {text:?} has id {id}, but the model has {size} embeddings"));
    }
    let (spelling, added) = (Spelling::of(tokenizer)?, encoder.added.get_added_tokens_decoder());
    let mut seen = HashSet::new();
    let entry = |id: u32| {
        let entry = match added.get(&id) {
            Some(token) if token.special => Some((token.content.clone(), CONTROL)),
            Some(token) => Some(spelling.entry(token.content.clone(), true)),
            None => encoder.model.id_to_token(id).map(|text| spelling.entry(text, false)),
        };
        // llama.cpp takes only distinct C strings.
        let entry = entry.filter(|(text, _)| !text.is_empty() && !text.contains('\0') && seen.insert(text.clone()));
        entry.unwrap_or_else(|| (format!("[PAD{id}]"), UNUSED))
    };
    let (tokens, types) = (0..size as u32).map(entry).unzip();

    let text = |text: &str| Value::Text(text.into());
    let mut metadata = match spelling {
        // This kind looks each word up whole, which serves for the few words that a projector or a sampler tokenises.
        Spelling::Bytes => vec![("model", text("gpt2")), ("pre", text("llama-bpe")), ("merges", Value::Texts(vec![]))],
        Spelling::Marked { has_bytes: true } => {
            vec![("model", text("llama")), ("add_space_prefix", Value::Bool(false))]
        }
        _ => vec![("model", text("bert"))],
    };
    let ids = [("bos_token_id", roles.bos), ("eos_token_id", roles.ends.first().copied())];
    metadata.extend(ids.into_iter().filter_map(|(key, id)| Some((key, Value::U32(id? as u32)))));
    metadata.extend([
        ("add_bos_token", Value::Bool(!roles.before.is_empty())),
        ("tokens", Value::Texts(tokens)),
        ("token_type", Value::I32s(types)),
    ]);
    Ok(metadata.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect())
}
