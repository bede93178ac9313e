//! Turns a model's name into a local GGUF file, by downloading from the Hugging Face hub and importing safetensors.

mod adapter;
mod cache;
mod error;
mod hub;
mod import;
mod progress;
mod source;
mod weights;

pub(crate) use adapter::locate_adapter;
pub(crate) use cache::{folder as cache_folder, hex, sha256, sha256_of};
pub use error::Error;
pub use progress::{OnProgress, Progress};
pub(crate) use source::parts;
pub use source::{Located, Source};
pub use weights::Weights;

/// Finds a model, downloading and importing it if that has not been done. `weights` matters
/// only for a checkpoint. Whatever is cached is used without touching the network.
pub fn locate(source: &Source, weights: Weights, progress: &OnProgress) -> Result<Located, Error> {
    let gguf = |files| Located { files, projector: None, commit: None };
    match source {
        Source::Gguf(path) => Ok(gguf(source::parts(path))),
        Source::Checkpoint(folder) => import::cached_gguf(&mut import::LocalFolder(folder), source, weights, progress),
        Source::Hub { repo, file, revision } => {
            let mut hub = hub::Repo::open(repo, revision.as_deref(), progress)?;
            let located = match file {
                Some(file) => gguf(hub.gguf(file)?),
                None => import::cached_gguf(&mut hub, source, weights, progress)?,
            };
            Ok(Located { commit: hub.commit(), ..located })
        }
    }
}
