//! `tapline._native`, the extension module behind the Python package in `python/tapline`.
//!
//! All work is a [`Job`] on a thread of its own, which never touches Python. The Python thread that started the job asks
//! it for messages, and answers those that need Python: for more prompts, and for the function of a `call`. So users'
//! code always runs on the users' thread, Ctrl-C is handled as usual, and no thread of ours needs the interpreter at exit.

mod analysis;
mod buffer;
mod call;
mod collect;
mod failure;
mod folders;
mod job;
mod model;
mod process;
mod runs;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

use self::failure::Failure;
use self::job::Job;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::analysis::analyse;
    #[pymodule_export]
    use super::folders::{NewFolder, count_frames, describe_folder, read_results};
    #[pymodule_export]
    use super::model::{Model, load};
    #[pymodule_export]
    use super::runs::{stream, write};
    #[pymodule_export]
    use super::{Job, add_backend_folder, array_folder, command};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// Runs the `tapline` command, and returns its exit status.
#[pyfunction]
fn command(py: Python<'_>, line: Vec<OsString>) -> u8 {
    py.detach(|| crate::cli::execute(line))
}

#[pyfunction]
fn add_backend_folder(folder: PathBuf) {
    crate::llama::add_backend_folder(folder);
}

/// The folder that keeps the arrays which run folders name.
#[pyfunction]
fn array_folder() -> Result<PathBuf, Failure> {
    Ok(crate::models::cache_folder("arrays")?)
}
