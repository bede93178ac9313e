//! Grammars, and when a lazy one starts to apply.

use std::ffi::CString;
use std::sync::Arc;

use regex::bytes::Regex;
use serde_json::{Value as Json, json};

use super::raw::RawSampler;
use crate::llama::{Error, Model, Token, backend, shim};

/// llama.cpp parses groups recursively, and follows rules the same way.
const MAX_NESTING: usize = 200;
const MAX_RULES: usize = 5000;
/// llama.cpp takes a higher bound on a repetition for none at all.
const MAX_REPEATS: u64 = 2000;

/// llama.cpp's schema converter recurses along references, and along each key's characters.
const MAX_SCHEMA: usize = 256 << 10;
const MAX_REFERENCES: usize = 1000;
const MAX_KEY: usize = 1 << 10;

/// A GBNF grammar. With triggers it is lazy: it applies only once one of them has appeared.
#[derive(Debug, Clone)]
pub struct Grammar {
    /// The rules, in llama.cpp's GBNF syntax.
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

    /// Converts a JSON schema with llama.cpp's converter. Fails if the schema is too large, or has a pattern or range
    /// that the converter would silently ignore.
    pub fn from_json_schema(schema: &Json) -> Result<Self, Error> {
        Self::check_schema_size(schema)?;
        // llama.cpp lets anything through where it cannot convert a pattern or a range.
        for part in parts(schema) {
            if let Some((least, most)) =
                part["minimum"].as_f64().zip(part["maximum"].as_f64()).filter(|(least, most)| least > most)
            {
                return Err(Error::Schema(format!("no number is from {least} to {most}")));
            }
            let Some(pattern) = part["pattern"].as_str() else { continue };
            let alone = Self::convert(&json!({"type": "string", "pattern": pattern}))?;
            if alone.gbnf.lines().any(|rule| rule == "root ::= string") {
                return Err(Error::Schema(format!("llama.cpp cannot turn the pattern `{pattern}` into a grammar")));
            }
        }
        Self::convert(schema)
    }

    pub(crate) fn check_schema_size(schema: &Json) -> Result<(), Error> {
        let keys = || parts(schema).into_iter().filter_map(Json::as_object).flat_map(|part| part.keys());
        if schema.to_string().len() > MAX_SCHEMA
            || keys().filter(|key| *key == "$ref").count() > MAX_REFERENCES
            || keys().any(|key| key.len() > MAX_KEY)
        {
            let (size, key) = (MAX_SCHEMA >> 10, MAX_KEY >> 10);
            return Err(Error::Schema(format!(
                "it is over {size} KiB, or has over {MAX_REFERENCES} references or a key over {key} KiB"
            )));
        }
        Ok(())
    }

    fn convert(schema: &Json) -> Result<Self, Error> {
        let schema = CString::new(schema.to_string()).map_err(|error| Error::Schema(error.to_string()))?;
        backend::enter();
        // SAFETY: the result is null, or a C string that lives until this thread's next such call.
        match unsafe { backend::text(shim::tl_json_schema_to_grammar(schema.as_ptr())) } {
            gbnf if gbnf.is_empty() => Err(Error::Schema(backend::take_error())),
            gbnf => Ok(Self::new(gbnf)),
        }
    }

    /// With `skip`, the sampler ignores that many bytes of the first token it accepts.
    pub(super) fn compile(&self, model: &Model, skip: Option<usize>) -> Result<RawSampler, String> {
        if self.gbnf.trim().is_empty() || !model.has_tokenizer() {
            return Err("a grammar needs rules, and a model with a tokenizer".into());
        }
        check_shape(&self.gbnf)?;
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
        unsafe { RawSampler::new(shim::tl_sampler_grammar(model.raw_vocab(), gbnf.as_ptr(), root.as_ptr(), pattern)) }
            .map(|sampler| sampler.with_ends(&model.vocab().misread_ends))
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

/// Every object in a schema.
fn parts(schema: &Json) -> Vec<&Json> {
    match schema {
        Json::Object(keys) => [schema].into_iter().chain(keys.values().flat_map(parts)).collect(),
        Json::Array(items) => items.iter().flat_map(parts).collect(),
        _ => Vec::new(),
    }
}

/// Refuses what llama.cpp's parser would overflow the stack on, never finish, or misread.
fn check_shape(gbnf: &str) -> Result<(), String> {
    // What is outside literals, classes and comments.
    let mut syntax = String::new();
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
            (None, _) => syntax.push(byte.into()),
        }
        deepest = deepest.max(depth);
    }
    if deepest > MAX_NESTING || syntax.matches("::=").count() > MAX_RULES {
        return Err(format!("the grammar has over {MAX_RULES} rules, or groups nested over {MAX_NESTING} deep"));
    }
    for (least, most) in syntax.split('{').skip(1).filter_map(|rest| rest.split_once('}')?.0.split_once(',')) {
        if let (Ok(least), Ok(most)) = (least.trim().parse::<u64>(), most.trim().parse::<u64>())
            && !(least..=MAX_REPEATS).contains(&most)
        {
            return Err(format!("a repetition or length from {least} to {most} is empty, or goes above {MAX_REPEATS}"));
        }
    }
    Ok(())
}

/// One sequence's progress through a grammar.
///
/// We look for triggers ourselves. llama.cpp uses `std::regex`, which recurses for each character
/// and so overflows the stack on a long answer.
pub(super) struct GrammarState {
    grammar: Arc<Grammar>,
    sampler: RawSampler,
    /// What a lazy grammar has seen so far. `None` once the grammar applies.
    waiting: Option<BeforeTrigger>,
}

#[derive(Default)]
struct BeforeTrigger {
    text: Vec<u8>,
    /// Each token with its byte offset in `text`.
    tokens: Vec<(Token, usize)>,
}

impl GrammarState {
    pub fn new(grammar: Arc<Grammar>, sampler: RawSampler) -> Self {
        let is_lazy = !grammar.trigger_patterns.is_empty() || !grammar.trigger_tokens.is_empty();
        Self { grammar, sampler, waiting: is_lazy.then(Default::default) }
    }

    pub fn armed(&mut self) -> Option<&mut RawSampler> {
        self.waiting.is_none().then_some(&mut self.sampler)
    }

    pub fn accept(&mut self, model: &Model, token: Token) -> Result<(), String> {
        let Some(BeforeTrigger { text, tokens }) = &mut self.waiting else { return self.sampler.accept(token) };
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
