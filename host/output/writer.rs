//! The sink that writes a run folder's arrays, indexes and results.

use std::path::Path;
use std::sync::Arc;

use super::append::AppendFile;
use super::{CaptureInfo, Error, npy};
use crate::engine::{CapturePlan, Dtype, Fault, Frame, Outcome, Pick, Sink, Tokens};
use crate::prompt::Prompt;

/// Which files are saved for a capture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Files {
    /// `NAME.npy`.
    pub array: bool,
    /// `NAME.index.jsonl`.
    pub index: bool,
}

impl CaptureInfo {
    pub(crate) fn frame_bytes(&self) -> u64 {
        self.shape[1].saturating_mul(self.shape[2]).saturating_mul(self.dtype.size() as u64)
    }

    /// Describes a capture that has no frames yet.
    pub(crate) fn new(capture: &CapturePlan, dtype: Dtype, files: Files) -> Self {
        Self {
            file: files.array.then(|| format!("{}.npy", capture.name)),
            index: files.index.then(|| format!("{}.index.jsonl", capture.name)),
            shape: [0, capture.sites.len() as u64, capture.width() as u64],
            dtype,
            rows: capture.sites.iter().map(|site| site.label.clone()).collect(),
            has_generated: matches!(&capture.tokens, Tokens::Selected { picks, pool: None, .. } if picks.iter().any(|pick| matches!(pick, Pick::Generated))),
        }
    }
}

/// Streams a job's output into a folder. Once it is closed, the files hold only complete prompts.
pub struct Writer {
    captures: Vec<CaptureFiles>,
    results: AppendFile,
}

struct CaptureFiles {
    /// `info.shape[0]` counts only the frames of finished prompts.
    info: CaptureInfo,
    pending_frames: u64,
    array: Option<AppendFile>,
    index: Option<AppendFile>,
}

impl Writer {
    /// Creates the files if `lengths` is empty. Otherwise it resumes from the lengths that [`settle`](Self::settle)
    /// returned, and `captures` must have the shapes that they had then.
    pub fn open<'a>(
        folder: &Path,
        captures: impl IntoIterator<Item = &'a CaptureInfo>,
        lengths: &[u64],
    ) -> Result<Self, Error> {
        let (is_new, mut lengths) = (lengths.is_empty(), lengths.iter().copied());
        let mut open = |name: &str| AppendFile::open(folder.join(name), lengths.next().unwrap_or(0));
        let results = open("results.jsonl")?;
        let capture = |info: &CaptureInfo| {
            let mut array = info.file.as_deref().map(&mut open).transpose()?;
            if let Some(array) = array.as_mut().filter(|_| is_new) {
                array.append(&npy::header(info.dtype, info.shape))?;
                array.commit();
            }
            Ok(CaptureFiles {
                info: info.clone(),
                pending_frames: 0,
                array,
                index: info.index.as_deref().map(&mut open).transpose()?,
            })
        };
        Ok(Self { captures: captures.into_iter().map(capture).collect::<Result<_, Error>>()?, results })
    }

    /// Drops any unfinished prompt, updates the `.npy` headers, syncs the files, and returns their lengths.
    pub fn settle(&mut self) -> Result<Vec<u64>, Error> {
        let mut lengths = vec![self.results.settle(&[])];
        for CaptureFiles { info, array, index, .. } in &mut self.captures {
            lengths.extend(array.as_mut().map(|array| array.settle(&npy::header(info.dtype, info.shape))));
            lengths.extend(index.as_mut().map(|index| index.settle(&[])));
        }
        lengths.into_iter().collect()
    }
}

impl Sink for Writer {
    fn frame(&mut self, _: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        let capture = &mut self.captures[frame.capture];
        capture.pending_frames += 1;
        if let Some(array) = &mut capture.array {
            array.append(&npy::stored_bytes(capture.info.dtype, &frame.values)).map_err(Fault::part)?;
        }
        capture.index.iter_mut().try_for_each(|index| index.append_line(&frame.origin)).map_err(Fault::part)
    }

    fn finish_prompt(&mut self, _: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        self.results.append_line(outcome).map_err(Fault::part)?;
        self.results.commit();
        for capture in &mut self.captures {
            capture.info.shape[0] += std::mem::take(&mut capture.pending_frames);
            capture.array.iter_mut().chain(&mut capture.index).for_each(AppendFile::commit);
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), Fault> {
        self.settle().map(drop).map_err(Fault::part)
    }
}
