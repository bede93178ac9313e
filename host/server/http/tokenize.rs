//! `/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's form, which lm-evaluation-harness looks for.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::openai;
use super::reply::{self, Reply};
use super::request::{self, Fields};
use crate::llama::{Special, Token};
use crate::prompt::Record;
use crate::runner::Prepared;
use crate::server::job::JobHandle;
use crate::server::revision::Revision;
use crate::server::{ApiError, Host};

/// Tokenising takes far more memory than the text, so a text may have only so many bytes for each token of the limit.
const BYTES_FOR_A_TOKEN: usize = 8;

pub fn routes() -> Router<Arc<Host>> {
    Router::new()
        .route("/tokenize", post(async |State(host), request: Request| reply::answer(host, request, tokenize).await))
        .route(
            "/detokenize",
            post(async |State(host), request: Request| reply::answer(host, request, detokenize).await),
        )
        .route("/tokenizer_info", get(info))
}

/// Without a name, it is any pipeline that generates, if those all have one model.
fn revision(host: &Host, name: Option<String>) -> Result<Arc<Revision>, ApiError> {
    if let Some(name) = name {
        return request::revision(host, &name);
    }
    let mut all = Vec::from_iter(host.catalog.lock().pipelines.values().filter_map(|listed| listed.active.clone()));
    let generates = |revision: &Arc<Revision>| revision.prepared.resolved.plan.generate.is_some();
    if all.iter().any(generates) {
        all.retain(generates);
    }
    all.dedup_by_key(|revision| revision.prepared.loaded.info.sha256.clone());
    let only = <[_; 1]>::try_from(all).map(|[only]| only);
    only.map_err(|_| ApiError::field("model", "is missing, and is needed unless all pipelines have one model"))
}

fn tokenize(mut fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let is_chat = fields.peek("messages").is_some();
    let name = if is_chat { Some(fields.require("model")?) } else { fields.take("model")? };
    let revision = revision(&reply.host, name)?;
    let Prepared { loaded, resolved, .. } = &revision.prepared;
    let (model, most) = (&loaded.model, handle.limits.prompt_tokens);
    let check_size = |bytes: usize| match bytes / BYTES_FOR_A_TOKEN > most {
        true => Err(ApiError::too_large(format!("{bytes} bytes of text"), format!("{most} tokens"), "prompt_tokens")),
        false => Ok(()),
    };
    let with_texts = fields.take("return_token_strs")?.unwrap_or(false);

    let tokens = if is_chat {
        check_size(fields.peek("messages").map_or(0, |messages| messages.to_string().len()))?;
        let (recipe, columns) = openai::chat_prompt(&revision, &mut fields, handle.limits)?;
        fields.finish()?;
        let record = revision.prepared.expand([Record { columns, ..Record::default() }].into_iter()).next();
        let record = record.transpose()?.unwrap_or_default();
        recipe.builder(model, most, false).build(&record).map_err(ApiError::invalid)?.tokens
    } else {
        let (text, add) = (fields.require::<String>("prompt")?, fields.take("add_special_tokens")?.unwrap_or(true));
        check_size(text.len()).and(fields.finish())?;
        model.tokenize(&text, Special { add, parse: true }).map_err(ApiError::invalid)?
    };
    let texts = with_texts.then(|| Vec::from_iter(tokens.iter().map(|&token| model.token_text(token))));
    let context = resolved.session.context(model);
    reply.json(&json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens, "token_strs": texts}))
}

fn detokenize(mut fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let revision = revision(&reply.host, fields.take("model")?)?;
    let tokens: Vec<Token> = fields.require("tokens")?;
    fields.finish().and(handle.limits.check_tokens(tokens.len(), 0))?;
    let pieces = tokens.iter().map(|&token| revision.prepared.loaded.model.piece(token)).collect::<Result<Vec<_>, _>>();
    let bytes = pieces.map_err(|error| ApiError::field("tokens", format!("is wrong: {error}")))?.concat();
    reply.json(&json!({"prompt": String::from_utf8_lossy(&bytes)}))
}

async fn info(State(host): State<Arc<Host>>) -> Result<Json<Value>, ApiError> {
    let revision = revision(&host, None)?;
    let model = &revision.prepared.loaded.model;
    let [bos, eos] = [model.bos(), model.eos()].map(|token| token.map(|token| model.token_text(token)));
    Ok(Json(json!({"bos_token": bos, "eos_token": eos})))
}
