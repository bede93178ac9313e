//! Finds the tool calls in an answer, and gives grammars that enforce them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::arguments;
use crate::llama::{Grammar, ToolFormat};
use crate::prompt::Columns;

/// llama.cpp learns a format from how a template writes past calls. These stand in where a template writes none.
pub(super) const TAGGED_CALLS: &str = r#"{% for m in messages %}<|{{ m.role }}|>{{ m.content or '' }}
{%- for call in m.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"#;
/// Mistral's older templates write an id into each call, which the models often leave out.
const LISTED_CALLS: &str = r#"{% for m in messages %}<|{{ m.role }}|>{{ m.content or '' }}
{%- if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls -%}
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}{% if not loop.last %}, {% endif %}
{%- endfor %}]{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"#;

/// Qwen 3.5 and Qwen3-Coder write each argument as bare text after this.
const TEXT_ARGUMENT: &str = "<parameter=";
/// Llama 3 may write this before a call.
const PYTHON_TAG: &str = "<|python_tag|>";
/// How a call begins in the formats that have no marker for it: Llama 3's and gpt-oss's.
const UNMARKED_CALL: &str = r#"^\s*(\{"name")|((?:<\|channel\|>commentary)? to=functions)$"#;
/// So many parsers are kept, since an agent sends the same tools with each turn.
const REMEMBERED: usize = 8;

/// A model's call of a tool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// The arguments by their names.
    pub arguments: Columns,
}

/// An answer's calls, and its text without them.
pub(crate) struct CallsAndContent {
    pub calls: Vec<ToolCall>,
    pub content: String,
}

/// Reads calls of some tools, as the model of one chat template writes them.
#[derive(Debug)]
pub(crate) struct ToolParser {
    template: String,
    tools: Vec<Json>,
    /// Each with the template that it was learned from. There is at least one, and the first is the one to enforce.
    formats: Vec<(String, ToolFormat)>,
}

impl ToolParser {
    pub(super) fn of(template: &str, tools: &[Json]) -> Result<Arc<Self>, String> {
        static LATEST: Mutex<VecDeque<Arc<ToolParser>>> = Mutex::new(VecDeque::new());
        let latest = || LATEST.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(parser) = latest().iter().find(|parser| parser.template == template && parser.tools == tools) {
            return Ok(parser.clone());
        }
        Grammar::check_schema_size(&tools.into()).map_err(|error| error.to_string())?;
        let outlines =
            Vec::from_iter(tools.iter().map(|tool| arguments::outline(tool, template.contains(TEXT_ARGUMENT))));
        let mut formats = Vec::new();
        for source in [template, LISTED_CALLS, TAGGED_CALLS] {
            let is_wanted = match source {
                _ if source == template => formats.is_empty(),
                LISTED_CALLS => template.contains("[TOOL_CALLS]") && !template.contains("[ARGS]"),
                _ => formats.is_empty() && template.contains("<tool_call>"),
            };
            let format = is_wanted.then(|| ToolFormat::new(source, &outlines)).transpose()?;
            formats.extend(format.filter(|it| it.openers().is_some()).map(|it| (source.to_owned(), it)));
        }
        if formats.is_empty() {
            return Err("the chat template does not show how the model writes a call".into());
        }
        let (parser, mut latest) =
            (Arc::new(Self { template: template.into(), tools: tools.into(), formats }), latest());
        latest.push_front(parser.clone());
        latest.truncate(REMEMBERED);
        Ok(parser)
    }

    /// Reads a whole answer. One that is not all well-formed has no calls, and is all content.
    pub fn read(&self, answer: &str) -> CallsAndContent {
        let read = |(_, format): &(String, ToolFormat)| {
            let parsed = format.read(answer).filter(|parsed| parsed.is_whole)?;
            let calls = parsed.calls.into_iter().map(|call| self.typed(call.name, &call.arguments));
            let content = parsed.content.trim().trim_start_matches(PYTHON_TAG).to_owned();
            Some(CallsAndContent { calls: calls.collect::<Option<_>>()?, content })
        };
        let plain = || CallsAndContent { calls: Vec::new(), content: answer.trim_start().to_owned() };
        self.formats.iter().find_map(read).unwrap_or_else(plain)
    }

    /// Returns None if the tool is unknown, or the arguments are no JSON object.
    fn typed(&self, name: String, arguments: &str) -> Option<ToolCall> {
        let tool = self.tools.iter().find(|tool| tool["function"]["name"] == name)?;
        let mut arguments = serde_json::from_str(arguments).ok()?;
        if self.template.contains(TEXT_ARGUMENT) {
            arguments::give_types(tool, &mut arguments);
        }
        Some(ToolCall { name, arguments })
    }

    /// The part of an unfinished answer that its content is sure to begin with.
    pub fn sure_content<'a>(&self, answer: &'a str) -> &'a str {
        let text = answer.trim_start();
        if PYTHON_TAG.starts_with(text) || text.starts_with(PYTHON_TAG) {
            return "";
        }
        let contents = self.formats.iter().filter_map(|(_, format)| format.read(answer)).map(|it| it.content);
        let lengths = contents.map(|content| if text.starts_with(content.trim()) { content.trim().len() } else { 0 });
        &text[..lengths.min().unwrap_or(text.len())]
    }

    /// A grammar that allows only calls, of the tool `only` if one is named.
    pub fn grammar(&self, is_parallel: bool, only: Option<&str>) -> Result<Grammar, String> {
        let is_allowed = |tool: &&Json| only.is_none_or(|name| tool["function"]["name"] == name);
        let tools = Vec::from_iter(self.tools.iter().filter(is_allowed).cloned());
        ToolFormat::grammar(&self.formats[0].0, &tools, is_parallel)
    }

    /// The same grammar, which applies only once the model begins a call.
    pub fn lazy_grammar(&self, is_parallel: bool) -> Result<Grammar, String> {
        let openers = self.formats[0].1.openers().unwrap_or_default();
        // A token that goes on beyond the opener may not fit the grammar, and so triggers nothing.
        let mut patterns = Vec::from_iter(openers.iter().map(|it| format!("({})\n?$", regex::escape(it.trim()))));
        patterns.extend(patterns.is_empty().then(|| UNMARKED_CALL.to_owned()));
        let patterns = patterns.iter().map(|pattern| Regex::new(pattern).map_err(|error| error.to_string()));
        Ok(Grammar { trigger_patterns: patterns.collect::<Result<_, _>>()?, ..self.grammar(is_parallel, None)? })
    }
}
