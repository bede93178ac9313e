//! `model`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::{Never, NumberOr, Shape, choices};
use super::lenient::{List, Opt};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    /// A GGUF, a checkpoint folder, `hf:ORG/REPO[:Q4_K_M][@REVISION]`, a URL on the hub, or `ollama:NAME`.
    pub source: String,
    /// How a checkpoint is imported. Default: `f16`.
    pub weights: Opt<Weights>,
    /// The layers to put on a GPU. Default: `auto`, which is as many as fit.
    pub gpu_layers: Opt<NumberOr>,
    /// `cpu`, or the GPU or GPUs to use, such as `CUDA1`. `tapline inspect` lists them. Default: one GPU if
    /// the model fits on it, and else several.
    pub device: Opt<Shape<String, List<String>, Never>>,
    /// Refuse a model of any other architecture.
    pub architecture: Opt<String>,
    /// A LoRA adapter (a GGUF, or what PEFT saved), `{source, scale}`, or a list of them.
    pub lora: Opt<Shape<String, List<Adapter>, LoraSpec>>,
    /// The `mmproj` GGUF, for images and audio.
    pub projector: Opt<String>,
    /// Run the projector on a GPU. Default: if the model is on one.
    pub projector_gpu: Opt<bool>,
    /// Bounds on the rows that an image is scaled to give.
    pub image_tokens: Opt<BoundsSpec>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LoraSpec {
    /// A GGUF file, a PEFT folder, or either on the hub.
    pub source: String,
    /// Default: 1, as trained.
    pub scale: Opt<f32>,
}

type Adapter = Shape<String, Never, LoraSpec>;

impl ModelSpec {
    /// The adapters as a list in which each has its scale, however they were written.
    pub fn adapters(&self) -> Vec<LoraSpec> {
        let whole =
            |source: &str, scale: Option<f32>| LoraSpec { source: source.to_owned(), scale: Opt(scale.or(Some(1.0))) };
        let item = |item: &Adapter| match item {
            Shape::Scalar(source) => whole(source, None),
            Shape::Map(spec) => whole(&spec.source, *spec.scale),
            Shape::List(never) => match *never {},
        };
        match &*self.lora {
            None => Vec::new(),
            Some(Shape::Scalar(source)) => vec![whole(source, None)],
            Some(Shape::Map(spec)) => vec![whole(&spec.source, *spec.scale)],
            Some(Shape::List(list)) => list.iter().map(item).collect(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BoundsSpec {
    /// The fewest tokens.
    pub min: Opt<usize>,
    /// The most tokens.
    pub max: Opt<usize>,
}

choices! {
    /// The type in which a safetensors checkpoint's matrices are stored on import.
    #[derive(Default)]
    Weights => crate::models::Weights {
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
}
