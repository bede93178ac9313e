//! Writes tools, their calls and their results into the messages' own text, for a template that has no place for them.
//! The calls take the form that Qwen and SmolLM3 are trained on.

use serde_json::{Value as Json, json};

use crate::prompt::to_json::dumps;

/// Adds the tools to the system message, or to the first message if the template takes none of the system.
pub fn describe(tools: &[Json], messages: &mut Vec<Json>, takes_system: bool) {
    let listed = String::from_iter(tools.iter().map(|tool| dumps(&tool["function"]) + "\n"));
    let form = r#"<tool_call>{"name": "the tool's name", "arguments": {"its argument": "the value"}}</tool_call>"#;
    let text = format!("You can use these tools:\n{listed}\nTo use one, answer in this form:\n{form}");
    let is_system = |first: &Json| first["role"] == "system" || first["role"] == "developer";
    if messages.first().is_none_or(|first| takes_system && !is_system(first)) {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    append(&mut messages[0], "\n\n", &text);
}

/// Moves each call into its message's content.
pub fn spell_calls(messages: &mut [Json]) {
    for message in messages {
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        for call in calls.iter().filter_map(Json::as_array).flatten() {
            append(message, "\n", &format!("<tool_call>\n{}\n</tool_call>", dumps(&call["function"])));
        }
    }
}

/// Makes each run of results one message of the user, since some templates allow only alternating roles.
pub fn spell_results(messages: &mut Vec<Json>) {
    let mut follows_result = false;
    for message in std::mem::take(messages) {
        let (is_result, content) = (message["role"] == "tool", &message["content"]);
        let joins = std::mem::replace(&mut follows_result, is_result);
        if is_result {
            messages.extend((!joins).then(|| json!({"role": "user", "content": ""})));
            let text = content.as_str().map_or_else(|| dumps(content), str::to_owned);
            let text = format!("<tool_response>\n{text}\n</tool_response>");
            messages.last_mut().into_iter().for_each(|last| append(last, "\n", &text));
        } else if let Some((last, text)) = messages.last_mut().zip(content.as_str())
            && joins
            && message["role"] == "user"
        {
            append(last, "\n", text);
        } else {
            messages.push(message);
        }
    }
}

fn append(message: &mut Json, separator: &str, text: &str) {
    match &mut message["content"] {
        Json::Array(parts) => parts.push(json!({"type": "text", "text": text})),
        Json::String(content) if !content.is_empty() => content.extend([separator, text]),
        content => *content = text.into(),
    }
}
