//! The filters `tojson` and `from_json`.

use std::io::{Result as Io, Write};

use minijinja::Value;
use minijinja::value::{Kwargs, Serde};
use serde::Serialize;
use serde_json::Value as Json;
use serde_json::ser::{Formatter, Serializer};

use super::bounds::invalid;

/// Python's `json.dumps`, as Transformers calls it: spaces after separators, keys in order, and
/// nothing escaped for HTML.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    options.assert_all_used()?;
    Ok(PythonFormatter { comma, colon, indent, is_ascii, depth: 0, is_empty: true }.write(&json))
}

/// Serialises as `tojson` does with no options.
pub fn dumps(json: &Json) -> String {
    PythonFormatter { comma: ", ".into(), colon: ": ".into(), indent: None, is_ascii: false, depth: 0, is_empty: true }
        .write(json)
}

/// Python's `json.loads`.
pub fn from_json(text: &str) -> Result<Value, minijinja::Error> {
    crate::python_json::parse(text.as_bytes()).map(|json| Value::from(Serde(json))).map_err(invalid)
}

struct PythonFormatter {
    comma: String,
    colon: String,
    indent: Option<usize>,
    is_ascii: bool,
    depth: usize,
    /// Whether the innermost open container has had no item.
    is_empty: bool,
}

impl PythonFormatter {
    fn write(self, json: &Json) -> String {
        let mut bytes = Vec::new();
        json.serialize(&mut Serializer::with_formatter(&mut bytes, self)).expect("memory takes any JSON");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn open<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &str) -> Io<()> {
        (self.depth, self.is_empty) = (self.depth + 1, true);
        write!(out, "{bracket}")
    }

    fn close<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &str) -> Io<()> {
        self.depth -= 1;
        let line = if std::mem::take(&mut self.is_empty) { String::new() } else { self.new_line() };
        write!(out, "{line}{bracket}")
    }

    fn new_line(&self) -> String {
        self.indent.map(|indent| format!("\n{}", " ".repeat(indent * self.depth))).unwrap_or_default()
    }
}

impl Formatter for PythonFormatter {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> Io<()> {
        self.open(out, "[")
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> Io<()> {
        self.close(out, "]")
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> Io<()> {
        self.open(out, "{")
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> Io<()> {
        self.close(out, "}")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> Io<()> {
        self.is_empty = false;
        write!(out, "{}{}", if first { "" } else { &self.comma }, self.new_line())
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> Io<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> Io<()> {
        write!(out, "{}", self.colon)
    }

    /// Rust's `Debug` switches to an exponent where Python does, but writes it without sign or padding.
    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> Io<()> {
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
            Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
            None => write!(out, "{text}"),
        }
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> Io<()> {
        text.chars().try_for_each(|c| match c.is_ascii() || !self.is_ascii {
            true => write!(out, "{c}"),
            false => c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}")),
        })
    }
}
