//! Chat templates, rendered as Transformers renders them.

use std::sync::{Arc, LazyLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use regex::Regex;

use crate::prompt::bounds::invalid;
use crate::prompt::template::{compile, environment, failure, render};
use crate::prompt::to_json::dumps;
use crate::prompt::{Columns, Error};

/// gpt-oss writes messages to channels. It thinks in one, and answers in another.
const ANALYSIS_CHANNEL: &str = "<|channel|>analysis<|message|>";
/// The usual header comes first. The others are those of an answer in JSON.
const FINAL_CHANNEL: [&str; 5] = [
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>final <|constrain|>JSON<|message|>",
    "<|channel|>final<|constrain|>json<|message|>",
    "<|channel|>final json<|message|>",
];

/// Pairs of markers around a thought block, by the models that use them.
const THOUGHT_MARKERS: [(&str, &str); 5] = [
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    (ANALYSIS_CHANNEL, "<|end|><|start|>assistant"),
];

/// A compiled chat template.
#[derive(Debug, Clone)]
pub struct ChatTemplate {
    environment: Arc<Environment<'static>>,
    source: Arc<str>,
}

impl ChatTemplate {
    /// Compiles a Jinja template. Fails on a syntax error, or if the source is over 256 KiB.
    pub fn new(source: &str) -> Result<Self, Error> {
        // Transformers' `{% generation %}` only marks text for training masks.
        static GENERATION: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("valid"));
        let mut environment = environment();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);

        // These tests and filters behave as in Python's Jinja, where minijinja's differ.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
        let printed = |value: &Value| match f64::try_from(value.clone()) {
            Ok(number) if value.is_number() && !value.is_integer() && number.is_finite() => {
                dumps(&number.into()).into()
            }
            _ => value.clone(),
        };
        environment.add_filter("string", move |value: &Value| printed(value).to_string());
        environment.set_formatter(move |out, state, value| minijinja::escape_formatter(out, state, &printed(value)));
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
        });
        // Jinja reads every kind of line break in a template as LF.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        compile(&mut environment, &GENERATION.replace_all(&source, "${1}with${2}"))?;
        Ok(Self { environment: Arc::new(environment), source: source.into() })
    }

    /// Renders the template with variables such as `messages`. Fails if it raises an exception or runs too long.
    pub fn render(&self, variables: &Columns) -> Result<String, Error> {
        let unset = ["tools", "documents"].map(|name| (name, Value::from(())));
        let given = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        render(&self.environment, Value::from_pairs(unset.into_iter().chain(given))).map_err(failure)
    }

    /// Whether the template's source has a word, such as the name of a variable.
    pub(crate) fn mentions(&self, name: &str) -> bool {
        self.source.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
    }

    /// The template's Jinja source, with LF line breaks.
    pub fn source(&self) -> &str {
        &self.source
    }
}

/// The markers that open and close a thought block, if a template's text mentions a known one.
pub fn thought_markers(source: &str) -> Option<(&'static str, &'static str)> {
    THOUGHT_MARKERS.into_iter().find(|(open, close)| source.contains(open) || source.contains(close))
}

/// What a model writes before its answer, if it opens its thoughts with this marker. It is no part of the answer.
pub fn answer_header(open: &str) -> Option<&'static str> {
    answer_headers(open).first().copied()
}

/// The same, with the other forms that the model may give it.
pub fn answer_headers(open: &str) -> &'static [&'static str] {
    if open == ANALYSIS_CHANNEL { &FINAL_CHANNEL } else { &[] }
}
