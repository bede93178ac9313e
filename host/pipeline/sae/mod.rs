//! Loads sparse autoencoders (SAEs) as SAELens and Gemma Scope save them.
//!
//! An SAE gives plausible features on any rows of its width. So a setting that is not implemented is refused, and so is
//! another point or layer than the one that the SAE states.

mod gemma_scope;
mod input;
mod saelens;
mod tensors;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use self::input::Input;
use super::sources::Folder;
use crate::engine::Sae;
use crate::llama::Model;
use crate::models;

/// So many SAEs stay loaded beside a model after their last use.
const KEPT: usize = 2;

/// An SAE, and what it says of its training.
pub struct Trained {
    pub sae: Arc<Sae>,
    pub input: Option<Input>,
    /// Whether the model's weights were centred, as TransformerLens does by default.
    pub was_centred: bool,
}

/// An SAE, after its name and its files' hash.
type Entry = (String, Arc<Trained>);

/// The SAEs that are loaded for one model. The latest is last. Clones share them.
#[derive(Clone, Default)]
pub struct SaeCache(Arc<Mutex<Vec<Entry>>>);

impl SaeCache {
    /// Finds an SAE's files, notes them as the pipeline's, and loads them unless that has been done.
    pub fn get(&self, source: &str, folder: Folder, model: &Model) -> Result<Arc<Trained>, String> {
        let is_npz = source.split('@').next().is_some_and(|path| path.to_lowercase().ends_with(".npz"));
        let files = locate(source, if is_npz { &[] } else { &saelens::FILES }, folder)?;
        let hash = folder.sources.note_large(&files)?;
        // Some SAEs say what they are for by their path.
        let name = if source.starts_with("hf:") { source.to_owned() } else { files[0].display().to_string() };
        let (key, mut loaded) = (format!("{name} {hash}"), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let trained = match loaded.iter().position(|(known, _)| *known == key) {
            Some(index) => loaded.remove(index).1,
            None => {
                let read = if is_npz { gemma_scope::read } else { saelens::read };
                Arc::new(read(&name, &files, model).map_err(|cause| format!("cannot use the SAE {source}: {cause}"))?)
            }
        };
        if models::sha256(&files).ok() != Some(hash) {
            return Err(format!("the SAE {source} changed while it was being read"));
        }
        let old = loaded.len().saturating_sub(KEPT - 1);
        loaded.extract_if(..old, |(_, it)| Arc::strong_count(&it.sae) == 1).for_each(drop);
        loaded.push((key, trained.clone()));
        Ok(trained)
    }
}

impl std::fmt::Debug for SaeCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SaeCache")
    }
}

/// The files of these names in the folder `source`, or with no names the file `source`.
fn locate(source: &str, names: &[&str], folder: Folder) -> Result<Vec<PathBuf>, String> {
    let within = |path: &str| match names {
        [] => vec![path.to_owned()],
        _ => names.iter().map(|name| PathBuf::from(path).join(name).display().to_string()).collect(),
    };
    let Some(name) = source.strip_prefix("hf:") else {
        let files = Vec::from_iter(within(source).into_iter().map(|file| folder.path.join(file)));
        files.iter().for_each(|file| folder.sources.note(file));
        let forms = "an SAE is a folder that SAELens saved or a Gemma Scope .npz, on disk or as hf:ORG/REPO/PATH";
        return match files.iter().find(|file| !file.is_file()) {
            Some(file) => Err(format!("there is no file {}; {forms}", file.display())),
            None => Ok(files),
        };
    };
    models::hub_files(name, within).map_err(|error| error.to_string())
}
