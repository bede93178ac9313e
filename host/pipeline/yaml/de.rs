//! Deserialises the tree through serde, going on after mistakes.
//!
//! An unknown key is reported, and then read as the key that it resembles or else skipped. A wrong value is an error,
//! which serde passes up to the nearest newtype named `$lenient` (see `spec::lenient`). There it is reported, and the
//! node is left out. The tree is changed to match, so that later checks find their places in it.

use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Expected, Unexpected, Visitor};
use serde::forward_to_deserialize_any;

use super::node::{Node, Value};
use crate::pipeline::problem::{Problem, Problems};
use crate::prompt::near_miss;

impl de::Error for Problem {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::new(message)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::new(format!("expected {expected}, found {found}"))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        match expected.to_string().as_str() {
            "usize" | "u32" | "u64" | "i32" | "i64" => Self::new(format!("{found} is out of range here")),
            _ => Self::invalid_type(found, expected),
        }
    }

    fn unknown_variant(found: &str, choices: &'static [&'static str]) -> Self {
        Self::new(format!("`{found}` is not known here")).choices(found, choices)
    }

    fn unknown_field(found: &str, choices: &'static [&'static str]) -> Self {
        Self::new(format!("unknown key `{found}`")).choices(found, choices)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("the key `{key}` is missing"))
    }
}

impl Node {
    /// Adds the problems that it can go on from to `problems`, and returns one that it cannot.
    pub fn deserialize<T: DeserializeOwned>(&mut self, problems: &Problems) -> Result<T, Problem> {
        self.read(problems, |reader| T::deserialize(reader))
    }

    /// An error that has no place yet takes this node's.
    fn read<T>(&mut self, problems: &Problems, read: impl FnOnce(Reader) -> Result<T, Problem>) -> Result<T, Problem> {
        read(Reader { node: self, problems }).map_err(|problem| problem.at(&self.place))
    }

    fn expected(&self, what: &str) -> Problem {
        let found = match &self.value {
            _ if self.is_null() => "nothing".to_owned(),
            Value::Scalar { text, plain: true } => format!("`{text}`"),
            Value::Scalar { text, .. } => format!("the text {text:?}"),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a mapping".to_owned(),
        };
        Problem::new(format!("expected {what}, found {found}"))
    }

    fn boolean(&self) -> Option<bool> {
        match self.plain()? {
            "true" | "True" | "TRUE" => Some(true),
            "false" | "False" | "FALSE" => Some(false),
            _ => None,
        }
    }

    fn integer<'de, V: Visitor<'de>>(&self, visitor: V) -> Result<V::Value, Problem> {
        let digits = self.text().unwrap_or_default().replace('_', "");
        match (digits.parse(), digits.parse()) {
            (Ok(unsigned), _) => visitor.visit_u64(unsigned),
            (_, Ok(signed)) => visitor.visit_i64(signed),
            _ => Err(self.expected("a whole number")),
        }
    }

    fn float<'de, V: Visitor<'de>>(&self, visitor: V) -> Result<V::Value, Problem> {
        let number =
            self.text().and_then(|text| text.replace(".inf", "inf").parse::<f64>().ok()).filter(|it| !it.is_nan());
        visitor.visit_f64(number.ok_or_else(|| self.expected("a number"))?)
    }

    fn string<'de, V: Visitor<'de>>(&self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_str(self.text().filter(|_| self.plain() != Some("")).ok_or_else(|| self.expected("text"))?)
    }
}

struct Reader<'a> {
    node: &'a mut Node,
    problems: &'a Problems,
}

impl Reader<'_> {
    fn map<'de, V: Visitor<'de>>(self, keys: Option<Keys>, visitor: V) -> Result<V::Value, Problem> {
        if !self.node.is_null() && !matches!(self.node.value, Value::Map(_)) {
            return Err(self.node.expected("a mapping of keys to values"));
        }
        let entries = if let Value::Map(entries) = &mut self.node.value { &mut entries[..] } else { &mut [] };
        visitor.visit_map(Entries { entries, index: 0, keys, problems: self.problems })
    }
}

