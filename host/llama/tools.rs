//! llama.cpp's parsers and grammars for tool calls.

use std::ffi::{CString, c_char};
use std::ptr::NonNull;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::{Grammar, backend, shim};

/// llama.cpp's parser recurses into each bracket.
const MAX_BRACKETS: usize = 10_000;
const STACK_FOR_A_BRACKET: usize = 32 << 10;

/// How a chat template writes calls of some tools.
#[derive(Debug)]
pub(crate) struct ToolFormat(NonNull<shim::tl_tool_format>);

// SAFETY: nothing changes it once it is made.
unsafe impl Send for ToolFormat {}
// SAFETY: as above.
unsafe impl Sync for ToolFormat {}

#[derive(Deserialize)]
struct Grammars {
    whole: String,
    calls: String,
    openers: Vec<String>,
}

impl Grammars {
    /// The rules that stand for calls. The first is that of a single one, where llama.cpp has several.
    fn call_rules(&self) -> Option<Vec<&str>> {
        let root = self.calls.lines().find_map(|rule| rule.strip_prefix("root ::="))?.trim();
        (!root.is_empty()).then(|| root.split(" | ").collect())
    }
}

#[derive(Deserialize)]
pub(crate) struct ParsedAnswer {
    pub content: String,
    pub calls: Vec<ParsedCall>,
    /// Whether it has calls, all of them are complete, and nothing follows them.
    pub is_whole: bool,
}

#[derive(Deserialize)]
pub(crate) struct ParsedCall {
    pub name: String,
    /// JSON, which breaks off if the answer does.
    pub arguments: String,
}

impl ToolFormat {
    /// `tools` are in OpenAI's form, and within [`Grammar::check_schema_size`].
    pub fn new(template: &str, tools: &[Json]) -> Result<Self, String> {
        Self::open(template, tools, true, false)
    }

    fn open(template: &str, tools: &[Json], is_parallel: bool, is_required: bool) -> Result<Self, String> {
        let tools = Json::from(tools);
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let (template, tools) = (text(template)?, text(&tools.to_string())?);
        backend::enter();
        // SAFETY: the strings outlive the call, and the result is new.
        let raw = unsafe { shim::tl_tool_format_new(template.as_ptr(), tools.as_ptr(), is_parallel, is_required) };
        NonNull::new(raw).map(Self).ok_or_else(backend::take_error)
    }

    /// The texts that begin a call, in a format that has such. Returns None if llama.cpp has found no calls in the template.
    pub fn openers(&self) -> Option<Vec<String>> {
        self.grammars().filter(|grammars| grammars.call_rules().is_some()).map(|grammars| grammars.openers)
    }

    /// A grammar that allows one call, or with `is_parallel` one or more, and nothing else.
    pub fn grammar(template: &str, tools: &[Json], is_parallel: bool) -> Result<Grammar, String> {
        let none = "llama.cpp cannot make a grammar of the calls";
        let grammars = Self::open(template, tools, is_parallel, true)?.grammars().ok_or(none)?;
        let rules = grammars.call_rules().ok_or(none)?;
        let calls = if is_parallel { rules.join(" | ") } else { rules[0].to_owned() };
        Ok(Grammar {
            root: "calls-alone".into(),
            ..Grammar::new(format!("{}\ncalls-alone ::= {calls}\n", grammars.whole))
        })
    }

    fn grammars(&self) -> Option<Grammars> {
        // SAFETY: the format is live.
        unsafe { from_json(shim::tl_tool_format_grammar(self.0.as_ptr())) }
    }

    /// Reads an answer without its thoughts, or the start of one. Returns None if it cannot be in this format.
    pub fn read(&self, answer: &str) -> Option<ParsedAnswer> {
        let brackets = answer.bytes().filter(|byte| b"[{".contains(byte)).count();
        if brackets > MAX_BRACKETS {
            return None;
        }
        // SAFETY: the format is live, and the text has this length.
        let parse =
            || unsafe { from_json(shim::tl_tool_format_read(self.0.as_ptr(), answer.as_ptr().cast(), answer.len())) };
        let stack = (64 + brackets) * STACK_FOR_A_BRACKET;
        stacker::maybe_grow(stack, stack, parse)
    }
}

/// `text` must be null or a C string.
unsafe fn from_json<T: DeserializeOwned>(text: *const c_char) -> Option<T> {
    // SAFETY: the caller's promise.
    serde_json::from_str(&unsafe { backend::text(text) }).ok()
}

impl Drop for ToolFormat {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { shim::tl_tool_format_free(self.0.as_ptr()) }
    }
}
