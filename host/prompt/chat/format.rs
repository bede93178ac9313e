//! Detects which form of messages a chat template can read, by rendering each form once. Given another form, templates
//! often print a Python list or drop a message without any error.

use serde_json::{Value as Json, json};

use super::ChatTemplate;
use crate::models::sha256_of;
use crate::prompt::error::warn_once;
use crate::prompt::to_json::dumps;
use crate::prompt::{Columns, Error};

/// The fields in which a message's reasoning may be stored.
const THOUGHT_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const SHORT_ID: usize = 9;

#[derive(Debug, Clone, Default)]
pub struct MessageFormat {
    /// What the template writes between two text parts. `None` if it cannot read parts.
    separator: Option<String>,
    /// Whether the template ignores a content that is a plain string.
    needs_parts: bool,
    /// The form in which the template needs tool calls. `None` if it renders them in no form.
    calls: Option<CallForm>,
    /// Whether a call's id must have [`SHORT_ID`] characters, as with Mistral's older templates.
    needs_short_ids: bool,
    /// Whether the template writes arguments that are given as a string unchanged.
    takes_text_arguments: bool,
    /// Whether the template shows the `tools` that it is given.
    pub shows_tools: bool,
    /// Whether the template takes a system message. Gemma 2's raises an error.
    pub takes_system: bool,
    /// Whether a message with calls may have thoughts or text but not both, as with gpt-oss.
    has_one_text: bool,
}

#[derive(Debug, Clone, Copy, Default)]
struct CallForm {
    /// A content that is empty must be null.
    null_content: bool,
    /// The arguments must be a text of JSON.
    text_arguments: bool,
    /// `name` and `arguments` must be in the call itself, not under `function`.
    flat: bool,
}

