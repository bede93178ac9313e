//! The precision of an imported model.

use crate::llama::gguf::Storage;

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
}

impl Weights {
    pub(super) fn storage(self) -> Storage {
        match self {
            Self::F32 => Storage::F32,
            Self::F16 => Storage::F16,
            Self::Q8_0 => Storage::Q8_0,
        }
    }
}
