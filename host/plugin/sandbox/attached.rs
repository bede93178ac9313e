//! The JSON that a plugin attaches to prompts. It is kept outside the plugin's memory, so it is limited separately.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value as Json;
use wasmtime::{Result, ensure, format_err};

use crate::engine::CHUNK_PROMPTS;
use crate::plugin::PluginLimits;

const MAX_TEXT: usize = 1 << 20;
/// Well within what JSON readers accept, ours included.
const MAX_DEPTH: usize = 64;

pub struct Attachments {
    limits: PluginLimits,
    /// The value for each unfinished prompt, by its number.
    values: HashMap<u64, Json>,
    /// The bytes attached to each recent prompt. Finished prompts count too, since up to `CHUNK_PROMPTS` of them may
    /// wait in memory before they are written.
    sizes: BTreeMap<u64, u64>,
    in_memory: u64,
    written: u64,
}

/// Replaces `earlier` by `value`, or adds the entries of `value` to it if both are objects.
pub fn merge(earlier: &mut Json, value: Json) {
    match (earlier, value) {
        (Json::Object(earlier), Json::Object(entries)) => earlier.extend(entries),
        (earlier, value) => *earlier = value,
    }
}

impl Attachments {
    pub fn new(limits: PluginLimits) -> Self {
        Self { limits, values: HashMap::new(), sizes: BTreeMap::new(), in_memory: 0, written: 0 }
    }

    pub fn add(&mut self, prompt: u64, json: &str) -> Result<()> {
        ensure!(json.len() <= MAX_TEXT, "it attached more than {} MiB at once", MAX_TEXT >> 20);
        self.written += json.len() as u64;
        ensure!(
            self.written <= self.limits.output.0,
            "it attached more than {} in all (`limits.output`)",
            self.limits.output
        );
        let value = serde_json::from_str(json)
            .map_err(|error| format_err!("it attached something that is not JSON ({error})"))?;
        let attached = self.values.entry(prompt).or_default();
        merge(attached, value);
        let size = size_in_memory(attached, MAX_DEPTH)
            .ok_or_else(|| format_err!("it attached JSON nested over {MAX_DEPTH} deep"))?;

        self.in_memory = self.in_memory + size - self.sizes.insert(prompt, size).unwrap_or(0);
        while let Some(oldest) = self.sizes.first_entry().filter(|oldest| prompt - oldest.key() >= CHUNK_PROMPTS as u64)
        {
            self.in_memory -= oldest.remove();
        }
        let limit = self.limits.memory;
        ensure!(
            self.in_memory <= limit.0,
            "what it attached to recent prompts takes more than {limit} (`limits.memory`)"
        );
        Ok(())
    }

    pub fn take(&mut self, prompt: u64) -> Option<Json> {
        self.values.remove(&prompt)
    }
}

/// Estimates the bytes that a value takes. Returns None if it is nested more deeply than `depth`.
fn size_in_memory(value: &Json, depth: usize) -> Option<u64> {
    let inner = |value| size_in_memory(value, depth.checked_sub(1)?);
    let content = match value {
        Json::String(text) => text.len() as u64,
        Json::Array(items) => items.iter().map(inner).sum::<Option<_>>()?,
        Json::Object(entries) => entries
            .iter()
            .map(|(key, value)| Some((size_of::<String>() + key.len()) as u64 + inner(value)?))
            .sum::<Option<_>>()?,
        _ => 0,
    };
    Some(size_of::<Json>() as u64 + content)
}
