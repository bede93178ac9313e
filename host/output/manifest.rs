//! `manifest.json`: what ran, and what each array is.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::file::{SWEEP_FILE, open_regular};
use super::{Error, Shard, ShardInfo};
use crate::engine::{
    Drafted, Dtype, EngineOptions, FastPaths, Label, MemoryUse, Patching, Reconstruction, ScoreSums, Stats, Totals,
    Usage,
};
use crate::llama::{self, Model};

/// The content of a run folder's `manifest.json`: what ran, and what each array holds.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the folder's layout: [`Manifest::FORMAT`].
    pub format: u32,
    /// Why the run stopped early. Only a partial folder has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// When the run began, in RFC 3339.
    pub started: String,
    /// The pipeline, with overrides applied, paths made absolute and defaults filled in.
    pub pipeline: serde_json::Value,
    /// The model that ran, with the hashes of its files.
    pub model: ModelInfo,
    /// The hashes of the prompts and of the other input files.
    pub inputs: Inputs,
    /// Which part of the run this folder holds, if it is a shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<ShardInfo>,
    /// The files, shape and row labels of each capture, by name.
    pub captures: IndexMap<String, CaptureInfo>,
    /// The source and hashes of each plugin, by name.
    pub plugins: IndexMap<String, PluginInfo>,
    /// The versions of tapline and llama.cpp that wrote the run.
    pub versions: Versions,
    /// Where the model ran: `CPU`, its GPUs, or both.
    pub device: String,
    /// The variant of the CPU backend, such as `avx2`. Empty in a run that did not record it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cpu: String,
    /// The session settings that decoded the last chunk of prompts.
    pub session: Option<EngineOptions>,
    /// The memory of the largest session. Zero in a run that did not record it.
    #[serde(default)]
    pub memory: MemoryUse,
    /// Which optimisations were used, such as early exit and prefix sharing.
    pub fast_paths: FastPaths,
    /// The numbers of prompts and tokens processed.
    pub counts: Counts,
    /// What follows from the scores, such as `accuracy`, and for each SAE `NAME.l0` and `NAME.explained_variance`.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub metrics: IndexMap<String, f64>,
    /// The time spent on loading and on running.
    pub timings: Timings,
    /// The result of `--verify`, if that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verified: Option<Verified>,
}

/// The result of `--verify`, which runs some prompts again on the plain, unoptimised path and compares their rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    /// The number of prompts that were run again.
    pub prompts: u64,
    /// How many generated a different answer, as after a near-tie. Their rows are compared up to the first difference.
    pub diverged: u64,
    /// The number of rows that were compared.
    pub rows: u64,
    /// The largest relative L2 error of any compared row.
    pub worst: f32,
    /// Which row has that error, in words.
    pub worst_at: Option<String>,
    /// The largest error that rounding can explain, given the weights' type and the output's `dtype`.
    pub bound: f32,
    /// Whether at least one row was compared, and all were within the bound.
    pub passed: bool,
}

impl Manifest {
    /// The layout that this version writes.
    pub const FORMAT: u32 = 1;

    /// The manifest after a job that began with this one. `totals` include what this one has, and `stats` and `time` do not.
    pub(crate) fn after(&self, totals: &Totals, stats: &Stats, time: Duration) -> Self {
        let mut manifest = self.clone();
        manifest.captures.values_mut().zip(&totals.frames).for_each(|(capture, &frames)| capture.shape[0] = frames);
        manifest.session = stats.session.clone().or(manifest.session);
        manifest.memory = manifest.memory.max(stats.memory);
        manifest.fast_paths = manifest.fast_paths.or(stats.fast_paths);
        let Manifest { counts, timings, .. } = &mut manifest;
        (counts.prompts, counts.failed, counts.usage, counts.draft) =
            (totals.prompts, totals.failed, totals.usage, totals.draft);
        counts.scores = totals.scores;
        counts.reconstructions.clone_from(&totals.reconstructions);
        counts.decoded_tokens += stats.tokens;
        counts.steps += stats.steps;
        timings.run += time.as_secs_f64();
        timings.first_token = timings
            .first_token
            .map(|_| totals.first_tokens.as_secs_f64() / (totals.prompts - totals.failed).max(1) as f64);
        manifest.metrics = manifest.counts.metrics();
        manifest
    }

