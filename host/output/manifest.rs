//! `manifest.json`: what ran, and what each array is.

use std::path::Path;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::file::{SWEEP_FILE, open_regular};
use super::{Error, Shard, ShardInfo};
use crate::engine::{Drafted, Dtype, EngineOptions, FastPaths, Label, MemoryUse, Usage};
use crate::llama::{self, Model};

/// What ran, and what each array is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the folder's layout: [`Manifest::FORMAT`].
    pub format: u32,
    /// Why the run stopped, in a partial folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// When the run began, in RFC 3339.
    pub started: String,
    /// The pipeline, with overrides applied, paths made absolute and defaults filled in.
    pub pipeline: serde_json::Value,
    /// The model.
    pub model: ModelInfo,
    /// What else it was made from.
    pub inputs: Inputs,
    /// Its place in the run, if it is a shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardInfo>,
    /// The arrays, by name.
    pub captures: IndexMap<String, CaptureInfo>,
    /// The plugins, by name.
    pub plugins: IndexMap<String, PluginInfo>,
    /// The software.
    pub versions: Versions,
    /// `CPU`, or the GPUs.
    pub device: String,
    /// The variant of the CPU backend, such as `avx2`. Empty in a run that did not record it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cpu: String,
    /// The settings of the last window's session.
    pub session: Option<EngineOptions>,
    /// The memory of the largest session. Zero in a run that did not record it.
    #[serde(default)]
    pub memory: MemoryUse,
    /// The shortcuts that were taken.
    pub fast_paths: FastPaths,
    /// How much was done.
    pub counts: Counts,
    /// How long it took.
    pub timings: Timings,
    /// What `--verify` found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified: Option<Verified>,
}

/// How some of a run's prompts compare with the plain path.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    /// The prompts that were run again.
    pub prompts: u64,
    /// Those whose answers differ, as at a near-tie. Their rows are compared up to there.
    pub diverged: u64,
    /// The rows that were compared.
    pub rows: u64,
    /// The largest relative L2 error among them.
    pub worst: f32,
    /// Where it is.
    pub worst_at: Option<String>,
    /// The most that rounding accounts for, with these weights and this `dtype`.
    pub bound: f32,
    /// Whether anything could be compared, and all of it is within the bound.
    pub passed: bool,
}

impl Manifest {
    /// The layout that this version writes.
    pub const FORMAT: u32 = 1;

    /// Whether each row of input gave several prompts, through `prompts.variants`.
    pub(crate) fn has_variants(&self) -> bool {
        self.pipeline["prompts"]["variants"].is_object()
    }

    /// The number of its first prompt.
    pub(crate) fn first_prompt(&self) -> u64 {
        self.shard.as_ref().map_or(0, |info| info.prompts.start)
    }

    /// A run folder's manifest.
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        if folder.join(SWEEP_FILE).exists() {
            return Err(Error::reading(folder)("it is a sweep; name one of the run folders in it"));
        }
        if !folder.join("manifest.json").exists() && !Shard::list(folder).is_empty() {
            return Err(Error::reading(folder)("it holds shards; join them with `tapline merge`"));
        }
        read_versioned(&folder.join("manifest.json"))
    }

    /// The captures whose arrays were saved: all of them, or the one named.
    pub(crate) fn saved(&self, name: Option<&str>) -> Result<Vec<(&String, &CaptureInfo)>, Error> {
        let all = Vec::from_iter(self.captures.iter().filter(|(_, info)| info.file.is_some()));
        let named = Vec::from_iter(all.iter().copied().filter(|(key, _)| name.is_none_or(|name| name == *key)));
        match name {
            _ if all.is_empty() => Err(Error::Unfit("the run saved no capture".into())),
            Some(name) if named.is_empty() => {
                Err(Error::Unfit(format!("the run saved no capture `{name}`; it has {}", names(&all))))
            }
            _ => Ok(named),
        }
    }

    /// The saved capture that is named, or else the only one.
    pub(crate) fn one_saved(&self, name: Option<&str>) -> Result<(&String, &CaptureInfo), Error> {
        match &self.saved(name)?[..] {
            [one] => Ok(*one),
            all => Err(Error::Unfit(format!("the run has the captures {}; choose one with --capture", names(all)))),
        }
    }
}

fn names(captures: &[(&String, &CaptureInfo)]) -> String {
    Vec::from_iter(captures.iter().map(|(name, _)| format!("`{name}`"))).join(", ")
}

