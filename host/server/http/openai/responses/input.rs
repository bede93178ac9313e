//! Translates the fields of `/v1/responses` into those of a chat.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::server::ApiError;
use crate::server::http::request::Fields;

/// A chat's fields, each with the one that it is made from.
const RENAMED: [(&str, &str); 4] = [
    ("messages", "input"),
    ("max_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
    ("reasoning_effort", "reasoning.effort"),
];
const LOGPROBS: &str = "message.output_text.logprobs";

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reasoning {
    effort: Option<Value>,
    /// The response has the whole thoughts, whichever summary is asked for.
    #[serde(rename = "summary", alias = "generate_summary")]
    _summary: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    format: Option<Value>,
    verbosity: Option<Value>,
}

/// The fields of a request that its response repeats.
pub fn repeated(fields: &Fields) -> Value {
    let mut repeated = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
    });
    for (name, value) in repeated.as_object_mut().into_iter().flatten() {
        fields.peek(name).inspect(|&given| *value = given.clone());
    }
    repeated
}

pub fn in_its_own_words(error: ApiError) -> ApiError {
    RENAMED.into_iter().fold(error, |error, (ours, theirs)| error.renamed(ours, theirs))
}

pub fn translate(fields: &mut Fields) -> Result<(), ApiError> {
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| fields.peek(name).is_some()) {
        return Err(ApiError::field(
            name,
            "is not supported, since the host stores no responses; send all items in `input`",
        ));
    }
    let of_chat = RENAMED.map(|(ours, _)| ours).into_iter().chain(["n", "logprobs", "prompt_logprobs"]);
    if let Some(name) = of_chat.into_iter().find(|name| fields.peek(name).is_some()) {
        return Err(ApiError::field(name, "is a field of `/v1/chat/completions`, and not of this route"));
    }
    fields.expect("background", &[json!(false)])?;
    fields.expect("truncation", &[json!("disabled")])?;

    let instructions = fields.take::<String>("instructions")?;
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    match fields.require("input")? {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            add_item(&mut messages, item).map_err(|problem| ApiError::field(&format!("input[{index}]"), problem))
        })?,
        _ => return Err(ApiError::field("input", "must be a text, or a list of items")),
    }
    fields.put("messages", messages);

    let tools = fields.take::<Vec<Value>>("tools")?.map(|tools| Vec::from_iter(tools.into_iter().map(nested)));
    fields.put("tools", tools);
    let choice = fields.take("tool_choice")?.map(nested);
    fields.put("tool_choice", choice);
    let limit = fields.take::<Value>("max_output_tokens")?;
    fields.put("max_tokens", limit);
    let reasoning = fields.take::<Reasoning>("reasoning")?.unwrap_or_default();
    fields.put("reasoning_effort", reasoning.effort);
    let Text { format, verbosity } = fields.take("text")?.unwrap_or_default();
    fields.put("response_format", format.map(|format| json!({"type": format["type"], "json_schema": format})));
    fields.put("verbosity", verbosity);
    // Its other values ask for more of items that no response here has, or for thoughts that are in it anyway.
    let include = fields.take::<Vec<String>>("include")?.unwrap_or_default();
    let wants_top = fields.peek("top_logprobs").is_some_and(|top| top != 0);
    fields.put("logprobs", wants_top || include.iter().any(|it| it == LOGPROBS));
    Ok(())
}

/// A chat has a function's fields under `function`.
fn nested(tool: Value) -> Value {
    let Value::Object(mut function) = tool else { return tool };
    let kind = function.shift_remove("type");
    function.retain(|_, value| !value.is_null());
    json!({"type": kind, "function": function})
}

/// The items of one turn of the assistant, which are thoughts, text and calls, become one message.
fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<(), String> {
    match (item["type"].as_str().unwrap_or("message"), item["role"].as_str()) {
        ("message", Some("assistant")) => {
            let content = content(&item["content"])?;
            open_turn(messages, "content")["content"] = content;
        }
        ("message", Some("system" | "developer"))
            if let [first] = &mut messages[..]
                && first["role"] == "system" =>
        {
            // Most templates take only one system message.
            match (&mut first["content"], parts(&item["content"])?) {
                (Value::Array(earlier), more) => earlier.extend(more),
                (earlier, more) => *earlier = [parts(earlier)?, more].concat().into(),
            }
        }
        ("message", Some(role)) => {
            let role = if role == "developer" { "system" } else { role };
            messages.push(json!({"role": role, "content": content(&item["content"])?}));
        }
        ("reasoning", _) => {
            let texts = |list: &Value| {
                Vec::from_iter(list.as_array().into_iter().flatten().filter_map(|it| it["text"].as_str())).join("\n")
            };
            if let Some(thoughts) =
                [texts(&item["content"]), texts(&item["summary"])].into_iter().find(|it| !it.is_empty())
            {
                open_turn(messages, "reasoning_content")["reasoning_content"] = thoughts.into();
            }
        }
        ("function_call", _) => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let calls = &mut open_turn(messages, "")["tool_calls"];
            let call = json!({"id": item["call_id"], "type": "function", "function": function});
            match calls {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        ("function_call_output", _) => {
            messages
                .push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": content(&item["output"])?}));
        }
        ("message", None) => return Err("needs a `role`".into()),
        (kind, _) => return Err(format!("is of type `{kind}`, which is not supported")),
    }
    Ok(())
}

/// The assistant's last message if it has no `field` yet, and else a new one.
fn open_turn<'a>(messages: &'a mut Vec<Value>, field: &str) -> &'a mut Value {
    let is_open = |last: &Value| last["role"] == "assistant" && (last[field].is_null() || last[field] == "");
    if !messages.last().is_some_and(is_open) {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn content(written: &Value) -> Result<Value, String> {
    if written.is_string() { Ok(written.clone()) } else { parts(written).map(Value::from) }
}

fn parts(content: &Value) -> Result<Vec<Value>, String> {
    let part = |part: &Value| match part["type"].as_str().unwrap_or_default() {
        "input_text" | "output_text" | "text" => Ok(json!({"type": "text", "text": part["text"]})),
        "refusal" => Ok(json!({"type": "text", "text": part["refusal"]})),
        "input_image" => Ok(json!({"type": "image_url", "image_url": {"url": part["image_url"]}})),
        "input_audio" => Ok(part.clone()),
        kind => Err(format!("has a part of type `{kind}`, which is not supported")),
    };
    match content {
        Value::String(text) => Ok(vec![json!({"type": "text", "text": text})]),
        Value::Array(parts) => parts.iter().map(part).collect(),
        _ => Err("needs a text or a list of parts".into()),
    }
}
