//! Converts a safetensors checkpoint to a GGUF in the cache.
//!
//! A checkpoint with an unknown setting or tensor is refused, because a model that is nearly right gives hidden states
//! that look fine and are wrong.

mod config;
mod error;
mod files;
mod gpt2;
mod layout;
mod llama;
mod smolvlm;
mod tensors;
mod tokenizer;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use self::config::{Config, read_json};
use self::error::{ImportError, refuse};
pub(super) use self::files::{CheckpointFiles, LocalFolder};
use self::layout::{Layout, Metadata};
use self::tensors::Shards;
use super::{Error, Located, OnProgress, Progress, Source, Weights, cache};
use crate::llama::gguf::{self, Value};

/// Part of each cached file's name. Raise it when the same checkpoint would import differently.
const REVISION: u32 = 1;

const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// Returns a checkpoint's GGUF and any projector, and imports them first unless the cache has them.
pub(super) fn cached_gguf(
    files: &mut dyn CheckpointFiles,
    source: &Source,
    weights: Weights,
    progress: &OnProgress,
) -> Result<Located, Error> {
    import(files, weights, progress).map_err(|error| match error {
        ImportError::Failed(error) => error,
        ImportError::Unsupported(reason) => {
            let arguments = match source {
                Source::Hub { repo, .. } => format!("--remote {repo}"),
                folder => format!("'{}'", folder.to_string().replace('\'', r"'\''")),
            };
            Error::Unsupported { reason, arguments }
        }
    })
}

fn import(files: &mut dyn CheckpointFiles, weights: Weights, progress: &OnProgress) -> Result<Located, ImportError> {
    let mut inputs = vec![files.require("config.json")?];
    let config = Config(read_json(&inputs[0])?);
    let layout = model_layout(&config)?;
    let mut projector = None;
    if !layout.other_file_prefixes.is_empty() {
        inputs.push(files.require("preprocessor_config.json")?);
        projector = Some(smolvlm::projector_layout(&config, &Config(read_json(&inputs[1])?))?);
    }
    let tokenizer = tokenizer::TokenizerFiles::find(files)?;
    let text_config = Config(config.0.get("text_config").unwrap_or(&config.0).clone());
    if !files.is_local(WEIGHTS) && !files.is_local(WEIGHTS_INDEX) {
        // Refuse before downloading gigabytes.
        tokenizer.metadata(&text_config)?;
    }
    let shards = shard_paths(files)?;
    let fingerprint = cache::fingerprint(&[inputs, tokenizer.paths(), shards.clone()].concat())?;

    let store = |layout: Layout, weights: Weights, metadata: &dyn Fn() -> Result<Metadata, ImportError>| {
        let name = format!("{}-{fingerprint}-{weights:?}-r{REVISION}.gguf", layout.architecture).to_lowercase();
        let path = cache::folder("models")?.join(&name);
        if path.exists() {
            return Ok::<_, ImportError>(path);
        }
        // Of several processes that start together, one imports and the others wait.
        let _lock = cache::lock(&name)?;
        if !path.exists() {
            tracing::debug!("importing {name}");
            let temporary = cache::temporary_beside(&path)?;
            write(&temporary, layout, metadata()?, &shards, weights, progress)?;
            // Without locks another process may have finished first, and have the file in use.
            if !path.exists() {
                temporary.persist(&path).map_err(|error| Error::file(&path)(error.error))?;
            }
        }
        Ok(path)
    };
    let files = vec![store(layout, weights, &|| tokenizer.metadata(&text_config))?];
    // A projector is small, and loses accuracy when quantised.
    let projector_weights = if weights == Weights::F32 { weights } else { Weights::F16 };
    let projector = projector.map(|layout| store(layout, projector_weights, &|| Ok(Vec::new()))).transpose()?;
    Ok(Located { files, projector, commit: None })
}

/// Chooses the model family by `config.json`, and returns the layout of its language model.
fn model_layout(config: &Config) -> Result<Layout, ImportError> {
    if !config.0["auto_map"].is_null() {
        return refuse("it brings its own modelling code (`auto_map`)");
    }
    if !config.0["quantization_config"].is_null() {
        return refuse("its weights are already quantised (`quantization_config`)");
    }
    match config.0["architectures"][0].as_str().or(config.0["model_type"].as_str()) {
        Some("LlamaForCausalLM" | "llama") => llama::layout(config),
        Some("MistralForCausalLM") if config.0.get("sliding_window") == Some(&Json::Null) => llama::layout(config),
        Some("GPT2LMHeadModel" | "GPT2Model" | "gpt2") => gpt2::layout(config),
        Some(name) if smolvlm::is_architecture(name) => smolvlm::text_layout(config),
        Some(other) => refuse(format!("its architecture is {other}, and only Llama, SmolVLM and GPT-2 are imported")),
        None => refuse("config.json names no architecture"),
    }
}

/// Returns the safetensors files, and downloads them if need be.
fn shard_paths(files: &mut dyn CheckpointFiles) -> Result<Vec<PathBuf>, ImportError> {
    if (files.is_local(WEIGHTS) || !files.is_local(WEIGHTS_INDEX))
        && let Some(single) = files.find(WEIGHTS)?
    {
        return Ok(vec![single]);
    }
    let Some(index_path) = files.find(WEIGHTS_INDEX)? else {
        return refuse(format!("its weights are not in safetensors ({})", files.missing(WEIGHTS)));
    };
    let index = read_json(&index_path)?;
    let names: Option<BTreeSet<_>> = index["weight_map"]
        .as_object()
        .and_then(|map| map.values().map(|name| name.as_str().filter(|name| !name.contains('/'))).collect());
    let names = names.ok_or_else(|| Error::damaged(&index_path, "`weight_map` must map tensors to file names"))?;
    Ok(names.into_iter().map(|name| files.require(name)).collect::<Result<_, _>>()?)
}

fn write(
    path: &Path,
    layout: Layout,
    tokenizer: Metadata,
    shards: &[PathBuf],
    weights: Weights,
    progress: &OnProgress,
) -> Result<(), ImportError> {
    let shards = Shards::open(shards, &layout)?;
    let Layout { architecture, metadata, tensors, .. } = layout;
    // llama.cpp's `llama_ftype`.
    let file_type = match weights {
        Weights::F32 => 0,
        Weights::F16 => 1,
        Weights::Q8_0 => 7,
    };
    let general = [("architecture", Value::Text(architecture.into())), ("file_type", Value::U32(file_type))];
    let metadata: Metadata = (general.into_iter().map(|(key, value)| (format!("general.{key}"), value)))
        .chain(metadata.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)))
        .chain(tokenizer)
        .collect();
    let infos: Vec<_> = tensors.iter().map(|tensor| tensor.info(weights.storage())).collect();

    let (mut done, total) = (0, tensors.iter().map(|tensor| shards.size(tensor)).sum());
    let mut out = BufWriter::new(File::create(path).map_err(Error::file(path))?);
    gguf::write::<Error>(&mut out, &metadata, &infos, |index| {
        let values = shards.read(&tensors[index], infos[index].storage)?;
        done += shards.size(&tensors[index]);
        progress(Progress { activity: "importing the checkpoint", done, total });
        Ok(values)
    })?;
    out.flush()?;
    Ok(out.get_ref().sync_all()?)
}
