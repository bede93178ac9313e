//! The precision of an imported model.

/// The type in which a safetensors checkpoint's matrices are stored on import.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Weights {
    /// Exact.
    F32,
    /// Half the size, and nearly exact.
    #[default]
    F16,
    /// A quarter of the size, with hidden states a few percent off.
    Q8_0,
    /// Half the size, with the range of `f32`. It is exact for a checkpoint that was published in bf16.
    Bf16,
    /// About 6.6 bits for each weight.
    #[serde(rename = "q6_k")]
    Q6K,
    /// About 5.7 bits for each weight.
    #[serde(rename = "q5_k_m")]
    Q5KM,
    /// About 4.9 bits for each weight, and the most common quantisation.
    #[serde(rename = "q4_k_m")]
    Q4KM,
    /// About 4.6 bits for each weight, in the simplest form.
    Q4_0,
}

impl std::fmt::Display for Weights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}
