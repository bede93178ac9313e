//! A tokenizer's added and special tokens, gathered from a checkpoint's files as Transformers gathers them.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};
use serde_json::Value as Json;
use tokenizers::AddedToken;

use super::super::error::{ImportError, refuse};
use super::class::Class;
use super::{content, ids_below, steps};
use crate::llama::{Control, Encoder, Roles, Token};

/// The settings that every class has, in the order in which their tokens get new ids.
const STANDARD: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Adds the tokens of `special_tokens_map.json` to the settings.
pub(super) fn merge_map(settings: &mut Json, map: Json) {
    for (key, mut token) in map.as_object().into_iter().flatten().map(|(key, token)| (key, token.clone())) {
        if token["content"].is_string() {
            token["special"] = true.into();
        }
        settings[key] = token;
    }
}

/// Returns the tokens that the settings give a name, such as `bos_token` or `image_token`.
fn named(settings: &Json) -> IndexMap<&str, &Json> {
    let entries = [settings, &settings["extra_special_tokens"], &settings["model_specific_special_tokens"]];
    let entries = entries.into_iter().filter_map(Json::as_object).flatten().map(|(key, token)| (key.as_str(), token));
    let all = STANDARD.into_iter().map(|key| (key, &settings[key])).chain(entries);
    all.filter(|(key, token)| key.ends_with("_token") && content(token).is_some()).collect()
}

/// Reads a token that is given as an object, or as the text of a special one.
fn added_token(token: &Json) -> Option<AddedToken> {
    let flag = |key: &str| token[key] == true;
    let special = token.is_string() || flag("special");
    Some(AddedToken {
        content: content(token)?.into(),
        single_word: flag("single_word"),
        lstrip: flag("lstrip"),
        rstrip: flag("rstrip"),
        normalized: token["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}

/// Returns the added tokens in the order in which they get their ids.
pub(super) fn added_tokens(class: Class, tokenizer: &Json, settings: &Json) -> Vec<AddedToken> {
    let in_file = tokenizer["added_tokens"].as_array().into_iter().flatten().map(|it| (it["id"].as_u64(), it));
    let in_file = BTreeMap::from_iter(in_file);
    let in_settings = settings["added_tokens_decoder"].as_object();
    let in_settings = in_settings.map(|all| BTreeMap::from_iter(all.iter().map(|(id, it)| (id.parse().ok(), it))));
    let in_file = Some(in_file).filter(|_| class == Class::File || in_settings.is_none());
    let listed = [in_file, in_settings].into_iter().flatten().flat_map(BTreeMap::into_values).filter_map(added_token);
    let mut tokens: IndexMap<_, _> = listed.map(|token| (token.content.clone(), token)).collect();

    let named = named(settings).into_values().map(|token| (token, true));
    let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| settings[key].as_array());
    let unnamed = lists.into_iter().flatten().find(|list| !list.is_empty()).into_iter().flatten();
    for (token, is_named) in named.chain(unnamed.map(|token| (token, false))) {
        let Some(token) = added_token(token) else { continue };
        let entry = tokens.entry(token.content.clone()).or_insert(token);
        entry.special |= is_named;
        if class == Class::Qwen2 {
            *entry = AddedToken::from(entry.content.clone(), true);
        }
    }
    tokens.into_values().collect()
}

/// `configs` are the settings that may have `bos_token_id` and `eos_token_id`.
pub(super) fn roles(
    class: Class,
    post_processor: &Json,
    settings: &Json,
    configs: [&Json; 3],
    encoder: &Encoder,
    size: usize,
) -> Result<Roles, ImportError> {
    let id = |key: &str| Some(encoder.added.token_to_id(content(&settings[key])?, &encoder.model)? as Token);
    let configured = |key| configs.into_iter().flat_map(move |it| ids_below(size, &it[key])).map(|id| id as Token);
    let [before, after] = match class.affixes() {
        Some(keys) => keys.map(|keys| keys.iter().filter_map(|key| id(key)).collect()),
        None => affixes(post_processor)?,
    };
    let eos = id("eos_token").or(after.last().copied());
    let added = BTreeMap::from_iter(encoder.added.get_added_tokens_decoder());
    let controls = added.into_iter().filter(|(_, token)| token.special);
    let roles = Roles {
        bos: before.first().copied().or(id("bos_token")).or(configured("bos_token_id").next()),
        ends: IndexSet::<Token>::from_iter(eos.into_iter().chain(configured("eos_token_id"))).into_iter().collect(),
        controls: controls.map(|(&id, token)| Control(id as Token, token.lstrip, token.rstrip)).collect(),
        unknown: id("unk_token").filter(|&unknown| ![id("bos_token"), eos].contains(&Some(unknown))),
        named: named(settings).into_iter().filter_map(|(key, it)| Some((key.into(), content(it)?.into()))).collect(),
        before,
        after,
    };
    roles.check(size).or_else(refuse)?;
    Ok(roles)
}

/// Returns the tokens that a post-processor puts before and after a text.
fn affixes(post_processor: &Json) -> Result<[Vec<Token>; 2], ImportError> {
    let ids = |json: &Json| Vec::from_iter(ids_below(Token::MAX as usize, json).map(|id| id as Token));
    let [mut before, mut after] = [Vec::new(), Vec::new()];
    for step in steps(post_processor, "processors") {
        let template = steps(step, "single");
        let parts = Vec::from_iter(template.split(|piece| piece["Sequence"].is_object()));
        let spell = |pieces: &[Json]| {
            let names = pieces.iter().filter_map(|piece| piece["SpecialToken"]["id"].as_str());
            names.flat_map(|name| ids(&step["special_tokens"][name]["ids"])).collect()
        };
        let (first, last) = match (step["type"].as_str(), &parts[..]) {
            (Some("ByteLevel"), _) => continue,
            (Some("BertProcessing" | "RobertaProcessing"), _) => (ids(&step["cls"][1]), ids(&step["sep"][1])),
            (Some("TemplateProcessing"), [first, last]) => (spell(first), spell(last)),
            _ => return refuse(format!("its post-processor {} does more than add tokens around a text", step["type"])),
        };
        (before, after) = ([first, before].concat(), [after, last].concat());
    }
    Ok([before, after])
}
