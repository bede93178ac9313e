//! Setting a value in the tree by its dotted key, for `--set` and sweeps.

use std::sync::Arc;

use super::node::{MAX_DEPTH, Node, Value};
use super::parse;
use crate::pipeline::problem::{Origin, Place, Problem, Text};

impl Node {
    /// Applies `KEY=VALUE`. The value is YAML if it opens with a bracket, brace or quote, and a
    /// plain scalar otherwise, so a template needs no second layer of quotes. `null` removes the key.
    pub fn set(&mut self, assignment: &str) -> Result<(), Problem> {
        let text = Arc::new(Text { origin: Origin::Override, name: "--set".into(), content: assignment.to_owned() });
        let place = |bytes| Place { text: text.clone(), bytes };
        let (keys, written) = assignment.split_once('=').ok_or_else(|| {
            Problem::new("expected KEY=VALUE")
                .help("for example: --set model.weights=f32")
                .at(&place(0..assignment.len()))
        })?;
        let is_template = ["{{", "{%", "{#"].iter().any(|opening| written.starts_with(opening));
        let value = match written.starts_with(['[', '{', '"', '\'']) && !is_template {
            true => parse::document(&text, keys.len() + 1)?,
            false => Node::scalar(written, place(keys.len() + 1..assignment.len())),
        };
        let mut start = 0;
        let keys = keys.split('.').map(|key| {
            start += key.len() + 1;
            Node::scalar(key, place(start - key.len() - 1..start - 1))
        });
        self.assign(&Vec::from_iter(keys), value)
    }

    /// Sets the value at the dotted key that the scalar `key` holds.
    pub fn set_at(&mut self, key: &Node, value: Node) -> Result<(), Problem> {
        let keys = key.text().unwrap_or_default().split('.').map(|part| Node::scalar(part, key.place.clone()));
        self.assign(&Vec::from_iter(keys), value)
    }

    fn assign(&mut self, keys: &[Node], value: Node) -> Result<(), Problem> {
        let Some((key, rest)) = keys.split_first() else {
            *self = value;
            return Ok(());
        };
        if keys.len() > MAX_DEPTH {
            return Err(Problem::new("the key is nested too deeply").at(&key.place));
        }
        if let Value::Scalar { .. } = self.value {
            *self = Self::new(Value::Map(Vec::new()), key.place.clone());
        }
        let child = match &mut self.value {
            Value::Map(entries) if rest.is_empty() && value.is_null() => {
                entries.retain(|(name, _)| name.text() != key.text());
                return Ok(());
            }
            Value::Map(entries) => {
                let index = entries.iter().position(|(name, _)| name.text() == key.text()).unwrap_or(entries.len());
                entries.extend((index == entries.len()).then(|| (key.clone(), Self::scalar("", key.place.clone()))));
                entries[index].0 = key.clone();
                Some(&mut entries[index].1)
            }
            Value::List(items) => {
                key.text().and_then(|index| index.parse().ok()).and_then(|index: usize| items.get_mut(index))
            }
            Value::Scalar { .. } => None,
        };
        child
            .ok_or_else(|| Problem::new("expected the 0-based index of an item of the list").at(&key.place))?
            .assign(rest, value)
    }
}