/// A JSON file with a `format` that we read.
pub(super) fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let json: serde_json::Value = serde_json::from_reader(open_regular(path)?).map_err(Error::reading(path))?;
    if json["format"] != Manifest::FORMAT {
        return Err(Error::reading(path)(format!(
            "its format is {}, and this tapline reads {}",
            json["format"],
            Manifest::FORMAT
        )));
    }
    serde_json::from_value(json).map_err(Error::reading(path))
}

/// The hashes of a run's data.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inputs {
    /// The rows of input.
    pub rows: u64,
    /// Of their columns and values, however the files were saved.
    pub sha256: String,
    /// Of each other file that the pipeline names, such as a chat template, in the order read.
    pub files: Vec<String>,
}

/// A model's identity and sizes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// As the pipeline names it.
    pub source: String,
    /// The hub commit.
    pub commit: Option<String>,
    /// Of the GGUF that ran; of all its parts end to end if it is split.
    pub sha256: String,
    /// llama.cpp's name for the architecture.
    pub architecture: String,
    /// Architecture, size class and weight type.
    pub description: String,
    /// Blocks.
    pub layers: usize,
    /// The residual stream's width.
    pub width: usize,
    /// Token ids.
    pub vocab: usize,
    /// The trained context.
    pub context: usize,
    /// Layers on a GPU.
    pub gpu_layers: usize,
    /// Its projector.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub projector: Option<FileInfo>,
    /// Its LoRA adapters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lora: Vec<FileInfo>,
    /// The model that drafted for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<FileInfo>,
}

/// A GGUF that was loaded beside the model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// As the pipeline names it.
    pub source: String,
    /// Of its bytes.
    pub sha256: String,
}

impl ModelInfo {
    /// The hashes of all its files.
    pub(crate) fn hashes(&self) -> Vec<String> {
        let others = self.projector.iter().chain(&self.lora).chain(&self.draft).map(|file| &file.sha256);
        [&self.sha256].into_iter().chain(others).cloned().collect()
    }
    /// Describes a model.
    pub(crate) fn new(model: &Model, source: String, commit: Option<String>, sha256: String) -> Self {
        Self {
            source,
            commit,
            sha256,
            architecture: model.architecture(),
            description: model.description(),
            layers: model.layers(),
            width: model.width(),
            vocab: model.vocab_size(),
            context: model.trained_context(),
            gpu_layers: model.gpu_layers(),
            projector: None,
            lora: Vec::new(),
            draft: None,
        }
    }
}

/// One array.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaptureInfo {
    /// Its `.npy` file.
    pub file: Option<String>,
    /// Its index file.
    pub index: Option<String>,
    /// Frames, rows and width.
    pub shape: [u64; 3],
    /// How values are stored. `bf16` is stored as 16-bit integers.
    pub dtype: Dtype,
    /// What each row of a frame is.
    pub rows: Vec<Label>,
    /// Whether it takes frames of generated tokens.
    pub has_generated: bool,
}

/// What a plugin was loaded from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PluginInfo {
    /// `builtin:NAME`, or its file.
    pub source: String,
    /// Of its code.
    pub sha256: String,
    /// The SHA-256 of each file that it was granted.
    pub files: IndexMap<String, String>,
}

impl PluginInfo {
    /// Whether it is the same plugin with the same files. A bundled one stays the same from version to version.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let is_bundled = self.source.starts_with("builtin:") && self.source == other.source;
        (is_bundled || self.sha256 == other.sha256) && self.files == other.files
    }
}

/// The software that wrote a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Versions {
    /// This crate's version.
    pub tapline: String,
    /// That of `llama-cpp-sys-2`, which fixes llama.cpp's.
    pub llama_cpp_sys: String,
}

impl Default for Versions {
    fn default() -> Self {
        Self { tapline: env!("CARGO_PKG_VERSION").into(), llama_cpp_sys: llama::BINDINGS_VERSION.into() }
    }
}

/// How much a run did.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// Prompts, failed ones included.
    pub prompts: u64,
    /// Failed prompts.
    pub failed: u64,
    /// Tokens, summed over the prompts.
    pub usage: Usage,
    /// Tokens that went through the model. A shared one counts once.
    pub decoded_tokens: u64,
    /// Batches.
    pub steps: u64,
    /// With `prompts.window`, the tokens that were left over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped_tokens: Option<u64>,
    /// How drafts fared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Drafted>,
}

/// How long a run took, in seconds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timings {
    /// Finding, importing, hashing and loading the model.
    pub load: f64,
    /// From the first prompt read to the last frame written.
    pub run: f64,
    /// With generation, the mean time from a prompt's first step to its first token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_token: Option<f64>,
}
