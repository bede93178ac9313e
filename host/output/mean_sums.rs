//! What a checkpoint keeps of the first pass of `patch: {from: mean}`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::engine::Frame;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MeanSums {
    /// The number of prompts that have been gone through.
    pub prompts: u64,
    tokens: u64,
    /// Each site's sum, end to end. It is stored as Base64, so that no bit is lost.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub sums: Vec<f64>,
}

impl MeanSums {
    /// Takes a prompt's mean at each site. A prompt that failed has no frames.
    pub fn add(&mut self, prompt: u64, frames: &[Frame]) {
        let count = frames.first().and_then(|frame| frame.origin.count).unwrap_or(0);
        let means = frames.iter().flat_map(|frame| frame.values.iter());
        self.sums.iter_mut().zip(means).for_each(|(sum, &mean)| *sum += count as f64 * f64::from(mean));
        (self.prompts, self.tokens) = (prompt + 1, self.tokens.saturating_add(count as u64));
    }

    pub fn means(&self) -> Vec<f32> {
        self.sums.iter().map(|sum| (sum / self.tokens.max(1) as f64) as f32).collect()
    }
}

fn to_base64<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()))))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
    Ok(bytes.as_chunks().0.iter().map(|&value| f64::from_le_bytes(value)).collect())
}
