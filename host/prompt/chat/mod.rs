//! Turns messages into the tokens that a chat model expects.

mod arguments;
mod control;
mod format;
mod media;
mod messages;
mod template;
mod tool_calls;
mod tools_as_text;

pub(super) use messages::clean;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde_json::{Value as Json, json};
pub use template::{ChatTemplate, answer_header, answer_headers, thought_markers};
pub use tool_calls::ToolCall;
pub(crate) use tool_calls::ToolParser;

use self::control::ControlTokens;
use self::format::MessageFormat;
use super::body::{Body, TokenizeOptions, Turn};
use super::error::warn_once;
use super::{Columns, Error, MEDIA_MARKER, Template, cell_text, column, is_same_name};
use crate::llama::Model;

/// Replaces a message's content, to find where the template puts it.
const SENTINEL: &str = "\u{FDD0}\u{FDD1}";

/// A chat template with its settings, which turns messages into a prompt.
#[derive(Debug, Clone)]
pub struct Chat {
    /// The model's template, or an override.
    pub template: ChatTemplate,
    /// Renders a system message from the record's columns. If it comes out empty, it is left out.
    pub system: Option<Template>,
    /// Whether a record's own system message is appended to `system`. If not, the default, having both is an error.
    pub joins_system: bool,
    /// The template's `enable_thinking`. `None` leaves it undefined.
    pub thinking: Option<bool>,
    /// The template's `tools`. If `None`, a record that has messages may give its own in a `tools` column.
    pub tools: Option<Vec<Json>>,
    /// Renders the start of the assistant's reply from the record's columns. If it comes out empty, it is left out.
    pub reply: Option<Template>,
    /// The template's other variables, such as `reasoning_effort`.
    pub variables: Columns,
    /// Whether tools, calls and results are written into the messages' text where the template would leave them out.
    pub(crate) spells_tools: bool,
    /// The cached format, with the source of the template that it was detected for.
    format: Arc<OnceLock<(String, MessageFormat)>>,
    controls: Arc<ControlTokens>,
}

impl Chat {
    /// A chat that uses `template`, with no system message, tools or other variables.
    pub fn new(model: &Model, template: ChatTemplate) -> Result<Self, Error> {
        Ok(Self {
            template,
            system: None,
            joins_system: false,
            thinking: None,
            tools: None,
            reply: None,
            variables: Columns::new(),
            spells_tools: false,
            format: Arc::default(),
            controls: Arc::new(ControlTokens::new(model)?),
        })
    }

    /// A chat that uses the model's own template. Fails if the model has none, or it does not compile.
    pub fn of(model: &Model) -> Result<Self, Error> {
        let missing = || Error::Template("the model has no chat template; give one as `prompts.chat.template`".into());
        Self::new(model, ChatTemplate::new(&model.chat_template(false).ok_or_else(missing)?)?)
    }

