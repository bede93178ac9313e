//! Detects which form of messages a chat template can read, by rendering each form once. Given another form, templates
//! often print a Python list or drop a message without any error.

use serde_json::{Value as Json, json};

use super::ChatTemplate;
use crate::prompt::error::warn_once;
use crate::prompt::to_json::dumps;
use crate::prompt::{Columns, Error};

/// The fields in which a message's reasoning may be stored.
const THOUGHT_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

#[derive(Debug, Clone, Default)]
pub struct MessageFormat {
    /// What the template writes between two text parts. `None` if it cannot read parts.
    separator: Option<String>,
    /// Whether the template ignores a content that is a plain string.
    needs_parts: bool,
    /// The form in which the template needs tool calls. `None` if it renders them in no form.
    calls: Option<CallForm>,
    /// Whether the template writes arguments that are given as a string unchanged.
    takes_text_arguments: bool,
    /// Whether the template shows the `tools` that it is given.
    pub shows_tools: bool,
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

        let calling = |form: CallForm| {
            let function = json!({"name": "tl1", "arguments": {"tl2": ["tl3"]}});
            let call = json!({"id": "123456789", "type": "function", "function": function});
            let mut messages = [
                json!({"role": "user", "content": "a"}),
                json!({"role": "assistant", "content": "", "tool_calls": [call]}),
                json!({"role": "tool", "content": "b", "tool_call_id": "123456789", "name": "f"}),
            ];
            form.apply(&mut messages[1]);
            messages.iter_mut().for_each(|message| format.shape_content(message));
            render(json!(messages)).filter(|text| ["tl1", "tl2", "tl3"].iter().all(|mark| text.contains(mark)))
        };
        let forms =
            (0..8).map(|it| CallForm { null_content: it & 1 > 0, text_arguments: it & 2 > 0, flat: it & 4 > 0 });
        // Only a mapping that was printed as Python does has a key in single quotes.
        let is_sound = |form: &CallForm| calling(*form).is_some_and(|text| !text.contains("{'tl2'"));
        let calls = forms.into_iter().find(is_sound);
        let as_text = calls.and_then(|form| calling(CallForm { text_arguments: true, ..form }));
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
