//! From JSON values to a tree.

use std::sync::Arc;

use serde_json::Value as Json;

use super::node::{MAX_DEPTH, Node, Value};
use crate::pipeline::problem::{Origin, Place, Problem, Text};

impl Node {
    /// Strings count as quoted, so they stay text. Each node's place is its key path, which begins with `name`.
    pub fn from_value(name: String, value: Json, depth: usize) -> Result<Self, Problem> {
        let text = Arc::new(Text { origin: Origin::Value, name, content: String::new() });
        let place = Place { text, bytes: 0..0 };
        if depth > MAX_DEPTH {
            return Err(Problem::new(format!("the values are nested more than {MAX_DEPTH} levels deep")).at(&place));
        }
        let child = |key: &str, value| Self::from_value(format!("{}.{key}", place.text.name), value, depth + 1);
        let item = |(index, item): (usize, Json)| child(&index.to_string(), item);
        let entry = |(key, value): (String, Json)| {
            let value = child(&key, value)?;
            Ok((Self::new(Value::Scalar { text: key, plain: false }, value.place.clone()), value))
        };
        let value = match value {
            Json::String(text) => Value::Scalar { text, plain: false },
            Json::Array(items) => Value::List(items.into_iter().enumerate().map(item).collect::<Result<_, _>>()?),
            Json::Object(entries) => Value::Map(entries.into_iter().map(entry).collect::<Result<_, Problem>>()?),
            other => Value::Scalar { text: other.to_string(), plain: true },
        };
        Ok(Self::new(value, place))
    }
}
