//! Run folders and NumPy files. [`Reader`] reads what a run wrote.

mod append;
mod changes;
mod checkpoint;
mod export;
mod file;
mod folder;
mod joined;
mod manifest;
mod mean_sums;
pub mod npy;
mod provenance;
mod reader;
mod shard;
mod sweep;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

pub(crate) use checkpoint::{Checkpoint, Journal};
pub(crate) use export::{Export, export};
pub(crate) use file::NewFile;
pub(crate) use folder::RunFolder;
pub(crate) use joined::Joined;
pub use manifest::{
    CaptureInfo, Counts, FileInfo, Inputs, Manifest, ModelInfo, PatchInfo, PluginInfo, Timings, Verified, Versions,
};
pub(crate) use mean_sums::MeanSums;
pub(crate) use provenance::Provenance;
pub use reader::Reader;
pub use shard::{Shard, ShardInfo};
pub use sweep::{SweepPoint, SweepSummary};
pub(crate) use writer::{Files, Writer};

/// Why output could not be written or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum Error {
    #[error("{} already exists, and tapline never overwrites; remove it or choose another name", .0.display())]
    Exists(PathBuf),
    #[error("{} is an unfinished run; carry it on with --resume, remove it, or choose another name", .0.display())]
    Unfinished(PathBuf),
    #[error("another run is writing {}", .0.display())]
    Busy(PathBuf),
    #[error("{} cannot name a run folder; give a path that ends in a new name", .0.display())]
    BadName(PathBuf),
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("{0}")]
    Unfit(String),
}

impl Error {
    fn reading<E: ToString>(path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self::Read { path: path.to_owned(), cause: cause.to_string() }
    }

    fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Self::Exists(path.to_owned()),
            _ => Self::Write { path: path.to_owned(), cause },
        }
    }
}
