//! The importer's internal error, which keeps an unsupported checkpoint apart from other failures.

use crate::models::Error;

pub(super) enum ImportError {
    /// The reason why this importer cannot convert the checkpoint. llama.cpp's converter may be able to.
    Unsupported(String),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for ImportError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub(super) fn refuse<T>(reason: impl Into<String>) -> Result<T, ImportError> {
    Err(ImportError::Unsupported(reason.into()))
}
