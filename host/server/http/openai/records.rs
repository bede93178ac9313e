//! Turns the prompts or messages of an OpenAI request into input records.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::engine::{OnError, Plan};
use crate::prompt::{ChatUse, Columns};
use crate::server::ApiError;
use crate::server::http::request::Fields;
use crate::server::revision::Revision;
use crate::server::settings::RequestLimits;

/// Fits a plan to the protocol, which has one answer for each prompt, no ids, and no way to fail only one prompt.
/// A client's system message is joined to the pipeline's own.
pub fn adapt_plan(revision: &Revision, plan: &mut Plan) -> Result<(), ApiError> {
    if !revision.prepared.pipeline.variants().by_name.is_empty() || revision.prepared.pipeline.variants().count() > 1 {
        return Err(ApiError::field("model", "names a pipeline that makes several prompts of each row"));
    }
    if plan.score.is_some() || plan.patch.is_some() {
        return Err(ApiError::field(
            "model",
            "names a pipeline with `score` or `patch`, whose results only its `run` route returns",
        ));
    }
    if plan.prompts.window.is_some() {
        return Err(ApiError::field("model", "names a pipeline that cuts its rows into windows"));
    }
    (plan.prompts.id, plan.prompts.messages, plan.on_error) = (None, None, OnError::Fail);
    if let ChatUse::Always(chat) = &mut plan.prompts.chat {
        chat.joins_system = true;
    }
    Ok(())
}

/// Reads the field `name`: a text, token ids, or a list of either. A text becomes the columns `text` and `prompt`.
pub fn prompts(fields: &mut Fields, name: &str, limits: RequestLimits) -> Result<Vec<Columns>, ApiError> {
    let prompts = match fields.require(name)? {
        Value::Array(list) if !list.first().is_some_and(Value::is_number) => list,
        one => vec![one],
    };
    limits.check_prompts(prompts.len())?;
    let record = |prompt: Value| match prompt {
        Value::String(_) => Ok(vec![("text", prompt.clone()), ("prompt", prompt)]),
        Value::Array(_) => Ok(vec![("token_ids", prompt)]),
        _ => Err(ApiError::field(name, "must be a text, a list of token ids, or a list of either")),
    };
    with_metadata(prompts.into_iter().map(record).collect::<Result<_, _>>()?, fields)
}

/// Reads the field `messages` as one record.
pub fn conversation(fields: &mut Fields) -> Result<Vec<Columns>, ApiError> {
    let messages = fields.require::<Vec<Columns>>("messages")?.into_iter().enumerate().map(normalise_message);
    with_metadata(vec![vec![("messages", messages.collect::<Result<_, _>>()?)]], fields)
}

/// Adds `user`, `safety_identifier` and `metadata` to each record as columns, for templates and plugins to read.
fn with_metadata(records: Vec<Vec<(&str, Value)>>, fields: &mut Fields) -> Result<Vec<Columns>, ApiError> {
    // Bounded because each record gets a copy.
    const MAX_LABEL: usize = 2 << 10;
    let texts = |name| Ok::<_, ApiError>((name, json!(fields.take::<String>(name)?)));
    let mut labels = ["user", "safety_identifier"].into_iter().map(texts).collect::<Result<Vec<_>, _>>()?;
    labels.push(("metadata", json!(fields.take::<BTreeMap<String, String>>("metadata")?)));
    labels.retain(|(_, label)| !label.is_null());
    if let Some((name, _)) = labels.iter().find(|(_, label)| label.to_string().len() > MAX_LABEL) {
        return Err(ApiError::field(name, format!("is over {} KiB long", MAX_LABEL >> 10)));
    }
    let columns = |record: Vec<(&str, Value)>| {
        record.into_iter().chain(labels.clone()).map(|(name, value)| (name.into(), value)).collect()
    };
    Ok(records.into_iter().map(columns).collect())
}

/// Renames the role `developer` to `system`, and joins a message's text parts with line breaks.
fn normalise_message((index, mut message): (usize, Columns)) -> Result<Value, ApiError> {
    if message.get("role").is_some_and(|role| role == "developer") {
        message.insert("role".into(), json!("system"));
    }
    let is_media = |part: &Value| part["type"] == "image_url" || part["type"] == "input_audio";
    if let Some(parts) = message.get("content").and_then(Value::as_array).filter(|parts| !parts.iter().any(is_media)) {
        let text = |part: &Value| match (part["type"].as_str(), part["text"].as_str()) {
            (Some("text"), Some(text)) => Ok(text.to_owned()),
            _ => Err(ApiError::field(
                &format!("messages[{index}].content"),
                format!("has a part of type {}, which is not supported", part["type"]),
            )),
        };
        let texts = parts.iter().map(text).collect::<Result<Vec<_>, _>>()?;
        message.insert("content".into(), texts.join("\n").into());
    }
    Ok(message.into())
}
