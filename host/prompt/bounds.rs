//! Limits what minijinja's fuel does not: values that contain themselves or double with each step, and padding.

use std::sync::LazyLock;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;

const MAX_DEPTH: usize = 200;
const MAX_ITEMS: usize = 1 << 20;

/// Gives an environment Python's methods, and the filter that [`guarded`] calls.
pub fn install(environment: &mut Environment) {
    static WIDE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{[^{}]*:[^{}]*\d{5}").expect("valid"));
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        if method == "format" && value.as_str().is_some_and(|text| WIDE.is_match(text)) {
            return Err(invalid("a field is over 9999 wide"));
        }
        minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.add_filter("bounded", |value: Value, is_attribute: bool| {
        measure(&value, is_attribute, 0, &mut 0).map(|()| value)
    });
}

/// Rewrites a template so that the value of each `set` passes through the filter `bounded`.
pub fn guarded(source: &str) -> String {
    let (mut result, mut copied, mut is_open) = (String::new(), 0, false);
    // `index` counts tokens from the start of the block. `is_set` holds in a `set` block until its `=`.
    let (mut index, mut is_set, mut is_attribute) = (0, false, false);
    for (token, span) in tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok) {
        index = if matches!(token, Token::BlockStart) { 0 } else { index + 1 };
        is_attribute |= is_set && matches!(token, Token::Dot);
        let (at, text) = match token {
            Token::Ident(word) if index == 1 => {
                (is_set, is_attribute) = (word == "set", false);
                continue;
            }
            Token::Assign if is_set => {
                (is_set, is_open) = (false, true);
                (span.end_offset, "(")
            }
            Token::Pipe | Token::BlockEnd if !is_open => {
                is_set = false;
                continue;
            }
            Token::BlockEnd => {
                is_open = false;
                (span.start_offset, if is_attribute { ")|bounded(true) " } else { ")|bounded(false) " })
            }
            _ => continue,
        };
        result.extend([&source[copied..at as usize], text]);
        copied = at as usize;
    }
    result + &source[copied..]
}

/// Fails if a value is too deep or has too many items, counting a shared item each time it occurs. Only a namespace is
/// mutable, so keeping namespaces out of each other rules out cycles.
fn measure(value: &Value, is_attribute: bool, depth: usize, items: &mut usize) -> Result<(), Error> {
    *items += 1;
    if depth > MAX_DEPTH || *items > MAX_ITEMS {
        return Err(invalid("it sets a value that is too large or too deeply nested"));
    }
    let Some(object) = value.as_object() else { return Ok(()) };
    if is_attribute && object.type_name().ends_with("Namespace") {
        return Err(invalid("a namespace cannot be kept in a namespace"));
    }
    let mut inner = |value: &Value| measure(value, is_attribute, depth + 1, items);
    value.try_iter().into_iter().flatten().try_for_each(|item| match value.kind() {
        ValueKind::Map => inner(&item).and_then(|()| inner(&value.get_item(&item).unwrap_or_default())),
        _ => inner(&item),
    })
}

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
