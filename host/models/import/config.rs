//! Reading a checkpoint's `config.json`.

use std::fs;
use std::path::Path;

use serde_json::Value as Json;

use super::error::{ImportError, refuse};
use crate::models::Error;

/// Far above any real model's sizes, and low enough that their products cannot overflow.
const MAX_SIZE: u64 = 1 << 26;
/// llama.cpp's `LLAMA_MAX_LAYERS`.
const MAX_LAYERS: usize = 512;

/// A JSON object of settings. Its getters refuse the checkpoint when a value is unusable.
#[derive(Clone)]
pub(super) struct Config(pub Json);

impl Config {
    /// Fills in the keys that it does not have from a JSON object. A null that it has stays.
    pub fn with_defaults(mut self, defaults: &str) -> Self {
        if let Some(own) = self.0.as_object_mut() {
            object(defaults).into_iter().for_each(|(key, value)| _ = own.entry(key).or_insert(value));
        }
        self
    }

    /// Refuses unless each key of a JSON object is absent here, or has the same value.
    pub fn expect_all(&self, fixed: &str) -> Result<(), ImportError> {
        object(fixed).into_iter().try_for_each(|(key, value)| self.expect(&key, &[value]))
    }

    pub fn size(&self, key: &str) -> Result<usize, ImportError> {
        match self.0[key].as_u64() {
            Some(size @ 1..=MAX_SIZE) => Ok(size as usize),
            _ => refuse(format!("`{key}` is {}, which is not a usable size", self.0[key])),
        }
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize, ImportError> {
        if self.0[key].is_null() { Ok(default) } else { self.size(key) }
    }

    pub fn layers(&self, key: &str) -> Result<usize, ImportError> {
        match self.size(key)? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => refuse(format!("it has {layers} layers, and llama.cpp takes {MAX_LAYERS}")),
        }
    }

    /// Returns a positive number. Without a default, the key is required.
    pub fn number(&self, key: &str, default: Option<f64>) -> Result<f64, ImportError> {
        match self.0[key].as_f64().or(default.filter(|_| self.0[key].is_null())) {
            Some(number) if number > 0.0 => Ok(number),
            _ => refuse(format!("`{key}` is {}, which is not a positive number", self.0[key])),
        }
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        self.0[key].as_bool().unwrap_or(default)
    }

    /// Refuses unless the key is absent or has one of these values.
    pub fn expect(&self, key: &str, understood: &[Json]) -> Result<(), ImportError> {
        match &self.0[key] {
            value if value.is_null() || understood.iter().any(|it| is_same(it, value)) => Ok(()),
            value => refuse(format!("`{key}: {value}` is not supported")),
        }
    }
}

fn object(json: &str) -> serde_json::Map<String, Json> {
    serde_json::from_str(json).expect("a family's settings are a JSON object")
}

/// Unlike `==`, it takes 1 and 1.0 for the same.
fn is_same(a: &Json, b: &Json) -> bool {
    a == b || a.as_f64().is_some_and(|a| Some(a) == b.as_f64())
}

pub(super) fn read_json(path: &Path) -> Result<Json, Error> {
    serde_json::from_slice(&fs::read(path).map_err(Error::file(path))?).map_err(|error| Error::damaged(path, error))
}
