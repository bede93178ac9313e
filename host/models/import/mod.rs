//! A safetensors checkpoint as a cached GGUF.
//!
//! Every setting and tensor is either understood or a reason to refuse: a model that is nearly
//! right gives rows that look fine and are wrong.

mod config;
mod gpt2;
mod llama;
mod smolvlm;
mod tensors;
mod tokenizer;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use self::config::Config;
use self::tensors::{Shards, Wanted};
use super::{Error, Located, OnProgress, Progress, Source, Weights, cache};
use crate::llama::gguf::{self, Value};

/// Part of each cached file's name. Raise it when the same checkpoint would import differently.
const REVISION: u32 = 1;

const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// A checkpoint's files, wherever they are.
pub(super) trait Files {
    /// The local path of a file, fetched if need be. `None` if the checkpoint has none.
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>, Error>;
    /// Whether the file is at hand without a download.
    fn is_local(&self, file: &str) -> bool;
    /// The error for a file that is needed and absent.
    fn missing(&self, file: &str) -> Error;

    fn require(&mut self, file: &str) -> Result<PathBuf, Error> {
        self.find(file)?.ok_or_else(|| self.missing(file))
    }
}

pub(super) struct Folder<'a>(pub &'a Path);

impl Files for Folder<'_> {
    fn find(&mut self, file: &str) -> Result<Option<PathBuf>, Error> {
        Ok(self.is_local(file).then(|| self.0.join(file)))
    }

    fn is_local(&self, file: &str) -> bool {
        self.0.join(file).exists()
    }

    fn missing(&self, file: &str) -> Error {
        Error::Source(format!("the checkpoint {} has no {file}", self.0.display()))
    }
}

/// Why an import stopped.
enum Stop {
    /// We do not understand something, which the upstream converter may.
    Refused(String),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Refused(reason.into()))
}

type Metadata = Vec<(String, Value)>;

/// What an architecture's configuration means in llama.cpp's terms.
struct Blueprint {
    architecture: &'static str,
    /// Keys without the architecture's prefix.
    metadata: Vec<(&'static str, Value)>,
    tensors: Vec<Wanted>,
    /// The prefix that the body's tensors have when the checkpoint includes the head.
    prefix: &'static str,
    /// Endings of the names of tensors that hold no weights of their own.
    ignored: Vec<&'static str>,
    /// Beginnings of the names of tensors that go into another file.
    foreign: Vec<&'static str>,
}

/// The GGUF of a checkpoint and any projector, imported unless the cache has them.
pub(super) fn cached(
    files: &mut dyn Files,
    source: &Source,
    weights: Weights,
    progress: &OnProgress,
) -> Result<Located, Error> {
    import(files, weights, progress).map_err(|stop| match stop {
        Stop::Failed(error) => error,
        Stop::Refused(reason) => {
            let arguments = match source {
                Source::Hub { repo, .. } => format!("--remote {repo}"),
                folder => format!("'{}'", folder.to_string().replace('\'', r"'\''")),
            };
            Error::Unsupported { reason, arguments }
        }
    })
}

fn import(files: &mut dyn Files, weights: Weights, progress: &OnProgress) -> Result<Located, Stop> {
    let mut inputs = vec![files.require("config.json")?];
    let config = Config(read_json(&inputs[0])?);
    let blueprint = config.blueprint()?;
    let mut projector = None;
    if !blueprint.foreign.is_empty() {
        inputs.push(files.require("preprocessor_config.json")?);
        projector = Some(smolvlm::projector(&config, &Config(read_json(&inputs[1])?))?);
    }
    let tokenizer = tokenizer::Sources::find(files)?;
    let text_config = Config(config.0.get("text_config").unwrap_or(&config.0).clone());
    if !files.is_local(WEIGHTS) && !files.is_local(WEIGHTS_INDEX) {
        // Refuse before downloading gigabytes.
        tokenizer.metadata(&text_config)?;
    }
    let shards = shard_paths(files)?;
    let stamp = cache::stamp(&[inputs, tokenizer.paths(), shards.clone()].concat())?;

    let store = |blueprint: Blueprint, weights: Weights, metadata: &dyn Fn() -> Result<Metadata, Stop>| {
        let name = format!("{}-{stamp}-{weights:?}-r{REVISION}.gguf", blueprint.architecture).to_lowercase();
        let path = cache::folder("models")?.join(&name);
        if path.exists() {
            return Ok::<_, Stop>(path);
        }
        // Of several processes that start together, one imports and the others wait.
        let _lock = cache::lock(&name)?;
        if !path.exists() {
            tracing::debug!("importing {name}");
            let unfinished = cache::unfinished(&path)?;
            write(&unfinished, blueprint, metadata()?, &shards, weights, progress)?;
            // Without locks another process may have finished first, and have the file in use.
            if !path.exists() {
                unfinished.persist(&path).map_err(|error| Error::file(&path)(error.error))?;
            }
        }
        Ok(path)
    };
    let files = vec![store(blueprint, weights, &|| tokenizer.metadata(&text_config))?];
    // A projector is small, and suffers from being quantised.
    let finer = if weights == Weights::F32 { weights } else { Weights::F16 };
    let projector = projector.map(|blueprint| store(blueprint, finer, &|| Ok(Vec::new()))).transpose()?;
    Ok(Located { files, projector, commit: None })
}

fn shard_paths(files: &mut dyn Files) -> Result<Vec<PathBuf>, Stop> {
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
    blueprint: Blueprint,
    tokenizer: Metadata,
    shards: &[PathBuf],
    weights: Weights,
    progress: &OnProgress,
) -> Result<(), Stop> {
    let shards = Shards::open(shards, &blueprint)?;
    let Blueprint { architecture, metadata, tensors, .. } = blueprint;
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

fn read_json(path: &Path) -> Result<Json, Error> {
    serde_json::from_slice(&fs::read(path).map_err(Error::file(path))?).map_err(|error| Error::damaged(path, error))
}
