//! JSON as Python's `json` module writes it: with `NaN`, `Infinity`, integers of any size, and unpaired surrogates.

use std::sync::LazyLock;

use jiter::{Jiter, JiterErrorType, JsonErrorType, Peek};
use regex::bytes::{Captures, Regex};
use serde_json::{Map, Value as Json};

const MAX_DEPTH: usize = 128;

/// The JSON value at the start of a text.
pub struct Parsed {
    /// A number that is not finite is null, and an integer of over 64 bits is the text of its digits.
    pub value: Json,
    /// The number of bytes up to the end of the value.
    pub length: usize,
    /// The first unpaired surrogate escape, such as `\ud83c`. All of them were read as U+FFFD.
    pub unpaired: Option<String>,
}

/// Why a text does not begin with a value.
pub struct Malformed {
    pub cause: String,
    /// The byte offset of the error.
    pub at: usize,
    is_unpaired: bool,
}

impl From<jiter::JiterError> for Malformed {
    fn from(error: jiter::JiterError) -> Self {
        use JsonErrorType::{LoneLeadingSurrogateInHexEscape as Lone, UnexpectedEndOfHexEscape as Cut};
        let is_unpaired = matches!(error.error_type, JiterErrorType::JsonError(Lone | Cut));
        Self { cause: error.error_type.to_string(), at: error.index, is_unpaired }
    }
}

/// Parses the first value, and ignores what follows it.
pub fn parse_start(bytes: &[u8]) -> Result<Parsed, Malformed> {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i-u)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\.").expect("valid"));
    let parse = |bytes: &[u8]| {
        let mut parser = Jiter::new(bytes).with_allow_inf_nan();
        let first = parser.peek()?;
        Ok::<_, Malformed>(Parsed {
            value: value(&mut parser, first, 0)?,
            length: parser.current_index(),
            unpaired: None,
        })
    };
    parse(bytes).or_else(|error| {
        let mut unpaired = None;
        let repair = |escape: &Captures| match escape.get(1) {
            Some(lone) => {
                unpaired.get_or_insert_with(|| String::from_utf8_lossy(lone.as_bytes()).into_owned());
                br"\ufffd".to_vec()
            }
            None => escape[0].to_vec(),
        };
        let parsed = if error.is_unpaired { parse(&ESCAPE.replace_all(bytes, repair))? } else { return Err(error) };
        Ok(Parsed { unpaired, ..parsed })
    })
}

/// Parses a text that is exactly one value. An unpaired surrogate is an error.
pub fn parse(bytes: &[u8]) -> Result<Json, String> {
    let position = |at: usize| jiter::LinePosition::find(bytes, at);
    match parse_start(bytes) {
        Ok(Parsed { unpaired: Some(unpaired), .. }) => {
            Err(format!("it has {unpaired}, which is half of a character such as an emoji"))
        }
        Ok(Parsed { value, length, .. }) if bytes[length..].trim_ascii().is_empty() => Ok(value),
        Ok(Parsed { length, .. }) => Err(format!("trailing characters at {}", position(length))),
        Err(Malformed { cause, at, .. }) => Err(format!("{cause} at {}", position(at))),
    }
}

fn value(parser: &mut Jiter, first: Peek, depth: usize) -> Result<Json, Malformed> {
    Ok(match first {
        _ if depth >= MAX_DEPTH => {
            let cause = format!("it is nested over {MAX_DEPTH} deep");
            return Err(Malformed { cause, at: parser.current_index(), is_unpaired: false });
        }
        Peek::Null => parser.known_null().map(|()| Json::Null)?,
        Peek::True | Peek::False => parser.known_bool(first)?.into(),
        Peek::String => parser.known_str()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), parser.known_array()?);
            while let Some(first) = next {
                items.push(value(parser, first, depth + 1)?);
                next = parser.array_step()?;
            }
            items.into()
        }
        Peek::Object => {
            let (mut entries, mut next) = (Map::new(), parser.known_object()?.map(str::to_owned));
            while let Some(key) = next {
                let first = parser.peek()?;
                entries.insert(key, value(parser, first, depth + 1)?);
                next = parser.next_key()?.map(str::to_owned);
            }
            entries.into()
        }
        _ if first.is_num() => number(&String::from_utf8_lossy(parser.known_number_bytes(first)?)),
        // No value starts like this, so skipping fails with the parser's own message.
        _ => parser.known_skip(first).map(|()| Json::Null)?,
    })
}

fn number(text: &str) -> Json {
    let is_integer = text != "-0" && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    match text.parse::<serde_json::Number>() {
        Ok(number) if !(is_integer && number.is_f64()) => number.into(),
        _ if is_integer => text.into(),
        _ => Json::Null,
    }
}
