//! The error of finding, downloading or importing a model.

use std::io;
use std::path::{Path, PathBuf};

use crate::llama;

/// Why a model could not be found, downloaded or imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum Error {
    #[error("{0}")]
    Source(String),
    #[error("cannot get {file} from {repo} on the hub: {cause}")]
    Download { repo: String, file: String, cause: String },
    #[error(
        "cannot import this checkpoint: {reason}\n\
         A GGUF of this model would do, such as hf:ORG/REPO-GGUF:Q8_0 from a repository of GGUFs. Or make one with \
         llama.cpp's converter, and use that as the model's source:\n    \
         python convert_hf_to_gguf.py {arguments} --outfile model.gguf"
    )]
    Unsupported { reason: String, arguments: String },
    #[error("{} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot write the imported model: {0}")]
    Write(#[from] io::Error),
    #[error(transparent)]
    Llama(#[from] llama::Error),
}

impl Error {
    pub(super) fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }

    pub(super) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), cause: cause.to_string() }
    }
}