impl MessageFormat {
    pub fn of(template: &ChatTemplate) -> Self {
        let render = |messages: Json| {
            let variables =
                json!({"messages": messages, "bos_token": "", "eos_token": "", "add_generation_prompt": false});
            template.render(&Columns::clone(variables.as_object()?)).ok()
        };
        let asking = |content: Json| render(json!([{"role": "user", "content": content}]));
        let parts = json!([{"type": "text", "text": "tl1", "tl0": 0}, {"type": "text", "text": "tl2"}]);
        let separator = asking(parts)
            .filter(|text| !text.contains("tl0"))
            .and_then(|text| Some(text.split_once("tl1")?.1.split_once("tl2")?.0.to_owned()));
        let needs_parts = separator.is_some() && !asking("tl1".into()).is_some_and(|text| text.contains("tl1"));
        let mut format = Self { separator, needs_parts, shows_tools: template.mentions("tools"), ..Self::default() };

        format.takes_system =
            render(json!([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])).is_some();

        let calling_with = |form: CallForm, id: &str, mut message: Json| {
            let function = json!({"name": "tl1", "arguments": {"tl2": ["tl3"]}});
            message["role"] = "assistant".into();
            message["tool_calls"] = json!([{"id": id, "type": "function", "function": function}]);
            let mut messages = [
                json!({"role": "user", "content": "a"}),
                message,
                json!({"role": "tool", "content": "b", "tool_call_id": id, "name": "f"}),
            ];
            form.apply(&mut messages[1]);
            messages.iter_mut().for_each(|message| format.shape_content(message));
            render(json!(messages)).filter(|text| ["tl1", "tl2", "tl3"].iter().all(|mark| text.contains(mark)))
        };
        let calling = |form| calling_with(form, "123456789", json!({"content": ""}));
        let forms =
            (0..8).map(|it| CallForm { null_content: it & 1 > 0, text_arguments: it & 2 > 0, flat: it & 4 > 0 });
        // Only a mapping that was printed as Python does has a key in single quotes.
        let is_sound = |form: &CallForm| calling(*form).is_some_and(|text| !text.contains("{'tl2'"));
        let calls = forms.into_iter().find(is_sound);
        let as_text = calls.and_then(|form| calling(CallForm { text_arguments: true, ..form }));
        let refuses = |id, message| calls.is_some_and(|form| calling_with(form, id, message).is_none());
        let has_one_text = !refuses("123456789", json!({"content": "a"}))
            && refuses("123456789", json!({"content": "a", "thinking": "b"}));
        let needs_short_ids = refuses("call_1234567890", json!({"content": ""}));
        (format.has_one_text, format.needs_short_ids) = (has_one_text, needs_short_ids);
        (format.calls, format.takes_text_arguments) =
            (calls, as_text.is_some_and(|text| text.contains(r#"{"tl2": ["tl3"]}"#)));
        format
    }

    pub fn shows_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// Converts a normalised message to this format, and warns of what the template will leave out.
    pub fn adapt(&self, template: &ChatTemplate, message: &mut Json) -> Result<(), Error> {
        let names =
            |word: &str| ['\'', '"'].iter().any(|quote| template.source().contains(&format!("{quote}{word}{quote}")));
        match message["role"].as_str().unwrap_or_default() {
            "system" | "user" | "assistant" => {}
            "observation" | "function" | "ipython" if names("tool") => message["role"] = "tool".into(),
            role if names(role) => {}
            "developer" => message["role"] = "system".into(),
            role => {
                let role = &role[..role.floor_char_boundary(40)];
                warn_once(&format!(
                    "the chat template does not know the role {role:?}, and may leave such messages out"
                ));
            }
        }

        let reads = |field: &&str| {
            let mut after_dot = template.source().split('.').skip(1).filter_map(|rest| rest.strip_prefix(*field));
            names(field) || after_dot.any(|rest| !rest.starts_with(|c: char| c == '_' || c.is_alphanumeric()))
        };
        let stored = Vec::from_iter(THOUGHT_FIELDS.into_iter().filter(|field| message[field].is_string()));
        if let Some(stored) = stored.first().filter(|_| !stored.iter().any(reads))
            && let Some(read) = THOUGHT_FIELDS.into_iter().find(reads)
        {
            message[read] = message[stored].clone();
        }

        if self.has_one_text
            && message["tool_calls"].is_array()
            && let Some((thoughts, text)) = message["thinking"].as_str().zip(message["content"].as_str())
            && !text.is_empty()
        {
            // Such a template shows either as the thought before the call.
            message["thinking"] = format!("{thoughts}\n\n{text}").into();
            message["content"] = "".into();
        }
        if self.needs_short_ids {
            let calls = message.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten();
            calls.filter_map(|call| call.get_mut("id")).for_each(shorten);
            message.get_mut("tool_call_id").into_iter().for_each(shorten);
        }

        let mut calls = message["tool_calls"].as_array().into_iter().flatten();
        if let Some(call) = calls.find(|call| !call["function"]["arguments"].is_object())
            && self.calls.is_some()
            && !(self.takes_text_arguments && call["function"]["arguments"].is_string())
        {
            let name = &call["function"]["name"];
            return Err(Error::Column(format!("the `arguments` of the call of {name} are no JSON object")));
        }
        match self.calls {
            _ if message["tool_calls"].is_null() => {}
            Some(form) => form.apply(message),
            None => warn_once("a message has `tool_calls`, which the chat template does not show in full"),
        }
        self.shape_content(message);
        Ok(())
    }

    fn shape_content(&self, message: &mut Json) {
        let is_text = |part: &Json| part["type"] == "text";
        // A template that reads a user's parts may not read a system's or a tool's.
        let reads_parts = self.needs_parts || self.separator.is_some() && message["role"] == "user";
        match &message["content"] {
            Json::String(text) if self.needs_parts => message["content"] = json!([{"type": "text", "text": text}]),
            Json::Array(parts) if !reads_parts && parts.iter().all(is_text) => {
                let texts = Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str()));
                message["content"] = texts.join(self.separator.as_deref().unwrap_or("\n")).into();
            }
            _ => {}
        }
    }
}

impl CallForm {
    fn apply(self, message: &mut Json) {
        if self.null_content && message["content"] == "" {
            message["content"] = Json::Null;
        }
        for call in message["tool_calls"].as_array_mut().into_iter().flatten() {
            let arguments = &mut call["function"]["arguments"];
            if self.text_arguments && arguments.is_object() {
                *arguments = dumps(arguments).into();
            }
            if self.flat {
                (call["name"], call["arguments"]) =
                    (call["function"]["name"].clone(), call["function"]["arguments"].clone());
            }
        }
    }
}

/// Replaces an id of another length by the start of its hash, so that a call and its result still agree.
fn shorten(id: &mut Json) {
    if let Some(text) = id.as_str().filter(|text| text.chars().count() != SHORT_ID) {
        *id = sha256_of(text.as_bytes())[..SHORT_ID].into();
    }
}

/// Warns if a message's longest word is missing from the rendered text. The assistant's messages are skipped, since
/// templates rightly drop old reasoning.
pub fn warn_of_lost_messages(messages: &[Json], rendered: &str) {
    const CHECKED: usize = 64;
    for message in messages.iter().take(CHECKED).filter(|message| message["role"] != "assistant") {
        let text = message["content"].as_str().or(message["content"][0]["text"].as_str()).unwrap_or_default();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric()).take(CHECKED);
        if words.max_by_key(|word| word.len()).is_some_and(|word| !rendered.contains(word)) {
            let role = message["role"].as_str().unwrap_or_default();
            let role = &role[..role.floor_char_boundary(40)];
            warn_once(&format!("the chat template leaves a message of the role {role:?} out of the prompt"));
        }
    }
}
