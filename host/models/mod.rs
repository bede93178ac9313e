//! Turns a model's name into a local GGUF file, by downloading from the Hugging Face hub and importing safetensors.

mod adapter;
mod cache;
mod error;
mod hub;
mod import;
pub(crate) mod inventory;
mod ollama;
mod progress;
mod source;
mod weights;

pub(crate) use adapter::locate_adapter;
pub(crate) use cache::{folder as cache_folder, hex, sha256, sha256_of};
pub use error::Error;
pub(crate) use ollama::manifest as ollama_manifest;
pub use progress::{OnProgress, Progress};
pub(crate) use source::parts;
pub use source::{Located, Source};
pub use weights::Weights;

/// What a source is wanted as, which matters where it holds several files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A model, with its projector if it has one.
    Model,
    /// A model whose own projector would not be used, and so need not be downloaded.
    ModelAlone,
    Projector,
    /// A LoRA adapter.
    Adapter,
}

impl Role {
    /// The kind of file wanted. Ollama's layers have the same names.
    fn noun(self) -> &'static str {
        match self {
            Self::Model | Self::ModelAlone => "model",
            Self::Projector => "projector",
            Self::Adapter => "adapter",
        }
    }
}

/// Finds a model, downloading and importing it if that has not been done. `weights` matters
/// only for a checkpoint. Whatever is cached is used without touching the network.
pub fn locate(source: &Source, weights: Weights, progress: &OnProgress) -> Result<Located, Error> {
    locate_as(Role::Model, source, weights, progress)
}

pub(crate) fn locate_as(
    role: Role,
    source: &Source,
    weights: Weights,
    progress: &OnProgress,
) -> Result<Located, Error> {
    let gguf = |files, commit| Located { files, projector: None, commit };
    let recorded = |imported: Located| {
        inventory::record(&imported, source, weights);
        imported
    };
    match source {
        Source::Gguf(path) => Ok(gguf(source::parts(path), None)),
        Source::Checkpoint(folder) => {
            import::cached_gguf(&mut import::LocalFolder(folder), source, weights, progress).map(recorded)
        }
        Source::Ollama(name) => ollama::locate(name, role),
        Source::HubTag { repo, tag, revision } => {
            hub::Repo::open(repo, revision.as_deref(), progress)?.chosen_gguf(Some(tag), role, None)
        }
        Source::Hub { repo, file, revision } => {
            let mut hub = hub::Repo::open(repo, revision.as_deref(), progress)?;
            let listing = match (file, role) {
                (Some(file), _) => return Ok(gguf(hub.gguf(file)?, hub.commit())),
                (None, Role::Projector | Role::Adapter) => return hub.chosen_gguf(None, role, None),
                _ if hub.is_known_gguf(role) => None,
                // Importing comes first, so that a checkpoint never needs the hub's list of files, which a mirror may lack.
                _ => match import::cached_gguf(&mut hub, source, weights, progress) {
                    Ok(imported) => return Ok(recorded(Located { commit: hub.commit(), ..imported })),
                    Err(error) => Some(hub.listing_of_only_ggufs().ok_or(error)?),
                },
            };
            if weights != Weights::default() {
                return Err(Error::Source(format!("{source} holds only GGUFs, so `weights` does not apply")));
            }
            hub.chosen_gguf(None, role, listing)
        }
    }
}

/// Downloads files from `ORG/REPO[/PATH][@REVISION]`, unless they are cached. `files` gives their paths from PATH.
pub(crate) fn hub_files(name: &str, files: impl Fn(&str) -> Vec<String>) -> Result<Vec<std::path::PathBuf>, Error> {
    let (place, revision) = name.split_once('@').map_or((name, None), |(place, revision)| (place, Some(revision)));
    let words = Vec::from_iter(place.trim_end_matches('/').split('/'));
    let is_plain = |word: &&str| !["", ".", ".."].contains(word) && !word.contains(['?', '#', '%', '\\']);
    let repo = words.get(..2).filter(|_| words.iter().all(is_plain)).map(|words| words.join("/"));
    let source = repo.and_then(|repo| hub::name::plain(&revision.map_or(repo.clone(), |it| format!("{repo}@{it}"))));
    let Some(Source::Hub { repo, file: None, revision }) = source else {
        return Err(Error::Source(format!(
            "`hf:{name}` is not of the form hf:ORG/REPO/PATH, with an optional @REVISION"
        )));
    };
    let quiet: OnProgress = std::sync::Arc::new(|_| {});
    let mut hub = hub::Repo::open(&repo, revision.as_deref(), &quiet)?;
    files(&words[2..].join("/")).iter().map(|file| import::CheckpointFiles::require(&mut hub, file)).collect()
}

/// Whether a model that has been located was imported. The name of a repository alone does not tell.
pub(crate) fn was_imported(source: &Source) -> bool {
    match source {
        Source::Hub { repo, file: None, revision } => {
            let quiet: OnProgress = std::sync::Arc::new(|_| {});
            !hub::Repo::open(repo, revision.as_deref(), &quiet).is_ok_and(|hub| hub.is_known_gguf(Role::Model))
        }
        _ => source.is_checkpoint(),
    }
}