macro_rules! forward {
    ($target:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            self.node.$target(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Problem;

    forward_to_deserialize_any!(i8 i16 u8 u16 char bytes byte_buf unit unit_struct tuple tuple_struct ignored_any);
    forward!(integer: deserialize_i32 deserialize_i64 deserialize_u32 deserialize_u64);
    forward!(float: deserialize_f32 deserialize_f64);
    forward!(string: deserialize_str deserialize_string deserialize_identifier);

    /// Reads users' own data. A plain scalar is a number only if it prints back as it was typed.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let node = &*self.node;
        let number =
            node.plain().and_then(|text| text.parse::<serde_json::Number>().ok().filter(|it| it.to_string() == text));
        match (&node.value, node.boolean(), number) {
            _ if node.is_null() => visitor.visit_unit(),
            (_, Some(boolean), _) => visitor.visit_bool(boolean),
            (_, _, Some(number)) if number.is_f64() => node.float(visitor),
            (_, _, Some(_)) => node.integer(visitor),
            (Value::Scalar { .. }, ..) => node.string(visitor),
            (Value::List(_), ..) => self.deserialize_seq(visitor),
            (Value::Map(_), ..) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_bool(self.node.boolean().ok_or_else(|| self.node.expected("`true` or `false`"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Problem> {
        let result = self.node.read(self.problems, |reader| visitor.visit_newtype_struct(reader));
        if let ("$lenient", Err(problem)) = (name, &result) {
            // A key that is missing from a mapping is probably the unknown one that was skipped in it.
            let is_cause = |node: &Node| problem.place.as_ref() == Some(&node.place) && node.is_broken_at(&[]);
            if self.node.find_place(&is_cause).is_none() {
                self.problems.add(problem.clone());
            }
            self.node.leave_out();
        }
        result
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let Value::List(items) = &mut self.node.value else { return Err(self.node.expected("a list")) };
        let result = visitor.visit_seq(Items { items: items.iter_mut(), problems: self.problems });
        self.node.is_broken |= items.extract_if(.., |item| item.is_left_out()).count() > 0;
        result
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.map(None, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, keys: Keys, visitor: V) -> Result<V::Value, Problem> {
        let is_map = matches!(self.node.value, Value::Map(_));
        self.map(Some(keys), visitor).map_err(|problem| if is_map { problem } else { problem.choices("", keys) })
    }

    /// An enum is written as `name` or `{name: value}`. For one named `$shape`, the node's form picks the variant.
    fn deserialize_enum<V: Visitor<'de>>(self, name: &str, choices: Keys, visitor: V) -> Result<V::Value, Problem> {
        let (node, problems) = (self.node, self.problems);
        let form = match &node.value {
            Value::Scalar { .. } => "Scalar",
            Value::List(_) => "List",
            Value::Map(_) => "Map",
        };
        if name == "$shape" {
            let key = Node::scalar(form, node.place.clone());
            return visitor.visit_enum(Variant { key, content: Some(node), problems });
        }
        let (key, content) = match &mut node.value {
            Value::Scalar { .. } => (node.clone(), None),
            Value::Map(entries) if entries.len() == 1 => (entries[0].0.clone(), Some(&mut entries[0].1)),
            _ => return Err(node.expected("one name, or one `name: value`").choices("", choices)),
        };
        visitor.visit_enum(Variant { key, content, problems })
    }
}

type Keys = &'static [&'static str];

struct Items<'a> {
    items: std::slice::IterMut<'a, Node>,
    problems: &'a Problems,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Problem;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Problem> {
        self.items.next().map(|item| item.read(self.problems, |reader| seed.deserialize(reader))).transpose()
    }
}

struct Entries<'a> {
    entries: &'a mut [(Node, Node)],
    index: usize,
    /// The keys that a struct allows. None for a mapping, which allows any.
    keys: Option<Keys>,
    problems: &'a Problems,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Problem;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Problem> {
        while let Some((key, _)) = self.entries.get(self.index) {
            let name = key.text().unwrap_or_default();
            let Some(keys) = self.keys.filter(|keys| !keys.contains(&name) && !self.problems.is_full()) else {
                return self.entries[self.index].0.read(self.problems, |reader| seed.deserialize(reader)).map(Some);
            };
            self.problems.add(<Problem as de::Error>::unknown_field(name, keys).at(&key.place));
            let is_free = |guess: &&str| self.entries.iter().all(|(key, _)| key.text() != Some(guess));
            match near_miss(name, keys.iter().copied()).filter(is_free) {
                Some(guess) => self.entries[self.index].0 = Node::scalar(guess, key.place.clone()),
                None => {
                    self.entries[self.index].1.leave_out();
                    self.index += 1;
                }
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Problem> {
        self.index += 1;
        self.entries[self.index - 1].1.read(self.problems, |reader| seed.deserialize(reader))
    }
}

struct Variant<'a> {
    key: Node,
    content: Option<&'a mut Node>,
    problems: &'a Problems,
}

impl Variant<'_> {
    fn name(&self) -> &str {
        self.key.text().unwrap_or_default()
    }

    fn read<T>(self, read: impl FnOnce(Reader) -> Result<T, Problem>) -> Result<T, Problem> {
        match self.content {
            Some(content) => content.read(self.problems, read),
            None => Err(Problem::new(format!("`{0}` needs a value, as in {{{0}: ...}}", self.name()))),
        }
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Problem;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Problem> {
        let variant = seed.deserialize(StrDeserializer::<Problem>::new(self.name()));
        Ok((variant.map_err(|problem| problem.at(&self.key.place))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Problem;

    fn unit_variant(self) -> Result<(), Problem> {
        let is_empty = |node: &Node| node.is_null() || matches!(&node.value, Value::Map(entries) if entries.is_empty());
        match self.content.as_deref().is_none_or(is_empty) {
            true => Ok(()),
            false => Err(Problem::new(format!("`{}` takes no value; write the name alone", self.name()))),
        }
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Problem> {
        self.read(|reader| seed.deserialize(reader))
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Problem> {
        self.read(|reader| reader.deserialize_seq(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(self, keys: Keys, visitor: V) -> Result<V::Value, Problem> {
        self.read(|reader| reader.deserialize_struct("", keys, visitor))
    }
}
