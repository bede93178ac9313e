//! What an unfinished run keeps under `.resume`, so that it can be carried on.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use serde::{Deserialize, Serialize};

use super::append::AppendFile;
use super::folder::RESUME_DIR;
use super::{CaptureInfo, Error, Manifest, RunFolder, npy};
use crate::engine::{Dtype, Frame, Origin, Outcome};

/// A moment at which all that a run had done was on disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// As it would be had the run ended there.
    pub manifest: Manifest,
    /// Of the [`Writer`](super::Writer)'s files. Empty before it has any.
    pub lengths: Vec<u64>,
    /// Of the [`Journal`].
    pub journal: u64,
    /// Inside a window, the number of the prompt after it.
    pub window_end: Option<u64>,
}

impl RunFolder {
    /// The latest checkpoint, if there is one.
    pub fn checkpoint(&self) -> Result<Option<Checkpoint>, Error> {
        let path = self.path().join(RESUME_DIR).join("checkpoint.json");
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => serde_json::from_slice(&bytes.map_err(Error::reading(&path))?).map_err(Error::reading(&path)),
        }
    }

    /// Replaces the checkpoint.
    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        self.write_json(&format!("{RESUME_DIR}/checkpoint.json"), checkpoint)
    }

    /// Removes what is made anew when a run goes on: the manifest, and what the sinks wrote.
    pub fn reset(&self) -> Result<(), Error> {
        let (manifest, sinks) = (self.path().join("manifest.json"), self.path().join("plugins"));
        for (removed, path) in [(std::fs::remove_file(&manifest), manifest), (std::fs::remove_dir_all(&sinks), sinks)] {
            removed
                .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
                .map_err(Error::writing(&path))?;
        }
        Ok(())
    }
}

impl CaptureInfo {
    /// With a file under `.resume` for each that it lacks, so that it can be read back until the run is whole.
    pub(crate) fn replayable(&self, name: &str) -> Self {
        self.with_both_files(&format!("{RESUME_DIR}/{name}"))
    }

    /// With a file named after `stem` for each that it lacks.
    pub(crate) fn with_both_files(&self, stem: &str) -> Self {
        let or_new = |file: &Option<String>, ending| file.clone().or_else(|| Some(format!("{stem}.{ending}")));
        Self { file: or_new(&self.file, "npy"), index: or_new(&self.index, "index.jsonl"), ..self.clone() }
    }
}

/// The finished prompts of the present window that are not in the run's files yet. Each is a line of
/// JSON, followed by its frames' values.
pub struct Journal(AppendFile);

/// An outcome, and each frame's capture, origin and number of values.
type Entry = (Outcome, Vec<(usize, Origin, u64)>);

impl Journal {
    /// Opens it at a checkpoint's length, and shows `each` the prompts that it holds.
    pub fn open<E: From<Error>>(
        folder: &RunFolder,
        length: u64,
        mut each: impl FnMut(Outcome, Vec<Frame>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let path = folder.path().join(RESUME_DIR).join("journal");
        let log = AppendFile::open(path.clone(), length)?;
        let (mut reader, mut line) = (BufReader::new(File::open(&path).map_err(Error::reading(&path))?), String::new());
        while reader.read_line(&mut line).map_err(Error::reading(&path))? > 0 {
            let (outcome, frames): Entry =
                serde_json::from_str(&std::mem::take(&mut line)).map_err(Error::reading(&path))?;
            let frame = |(capture, origin, count): (usize, Origin, u64)| {
                let mut bytes = Vec::new();
                match reader
                    .by_ref()
                    .take(count.saturating_mul(4))
                    .read_to_end(&mut bytes)
                    .map_err(Error::reading(&path))?
                {
                    read if read as u64 / 4 == count => {
                        Ok(Frame { capture, origin, values: Dtype::F32.decode(&bytes).into() })
                    }
                    _ => Err(Error::reading(&path)("it is cut short")),
                }
            };
            each(outcome, frames.into_iter().map(frame).collect::<Result<_, _>>()?)?;
        }
        Ok(Self(log))
    }

    /// Adds a prompt.
    pub fn append(&mut self, outcome: &Outcome, frames: &[Frame]) -> Result<(), Error> {
        let described = Vec::from_iter(frames.iter().map(|frame| (frame.capture, &frame.origin, frame.values.len())));
        self.0.append_line(&(outcome, described))?;
        frames.iter().try_for_each(|frame| self.0.append(&npy::stored_bytes(Dtype::F32, &frame.values)))?;
        self.0.commit();
        Ok(())
    }

    /// Makes it durable, and returns its length.
    pub fn settle(&mut self) -> Result<u64, Error> {
        self.0.settle(&[])
    }

    /// Empties it, once no checkpoint needs it.
    pub fn clear(&mut self) -> Result<(), Error> {
        self.0.cut(0)
    }
}
