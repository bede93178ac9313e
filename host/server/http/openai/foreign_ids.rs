//! Catches token ids of OpenAI's own vocabulary, which LangChain sends for an embedding in place of the text.
//! The model would read them as other tokens, and give a plausible vector of nonsense.
//!
//! Nothing in a request says whose ids it holds. But a tokenizer's own ids come back when their text is tokenised again.

use axum::http::{HeaderMap, header};
use serde::Deserialize;
use serde_json::json;
use tiktoken_rs::cl100k_base_singleton;

use crate::llama::{Model, Special, Token};
use crate::server::ApiError;
use crate::server::http::request::Fields;

/// Only the start of a request is looked at.
const LISTS: usize = 16;
const TOKENS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// OpenAI's Python package, which LangChain calls.
    Sdk,
    Other,
}

impl Client {
    pub fn of(headers: &HeaderMap) -> Self {
        let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok());
        if agent.is_some_and(|agent| agent.contains("OpenAI/Python")) { Self::Sdk } else { Self::Other }
    }
}

/// Refuses lists of ids that could be OpenAI's, unless `vocabulary` vouches for them. A client that cannot be LangChain
/// is refused only if they could not be the model's too.
pub fn check(client: Client, model: &Model, fields: &mut Fields) -> Result<(), ApiError> {
    let is_vouched = fields.peek("vocabulary").is_some();
    fields.expect("vocabulary", &[json!("model")])?;
    let inputs = fields.peek("input").and_then(|input| input.as_array()).filter(|_| !is_vouched);
    let lists = inputs.into_iter().flatten().take(LISTS).filter_map(|list| Vec::<Token>::deserialize(list).ok());
    let lists = Vec::from_iter(lists.map(|ids| ids[..ids.len().min(TOKENS)].to_vec()));

    let is_ours = |ids: &Vec<Token>| ids.split(|&id| model.is_control(id)).all(|ids| comes_back(model, ids));
    // A model that has these very tokens, as Llama 3 does, reads them rightly.
    let is_misread = |ids: &&Vec<Token>| {
        openai_text(ids).is_some_and(|text| own_text(model, ids).is_none_or(|own| !own.contains(&text)))
    };
    // LangChain cuts long texts anywhere, so a few of its lists may not look like OpenAI's.
    let could_be_foreign = !lists.is_empty() && 2 * lists.iter().filter(is_misread).count() >= lists.len();
    if !could_be_foreign || client == Client::Other && lists.iter().all(is_ours) {
        return Ok(());
    }
    Err(ApiError::field(
        "input",
        "holds token ids that could be of OpenAI's vocabulary, which is not this model's. Send texts: with LangChain, set \
         `check_embedding_ctx_length=False`. If they are the model's own ids, add the field `vocabulary: \"model\"`",
    ))
}

/// The text for which OpenAI's tokenizer gives these ids, but for those of a character that is cut at either end.
fn openai_text(ids: &[Token]) -> Option<String> {
    let (tokenizer, ids) = (cl100k_base_singleton(), Vec::from_iter(ids.iter().map(|&id| id as u32)));
    let cuts = (0..4).flat_map(|start| (0..4).map(move |end| (start, end)));
    let mut parts =
        cuts.filter_map(|(start, end)| ids.get(start..ids.len().checked_sub(end)?)).filter(|it| !it.is_empty());
    let (part, text) = parts.find_map(|part| Some((part, tokenizer.decode(part).ok()?)))?;
    (tokenizer.encode_with_special_tokens(&text) == part).then_some(text)
}

fn own_text(model: &Model, ids: &[Token]) -> Option<String> {
    let pieces = ids.iter().map(|&id| model.piece(id).ok()).collect::<Option<Vec<_>>>()?;
    Some(String::from_utf8_lossy(&pieces.concat()).into_owned())
}

/// Whether the model's tokenizer gives these ids for their text, with or without the space that it may put first.
fn comes_back(model: &Model, ids: &[Token]) -> bool {
    let (Some(text), special) = (own_text(model, ids), Special { add: false, parse: false }) else { return false };
    [model.tokenize_fragment(&text, special), model.tokenize(text.trim_start(), special)]
        .into_iter()
        .any(|again| again.is_ok_and(|again| again == ids))
}
