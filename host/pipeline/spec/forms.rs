//! Ways of writing a value that several sections share.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value as Json;

use super::lenient::{List, Opt, or_default};

/// Defines the words that a key accepts, and their conversion to the like-named variants of another module's enum.
macro_rules! choices {
    ($(#[$meta:meta])* $name:ident => $target:ty { $($(#[$variant_meta:meta])* $variant:ident,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl From<$name> for $target {
            fn from(written: $name) -> Self {
                match written {
                    $($name::$variant => Self::$variant,)*
                }
            }
        }
    };
}
pub(super) use choices;

/// A value that may be written as a scalar, a list or a mapping, each with a type of its own.
/// Unlike serde's untagged enums, it keeps places, typed text and the errors of its parts.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename = "$shape")]
pub enum Shape<S, L, M> {
    Scalar(S),
    List(L),
    Map(M),
}

impl<S: Serialize, L: Serialize, M: Serialize> Serialize for Shape<S, L, M> {
    fn serialize<Z: Serializer>(&self, serializer: Z) -> Result<Z::Ok, Z::Error> {
        match self {
            Self::Scalar(scalar) => scalar.serialize(serializer),
            Self::List(list) => list.serialize(serializer),
            Self::Map(map) => map.serialize(serializer),
        }
    }
}

impl<T> Shape<T, List<T>, Never> {
    /// The one item, or the list's items.
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::Scalar(one) => std::slice::from_ref(one),
            Self::List(list) => list,
            Self::Map(never) => match *never {},
        }
    }

    pub fn as_mut_slice(&mut self) -> &mut [T] {
        match self {
            Self::Scalar(one) => std::slice::from_mut(one),
            Self::List(list) => list,
            Self::Map(never) => match *never {},
        }
    }
}

impl<T> Shape<T, List<T>, T> {
    /// The one item, written as a scalar or a mapping, or the list's items.
    pub fn items(&self) -> &[T] {
        match self {
            Self::Scalar(one) | Self::Map(one) => std::slice::from_ref(one),
            Self::List(list) => list,
        }
    }
}

/// Stands for a form of a [`Shape`] that is not allowed.
#[derive(Debug, Clone, Serialize)]
pub enum Never {}

impl<'de> Deserialize<'de> for Never {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let found = match Json::deserialize(deserializer)? {
            Json::Array(_) => "a list",
            Json::Object(_) => "a mapping",
            _ => "a single value",
        };
        Err(de::Error::custom(format!("{found} is not allowed here")))
    }
}

/// Layers or positions: one, `all`, a list, or an inclusive range.
pub type Indices = Shape<NumberOr, List<i64>, RangeSpec>;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RangeSpec {
    /// The first.
    #[serde(default, deserialize_with = "or_default")]
    pub from: i64,
    /// The last, which is included.
    #[serde(default = "last", deserialize_with = "or_default")]
    pub to: i64,
    /// The distance between them. Default: 1.
    pub step: Opt<usize>,
}

/// A whole number, or a word such as `all` or `auto`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "String", untagged)]
pub enum NumberOr {
    Number(i64),
    Word(String),
}

impl From<String> for NumberOr {
    fn from(text: String) -> Self {
        text.parse().map_or(Self::Word(text), Self::Number)
    }
}

pub(super) fn last() -> i64 {
    -1
}
