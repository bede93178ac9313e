//! Ending a job from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Error;

/// Cancels the jobs that were given a clone of it. Such a job finishes the batch that is being decoded, and returns an
/// error for which [`Error::is_cancelled`] holds. The runner can be used again.
///
/// Loading a model, the first reading of the input and a run's verification are not interrupted.
#[derive(Debug, Clone, Default)]
pub struct CancelToken {
    pub(crate) is_cancelled: Arc<AtomicBool>,
    is_aborted: Arc<AtomicBool>,
}

impl CancelToken {
    /// Creates a token that has not been cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cancels the jobs that have this token, and any that get it later.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// Like [`cancel`](Self::cancel), but a batch that the CPU is decoding is given up, and the session with it.
    #[cfg(feature = "python")]
    pub(crate) fn abort(&self) {
        self.cancel();
        self.is_aborted.store(true, Ordering::Release);
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.is_aborted.load(Ordering::Acquire)
    }

    /// Fails if the token has been cancelled.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.is_cancelled.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}
