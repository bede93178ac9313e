//! Containers that leave out a wrong value instead of failing, so that one pass finds every problem.
//!
//! [`Opt`], [`List`] and [`Named`] stand for `Option`, `Vec` and `IndexMap`, and dereference to them. The deserializer
//! reports each error before it is dropped here. The three have no doc comments, which would enter the schema.

use std::ops::{Deref, DerefMut};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

/// None if the value is wrong.
struct Attempt<T>(Option<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Attempt<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename = "$lenient")]
        struct Reported<T>(T);
        Ok(Self(Reported::deserialize(deserializer).ok().map(|Reported(value)| value)))
    }
}

/// For a key that has a default: reads a wrong value as the type's default.
pub fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    Ok(Attempt::<T>::deserialize(deserializer)?.0.unwrap_or_default())
}

#[derive(Debug, Clone, Copy, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Opt<T>(pub Option<T>);

#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct List<T>(pub Vec<T>);

#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Named<T>(pub IndexMap<String, T>);

/// Implements a container, given how it is made from what was read.
macro_rules! container {
    ($name:ident($inner:ty), |$read:ident: $type:ty| $convert:expr) => {
        impl<'de, T: Deserialize<'de>> Deserialize<'de> for $name<T> {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <$type>::deserialize(deserializer).map(|$read| Self($convert))
            }
        }

        impl<T> Default for $name<T> {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        impl<T> Deref for $name<T> {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.0
            }
        }

        impl<T> DerefMut for $name<T> {
            fn deref_mut(&mut self) -> &mut $inner {
                &mut self.0
            }
        }
    };
}

container!(Opt(Option<T>), |value: Attempt<Option<T>>| value.0.flatten());
container!(List(Vec<T>), |items: Vec<Attempt<T>>| items.into_iter().filter_map(|item| item.0).collect());
container!(Named(IndexMap<String, T>), |entries: IndexMap<String, Attempt<T>>| {
    entries.into_iter().filter_map(|(name, value)| Some((name, value.0?))).collect()
});