    /// Renders and tokenises normalised messages. If the last is the assistant's, it is left open for the model to
    /// continue. Otherwise a generation prompt follows.
    pub(super) fn body(
        &self,
        model: &Model,
        messages: Vec<Json>,
        columns: &Columns,
        options: TokenizeOptions,
    ) -> Result<Body, Error> {
        let mut messages = self.with_reply(self.with_system(messages, columns)?, columns)?;
        let format = self.format();
        let tools = self.tools.clone().or_else(|| options.is_stored_chat.then(|| self.tools_of(columns))?);
        if self.spells_tools && !(format.shows_tools && format.shows_calls()) {
            tools_as_text::spell_calls(&mut messages);
        }
        if self.spells_tools && !format.shows_tools {
            tools_as_text::spell_results(&mut messages);
            tools.iter().for_each(|tools| tools_as_text::describe(tools, &mut messages, format.takes_system));
        }
        if options.is_stored_chat {
            self.warn_of_unused(columns);
        }
        messages.iter_mut().try_for_each(|message| format.adapt(&self.template, message))?;
        let placeholders = if options.media > 0 { self.placeholders(model, &mut messages) } else { Vec::new() };
        let roles = messages
            .iter()
            .enumerate()
            .map(|message| check_message(message, options.media > 0))
            .collect::<Result<Vec<_>, _>>()?;
        let last = messages.last().ok_or_else(|| Error::Column("there are no messages".into()))?;
        let is_answered = last["role"] == "assistant";
        // Tool calls come after the content, so cutting there would lose them.
        let is_open = is_answered && last["tool_calls"].as_array().is_none_or(Vec::is_empty);
        let mut input = json!({"messages": messages, "tools": tools});
        // Names of control tokens, such as `bos_token`, are the only variables that may hold one.
        for (name, value) in self.variables.iter().filter(|(name, _)| !name.ends_with("_token")) {
            input[name] = value.clone();
        }
        let stand_ins = self.controls.escape(&mut input, self.template.source())?;
        let conversation = Conversation {
            template: &self.template,
            placeholders,
            variables: self.all_variables(model, input, !is_answered),
        };

        let whole = conversation.render(None)?;
        format::warn_of_lost_messages(&messages, &whole);
        let end = match is_open {
            true => conversation.content(&whole, roles.len() - 1)?.map(|content| content.end),
            false => Some(whole.len()),
        };
        let end = end.ok_or_else(|| {
            Error::Template("the template hides where the last message ends, so it cannot be left open".into())
        })?;

        // The template's own BOS counts as the one that the tokenizer adds, so there is just one.
        let (mut before, mut start) = (if options.special.add { model.affixes()?.0.to_vec() } else { Vec::new() }, 0);
        let bos: String = before.iter().map(|&token| model.token_text(token)).collect();
        if whole[..end].starts_with(&bos) {
            start = bos.len();
        } else if whole.trim_start().starts_with(&bos) {
            before.clear();
        }

        let restored = |offset: usize| stand_ins.restore(&whole[start..offset.clamp(start, end)]).len();
        let turn = |(index, role): (usize, String)| {
            if messages[index]["content"].as_str().map_or(messages[index]["content"].is_null(), str::is_empty) {
                return Ok(Turn { role, content: Some(0..0) });
            }
            Ok(Turn {
                role,
                content: conversation.content(&whole, index)?.map(|it| restored(it.start)..restored(it.end)),
            })
        };
        let rendered = &whole[start..end];
        let previous = before.last().copied().filter(|_| start > 0);
        let tokens = options.tokenize(rendered, |text| stand_ins.tokenize(model, previous, text))?;
        // Finding the turns is slow, and of no use for a prompt that is about to be refused as too long.
        let with_turns = options.turns && options.limit.is_none_or(|(most, _)| tokens.len() <= most);
        let turns = roles.into_iter().enumerate().filter(|_| with_turns).map(turn).collect::<Result<_, Error>>()?;
        Ok(Body { text: stand_ins.restore(rendered), tokens, before, after: Vec::new(), turns, tools })
    }

    /// The reader of the model's calls of these tools.
    pub(crate) fn tool_parser(&self, tools: &[Json]) -> Result<Arc<ToolParser>, String> {
        // Our renderer bounds a template's work, and llama.cpp's does not. So ours tries it first.
        let probe =
            json!({"messages": [{"role": "user", "content": "?"}], "tools": tools, "bos_token": "", "eos_token": ""});
        probe.as_object().map(|it| self.template.render(it)).transpose().map_err(|error| error.to_string())?;
        let is_spelled = !self.format().shows_tools && self.spells_tools;
        ToolParser::of(if is_spelled { tool_calls::TAGGED_CALLS } else { self.template.source() }, tools)
    }

    /// Checks the cache against `template`, which is public and may have been replaced since the first call.
    fn format(&self) -> MessageFormat {
        let (source, format) =
            self.format.get_or_init(|| (self.template.source().to_owned(), MessageFormat::of(&self.template)));
        if source == self.template.source() { format.clone() } else { MessageFormat::of(&self.template) }
    }

    /// Whether `system` or `reply` reads a column.
    fn reads(&self, name: &str) -> bool {
        self.system.iter().chain(&self.reply).flat_map(Template::columns).any(|used| is_same_name(used, name))
    }

    fn tools_of(&self, columns: &Columns) -> Option<Vec<Json>> {
        let tools = (!self.reads("tools") && !self.reads("functions")).then(|| messages::tools(columns))??;
        if !self.template.source().contains("tools") {
            warn_once("a row has `tools`, which the chat template does not show");
        }
        Some(tools)
    }

    /// Warns of columns that other tools would make part of a chat.
    fn warn_of_unused(&self, columns: &Columns) {
        let has =
            |name: &str| column(columns, name).is_some_and(|value| !["", "[]", "{}"].contains(&&*cell_text(value)));
        for name in ["system", "system_prompt"].into_iter().filter(|name| self.system.is_none() && has(name)) {
            warn_once(&format!(
                "the column `{name}` is not used. To make it the system message, set `prompts.chat.system: \"{{{{ {name} }}}}\"`"
            ));
        }
        if has("chat_template_kwargs") {
            warn_once("the column `chat_template_kwargs` is not used; `prompts.chat.variables` sets them for all rows");
        }
    }

    fn with_reply(&self, mut messages: Vec<Json>, columns: &Columns) -> Result<Vec<Json>, Error> {
        let reply = self.reply.as_ref().map(|reply| reply.render(columns)).transpose()?;
        if let Some(reply) = reply.filter(|reply| !reply.is_empty()) {
            if messages.last().is_some_and(|last| last["role"] == "assistant") {
                return Err(Error::Column(
                    "the row ends with the assistant's message, and `prompts.chat.reply` gives another".into(),
                ));
            }
            messages.push(json!({"role": "assistant", "content": reply}));
        }
        Ok(messages)
    }

