//! From OpenAI's prompts and messages to rows.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::engine::{OnError, Plan};
use crate::prompt::{ChatUse, Columns};
use crate::server::ApiError;
use crate::server::http::request::Fields;
use crate::server::revision::Revision;
use crate::server::settings::RequestLimits;

/// The protocol has no place for a row's id, or for one prompt's failure, and its clients send system
/// messages whatever the pipeline has.
pub fn adapt(revision: &Revision, plan: &mut Plan) -> Result<(), ApiError> {
    if !revision.pipeline.variants().0.is_empty() {
        return Err(ApiError::field("model", "names a pipeline that makes several prompts of each row"));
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

/// A text, token ids, or a list of either. A text is the row's `text` and its `prompt`.
pub fn prompts(fields: &mut Fields, name: &str, limits: RequestLimits) -> Result<Vec<Columns>, ApiError> {
    let prompts = match fields.require(name)? {
        Value::Array(list) if !list.first().is_some_and(Value::is_number) => list,
        one => vec![one],
    };
    limits.check_prompts(prompts.len())?;
    let row = |prompt: Value| match prompt {
        Value::String(_) => Ok(vec![("text", prompt.clone()), ("prompt", prompt)]),
        Value::Array(_) => Ok(vec![("token_ids", prompt)]),
        _ => Err(ApiError::field(name, "must be a text, a list of token ids, or a list of either")),
    };
    with_labels(prompts.into_iter().map(row).collect::<Result<_, _>>()?, fields)
}

pub fn conversation(fields: &mut Fields) -> Result<Vec<Columns>, ApiError> {
    let messages = fields.require::<Vec<Columns>>("messages")?.into_iter().enumerate().map(message);
    with_labels(vec![vec![("messages", messages.collect::<Result<_, _>>()?)]], fields)
}

/// What only labels a request goes into its rows, where templates and plugins can read it.
fn with_labels(rows: Vec<Vec<(&str, Value)>>, fields: &mut Fields) -> Result<Vec<Columns>, ApiError> {
    // Each row gets a copy.
    const MAX_LABEL: usize = 2 << 10;
    let texts = |name| Ok::<_, ApiError>((name, json!(fields.take::<String>(name)?)));
    let mut labels = ["user", "safety_identifier"].into_iter().map(texts).collect::<Result<Vec<_>, _>>()?;
    labels.push(("metadata", json!(fields.take::<BTreeMap<String, String>>("metadata")?)));
    labels.retain(|(_, label)| !label.is_null());
    if let Some((name, _)) = labels.iter().find(|(_, label)| label.to_string().len() > MAX_LABEL) {
        return Err(ApiError::field(name, format!("is over {} KiB long", MAX_LABEL >> 10)));
    }
    let columns = |row: Vec<(&str, Value)>| {
        row.into_iter().chain(labels.clone()).map(|(name, value)| (name.into(), value)).collect()
    };
    Ok(rows.into_iter().map(columns).collect())
}

/// What this protocol adds to the cleaning that all messages get: `developer` is the system, and line breaks join parts.
fn message((index, mut message): (usize, Columns)) -> Result<Value, ApiError> {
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
