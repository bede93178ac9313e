//! What the host serves just now. The reloader writes it, and requests read it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::{Value as Json, json};

use super::revision::Revision;
use super::settings::RequestLimits;

pub struct Catalog(Mutex<Contents>);

pub struct Contents {
    pub pipelines: BTreeMap<String, Listed>,
    pub limits: RequestLimits,
    /// Why the latest edit of `tapline.toml` was refused.
    pub settings_error: Option<String>,
    pub needs_restart: Vec<&'static str>,
}

#[derive(Clone, Default)]
pub struct Listed {
    pub active: Option<Arc<Revision>>,
    /// Why the latest edit was refused.
    pub error: Option<String>,
}

impl Catalog {
    pub fn new(limits: RequestLimits) -> Self {
        Self(Mutex::new(Contents {
            pipelines: BTreeMap::new(),
            limits,
            settings_error: None,
            needs_restart: Vec::new(),
        }))
    }

    /// Do not drop a revision while holding this lock, since dropping a model's last one frees the model, which is slow.
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        let _pipelines = std::mem::take(&mut self.lock().pipelines);
    }

    pub fn listing(&self) -> Json {
        let entry = |(name, Listed { active, error }): (&String, &Listed)| {
            let mut entry = active.as_ref().map_or(json!({}), |active| active.describe());
            (entry["name"], entry["error"]) = (json!(name), json!(error));
            entry["revision"] = json!(active.as_ref().map(|active| &active.id));
            entry
        };
        self.lock().pipelines.iter().map(entry).collect()
    }
}
