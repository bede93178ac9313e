//! The sink that writes a run folder's arrays, indexes and results.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{CaptureInfo, Error, npy};
use crate::engine::{CapturePlan, Dtype, Fault, Frame, Outcome, Sink};
use crate::prompt::Prompt;

/// Which files a capture gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Files {
    /// `NAME.npy`.
    pub array: bool,
    /// `NAME.index.jsonl`.
    pub index: bool,
}

impl CaptureInfo {
    /// Describes a capture that has no frames yet.
    pub fn new(capture: &CapturePlan, dtype: Dtype, files: Files) -> Self {
        Self {
            file: files.array.then(|| format!("{}.npy", capture.name)),
            index: files.index.then(|| format!("{}.index.jsonl", capture.name)),
            shape: [0, capture.sites.len() as u64, capture.width() as u64],
            dtype,
            rows: capture.sites.iter().map(|site| site.label.clone()).collect(),
        }
    }
}

/// Streams a job's output into a folder. When closed, the files hold whole prompts only.
pub struct Writer {
    captures: Vec<Capture>,
    results: Log,
    buffer: Vec<u8>,
}

struct Capture {
    /// Its shape counts the frames of finished prompts.
    info: CaptureInfo,
    pending_frames: u64,
    array: Option<Log>,
    index: Option<Log>,
}

impl Writer {
    /// Creates the files.
    pub fn create<'a>(folder: &Path, captures: impl IntoIterator<Item = &'a CaptureInfo>) -> Result<Self, Error> {
        let create = |name: &Option<String>| name.as_ref().map(|name| Log::create(folder.join(name))).transpose();
        let capture = |info: &CaptureInfo| {
            let mut array = create(&info.file)?;
            if let Some(array) = &mut array {
                array.append(&npy::header(info.dtype, info.shape))?;
                array.commit();
            }
            Ok(Capture { info: info.clone(), pending_frames: 0, array, index: create(&info.index)? })
        };
        let captures = captures.into_iter().map(capture).collect::<Result<_, Error>>()?;
        Ok(Self { captures, results: Log::create(folder.join("results.jsonl"))?, buffer: Vec::new() })
    }
}

impl Sink for Writer {
    fn frame(&mut self, _: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        let capture = &mut self.captures[frame.capture];
        capture.pending_frames += 1;
        if let Some(array) = &mut capture.array {
            self.buffer.clear();
            capture.info.dtype.encode(&frame.values, &mut self.buffer);
            array.append(&self.buffer).map_err(Fault::part)?;
        }
        capture.index.iter_mut().try_for_each(|index| index.append_line(&frame.origin))
    }

    fn finish_prompt(&mut self, _: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        self.results.append_line(outcome)?;
        self.results.commit();
        for capture in &mut self.captures {
            capture.info.shape[0] += std::mem::take(&mut capture.pending_frames);
            capture.array.iter_mut().chain(&mut capture.index).for_each(Log::commit);
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), Fault> {
        for Capture { info, array, index, .. } in &mut self.captures {
            array.iter_mut().try_for_each(|array| array.close(&npy::header(info.dtype, info.shape)))?;
            index.iter_mut().try_for_each(|index| index.close(&[]))?;
        }
        self.results.close(&[])
    }
}

/// A file that grows at its end, and is cut back to its last commit when closed.
struct Log {
    path: PathBuf,
    file: BufWriter<File>,
    length: u64,
    committed: u64,
}

impl Log {
    fn create(path: PathBuf) -> Result<Self, Error> {
        let file = File::create_new(&path).map_err(Error::writing(&path))?;
        Ok(Self { path, file: BufWriter::with_capacity(1 << 18, file), length: 0, committed: 0 })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::writing(&self.path))
    }

    fn append_line(&mut self, value: &impl serde::Serialize) -> Result<(), Fault> {
        let mut line = serde_json::to_vec(value).map_err(Fault::part)?;
        line.push(b'\n');
        self.append(&line).map_err(Fault::part)
    }

    fn commit(&mut self) {
        self.committed = self.length;
    }

    /// Writes `header` over the start, and makes the file durable.
    fn close(&mut self, header: &[u8]) -> Result<(), Fault> {
        let closed = self.file.flush().and_then(|()| {
            let file = self.file.get_ref();
            file.set_len(self.committed)?;
            file.write_all_at(header, 0)?;
            file.sync_all()
        });
        closed.map_err(Error::writing(&self.path)).map_err(Fault::part)
    }
}
