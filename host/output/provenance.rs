//! What a probe or a direction was fitted on. Rows of another model or point may have the same width, and mean
//! something else.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{ModelInfo, npy};
use crate::engine::Label;
use crate::llama::gguf;
use crate::prompt::cell_text;

/// Identifies the activations that a probe or direction was fitted on, or is applied to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// The model, as its pipeline names it.
    pub model: String,
    /// The hashes of its GGUF and of any adapters.
    pub sha256: Vec<String>,
    /// The capture point, or the name of a raw tensor.
    pub point: String,
    /// The token selectors and any pooling, in words.
    pub tokens: String,
    /// Whether prompts gave several frames each.
    pub per_token: bool,
}

impl Provenance {
    /// The name of the file that stores it in an `.npz`.
    pub const MEMBER: &str = "provenance.json";
    /// The metadata key that stores it in a control vector's GGUF.
    pub const KEY: &str = "tapline.provenance";

    /// Describes one row of a capture. `capture` is the capture's entry in a manifest's pipeline.
    pub fn of(model: &ModelInfo, capture: &Json, row: &Label) -> Self {
        let selectors = match capture["tokens"].as_array().map(Vec::as_slice) {
            Some([one]) => one,
            _ => &capture["tokens"],
        };
        let tokens = match row.token {
            Some(-1) => "last".into(),
            Some(token) => format!("token {token}"),
            None => cell_text(selectors).into_owned(),
        };
        let tensor = || capture["tensor"].as_str().or(row.tensor.as_deref()).unwrap_or_default().to_owned();
        Self {
            model: model.source.clone(),
            sha256: [&model.sha256].into_iter().chain(model.lora.iter().map(|it| &it.sha256)).cloned().collect(),
            point: row.point.map_or_else(tensor, |point| point.to_string()),
            tokens: capture["pool"].as_str().map_or(tokens.clone(), |pool| format!("the {pool} of {tokens}")),
            per_token: false,
        }
    }

    /// Reads it from an `.npz` or a GGUF. Returns None if the file has none, as those of tapline 0.1.0 do not.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        match bytes.starts_with(b"GGUF") {
            true => serde_json::from_str(gguf::find_text(bytes, Self::KEY)?).ok(),
            false => serde_json::from_slice(&npy::raw_member(bytes, Self::MEMBER).ok()??).ok(),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Describes how `used_on` differs, in phrases such as "was fitted on X, and is used on Y".
    pub fn mismatches(&self, used_on: &Self, compares_tokens: bool) -> Vec<String> {
        let model = |it: &Self| {
            let hashes = Vec::from_iter(it.sha256.iter().map(|hash| &hash[..hash.floor_char_boundary(8)]));
            format!("the model {} ({})", it.model, hashes.join(" with the adapter "))
        };
        let pairs = [
            (self.sha256 != used_on.sha256, [self, used_on].map(model)),
            (self.point != used_on.point, [self, used_on].map(|it| format!("`{}`", it.point))),
            (
                compares_tokens && self.tokens != used_on.tokens,
                [self, used_on].map(|it| format!("the tokens `{}`", it.tokens)),
            ),
        ];
        let differing = pairs.into_iter().filter(|(differs, _)| *differs);
        differing.map(|(_, [then, now])| format!("was fitted on {then}, and is used on {now}")).collect()
    }

    /// The mismatches with whichever of `rows` differs least, for a file that a plugin reads. If it was fitted on every
    /// token of a text, it is meant for any token, so the token selection is not compared.
    pub fn least_mismatches(&self, rows: impl Iterator<Item = Self>) -> Vec<String> {
        rows.map(|row| self.mismatches(&row, !self.per_token)).min_by_key(Vec::len).unwrap_or_default()
    }
}
