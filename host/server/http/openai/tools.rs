//! A request's `tools`, `tool_choice` and `parallel_tool_calls`.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::chat::editable;
use super::response::{FunctionCall, ToolCallBody};
use crate::engine::Plan;
use crate::llama::{Grammar, Model};
use crate::prompt::{ToolCall, ToolParser};
use crate::server::ApiError;
use crate::server::http::request::Fields;

const MAX_TOOLS: usize = 512;
const MAX_NAME: usize = 128;

/// The tools that a request lets the model call.
pub struct Tools {
    pub parser: Arc<ToolParser>,
    choice: ToolChoice,
    is_parallel: bool,
    /// Whether any tool has `strict: true`.
    is_strict: bool,
    /// Each tool's name and the schema of its arguments.
    schemas: Vec<(String, Value)>,
}

#[derive(PartialEq)]
enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

impl Tools {
    /// Puts the tools into the plan's chat. Returns None if the model is not to call any.
    pub fn read(model: &Model, fields: &mut Fields, plan: &mut Plan) -> Result<Option<Self>, ApiError> {
        let tools = fields.take::<Vec<Value>>("tools")?.unwrap_or_default();
        let (schemas, is_parallel) = (schemas(&tools)?, fields.take("parallel_tool_calls")?.unwrap_or(true));
        let choice = fields.take("tool_choice")?.map_or(Ok(ToolChoice::Auto), |it| ToolChoice::of(&it, &schemas))?;
        if tools.is_empty() {
            return Ok(None);
        }
        let chat = editable(model, &mut plan.prompts, "tools")?;
        if chat.tools.is_some() {
            return Err(ApiError::field("tools", "cannot be given to a pipeline that has `prompts.chat.tools`"));
        }
        chat.spells_tools = true;
        if choice == ToolChoice::None {
            return Ok(None);
        }
        let parser =
            chat.tool_parser(&tools).map_err(|why| ApiError::field("tools", format!("cannot be used: {why}")))?;
        let is_strict = tools.iter().any(|tool| tool["function"]["strict"] == true);
        chat.tools = Some(tools);
        Ok(Some(Self { parser, choice, is_parallel, is_strict, schemas }))
    }

    /// Whether the answer must be a call.
    pub fn are_forced(&self) -> bool {
        self.choice != ToolChoice::Auto
    }

    /// The grammar of a call that is forced, or the lazy one of strict tools.
    pub fn grammar(&self) -> Result<Option<Grammar>, ApiError> {
        let only = if let ToolChoice::Named(name) = &self.choice { Some(name.as_str()) } else { None };
        if !self.are_forced() && !self.is_strict {
            return Ok(None);
        }
        for (name, schema) in self.schemas.iter().filter(|(name, _)| only.is_none_or(|only| only == name)) {
            let wrong = |error| {
                ApiError::field("tools", format!("has `{name}`, whose `parameters` cannot be enforced: {error}"))
            };
            Grammar::from_json_schema(schema).map_err(wrong)?;
        }
        let many = self.is_parallel && only.is_none();
        let grammar = if self.are_forced() { self.parser.grammar(many, only) } else { self.parser.lazy_grammar(many) };
        grammar.map(Some).map_err(|why| ApiError::field("tools", format!("cannot be enforced: {why}")))
    }

    /// Gives each call an id, and keeps only the first unless the request allows more.
    pub fn bodies(&self, calls: Vec<ToolCall>) -> Result<Vec<ToolCallBody>, ApiError> {
        let body = |ToolCall { name, arguments }| {
            // Mistral's templates take only ids of nine letters and digits.
            let id = format!("{:09x}", getrandom::u64().map_err(ApiError::internal)? >> 28);
            Ok(ToolCallBody {
                index: None,
                id,
                function: FunctionCall { name, arguments: json!(arguments).to_string() },
            })
        };
        calls.into_iter().take(if self.is_parallel { usize::MAX } else { 1 }).map(body).collect()
    }
}

impl ToolChoice {
    fn of(written: &Value, schemas: &[(String, Value)]) -> Result<Self, ApiError> {
        let wrong = |problem: &str| Err(ApiError::field("tool_choice", problem));
        match (written.as_str(), written["function"]["name"].as_str()) {
            (Some("none"), _) => Ok(Self::None),
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("required"), _) if schemas.is_empty() => wrong("is `required`, but there are no `tools`"),
            (Some("required"), _) => Ok(Self::Required),
            (_, Some(name)) if schemas.iter().any(|(known, _)| known == name) => Ok(Self::Named(name.to_owned())),
            (_, Some(_)) => wrong("names a function that is not among the `tools`"),
            _ => wrong("must be `none`, `auto`, `required`, or name a function"),
        }
    }
}

/// Checks the tools, and returns each one's name and schema.
fn schemas(tools: &[Value]) -> Result<Vec<(String, Value)>, ApiError> {
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::field("tools", format!("may list at most {MAX_TOOLS} tools")));
    }
    let mut names = HashSet::new();
    let schema = |(index, tool): (usize, &Value)| {
        let wrong = |problem: String| Err(ApiError::field("tools", format!("is wrong: tool {index} {problem}")));
        let (name, schema) = (tool["function"]["name"].as_str().unwrap_or_default(), &tool["function"]["parameters"]);
        let is_of_name = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte);
        if tool["type"] != "function" {
            wrong(format!("is of type {}, and only `function` is supported", tool["type"]))
        } else if !(1..=MAX_NAME).contains(&name.len()) || !name.bytes().all(is_of_name) {
            wrong(format!("needs a `name` of up to {MAX_NAME} letters, digits and `_-.:`"))
        } else if !names.insert(name.to_owned()) {
            wrong(format!("is the second that is named `{name}`"))
        } else if !schema.is_null() && !schema.is_object() {
            wrong("has `parameters` that are no JSON Schema".into())
        } else {
            Ok((name.to_owned(), if schema.is_null() { json!({"type": "object"}) } else { schema.clone() }))
        }
    };
    tools.iter().enumerate().map(schema).collect()
}
