//! Exports a run to other tools' formats, reading one prompt at a time.

mod common;
mod parquet;
mod saelens;
mod safetensors;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use self::common::new_folder;
use super::file::rename_folder;
use super::{Error, Joined, Manifest};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Export {
    /// A file with each capture's array, and its frames' prompts, positions and tokens.
    Safetensors,
    /// A table with an entry for each frame of one capture.
    Parquet,
    /// SAELens's activation cache: a folder that `datasets.load_from_disk` opens, with an entry for each prompt.
    Saelens,
}

#[derive(Debug, Clone)]
pub struct Exported {
    /// The run's folder, for messages.
    pub run: PathBuf,
    /// The run's manifest, with the counts of any shards added up.
    pub manifest: Manifest,
    /// The number of frames in all exported captures together.
    pub frames: u64,
}

/// Exports one run folder, all the shards of one, or the folder that holds those. `out` must not exist.
///
/// For a sweep or several runs, `out` is a folder with an export of each, named as its run folder is.
pub fn export(runs: &[PathBuf], capture: Option<&str>, format: Export, out: &Path) -> Result<Vec<Exported>, Error> {
    let is_a_run_of_its_own = |run: &PathBuf| Manifest::read(run).is_ok_and(|manifest| manifest.shard.is_none());
    let sources: Vec<_> = match Joined::open_sweep(runs, Joined::open_any)? {
        Some((summary, sources)) => summary.points.into_iter().map(|point| point.dir.into()).zip(sources).collect(),
        None if runs.len() > 1 && runs.iter().all(is_a_run_of_its_own) => {
            let open = |run: &PathBuf| {
                Ok((run.file_name().unwrap_or_default().to_owned(), Joined::open_any(std::slice::from_ref(run))?))
            };
            runs.iter().map(open).collect::<Result<_, Error>>()?
        }
        None => return Ok(vec![export_one(Joined::open_any(runs)?, &runs[0], capture, format, out)?]),
    };
    if BTreeSet::from_iter(sources.iter().map(|(name, _)| name)).len() < sources.len() {
        return Err(Error::Unfit("two of the runs have the same name; export them one by one".into()));
    }
    let folder = new_folder(out)?;
    let extension = match format {
        Export::Safetensors => "safetensors",
        Export::Parquet => "parquet",
        Export::Saelens => "",
    };
    let each = |(name, source): (OsString, Joined)| {
        export_one(source, name.as_ref(), capture, format, &folder.path().join(&name).with_added_extension(extension))
    };
    let exported = sources.into_iter().map(each).collect::<Result<_, _>>()?;
    rename_folder(folder.path(), out).map(|()| exported).map_err(Error::writing(out))
}

fn export_one(
    source: Joined,
    run: &Path,
    capture: Option<&str>,
    format: Export,
    out: &Path,
) -> Result<Exported, Error> {
    let captures = match format {
        Export::Safetensors => source.manifest.saved(capture)?,
        _ => vec![source.manifest.one_saved(capture)?],
    };
    match format {
        Export::Safetensors => safetensors::write(&source, &captures, out),
        Export::Parquet => parquet::write(&source, captures[0], out),
        Export::Saelens => saelens::write(&source, captures[0], out),
    }?;
    let frames = captures.iter().map(|(_, info)| info.shape[0]).sum();
    Ok(Exported { run: run.to_owned(), frames, manifest: source.manifest })
}
