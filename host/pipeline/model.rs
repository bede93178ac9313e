//! Checks `model`, which gives the files to load and their options.

use super::cursor::Cursor;
use super::problem::Problem;
use super::sources::Folder;
use super::spec::{self, BoundsSpec, LoraSpec, ModelSpec, NumberOr};
use crate::llama::{GpuLayers, Lora, Model, ModelOptions, Projector, ProjectorOptions};
use crate::models::{self, Source, Weights};

const WITH_GGUF: &str = "with a GGUF, which runs with the weights it has";

/// Which model a pipeline wants, and how it is loaded.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ModelChoice {
    /// The GGUF, checkpoint or hub repository.
    pub source: Source,
    /// How a checkpoint is imported.
    pub weights: Weights,
    /// Its devices, and its other options for llama.cpp.
    pub options: ModelOptions,
    /// Its LoRA adapters.
    pub lora: Vec<Lora<Source>>,
    /// Its projector's GGUF. Without one, a checkpoint's own is used if it has one.
    pub projector: Option<Source>,
    /// How the projector is loaded.
    pub projector_options: ProjectorOptions,
    /// The draft model or MTP head for speculative decoding, if it is a file of its own.
    pub helper: Option<Box<ModelChoice>>,
}

impl ModelChoice {
    /// A model with every default.
    pub fn new(source: Source) -> Self {
        let (weights, options, projector_options) = Default::default();
        Self { source, weights, options, lora: Vec::new(), projector: None, projector_options, helper: None }
    }

    /// Puts the model on `cpu` or on the GPUs of these names, which must agree with its `gpu_layers`.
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
    /// Encodes images and audio.
    pub projector: Option<Projector>,
    /// The draft model or MTP head for speculative decoding.
    pub helper: Option<Model>,
    pub(crate) saes: super::sae::SaeCache,
}

fn source(written: &str, folder: Folder, at: &Cursor) -> Result<Source, Problem> {
    // A path that appears later takes the place of any other name.
    if !written.starts_with("hf:") {
        folder.sources.note_model(&folder.path.join(written));
    }
    let source = at.check(Source::parse(written, folder.path))?;
    if let Source::Ollama(name) = &source {
        models::ollama_manifest(name).iter().for_each(|manifest| folder.sources.note(manifest));
    }
    Ok(source)
}

/// Refuses `weights` for a repository that has turned out to hold a GGUF.
pub fn check_weights(choice: &ModelChoice, is_written: bool, at: &Cursor) {
    at.forbid(&[("weights", is_written && !models::was_imported(&choice.source))], WITH_GGUF);
}

/// Checks the keys that a draft model has too. If `source` has a problem, the result names no file.
pub fn basic_choice(
    written: &str,
    weights: Option<spec::Weights>,
    gpu_layers: Option<&NumberOr>,
    folder: Folder,
    at: &Cursor,
) -> ModelChoice {
    let at_source = at.key("source");
    let found = if at_source.has_problem() { None } else { at.keep(source(written, folder, &at_source)) };
    let is_gguf = found.as_ref().is_some_and(|source| !source.is_checkpoint());
    at.forbid(&[("weights", weights.is_some() && is_gguf)], WITH_GGUF);
    let mut choice = ModelChoice::new(found.unwrap_or(Source::Gguf(Default::default())));
    choice.weights = weights.map(Into::into).unwrap_or_default();
    choice.options.gpu_layers = match gpu_layers {
        None => GpuLayers::Auto,
        Some(NumberOr::Word(word)) if word == "auto" => GpuLayers::Auto,
        Some(NumberOr::Number(count @ 0..)) => GpuLayers::Count(u32::try_from(*count).unwrap_or(u32::MAX)),
        Some(_) => {
            at.key("gpu_layers").refuse("expected `auto` or a number of layers");
            GpuLayers::Auto
        }
    };
    choice
}

pub fn choice(spec: &ModelSpec, folder: Folder, at: &Cursor) -> ModelChoice {
    let mut choice = basic_choice(&spec.source, *spec.weights, spec.gpu_layers.as_ref(), folder, at);
    if let Some(names) = &*spec.device {
        at.keep(choice.place(names.as_slice()).map_err(|problem| at.key("device").place(problem)));
    }
    let gguf = |written: &str, at: &Cursor, message: &str, help: &str| match source(written, folder, at)? {
        Source::Checkpoint(_) => Err(at.problem(message).help(help)),
        source => Ok(source),
    };
    let adapter = |(index, LoraSpec { source, scale })| {
        let at = at.key("lora").key(index);
        let source = self::source(&source, folder, &at)?;
        match scale.unwrap_or(1.0) {
            scale @ -1000.0..=1000.0 => Ok(Lora { source, scale }),
            _ => Err(at.problem("an adapter's scale is from -1000 to 1000")),
        }
    };
    choice.lora = at.keep_all(spec.adapters().into_iter().enumerate().map(adapter));
    choice.projector = spec.projector.as_ref().and_then(|written| {
        let help = "a checkpoint's own is used without this key";
        at.keep(gguf(written, &at.key("projector"), "a projector is a GGUF file", help))
    });

    let (BoundsSpec { min, max }, at) = (spec.image_tokens.unwrap_or_default(), at.key("image_tokens"));
    if min.zip(*max).is_some_and(|(min, max)| min > max) {
        at.refuse("`min` is above `max`");
    }
    let bound = |key, value: Option<usize>| match value? {
        value @ 1..=16_384 => Some(value as u16).filter(|_| !at.has_problem()),
        _ => at.keep(Err(at.key(key).problem("expected from 1 to 16384 tokens"))),
    };
    let (min_image_tokens, max_image_tokens) = (bound("min", *min), bound("max", *max));
    choice.projector_options = ProjectorOptions { gpu: *spec.projector_gpu, min_image_tokens, max_image_tokens };
    choice
}
