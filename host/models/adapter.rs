//! Turns a LoRA adapter's name into a local GGUF file.

use std::path::{Path, PathBuf};

use super::import::{CheckpointFiles, LocalFolder, peft};
use super::{Error, Located, OnProgress, Role, Source, Weights, hub, inventory, locate_as};

/// Finds an adapter for `model`, and imports it if PEFT saved it.
pub(crate) fn locate_adapter(source: &Source, model: &Source, progress: &OnProgress) -> Result<Located, Error> {
    if let Some(mut files) = checkpoint_files(source, Role::Adapter, progress)?
        && (matches!(source, Source::Checkpoint(_)) || files.find(peft::SETTINGS)?.is_some())
    {
        let base = base_config(&files.require(peft::SETTINGS)?, model, progress)?;
        let file = peft::cached_gguf(&mut *files, &base, progress)?;
        let imported = Located { files: vec![file], projector: None, commit: None };
        inventory::record(&imported, source, Weights::F32);
        return Ok(imported);
    }
    locate_as(Role::Adapter, source, Weights::default(), progress)
}

fn checkpoint_files<'a>(
    source: &'a Source,
    role: Role,
    progress: &'a OnProgress,
) -> Result<Option<Box<dyn CheckpointFiles + 'a>>, Error> {
    Ok(match source {
        Source::Checkpoint(folder) => Some(Box::new(LocalFolder(folder))),
        Source::Hub { repo, file: None, revision } => {
            let hub = hub::Repo::open(repo, revision.as_deref(), progress)?;
            if hub.is_known_gguf(role) { None } else { Some(Box::new(hub)) }
        }
        _ => None,
    })
}

/// Returns the model's `config.json`. A GGUF has none, so it is then that of the model which the adapter names.
fn base_config(settings: &Path, model: &Source, progress: &OnProgress) -> Result<PathBuf, Error> {
    let config_of = |source: &Source| match checkpoint_files(source, Role::Model, progress)? {
        Some(mut files) => files.find("config.json"),
        None => Ok(None),
    };
    if let Some(own) = config_of(model)? {
        return Ok(own);
    }
    let name = peft::base_name(settings)?;
    let written = if Path::new(&name).is_dir() { name.clone() } else { format!("hf:{name}") };
    let found = Source::parse(&written, Path::new("")).and_then(|source| config_of(&source));
    found.and_then(|config| config.ok_or(Error::Source("it has none".into()))).map_err(|cause| {
        Error::Source(format!(
            "to put a PEFT adapter on a GGUF, tapline reads the config.json of `{name}`, the \
             `base_model_name_or_path` in {}: {cause}",
            settings.display()
        ))
    })
}