    fn with_system(&self, mut messages: Vec<Json>, columns: &Columns) -> Result<Vec<Json>, Error> {
        let system = self.system.as_ref().map(|system| system.render(columns)).transpose()?;
        if let Some(mut system) = system.filter(|system| !system.is_empty()) {
            let own = messages.first().filter(|first| self.joins_system && first["role"] == "system");
            if let Some(own) = own.and_then(|first| first["content"].as_str()) {
                system = format!("{system}\n\n{own}");
                messages.remove(0);
            }
            if messages.first().is_some_and(|first| first["role"] == "system") {
                return Err(Error::Column(
                    "the row has a system message, and `prompts.chat.system` gives another".into(),
                ));
            }
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        Ok(messages)
    }

    fn all_variables(&self, model: &Model, input: Json, add_generation_prompt: bool) -> Columns {
        let mut variables = if let Json::Object(variables) = input { variables } else { Columns::new() };
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        variables.extend(self.thinking.map(|thinking| ("enable_thinking".into(), thinking.into())));
        variables.extend(model.named_tokens().into_iter().map(|(name, text)| (name, text.into())));
        variables.extend(self.variables.clone().into_iter().filter(|(name, _)| name.ends_with("_token")));
        variables
    }
}

/// Returns a message's role. Fails if the template could not render all of its content.
fn check_message((index, message): (usize, &Json), has_media: bool) -> Result<String, Error> {
    let is_media = |part: &Json| has_media && (part["type"] == "image" || part["type"] == "audio");
    let is_text = |part: &Json| part["type"] == "text" && part["text"].is_string() || is_media(part);
    let has_content = match &message["content"] {
        Json::Array(parts) => parts.iter().all(is_text),
        Json::Null => message["tool_calls"].is_array(),
        content => content.is_string(),
    };
    let role = message["role"].as_str().filter(|_| has_content).map(str::to_owned);
    role.ok_or_else(|| Error::Column(format!("message {index} has a part of media without its `url`, `path` or data")))
}

struct Conversation<'a> {
    template: &'a ChatTemplate,
    placeholders: Vec<String>,
    variables: Columns,
}

impl Conversation<'_> {
    /// Renders the conversation. The content of message number `marked` is replaced by [`SENTINEL`].
    fn render(&self, marked: Option<usize>) -> Result<String, Error> {
        let render = |variables: &Columns| {
            let mark = |text: String, placeholder: &String| text.replace(placeholder, MEDIA_MARKER);
            Ok(self.placeholders.iter().fold(self.template.render(variables)?, mark))
        };
        let Some(index) = marked else { return render(&self.variables) };
        let mut variables = self.variables.clone();
        let content = &mut variables["messages"][index]["content"];
        *content = if content.is_array() { json!([{"type": "text", "text": SENTINEL}]) } else { SENTINEL.into() };
        render(&variables)
    }

    /// Finds a message's content in `whole`, as the part that changes when the content does. A search would be misled
    /// by content such as "user", and by templates that trim.
    fn content(&self, whole: &str, index: usize) -> Result<Option<Range<usize>>, Error> {
        let marked = self.render(Some(index))?;
        let same = |pair: &(char, char)| pair.0 == pair.1;
        let start: usize = whole.chars().zip(marked.chars()).take_while(same).map(|(c, _)| c.len_utf8()).sum();
        let ends = whole[start..].chars().rev().zip(marked[start..].chars().rev());
        let tail: usize = ends.take_while(same).map(|(c, _)| c.len_utf8()).sum();
        let (changed, replacement) = (start..whole.len() - tail, &marked[start..marked.len() - tail]);

        // A template may treat content specially, as when it lifts a thought block out of it.
        let content = &self.variables["messages"][index]["content"];
        let typed = content.as_str().or(content[0]["text"].as_str().filter(|_| content[1].is_null()));
        let typed = typed.map(str::trim).filter(|typed| !typed.is_empty());
        let found = typed.and_then(|typed| {
            let around = whole.floor_char_boundary(start.saturating_sub(typed.len()))
                ..whole.ceil_char_boundary(changed.end + typed.len());
            whole[around.clone()].rfind(typed).map(|offset| around.start + offset..around.start + offset + typed.len())
        });
        Ok(match replacement {
            SENTINEL | "" if changed.is_empty() || replacement == SENTINEL => {
                Some(changed).filter(|_| marked.contains(SENTINEL))
            }
            _ => found.or(Some(changed).filter(|_| replacement.ends_with(SENTINEL))),
        })
    }
}
