//! Normalises messages from data sets and clients to one form: a `role`, a `content` that is text or parts, no nulls,
//! and tool calls as `{type, function: {name, arguments}}` with the arguments as a mapping.

use serde_json::{Value as Json, json};

use crate::prompt::error::warn_once;
use crate::prompt::to_json::dumps;
use crate::prompt::{Columns, Error, cell_text, column};
use crate::python_json;

/// Reads a list, or a text that holds one as JSON, as a table's cell does.
pub fn list(name: &str, value: &Json) -> Result<Vec<Json>, String> {
    match value {
        Json::Array(items) => Ok(items.clone()),
        Json::String(text) if text.trim_start().starts_with("[{'") => Err(format!(
            "`{name}` is a list as Python prints it; save it with `json.dumps`, or the file as JSON Lines or Parquet"
        )),
        Json::String(text) => match python_json::parse(text.as_bytes()) {
            Ok(Json::Array(items)) => Ok(items),
            Ok(_) => Err(format!("`{name}` must be a list")),
            Err(cause) => Err(format!("`{name}` must be a list, and is no valid JSON: {cause}")),
        },
        _ => Err(format!("`{name}` must be a list")),
    }
}

/// Reads and normalises the messages in the column `name`.
pub fn clean(name: &str, value: &Json) -> Result<Vec<Json>, Error> {
    let each = |(index, written)| message(written).map_err(|problem| format!("message {index} {problem}"));
    list(name, value).and_then(|all| all.into_iter().enumerate().map(each).collect()).map_err(Error::Column)
}

/// A record's tool definitions, each as `{type, function}`. Returns None if it has none that can be read.
pub fn tools(columns: &Columns) -> Option<Vec<Json>> {
    let is_empty = |value: &Json| ["", "[]", "null"].contains(&cell_text(value).trim());
    let (name, written) = ["tools", "functions"]
        .into_iter()
        .find_map(|name| Some((name, column(columns, name).filter(|it| !is_empty(it))?)))?;
    let tool = |mut tool: Json| {
        if !written.is_string() && drop_nulls(&mut tool) {
            warn_once(&format!(
                "`{name}` has nulls, and all but those of a `default` are left out. Parquet and `datasets` add them for \
                 the fields of other tools; store the column as JSON text to have it used as it is"
            ));
        }
        let tool = Some(decoded(tool)).filter(Json::is_object)?;
        Some(if tool["name"].is_string() && tool["type"].is_null() {
            json!({"type": "function", "function": tool})
        } else {
            tool
        })
    };
    let tools = match decoded(written.clone()) {
        Json::Array(tools) => tools.into_iter().map(tool).collect(),
        one => tool(one).map(|one| vec![one]),
    };
    if tools.is_none() {
        warn_once(&format!("the column `{name}` is no list of tool definitions in JSON, and is not used"));
    }
    tools
}

/// Removes nulls, except under `default` and `const`, where a schema may mean them. Returns whether there were any.
fn drop_nulls(value: &mut Json) -> bool {
    let has_any = value.as_object().is_some_and(|entries| entries.values().any(Json::is_null));
    let inner: Vec<_> = match value {
        Json::Object(entries) => {
            entries.retain(|key, value| !value.is_null() || key == "default" || key == "const");
            entries.values_mut().map(drop_nulls).collect()
        }
        Json::Array(items) => items.iter_mut().map(drop_nulls).collect(),
        _ => Vec::new(),
    };
    has_any || inner.contains(&true)
}

