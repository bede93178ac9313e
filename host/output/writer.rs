//! The sink that writes a run folder's arrays, indexes and results.

use std::path::Path;
use std::sync::Arc;

use super::append::AppendFile;
use super::{CaptureInfo, Error, npy};
use crate::engine::{CapturePlan, Dtype, Fault, Frame, Kept, Keys, Outcome, Pick, Sink, Tokens};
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
    /// The bytes that store a frame, with its ids.
    pub(crate) fn frame_bytes(&self) -> u64 {
        self.shape[1].saturating_mul(self.shape[2]).saturating_mul(self.dtype.size() as u64 + self.top.map_or(0, |_| 4))
    }

    /// Describes a capture that has no frames yet.
    pub(crate) fn new(capture: &CapturePlan, dtype: Dtype, files: Files) -> Self {
        let site = &capture.sites[0];
        let units = match site.readout().map(|readout| &readout.kept) {
            Some(Kept::Indices(features)) => Some(&features[..]),
            Some(_) => None,
            None => site.units(),
        };
        let names = |keys: &Keys| {
            if let Keys::Named(keys) = keys { Some(keys.iter().map(|it| it.0.clone()).collect()) } else { None }
        };
        Self {
            heads: site.heads().filter(|_| capture.sites.iter().all(|it| it.heads() == site.heads())).map(Vec::from),
            units: units.map(Vec::from),
            keys: site.keys().and_then(names),
            readout: site.readout().map(|readout| readout.name().to_owned()),
            top: site.top(),
            patch: None,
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
    ids: Option<AppendFile>,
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
            let mut open_array = |name: &str, descr: &str| {
                let mut array = open(name)?;
                if is_new {
                    array.append(&npy::header(descr, info.shape))?;
                    array.commit();
                }
                Ok::<_, Error>(array)
            };
            let array = info.file.as_ref().map(|name| open_array(name, npy::descr(info.dtype))).transpose()?;
            let ids = info.ids_file().map(|name| open_array(&name, npy::IDS)).transpose()?;
            Ok(CaptureFiles {
                info: info.clone(),
                pending_frames: 0,
                array,
                ids,
                index: info.index.as_deref().map(&mut open).transpose()?,
            })
        };
        Ok(Self { captures: captures.into_iter().map(capture).collect::<Result<_, Error>>()?, results })
    }

    /// Drops any unfinished prompt, updates the `.npy` headers, syncs the files, and returns their lengths.
    pub fn settle(&mut self) -> Result<Vec<u64>, Error> {
        let mut lengths = vec![self.results.settle(&[])];
        for CaptureFiles { info, array, ids, index, .. } in &mut self.captures {
            lengths.extend(array.as_mut().map(|array| array.settle(&npy::header(npy::descr(info.dtype), info.shape))));
            lengths.extend(ids.as_mut().map(|ids| ids.settle(&npy::header(npy::IDS, info.shape))));
            lengths.extend(index.as_mut().map(|index| index.settle(&[])));
        }
        lengths.into_iter().collect()
    }
}

impl Sink for Writer {
    fn frame(&mut self, _: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        let capture = &mut self.captures[frame.capture];
        capture.pending_frames += 1;
        let (values, ids) = capture.info.split(&frame.values);
        if let Some(array) = &mut capture.array {
            array.append(&npy::stored_bytes(capture.info.dtype, values)).map_err(Fault::part)?;
        }
        capture.ids.iter_mut().try_for_each(|file| file.append(&npy::id_bytes(ids))).map_err(Fault::part)?;
        capture.index.iter_mut().try_for_each(|index| index.append_line(&frame.origin)).map_err(Fault::part)
    }

    fn finish_prompt(&mut self, _: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        self.results.append_line(outcome).map_err(Fault::part)?;
        self.results.commit();
        for capture in &mut self.captures {
            capture.info.shape[0] += std::mem::take(&mut capture.pending_frames);
            capture.array.iter_mut().chain(&mut capture.ids).chain(&mut capture.index).for_each(AppendFile::commit);
        }
        Ok(())
    }

    fn close(&mut self) -> Result<(), Fault> {
        self.settle().map(drop).map_err(Fault::part)
    }
}
