//! Lists and removes the models in the hub's cache and in tapline's own.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::hub::{self, HubCache};
use super::{Error, Located, Source, Weights, cache};

/// Something that takes room, and can be removed on its own.
#[derive(Serialize)]
pub struct Entry {
    /// A source that gives it. For an imported file without a record, the file's name.
    pub name: String,
    pub kind: Kind,
    /// The type in which it was imported.
    pub weights: Option<String>,
    pub bytes: u64,
    pub path: String,
    #[serde(skip)]
    names: Vec<String>,
    #[serde(skip)]
    files: Vec<PathBuf>,
    /// The repository's folder, for a download.
    #[serde(skip)]
    store: Option<HubCache>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Checkpoint,
    Gguf,
    Unfinished,
    Imported,
    ImportedProjector,
}

/// What removing an entry did.
pub struct Removed {
    pub freed: u64,
    /// The bytes of its files that stay, since they are in the store that Python shares between repositories.
    pub left_to_python: u64,
}

/// The file beside an imported GGUF. The GGUF cannot say this itself, since runs are resumed by its hash.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    sources: Vec<String>,
    weights: Option<String>,
    is_projector: bool,
}

impl Record {
    fn read(gguf: &Path) -> Self {
        let bytes = fs::read(gguf.with_extension("json")).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }
}

/// Notes where imported files came from. Failure is ignored, since they are then listed by their file names.
pub(super) fn record(imported: &Located, source: &Source, weights: Weights) {
    let mut names = vec![full_name(source)];
    if let (Source::Hub { repo, .. }, Some(commit)) = (source, &imported.commit) {
        names.push(format!("hf:{repo}@{commit}"));
    }
    let files = [(imported.path(), false)].into_iter().chain(imported.projector.as_deref().map(|path| (path, true)));
    for (path, is_projector) in files {
        let mut sources = Record::read(path).sources;
        if !names.iter().all(|name| sources.contains(name)) {
            sources.extend(Vec::from_iter(names.iter().filter(|name| !sources.contains(name)).cloned()));
            let weights = (!is_projector).then(|| weights.to_string());
            let record = serde_json::json!(Record { sources, weights, is_projector });
            let _ = fs::write(path.with_extension("json"), record.to_string());
        }
    }
}

/// A source's name, in a form that does not depend on how it was written or on the working folder.
fn full_name(source: &Source) -> String {
    match source {
        Source::Gguf(path) | Source::Checkpoint(path) => {
            let full = path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.clone());
            PathBuf::from_iter(full.components()).display().to_string()
        }
        _ => source.to_string().trim_end_matches("@main").to_owned(),
    }
}

/// Returns every entry, sorted by name.
pub fn list() -> Result<Vec<Entry>, Error> {
    let (folder, mut entries) = (cache::folder("models")?, hub::downloads());
    for path in fs::read_dir(&folder).map_err(Error::file(&folder))?.flatten().map(|entry| entry.path()) {
        let Some(file) = path.file_name().and_then(|name| name.to_str()).filter(|name| name.ends_with(".gguf")) else {
            continue;
        };
        let Record { mut sources, weights, is_projector } = Record::read(&path);
        sources.push(file.to_owned());
        // A model's file name ends in `-WEIGHTS-rREVISION.gguf`.
        let is_weights = |word: &&str| serde_json::from_value::<Weights>((*word).into()).is_ok();
        let weights = weights.or_else(|| file.rsplit('-').nth(1).filter(is_weights).map(str::to_owned));
        let kind = if is_projector { Kind::ImportedProjector } else { Kind::Imported };
        entries.push(Entry { weights, ..Entry::new(sources, kind, path.clone(), vec![path], None) });
    }
    entries.sort_by_cached_key(|entry| (entry.name.to_lowercase(), entry.kind, entry.weights.clone()));
    Ok(entries)
}

impl Entry {
    /// The first of `names` is the one shown.
    pub(super) fn new(
        names: Vec<String>,
        kind: Kind,
        path: PathBuf,
        files: Vec<PathBuf>,
        store: Option<HubCache>,
    ) -> Self {
        let bytes = files.iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum();
        let (name, path) = (names.first().cloned().unwrap_or_default(), path.display().to_string());
        Self { name, kind, weights: None, bytes, path, names, files, store }
    }

    /// Whether `written` is one of its names, in any form that a source can take.
    pub fn is_named(&self, written: &str) -> bool {
        let has = |wanted: &str| self.names.iter().any(|name| name == wanted);
        let source = Source::parse(written, Path::new(""));
        has(written)
            || match &source {
                Ok(source @ Source::HubTag { .. }) => {
                    self.names.iter().any(|name| name.eq_ignore_ascii_case(&full_name(source)))
                }
                Ok(source @ Source::Hub { .. }) if has(&full_name(source)) => true,
                // The checkpoint's folder may be gone.
                _ => has(&full_name(&Source::Checkpoint(written.into()))),
            }
    }

    pub fn remove(&self) -> Result<Removed, Error> {
        if let Some(store) = &self.store {
            return store.remove(&self.files);
        }
        for file in &self.files {
            fs::remove_file(file).map_err(Error::file(file))?;
            let _ = fs::remove_file(file.with_extension("json"));
        }
        Ok(Removed { freed: self.bytes, left_to_python: 0 })
    }
}
