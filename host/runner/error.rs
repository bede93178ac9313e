//! Why a job did not finish.

use std::path::PathBuf;

use crate::engine::JobError;
use crate::pipeline::{Pipeline, Problem};
use crate::{llama, models, output, plugin, prompt};

/// Why a job did not finish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum Error {
    #[error(transparent)]
    Pipeline(#[from] Problem),
    #[error(transparent)]
    Models(#[from] models::Error),
    #[error(transparent)]
    Llama(#[from] llama::Error),
    #[error(transparent)]
    Output(#[from] output::Error),
    #[error(transparent)]
    Plugin(#[from] plugin::Error),
    #[error(transparent)]
    Prompt(#[from] prompt::Error),
    #[error("{0}")]
    Replay(String),
    #[error(transparent)]
    Job(#[from] JobError),
    /// Decoding failed. The runner creates a new session for its next job.
    #[error("{0}")]
    Worker(String),
    #[error("there is no run to resume without `--out` or `output.dir`")]
    NoFolder,
    #[error("shards need a folder in common; give `--out` or `output.dir`")]
    NoShardFolder,
    #[error("{} cannot be resumed, because these have changed since it began: {}", dir.display(), what.join("; "))]
    Changed { dir: PathBuf, what: Vec<String> },
    #[error("the run needs at least {}, and the disk of {} has {} free; {advice}", indicatif::HumanBytes(*needed), dir.display(), indicatif::HumanBytes(*free))]
    NoRoom { dir: PathBuf, needed: u64, free: u64, advice: &'static str },
    #[error("the run was interrupted")]
    Cancelled,
    /// A run failed after it had finished some prompts. `resumed` is the number in its checkpoint, if it has one.
    #[error("{cause}\nWhat was finished is in {}: {prompts} of the prompts{}", kept.display(), advice(cause, kept, *prompts, *resumed))]
    Partial { cause: Box<Error>, prompts: u64, kept: PathBuf, resumed: Option<u64> },
}

fn advice(cause: &Error, kept: &std::path::Path, prompts: u64, resumed: Option<u64>) -> String {
    let lost = match resumed {
        None => return ". It has no checkpoints, so --resume would erase that and start over".into(),
        Some(resumed) if resumed < prompts => {
            format!(". Its last checkpoint has {resumed}, and resuming runs the others again")
        }
        Some(_) => String::new(),
    };
    let how = if matches!(cause, Error::Job(JobError::Prompt { .. })) { " --set on_error=skip" } else { "" };
    let out = kept
        .parent()
        .filter(|_| output::Shard::of_folder(kept).is_some())
        .map_or_else(|| kept.with_extension(""), Into::into);
    format!("{lost}. To carry on, add: --out {} --resume{how}", out.display())
}

impl Error {
    /// Whether the job ended because its [`CancelToken`](super::CancelToken) was cancelled.
    pub fn is_cancelled(&self) -> bool {
        match self {
            Self::Partial { cause, .. } => cause.is_cancelled(),
            other => matches!(other, Self::Cancelled),
        }
    }

    /// Fails if the pipeline has a sweep, of which a single job would silently run only the first point.
    pub(crate) fn refuse_sweep(pipeline: &Pipeline) -> Result<(), Self> {
        match pipeline.is_sweep() {
            true => Err(pipeline.problem(&["sweep"], "a sweep is run by `Runner::sweep`").into()),
            false => Ok(()),
        }
    }

    /// Whether the call or the pipeline is wrong, as opposed to the run having failed.
    pub fn is_usage(&self) -> bool {
        match self {
            Self::Plugin(error) => !matches!(error.cause, plugin::Cause::Failed { .. }),
            Self::Output(error) => !matches!(error, output::Error::Write { .. }),
            Self::Models(error) => matches!(error, models::Error::Source(_) | models::Error::Unsupported { .. }),
            Self::Llama(error) => {
                use llama::Error::{Lora, NoGpu, Projector, Setting};
                matches!(error, NoGpu { .. } | Lora { .. } | Projector { .. } | Setting { name: "TAPLINE_CPU", .. })
            }
            Self::Pipeline(_) | Self::Replay(_) | Self::NoFolder | Self::NoShardFolder | Self::Changed { .. } => true,
            _ => false,
        }
    }
}
