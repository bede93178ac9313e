//! Checks run folders for Python, which maps their arrays itself, and creates new ones.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use serde_json::{Value as Json, json};

use super::Failure;
use super::collect::append_line;
use super::failure::{parse, to_json};
use super::job::lock;
use super::process::Warnings;
use crate::engine::Outcome;
use crate::output::{Error, Joined, RunFolder};

/// Returns the JSON of a run, or of its shards together, or of a sweep and its runs. Fails if a file is missing, or if
/// an array's header is not what the manifest says.
#[pyfunction]
pub fn describe_folder(py: Python<'_>, folders: Vec<PathBuf>) -> Result<String, Failure> {
    let describe = || match Joined::open_sweep(&folders, Joined::open_any)? {
        Some((mut sweep, runs)) => {
            sweep.points.iter_mut().zip(&runs).for_each(|(point, run)| point.record(&run.manifest));
            Ok(json!({"points": sweep.points, "runs": runs.iter().map(describe_run).collect::<Result<Vec<_>, _>>()?}))
        }
        None => describe_run(&Joined::open_any(&folders)?),
    };
    let warnings = Warnings::default();
    let mut described = py.detach(|| warnings.gather(describe))?;
    described["warnings"] = warnings.take().into();
    Ok(to_json(&described))
}

/// Reads the results of folders that have been described, and so have given their warnings.
fn each_result(folders: &[PathBuf], take: impl FnMut(Outcome)) -> Result<(), Error> {
    Warnings::default().gather(|| Joined::open_any(folders)?.each_result(take))
}

fn describe_run(run: &Joined) -> Result<Json, Error> {
    run.check_files()?;
    let folders = Vec::from_iter(run.parts.iter().map(|(folder, _)| folder.to_string_lossy()));
    let named = run.parts[0].0.ancestors().nth(usize::from(folders.len() > 1)).unwrap_or(&run.parts[0].0);
    Ok(json!({"manifest": run.manifest, "folders": folders, "caveats": run.manifest.caveats(named)}))
}

/// Returns the lines that a run's `results.jsonl` has, or would have if its shards were merged.
#[pyfunction]
pub fn read_results(py: Python<'_>, folders: Vec<PathBuf>) -> Result<Vec<u8>, Failure> {
    let mut lines = Vec::new();
    py.detach(|| {
        each_result(&folders, |outcome| append_line(&mut lines, &outcome))?;
        Ok(lines)
    })
}

/// Returns the number of a capture's frames for each prompt.
#[pyfunction]
pub fn count_frames(py: Python<'_>, folders: Vec<PathBuf>, name: &str) -> Result<Vec<u64>, Failure> {
    let mut counts = Vec::new();
    py.detach(|| {
        each_result(&folders, |it| counts.push(it.frames.get(name).map_or(0, |span| span.1)))?;
        Ok(counts)
    })
}

/// A run folder that Python is filling.
#[pyclass(frozen, module = "tapline._native")]
pub struct NewFolder {
    folder: Mutex<Option<RunFolder>>,
    #[pyo3(get)]
    path: PathBuf,
}

#[pymethods]
impl NewFolder {
    #[new]
    fn new(target: PathBuf) -> Result<Self, Failure> {
        let folder = RunFolder::create_for_merge(&target)?;
        Ok(Self { path: folder.path().to_owned(), folder: Some(folder).into() })
    }

    /// Writes the manifest, and gives the folder its name.
    fn finish(&self, manifest: &[u8]) -> Result<Option<PathBuf>, Failure> {
        let (manifest, mut folder) = (parse(manifest)?, lock(&self.folder));
        folder.iter().try_for_each(|folder| folder.write_manifest(&manifest))?;
        Ok(folder.take().map(RunFolder::finish).transpose()?)
    }

    fn discard(&self) {
        lock(&self.folder).take().into_iter().for_each(RunFolder::discard);
    }
}
