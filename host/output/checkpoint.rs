//! The checkpoint and journal under `.resume`, from which an unfinished run is resumed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use serde::{Deserialize, Serialize};

use super::append::AppendFile;
use super::folder::RESUME_DIR;
use super::{CaptureInfo, Error, Manifest, MeanSums, RunFolder, npy};
use crate::engine::{Dtype, Frame, Origin, Outcome};

/// The state of a run at a moment when all its work was synced to disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The manifest that the run would have if it had ended there.
    pub manifest: Manifest,
    /// The byte lengths of the [`Writer`](super::Writer)'s files. Empty if they had not been created.
    pub lengths: Vec<u64>,
    /// The byte length of the [`Journal`].
    pub journal: u64,
    /// If the checkpoint is inside a chunk, the number of the first prompt after that chunk.
    pub window_end: Option<u64>,
    /// With `patch: {from: mean}`, how far the first pass has got.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean: Option<MeanSums>,
}

impl RunFolder {
    pub fn checkpoint(&self) -> Result<Option<Checkpoint>, Error> {
        let path = self.path().join(RESUME_DIR).join("checkpoint.json");
        match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => serde_json::from_slice(&bytes.map_err(Error::reading(&path))?).map_err(Error::reading(&path)),
        }
    }

    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        self.write_json(&format!("{RESUME_DIR}/checkpoint.json"), checkpoint)
    }

    /// Removes the manifest and the sinks' files, which a resumed run writes again.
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
    /// Returns a copy that keeps any unsaved array or index under `.resume`, so that a resumed run can replay it.
    pub(crate) fn replayable(&self, name: &str) -> Self {
        self.with_both_files(&format!("{RESUME_DIR}/{name}"))
    }

    /// Returns a copy that names both an array and an index, using `stem` for those that were missing.
    pub(crate) fn with_both_files(&self, stem: &str) -> Self {
        let or_new = |file: &Option<String>, ending| file.clone().or_else(|| Some(format!("{stem}.{ending}")));
        Self { file: or_new(&self.file, "npy"), index: or_new(&self.index, "index.jsonl"), ..self.clone() }
    }
}

/// The finished prompts of the current chunk that are not in the run's files yet. Each is a line of JSON, followed by
/// its frames' values.
pub struct Journal(AppendFile);

/// An outcome, and each frame's capture, origin and number of values.
type Entry = (Outcome, Vec<(usize, Origin, u64)>);

impl Journal {
    /// Truncates the journal to a checkpoint's `length`, and calls `each` with every prompt in it.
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

    pub fn append(&mut self, outcome: &Outcome, frames: &[Frame]) -> Result<(), Error> {
        let described = Vec::from_iter(frames.iter().map(|frame| (frame.capture, &frame.origin, frame.values.len())));
        self.0.append_line(&(outcome, described))?;
        frames.iter().try_for_each(|frame| self.0.append(&npy::stored_bytes(Dtype::F32, &frame.values)))?;
        self.0.commit();
        Ok(())
    }

    /// Syncs the journal to disk, and returns its length.
    pub fn settle(&mut self) -> Result<u64, Error> {
        self.0.settle(&[])
    }

    /// Empties the journal. No checkpoint may still refer to its content.
    pub fn clear(&mut self) -> Result<(), Error> {
        self.0.cut(0)
    }
}
