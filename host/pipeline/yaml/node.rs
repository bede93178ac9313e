//! The tree, and finding a node in it by its key path.

use crate::pipeline::problem::Place;

/// The deepest nesting that is accepted, so that recursion over a tree cannot overflow the stack.
pub const MAX_DEPTH: usize = 64;

#[derive(Debug, Clone)]
pub struct Node {
    pub(super) value: Value,
    pub(super) place: Place,
    /// Deserialising found this node wrong and made it null or, if it is a list, removed a wrong item from it.
    pub(super) is_broken: bool,
}

#[derive(Debug, Clone)]
pub enum Value {
    /// `plain` if it was not quoted, so that it may be a number, a boolean or null.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    /// Keys are scalars, and distinct.
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub(super) fn new(value: Value, place: Place) -> Self {
        Self { value, place, is_broken: false }
    }

    pub(super) fn scalar(text: &str, place: Place) -> Self {
        Self::new(Value::Scalar { text: text.to_owned(), plain: true }, place)
    }

    /// A scalar's text.
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub(super) fn plain(&self) -> Option<&str> {
        self.text().filter(|_| matches!(self.value, Value::Scalar { plain: true, .. }))
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self.plain(), Some("" | "~" | "null" | "Null" | "NULL"))
    }

    /// The key's node and the value of a mapping's entry, or None and a list's item.
    pub fn child(&self, name: &str) -> Option<(Option<&Self>, &Self)> {
        match &self.value {
            Value::Map(entries) => {
                entries.iter().find(|(key, _)| key.text() == Some(name)).map(|(key, value)| (Some(key), value))
            }
            Value::List(items) => Some((None, items.get(name.parse::<usize>().ok()?)?)),
            Value::Scalar { .. } => None,
        }
    }

    /// The value of a mapping's entry.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        let Value::Map(entries) = &mut self.value else { return None };
        entries.iter_mut().find(|(key, _)| key.text() == Some(name)).map(|(_, value)| value)
    }

    /// Removes an entry that holds a mapping of lists, and returns each of its keys with the list's items.
    pub fn take_lists(&mut self, name: &str) -> Vec<(Self, Vec<Self>)> {
        let Value::Map(entries) = &mut self.value else { return Vec::new() };
        let taken = entries.extract_if(.., |(key, _)| key.text() == Some(name)).last();
        let Some((_, Self { value: Value::Map(lists), .. })) = taken else { return Vec::new() };
        lists
            .into_iter()
            .map(|(key, list)| (key, if let Value::List(items) = list.value { items } else { Vec::new() }))
            .collect()
    }

    /// The place of the first node that matches, searching this one and the values inside it.
    pub fn find_place(&self, is_wanted: &dyn Fn(&Self) -> bool) -> Option<&Place> {
        is_wanted(self).then_some(&self.place).or_else(|| match &self.value {
            Value::Scalar { .. } => None,
            Value::List(items) => items.iter().find_map(|item| item.find_place(is_wanted)),
            Value::Map(entries) => entries.iter().find_map(|(_, value)| value.find_place(is_wanted)),
        })
    }

    /// The `KEY=VALUE` that wrote this node, if an override did.
    pub fn override_text(&self) -> Option<&str> {
        self.place.is_override().then_some(&self.place.text.content)
    }

    /// The place of the node at a key path or, if there is none, of the nearest one above it.
    pub fn place_of(&self, keys: &[String]) -> &Place {
        let Some((key, value)) = keys.first().and_then(|name| self.child(name)) else { return &self.place };
        match (key, value.place_of(&keys[1..])) {
            // A block's own place is that of its first entry, which would mislead.
            (Some(key), place) if value.text().is_none() && *place == value.place => &key.place,
            (_, place) => place,
        }
    }

    /// Whether deserialising left out the node at a key path, a part of it, or a node that contained it.
    pub fn is_broken_at(&self, keys: &[String]) -> bool {
        match keys.split_first() {
            None => self.find_place(&|node| node.is_broken).is_some(),
            Some((name, rest)) => self.is_left_out() || self.child(name).is_some_and(|(_, it)| it.is_broken_at(rest)),
        }
    }

    pub(super) fn leave_out(&mut self) {
        *self = Self { is_broken: true, ..Self::scalar("", self.place.clone()) };
    }

    pub(super) fn is_left_out(&self) -> bool {
        self.is_broken && self.is_null()
    }
}