    /// What a reader of the run in `folder` should be warned of.
    pub(crate) fn caveats(&self, folder: &Path) -> Vec<String> {
        let (run, failed) = (folder.display(), self.counts.failed);
        let has_failed_verify = self.verified.as_ref().is_some_and(|verified| !verified.passed);
        let all = [
            self.error.as_ref().map(|_| format!("{run} is an unfinished run")),
            self.shard
                .as_ref()
                .map(|info| format!("{run} is shard {} of a run; `tapline merge` joins them", info.shard)),
            has_failed_verify.then(|| format!("{run} did not pass --verify")),
            (failed > 0).then(|| format!("{failed} of the prompts of {run} failed, and have no frames")),
        ];
        all.into_iter().flatten().collect()
    }

    /// Whether each record gave several prompts, through `prompts.variants`.
    pub(crate) fn has_variants(&self) -> bool {
        self.pipeline["prompts"]["variants"].is_object()
    }

    /// The number of the folder's first prompt, which is 0 unless it is a shard.
    pub(crate) fn first_prompt(&self) -> u64 {
        self.shard.as_ref().map_or(0, |info| info.prompts.start)
    }

    /// Reads a run folder's manifest. Fails if the folder holds a sweep or unmerged shards.
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        if folder.join(SWEEP_FILE).exists() {
            return Err(Error::reading(folder)("it is a sweep; name one of the run folders in it"));
        }
        if !folder.join("manifest.json").exists() && !Shard::list(folder).is_empty() {
            return Err(Error::reading(folder)("it holds shards; join them with `tapline merge`"));
        }
        read_versioned(&folder.join("manifest.json"))
    }

    /// The captures whose arrays were saved: all of them, or the one named. Fails if there is none.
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

/// Reads a JSON file. Fails unless its `format` is [`Manifest::FORMAT`].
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

/// Identifies a run's input, so that resuming or merging can detect a change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inputs {
    /// The number of input records.
    pub rows: u64,
    /// The SHA-256 of the records' columns and values, which does not depend on the file format.
    pub sha256: String,
    /// The SHA-256 of each other file that the pipeline names, such as a chat template, in the order read.
    pub files: Vec<String>,
}

/// A model's identity and sizes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The pipeline's `model.source`.
    pub source: String,
    /// The Hugging Face commit, if the model came from the hub.
    pub commit: Option<String>,
    /// The SHA-256 of the GGUF that ran, or of its parts concatenated if it is split.
    pub sha256: String,
    /// llama.cpp's name for the architecture.
    pub architecture: String,
    /// Architecture, size class and weight type.
    pub description: String,
    /// The number of transformer blocks.
    pub layers: usize,
    /// The residual stream's width.
    pub width: usize,
    /// The size of the vocabulary.
    pub vocab: usize,
    /// The longest sequence that the model was trained for, in tokens.
    pub context: usize,
    /// The number of layers on a GPU, where the output head counts as one.
    pub gpu_layers: usize,
    /// The projector for images and audio, if one was loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub projector: Option<FileInfo>,
    /// The LoRA adapters that were applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lora: Vec<FileInfo>,
    /// The draft model of speculative decoding, if one was loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<FileInfo>,
}

/// A GGUF that was loaded beside the model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// The file's path or hub name, as the pipeline gives it.
    pub source: String,
    /// The SHA-256 of the file.
    pub sha256: String,
}

