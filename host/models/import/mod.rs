//! Converts a Transformers checkpoint to a GGUF in the cache.
//!
//! A checkpoint with an unknown setting or tensor is refused, because a model that is nearly right gives hidden states
//! that look fine and are wrong.

mod config;
mod error;
mod families;
mod files;
mod formats;
mod layout;
mod mxfp4;
pub(super) mod peft;
mod pickle;
mod storage;
mod tensors;
mod tokenizer;
mod view;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use self::config::{Config, read_json};
use self::error::ImportError;
use self::families::Recognised;
pub(super) use self::files::{CheckpointFiles, LocalFolder};
use self::layout::{Layout, Metadata};
use self::tensors::Shards;
use super::{Error, Located, OnProgress, Progress, Source, Weights, cache};
use crate::llama::gguf::{self, Value};

/// Part of each cached file's name. Raise it when the same checkpoint would import differently.
const REVISION: u32 = 1;

/// Returns a checkpoint's GGUF and any projector, and imports them first unless the cache has them.
pub(super) fn cached_gguf(
    files: &mut dyn CheckpointFiles,
    source: &Source,
    weights: Weights,
    progress: &OnProgress,
) -> Result<Located, Error> {
    import(files, weights, progress).map_err(|error| match error {
        ImportError::Failed(error) => error,
        ImportError::Unsupported(reason) => unsupported(reason, source, weights),
    })
}

/// The error that gives the converter's command for this checkpoint.
fn unsupported(mut reason: String, source: &Source, weights: Weights) -> Error {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let checkpoint = match source {
        // The converter's own downloads know no revisions.
        Source::Hub { repo, revision: Some(revision), .. } => {
            format!("\"$(hf download {repo} --revision {} --quiet)\"", quoted(revision))
        }
        Source::Hub { repo, .. } => format!("--remote {repo}"),
        folder => quoted(&folder.to_string()),
    };
    let is_written = matches!(weights, Weights::F32 | Weights::F16 | Weights::Bf16 | Weights::Q8_0);
    if !is_written {
        reason += &format!(
            "\nFor {weights}, follow the command below with: llama-quantize model.gguf {weights}.gguf {weights}"
        );
    }
    Error::Unsupported {
        reason,
        arguments: format!("{checkpoint} --outtype {}", if is_written { weights } else { Weights::F16 }),
    }
}

/// Whether the importer knows the model that a config.json describes.
pub(super) fn accepts(config: &Path) -> bool {
    read_json(config).is_ok_and(|json| families::recognise(&Config(json)).is_ok())
}

fn import(files: &mut dyn CheckpointFiles, weights: Weights, progress: &OnProgress) -> Result<Located, ImportError> {
    if files.find("config.json")?.is_none() && files.find(peft::SETTINGS)?.is_some() {
        let advice = "give it as `model.lora`, with the model that it was trained on as `model.source`";
        return Err(Error::Source(format!("this is a PEFT adapter and no model; {advice}")).into());
    }
    let mut inputs = vec![files.require("config.json")?];
    let config = Config(read_json(&inputs[0])?);
    let Recognised { layout, text_config, projector: projector_layout } = families::recognise(&config)?;
    let mut projector = None;
    if let Some(projector_layout) = projector_layout {
        // Transformers 5 saves the image processor's settings inside the processor's.
        let images = match files.find("preprocessor_config.json")? {
            Some(path) => read_json(inputs.push_mut(path))?,
            None => read_json(inputs.push_mut(files.require("processor_config.json")?))?["image_processor"].clone(),
        };
        projector = Some(projector_layout(&config, &Config(images))?);
    }
    let tokenizer = tokenizer::TokenizerFiles::find(files)?;
    if !formats::are_local(files) {
        // Refuse before downloading gigabytes.
        tokenizer.metadata(&text_config)?;
    }
    let shards = formats::find(files, formats::MODEL)?;
    let fingerprint = cache::fingerprint(&[inputs, tokenizer.paths(), shards.clone()].concat())?;

    let store = |layout: Layout, weights: Weights, metadata: &dyn Fn() -> Result<Metadata, ImportError>| {
        cached(&format!("{}-{fingerprint}-{weights}", layout.architecture), |path| {
            let (metadata, shards) = (metadata()?, Shards::open(&shards, |name| layout.without_prefix(name))?);
            write(path, layout, metadata, &shards, weights, progress)
        })
    };
    let files = vec![store(layout, weights, &|| tokenizer.metadata(&text_config))?];
    tokenizer.store_templates(&files[0])?;
    // A projector is small, and loses accuracy when quantised.
    let projector_weights = if weights == Weights::F32 { weights } else { Weights::F16 };
    let projector = projector.map(|layout| store(layout, projector_weights, &|| Ok(Vec::new()))).transpose()?;
    Ok(Located { files, projector, commit: None })
}

/// Returns the path of the cached GGUF with this name, which `make` writes unless it is there.
fn cached(name: &str, make: impl FnOnce(&Path) -> Result<(), ImportError>) -> Result<PathBuf, ImportError> {
    let name = format!("{name}-r{REVISION}.gguf").to_lowercase();
    let path = cache::folder("models")?.join(&name);
    if path.exists() {
        return Ok(path);
    }
    // Of several processes that start together, one imports and the others wait.
    let _lock = cache::lock(&name)?;
    if !path.exists() {
        tracing::debug!("importing {name}");
        let temporary = cache::temporary_beside(&path)?;
        make(&temporary)?;
        // Without locks another process may have finished first, and have the file in use.
        if !path.exists() {
            temporary.persist(&path).map_err(|error| Error::file(&path)(error.error))?;
        }
    }
    Ok(path)
}

fn write(
    path: &Path,
    layout: Layout,
    tokenizer: Metadata,
    shards: &Shards,
    weights: Weights,
    progress: &OnProgress,
) -> Result<(), ImportError> {
    shards.check(&layout)?;
    let Layout { architecture, metadata, other_metadata, tensors, .. } = layout;
    let file_type = Value::U32(storage::file_type(weights));
    let general = [("architecture", Value::Text(architecture.into())), ("file_type", file_type)];
    let metadata: Metadata = (general.into_iter().map(|(key, value)| (format!("general.{key}"), value)))
        .chain(metadata.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)))
        .chain(other_metadata.into_iter().map(|(key, value)| (key.to_owned(), value)))
        .chain(tokenizer)
        .collect();
    let infos = storage::describe(&tensors, weights);

    let (mut done, total) = (0, tensors.iter().map(|tensor| shards.size(tensor)).sum());
    let mut out = BufWriter::new(File::create(path).map_err(Error::file(path))?);
    gguf::write_in_chunks::<Error>(&mut out, &metadata, &infos, |index, write| {
        shards.read(&tensors[index], infos[index].storage, |values, bytes| {
            write(values)?;
            done += bytes;
            progress(Progress { activity: "importing the checkpoint", done, total });
            Ok(())
        })
    })?;
    out.flush()?;
    Ok(out.get_ref().sync_all()?)
}
