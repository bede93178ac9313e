//! Looks up a record's columns, tolerating small differences in their names.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, Serde};
use regex::Regex;
use serde_json::Value as Json;

use super::error::warn_once;
use super::printed::{Printed, watched};

/// A record's values by column name, in the order written.
pub type Columns = serde_json::Map<String, Json>;

/// Whether two names differ only in case, in spaces around them, and in spaces or hyphens for underscores.
pub(crate) fn is_same_name(a: &str, b: &str) -> bool {
    let fold = |c: char| if c.is_whitespace() || c == '-' { '_' } else { c }.to_lowercase();
    a.trim().chars().flat_map(fold).eq(b.trim().chars().flat_map(fold))
}

/// The column of exactly this name, or else the only one whose name differs just in case, spaces or hyphens.
pub fn column<'a>(columns: &'a Columns, name: &str) -> Option<&'a Json> {
    columns.get(name).or_else(|| {
        let mut alike = columns.iter().filter(|(key, _)| is_same_name(key, name));
        Some(alike.next().filter(|_| alike.next().is_none())?.1)
    })
}

/// A value as a table's cell would hold it: text without quotes, nothing for a null, and JSON otherwise.
pub(crate) fn cell_text(value: &Json) -> Cow<'_, str> {
    match value {
        Json::String(text) => text.into(),
        Json::Null => "".into(),
        other => other.to_string().into(),
    }
}

/// The choice that `found` is most likely a typo of, if any is close.
pub(crate) fn near_miss<'a>(found: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let distance = |choice: &str| strsim::damerau_levenshtein(&found.to_lowercase(), &choice.to_lowercase());
    let is_close =
        |choice: &&str| found.len() < 100 && choice.len() < 200 && distance(choice) <= found.len().div_ceil(3);
    choices.into_iter().filter(is_close).min_by_key(|choice| distance(choice))
}

/// The message for a record that has none of the `wanted` columns. It lists those that it has.
pub(crate) fn missing_column(wanted: &[&str], columns: &Columns) -> String {
    let quoted = |name: &str| format!("`{}`", &name[..name.floor_char_boundary(80)]);
    let names = Vec::from_iter(columns.keys().take(50).map(|name| quoted(name)));
    let guess = wanted.iter().find_map(|wanted| near_miss(wanted, columns.keys().map(String::as_str)));
    let wanted = match Vec::from_iter(wanted.iter().map(|name| quoted(name))).split_last() {
        Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
        one => one.map(|(name, _)| name.clone()).unwrap_or_default(),
    };
    let guess = guess.map(|guess| format!(" (did you mean `{guess}`?)")).unwrap_or_default();
    format!(
        "there is no column {wanted}{guess}; the row has {}",
        if names.is_empty() { "none".into() } else { names.join(", ") }
    )
}

/// Whether a value is a list of messages.
pub(crate) fn is_conversation(value: &Json) -> bool {
    let is_message = |item: &Json| item["role"].is_string() || item["from"].is_string() && item.get("value").is_some();
    value.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_message))
}

/// Whether a text begins like a list of messages, in JSON or as Python prints it.
pub(super) fn looks_like_messages(text: &str) -> bool {
    static START: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"^\s*\[\s*\{\s*['"](role|content|from)['"]\s*:"#).expect("valid"));
    START.is_match(text)
}

pub(super) fn warn_of_messages_as_text(name: &str) {
    warn_once(&format!(
        "the column `{name}` reads like a list of messages, and is used as text. For a chat, set `prompts.messages: {name}`"
    ));
}

/// A record as a template sees it. A null is a value that is missing, not the word "None".
#[derive(Debug, Clone)]
pub(super) struct TemplateVars {
    pub columns: Arc<Columns>,
    /// Whether this is the template's top-level scope, which also has the variable `row`.
    pub is_root: bool,
    /// The names that the template looked up and did not find.
    pub missed: Arc<Mutex<HashSet<String>>>,
    pub printed: Printed,
}

impl Object for TemplateVars {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (name, columns) = (key.as_str()?, self.columns.clone());
        if self.is_root && name == "row" && !columns.contains_key(name) {
            return Some(Value::from_object(Self { is_root: false, ..Self::clone(self) }));
        }
        let found = column(&columns, name).filter(|value| !value.is_null());
        self.missed.lock().unwrap_or_else(PoisonError::into_inner).extend(found.is_none().then(|| name.to_owned()));
        if found.and_then(Json::as_str).is_some_and(looks_like_messages) {
            warn_of_messages_as_text(name);
        }
        found.map(|value| watched(&name.into(), Value::from(Serde(value)), &self.printed))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let present = self.columns.iter().filter(|(_, value)| !value.is_null());
        Enumerator::Values(present.map(|(name, _)| Value::from(name.as_str())).collect())
    }
}