fn message(written: Json) -> Result<Json, String> {
    const INCOMPLETE: &str = "needs a `role` and a `content`, both text";
    let Json::Object(mut fields) = written else { return Err(INCOMPLETE.into()) };
    let is_empty = |value: &Json| *value == "" || value.as_array().is_some_and(Vec::is_empty);
    fields.retain(|key, value| !value.is_null() && (key == "content" || key == "value" || !is_empty(value)));
    let mut take = |names: [&str; 2]| names.into_iter().find_map(|name| fields.shift_remove(name));
    let (role, mut content, mut calls) =
        (take(["role", "from"]), take(["content", "value"]), take(["tool_calls", "function_call"]));
    let typed = role.as_ref().and_then(Json::as_str).ok_or(INCOMPLETE)?;
    let role = match typed.trim().to_lowercase().as_str() {
        "user" | "human" | "prompter" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" | "bard" | "bing" => "assistant",
        "system" => "system",
        "tool" | "function_response" | "tool_response" => "tool",
        // ShareGPT keeps a call in a message of its own.
        "function_call" | "tool_call" => {
            calls = content.take();
            "assistant"
        }
        _ => typed,
    };

    let calls = calls.map(tool_calls).transpose()?.unwrap_or_default();
    let content = match content {
        None if calls.is_empty() => return Err(INCOMPLETE.into()),
        None => "".into(),
        Some(text @ Json::String(_)) => text,
        Some(result) if ["tool", "function", "observation", "ipython"].contains(&role) && !is_parts(&result) => {
            dumps(&result).into()
        }
        Some(other) => parts(&other)?,
    };
    let mut message = Columns::from_iter([("role".into(), role.into()), ("content".into(), content)]);
    message.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
    message.extend(fields);
    Ok(message.into())
}

/// Whether a tool's result is a list of parts, and not data that happens to have a `text`.
fn is_parts(content: &Json) -> bool {
    let is_part = |part: &Json| part["type"].is_string() && parts(part).is_ok();
    content.as_array().is_some_and(|parts| !parts.is_empty() && parts.iter().all(is_part))
}

/// Normalises a content that is not a string into parts. A single text part becomes a string.
fn parts(content: &Json) -> Result<Json, String> {
    let part = |written: &Json| match (written["type"].as_str(), written.as_str().or(written["text"].as_str())) {
        (None | Some("text" | "input_text" | "output_text"), Some(text)) => Ok(json!({"type": "text", "text": text})),
        (Some("image" | "image_url" | "audio" | "input_audio"), _) => {
            let fields = written.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            Ok(fields.map(|(key, value)| (key.clone(), value.clone())).collect())
        }
        (Some(kind), _) => Err(format!("has a part of type `{kind}` with no text, image or audio that can be read")),
        (None, None) => Err("needs a `content` that is a text, or a list of parts that each have a `type`".to_owned()),
    };
    if content.is_number() {
        return Ok(content.to_string().into());
    }
    let all = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    let parts = all.iter().map(part).collect::<Result<Vec<_>, _>>()?;
    Ok(match &parts[..] {
        [] => "".into(),
        [one] if one["type"] == "text" => one["text"].clone(),
        _ => parts.into(),
    })
}

/// Normalises one tool call or a list of them, either of which may be a JSON text.
fn tool_calls(written: Json) -> Result<Vec<Json>, String> {
    match decoded(written) {
        Json::Array(calls) => calls.into_iter().map(tool_call).collect(),
        Json::String(text) if text.trim().is_empty() => Ok(Vec::new()),
        one => tool_call(one).map(|call| vec![call]),
    }
}

fn tool_call(written: Json) -> Result<Json, String> {
    let written = decoded(written);
    let function = if written["function"].is_null() { written.clone() } else { decoded(written["function"].clone()) };
    let name = function["name"].as_str().ok_or("has a tool call without a `name`")?;
    let arguments = ["arguments", "parameters", "args"].iter().map(|key| &function[key]).find(|it| !it.is_null());
    let arguments = match arguments.cloned() {
        None => json!({}),
        Some(Json::String(text)) if text.trim().is_empty() => json!({}),
        Some(Json::Object(arguments)) => {
            if arguments.values().any(Json::is_null) {
                warn_once(
                    "a tool call has an argument that is null, and the prompt shows it. Parquet and `datasets` add such \
                     nulls for the arguments of other calls; store `arguments` as JSON text to avoid that",
                );
            }
            arguments.into()
        }
        Some(other) => Some(decoded(other.clone())).filter(Json::is_object).unwrap_or(other),
    };
    let mut call = Columns::from_iter(written.get("id").filter(|id| !id.is_null()).map(|id| ("id".into(), id.clone())));
    call.extend([
        ("type".into(), "function".into()),
        ("function".into(), json!({"name": name, "arguments": arguments})),
    ]);
    Ok(call.into())
}

/// Parses a text that holds JSON, up to twice since some data sets encode it twice. Other values are unchanged.
fn decoded(value: Json) -> Json {
    (0..2).fold(value, |value, _| {
        value.as_str().and_then(|text| python_json::parse(text.as_bytes()).ok()).unwrap_or(value)
    })
}