impl ModelInfo {
    /// The hashes of the model and of every file loaded beside it.
    pub(crate) fn hashes(&self) -> Vec<String> {
        let others = self.projector.iter().chain(&self.lora).chain(&self.draft).map(|file| &file.sha256);
        [&self.sha256].into_iter().chain(others).cloned().collect()
    }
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

/// Describes the stored array of one capture.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaptureInfo {
    /// The name of the `.npy` file in the run folder. `None` if the capture was not saved.
    pub file: Option<String>,
    /// The name of the JSON Lines file that gives each frame's prompt and token. `None` if it was not saved.
    pub index: Option<String>,
    /// The number of frames, the rows in each frame (usually one for each layer), and the values in each row.
    pub shape: [u64; 3],
    /// How values are stored. `bf16` is stored as 16-bit integers.
    pub dtype: Dtype,
    /// The point and layer of each row of a frame.
    pub rows: Vec<Label>,
    /// Whether the capture selects generated tokens.
    pub has_generated: bool,
    /// The heads that lie end to end in a row, each equally wide.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heads: Option<Vec<usize>>,
    /// Which of the point's values, or of an SAE's features, a row has, if they were chosen by number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub units: Option<Vec<usize>>,
    /// The names of a pattern's keys, if they have any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<String>>,
    /// The kind of its read-out, if it has one: `logits`, `attribution`, `project` or `sae`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub readout: Option<String>,
    /// The read-out's `top`. The id of each value is then in [`ids_file`](Self::ids_file).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top: Option<usize>,
    /// If its values are the metrics of a grid of patches, how they were made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<PatchInfo>,
}

/// How a grid of patches was computed. The manifest's `pipeline` says what was patched.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PatchInfo {
    /// Why patched runs went through every layer instead of entering at their own. None if they entered there.
    pub fallback: Option<String>,
}

impl PatchInfo {
    pub(crate) fn new(patching: &Patching) -> Self {
        Self { fallback: patching.fallback.map(String::from) }
    }
}

impl CaptureInfo {
    /// The name of the `.npy` file of the ids, which are `int32` and have the array's shape.
    pub fn ids_file(&self) -> Option<String> {
        self.top.and(self.file.as_ref()).map(|file| format!("{}.ids.npy", file.strip_suffix(".npy").unwrap_or(file)))
    }

    /// Parts a [`Frame`](crate::engine::Frame)'s `values` into its rows and, with `top`, their ids.
    pub fn split<'a>(&self, values: &'a [f32]) -> (&'a [f32], &'a [f32]) {
        values.split_at(self.top.map_or(values.len(), |_| values.len() / 2))
    }
}

/// What a plugin was loaded from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PluginInfo {
    /// `builtin:NAME`, or the path of the plugin's file.
    pub source: String,
    /// The SHA-256 of the plugin's code.
    pub sha256: String,
    /// The SHA-256 of each file that it was granted.
    pub files: IndexMap<String, String>,
}

impl PluginInfo {
    /// Whether both have the same code and files. A bundled plugin counts as the same in every version.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let is_bundled = self.source.starts_with("builtin:") && self.source == other.source;
        (is_bundled || self.sha256 == other.sha256) && self.files == other.files
    }
}

/// The software that wrote a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Versions {
    /// The version of this crate.
    pub tapline: String,
    /// The version of `llama-cpp-sys-2`, which determines that of llama.cpp.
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
    /// The number of prompts, including failed ones.
    pub prompts: u64,
    /// The number of prompts that failed.
    pub failed: u64,
    /// Prompt and generated tokens, summed over all prompts.
    pub usage: Usage,
    /// The number of tokens that the model computed. A token of a shared prefix counts once.
    pub decoded_tokens: u64,
    /// The number of batches that the engine decoded.
    pub steps: u64,
    /// With `prompts.window`, the number of tokens that were left over and are in no window.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped_tokens: Option<u64>,
    /// With speculative decoding, the numbers of drafted and accepted tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Drafted>,
    /// The sums from which the scores' metrics follow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scores: Option<ScoreSums>,
    /// The sums from which each SAE's metrics follow, by the name of its capture.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reconstructions: BTreeMap<String, Reconstruction>,
}

impl Counts {
    pub(super) fn add_reconstructions(&mut self, more: &BTreeMap<String, Reconstruction>) {
        more.iter().for_each(|(name, more)| self.reconstructions.entry(name.clone()).or_default().add(more));
    }

    pub(super) fn metrics(&self) -> IndexMap<String, f64> {
        let of_saes = self.reconstructions.iter().flat_map(|(name, sums)| {
            let metrics = [("l0", sums.l0()), ("explained_variance", sums.explained_variance())];
            metrics.into_iter().filter_map(move |(metric, value)| Some((format!("{name}.{metric}"), value?)))
        });
        self.scores
            .iter()
            .flat_map(ScoreSums::metrics)
            .map(|(name, value)| (name.to_owned(), value))
            .chain(of_saes)
            .collect()
    }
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
