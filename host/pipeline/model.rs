//! `model`: what is to be loaded.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::spec::{NumberOr, Spec};
use super::yaml::{Never, Shape};
use super::{Problem, Sources};
use crate::llama::{GpuLayers, Lora, Model, ModelOptions, Projector, ProjectorOptions};
use crate::models::{Source, Weights};

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelSpec {
    /// A GGUF, a checkpoint folder, `hf:ORG/REPO` or `hf:ORG/REPO/FILE.gguf`. `@REVISION` pins a hub model.
    pub source: String,
    /// How a checkpoint is imported. Default: `f16`.
    pub weights: Option<Weights>,
    /// The layers to put on a GPU. Default: `auto`, which is as many as fit.
    pub gpu_layers: Option<NumberOr>,
    /// `cpu`, or the GPU or GPUs to use, such as `CUDA1`. `tapline inspect` lists them. Default: one GPU if
    /// the model fits on it, and else several.
    device: Option<Shape<String, Vec<String>, Never>>,
    /// Refuse a model of any other architecture.
    pub architecture: Option<String>,
    /// A LoRA adapter's GGUF, `{source, scale}`, or a list of them.
    pub lora: Option<Shape<String, Vec<Adapter>, LoraSpec>>,
    /// The `mmproj` GGUF, for images and audio.
    pub projector: Option<String>,
    /// Run the projector on a GPU. Default: if the model is on one.
    pub projector_gpu: Option<bool>,
    /// Bounds on the rows that an image is scaled to give.
    pub image_tokens: Option<BoundsSpec>,
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LoraSpec {
    /// A GGUF file, or `hf:ORG/REPO/FILE.gguf`.
    pub source: String,
    /// Default: 1, as trained.
    scale: Option<f32>,
}

type Adapter = Shape<String, Never, LoraSpec>;

impl ModelSpec {
    /// Its adapters, however they were written.
    pub fn adapters(&self) -> Vec<LoraSpec> {
        let whole =
            |source: &str, scale: Option<f32>| LoraSpec { source: source.to_owned(), scale: scale.or(Some(1.0)) };
        let item = |item: &Adapter| match item {
            Shape::Scalar(source) => whole(source, None),
            Shape::Map(spec) => whole(&spec.source, spec.scale),
            Shape::List(never) => match *never {},
        };
        match &self.lora {
            None => Vec::new(),
            Some(Shape::Scalar(source)) => vec![whole(source, None)],
            Some(Shape::Map(spec)) => vec![whole(&spec.source, spec.scale)],
            Some(Shape::List(list)) => list.iter().map(item).collect(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BoundsSpec {
    /// The fewest.
    min: Option<usize>,
    /// The most.
    max: Option<usize>,
}

/// Which model a pipeline wants, and how it is loaded.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ModelChoice {
    /// Where it comes from.
    pub source: Source,
    /// How a checkpoint is imported.
    pub weights: Weights,
    /// How it is loaded.
    pub options: ModelOptions,
    /// Its adapters.
    pub lora: Vec<Lora<Source>>,
    /// Its projector's GGUF. Without one, a checkpoint's own is used if it has one.
    pub projector: Option<Source>,
    /// How that is loaded.
    pub projector_options: ProjectorOptions,
    /// A second model, to draft with.
    pub helper: Option<Box<ModelChoice>>,
}

impl ModelChoice {
    /// A model with every default.
    pub fn new(source: Source) -> Self {
        let (weights, options, projector_options) = Default::default();
        Self { source, weights, options, lora: Vec::new(), projector: None, projector_options, helper: None }
    }

    /// Puts it on `cpu` or on the GPUs of these names, which must agree with its `gpu_layers`.
    pub fn place(&mut self, names: &[String]) -> Result<(), Problem> {
        match (names.iter().any(|name| name.eq_ignore_ascii_case("cpu")), self.options.gpu_layers) {
            _ if names.is_empty() => return Err(Problem::new("the list is empty").help("write `cpu` for no GPU")),
            (true, _) if names.len() > 1 => {
                return Err(
                    Problem::new("`cpu` stands alone").help("to leave some layers on the CPU, set `gpu_layers`")
                );
            }
            (true, GpuLayers::Count(1..)) => return Err(Problem::new("it is `cpu`, but `gpu_layers` asks for a GPU")),
            (false, GpuLayers::Count(0)) => return Err(Problem::new("it names a GPU, but `gpu_layers` is 0")),
            (true, _) => self.options.gpu_layers = GpuLayers::Count(0),
            (false, _) => self.options.devices = names.to_vec(),
        }
        Ok(())
    }
}

/// What has been loaded beside a model.
#[derive(Debug, Clone, Default)]
pub struct Companions {
    /// For media.
    pub projector: Option<Projector>,
    /// For drafts.
    pub helper: Option<Model>,
}

/// What sources are relative to, and where they are noted.
pub struct Finder<'a>(&'a Path, &'a Sources);

impl Finder<'_> {
    fn source(&self, written: &str, at: &Cursor) -> Result<Source, Problem> {
        if !written.starts_with("hf:") {
            self.1.note_model(&self.0.join(written));
        }
        at.check(Source::parse(written, self.0))
    }

    pub fn model(
        &self,
        source: &str,
        weights: Option<Weights>,
        gpu_layers: Option<&NumberOr>,
        at: &Cursor,
    ) -> Result<ModelChoice, Problem> {
        let mut choice = ModelChoice::new(self.source(source, &at.key("source"))?);
        at.forbid(
            &[("weights", weights.is_some() && !choice.source.is_checkpoint())],
            "with a GGUF, which runs with the weights it has",
        )?;
        choice.weights = weights.unwrap_or_default();
        choice.options.gpu_layers = match gpu_layers {
            None => GpuLayers::Auto,
            Some(NumberOr::Word(word)) if word == "auto" => GpuLayers::Auto,
            Some(NumberOr::Number(count @ 0..)) => GpuLayers::Count(u32::try_from(*count).unwrap_or(u32::MAX)),
            Some(_) => return Err(at.key("gpu_layers").problem("expected `auto` or a number of layers")),
        };
        Ok(choice)
    }
}

pub fn choice(spec: &Spec, base: &Path, sources: &Sources, root: &Cursor) -> Result<ModelChoice, Problem> {
    let (finder, model, at) = (Finder(base, sources), &spec.model, root.key("model"));
    let mut choice = finder.model(&model.source, model.weights, model.gpu_layers.as_ref(), &at)?;
    if let Some(names) = &model.device {
        choice.place(names.as_slice()).map_err(|problem| at.key("device").place(problem))?;
    }
    for (index, LoraSpec { source, scale }) in model.adapters().into_iter().enumerate() {
        let at = at.key("lora").key(index);
        let (source, scale) = (finder.source(&source, &at)?, scale.unwrap_or(1.0));
        if source.is_checkpoint() {
            return Err(at
                .problem("an adapter is a GGUF file")
                .help("convert it with llama.cpp's convert_lora_to_gguf.py"));
        }
        if !(-1000.0..=1000.0).contains(&scale) {
            return Err(at.problem("an adapter's scale is from -1000 to 1000"));
        }
        choice.lora.push(Lora { source, scale });
    }
    choice.projector =
        model.projector.as_ref().map(|source| finder.source(source, &at.key("projector"))).transpose()?;
    if choice.projector.as_ref().is_some_and(Source::is_checkpoint) {
        return Err(at
            .key("projector")
            .problem("a projector is a GGUF file")
            .help("a checkpoint's own is used without this key"));
    }
    let bound = |key, value: Option<usize>| match value {
        None | Some(1..=16_384) => Ok(value.map(|value| value as u16)),
        Some(_) => Err(at.key("image_tokens").key(key).problem("expected from 1 to 16384 tokens")),
    };
    let BoundsSpec { min, max } = model.image_tokens.unwrap_or_default();
    if min.zip(max).is_some_and(|(min, max)| min > max) {
        return Err(at.key("image_tokens").problem("`min` is above `max`"));
    }
    let (min_image_tokens, max_image_tokens) = (bound("min", min)?, bound("max", max)?);
    choice.projector_options = ProjectorOptions { gpu: model.projector_gpu, min_image_tokens, max_image_tokens };

    if let Some(draft) = spec.generate.as_ref().and_then(|generate| generate.draft.as_ref()) {
        super::draft::add_helper(draft, &mut choice, &finder, &root.key("generate").key("draft"))?;
    }
    Ok(choice)
}
