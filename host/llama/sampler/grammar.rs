//! Grammars, and when a lazy one starts to apply.

use std::ffi::CString;
use std::sync::Arc;

use regex::bytes::Regex;
use serde_json::{Value as Json, json};

use super::raw::Raw;
use crate::llama::{Error, Model, Token, backend, shim};

/// llama.cpp parses groups recursively, and follows rules the same way.
const MAX_NESTING: usize = 200;
const MAX_RULES: usize = 5000;

/// A GBNF grammar. With triggers it is lazy: it applies only once one of them has appeared.
#[derive(Debug, Clone)]
pub struct Grammar {
    /// The rules.
    pub gbnf: String,
    /// The rule to start from.
    pub root: String,
    /// Searched for in the generated text. The grammar applies from the start of the first group
    /// that took part in the match, or of the match if there is none.
    pub trigger_patterns: Vec<Regex>,
    /// The grammar applies from such a token, itself included.
    pub trigger_tokens: Vec<Token>,
}

impl Grammar {
    /// A grammar that starts at `root` and always applies.
    pub fn new(gbnf: impl Into<String>) -> Self {
        Self { gbnf: gbnf.into(), root: "root".into(), trigger_patterns: Vec::new(), trigger_tokens: Vec::new() }
    }

    /// The grammar of the JSON texts that fit a schema, by llama.cpp's converter.
    pub fn from_json_schema(schema: &Json) -> Result<Self, Error> {
        // llama.cpp lets any string through where it cannot convert a pattern.
        for pattern in patterns(schema) {
            let alone = Self::convert(&json!({"type": "string", "pattern": pattern}))?;
            if alone.gbnf.lines().any(|rule| rule == "root ::= string") {
                return Err(Error::Schema(format!("llama.cpp cannot turn the pattern `{pattern}` into a grammar")));
            }
        }
        Self::convert(schema)
    }

    fn convert(schema: &Json) -> Result<Self, Error> {
        let schema = CString::new(schema.to_string()).map_err(|error| Error::Schema(error.to_string()))?;
        backend::enter();
        // SAFETY: the result is null, or a C string that lives until this thread's next such call.
        match unsafe { backend::text(shim::tl_json_schema_to_grammar(schema.as_ptr())) } {
            gbnf if gbnf.is_empty() => Err(Error::Schema(backend::failure())),
            gbnf => Ok(Self::new(gbnf)),
        }
    }

    /// With `skip`, the sampler ignores that many bytes of the first token it accepts.
    pub(super) fn compile(&self, model: &Model, skip: Option<usize>) -> Result<Raw, String> {
        if self.gbnf.trim().is_empty() || !model.has_tokenizer() {
            return Err("a grammar needs rules, and a model with a tokenizer".into());
        }
        if nesting(&self.gbnf) > MAX_NESTING || self.gbnf.matches("::=").count() > MAX_RULES {
            return Err(format!("the grammar has over {MAX_RULES} rules, or groups nested over {MAX_NESTING} deep"));
        }
        self.trigger_tokens
            .iter()
            .try_for_each(|&token| model.check_token(token))
            .map_err(|error| error.to_string())?;
        let text = |text: &str| CString::new(text).map_err(|_| "the grammar holds a NUL byte".to_owned());
        let (gbnf, root) = (text(&self.gbnf)?, text(&self.root)?);
        let pattern = skip.map(|skip| text(&format!(r"[\s\S]{{{skip}}}([\s\S])"))).transpose()?;
        let pattern = pattern.as_ref().map_or(std::ptr::null(), |pattern| pattern.as_ptr());
        backend::enter();
        // SAFETY: the strings outlive the call, which copies them, and the result is new.
        unsafe { Raw::new(shim::tl_sampler_grammar(model.raw_vocab(), gbnf.as_ptr(), root.as_ptr(), pattern)) }
            .map_err(|cause| format!("the grammar is not valid: {cause}"))
    }

    /// Where in `text` the grammar starts, if a pattern matches.
    fn triggered_at(&self, text: &[u8]) -> Option<usize> {
        let start = |found: regex::bytes::Captures<'_>| {
            found.iter().skip(1).flatten().next().unwrap_or(found.get_match()).start()
        };
        self.trigger_patterns.iter().filter_map(|pattern| pattern.captures(text)).map(start).min()
    }
}

/// Every `pattern` in a schema.
fn patterns(schema: &Json) -> Vec<&str> {
    match schema {
        Json::Object(keys) => schema["pattern"].as_str().into_iter().chain(keys.values().flat_map(patterns)).collect(),
        Json::Array(items) => items.iter().flat_map(patterns).collect(),
        _ => Vec::new(),
    }
}

/// How deeply groups nest, outside literals, classes and comments.
fn nesting(gbnf: &str) -> usize {
    let (mut depth, mut deepest, mut until) = (0usize, 0, None);
    let mut bytes = gbnf.bytes();
    while let Some(byte) = bytes.next() {
        match (until, byte) {
            (Some(b'"' | b']'), b'\\') => drop(bytes.next()),
            (Some(b'\n'), b'\r') => until = None,
            (Some(end), _) => until = until.filter(|_| byte != end),
            (None, b'"') => until = Some(b'"'),
            (None, b'[') => until = Some(b']'),
            (None, b'<') => until = Some(b'>'),
            (None, b'#') => until = Some(b'\n'),
            (None, b'(') => depth += 1,
            (None, b')') => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// One sequence's progress through a grammar.
///
/// We look for triggers ourselves. llama.cpp uses `std::regex`, which recurses for each character
/// and so overflows the stack on a long answer.
pub(super) struct Constraint {
    grammar: Arc<Grammar>,
    sampler: Raw,
    /// Until a trigger: the text so far, and each token with the offset at which it starts.
    waiting: Option<(Vec<u8>, Vec<(Token, usize)>)>,
}

impl Constraint {
    pub fn new(grammar: Arc<Grammar>, sampler: Raw) -> Self {
        let is_lazy = !grammar.trigger_patterns.is_empty() || !grammar.trigger_tokens.is_empty();
        Self { grammar, sampler, waiting: is_lazy.then(Default::default) }
    }

    pub fn armed(&mut self) -> Option<&mut Raw> {
        self.waiting.is_none().then_some(&mut self.sampler)
    }

    pub fn accept(&mut self, model: &Model, token: Token) -> Result<(), String> {
        let Some((text, tokens)) = &mut self.waiting else { return self.sampler.accept(token) };
        let by_token = self.grammar.trigger_tokens.contains(&token).then_some(text.len());
        tokens.push((token, text.len()));
        text.extend(model.piece(token).unwrap_or_default());
        let Some(start) = by_token.or_else(|| self.grammar.triggered_at(text)) else { return Ok(()) };

        let first =
            if start == text.len() { tokens.len() } else { tokens.partition_point(|&(_, offset)| offset <= start) - 1 };
        if let Some(&(_, offset)) = tokens.get(first).filter(|&&(_, offset)| offset < start) {
            self.sampler = self.grammar.compile(model, Some(start - offset))?;
        }
        let accepted = tokens[first..].iter().try_for_each(|&(token, _)| self.sampler.accept(token));
        accepted.map_err(|_| {
            format!("the lazy grammar does not allow {:?}, which triggered it", String::from_utf8_lossy(&text[start..]))
        })?;
        self.waiting = None;
        Ok(())
    }
}
