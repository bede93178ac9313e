//! Reads a run folder back, a prompt at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::file::open_regular;
use super::{CaptureInfo, Error, Manifest};
use crate::engine::{Frame, FramePhase, Origin, Outcome};
use crate::llama::MEDIA_TOKEN;

/// A run folder, whole or partial, as an iterator over its prompts: each one's result, and its
/// frames in the order that sinks get them.
pub struct Reader {
    manifest: Manifest,
    results: Lines,
    prompts_read: u64,
    /// By capture; `None` for one that cannot be read back.
    captures: Vec<Option<Stored>>,
}

struct Stored {
    info: CaptureInfo,
    path: PathBuf,
    array: BufReader<File>,
    index: Option<Lines>,
    frames_read: u64,
}

struct Lines {
    path: PathBuf,
    /// Each with its number.
    lines: std::iter::Zip<std::io::Lines<BufReader<File>>, std::ops::RangeFrom<u64>>,
}

impl Reader {
    /// Opens a run folder. Captures that were saved without their array or index give no frames.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        Self::of(folder, confined(folder, Manifest::read(folder)?)?)
    }

    /// Opens a run folder for the frames of one capture alone. If that has no index, a frame's token is known
    /// only where a prompt has a frame for each of its tokens.
    pub fn of_capture(folder: &Path, name: &str) -> Result<Self, Error> {
        let reader = Self::of_captures(folder, Manifest::read(folder)?, |other| other == name)?;
        reader.manifest.saved(Some(name))?;
        Ok(reader)
    }

    pub(super) fn of_captures(folder: &Path, manifest: Manifest, wants: impl Fn(&str) -> bool) -> Result<Self, Error> {
        Self::with(folder, confined(folder, manifest)?, |name, _| wants(name))
    }

    /// Opens a run folder for its results alone.
    pub fn of_results(folder: &Path) -> Result<Self, Error> {
        Self::with(folder, Manifest::read(folder)?, |_, _| false)
    }

    /// Opens the files that a manifest describes.
    pub(crate) fn of(folder: &Path, manifest: Manifest) -> Result<Self, Error> {
        Self::with(folder, manifest, |_, info| info.index.is_some())
    }

    fn with(folder: &Path, manifest: Manifest, wants: impl Fn(&str, &CaptureInfo) -> bool) -> Result<Self, Error> {
        let open = |(name, info): (&String, _)| if wants(name, info) { Stored::open(folder, info) } else { Ok(None) };
        let captures = manifest.captures.iter().map(open).collect::<Result<_, _>>()?;
        Ok(Self { manifest, results: Lines::open(folder.join("results.jsonl"))?, prompts_read: 0, captures })
    }

    /// Its manifest.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn read(&mut self) -> Result<Option<(Outcome, Vec<Frame>)>, Error> {
        let outcome = self.results.next::<Outcome>()?;
        let disagrees =
            || Error::reading(&self.results.path)("it disagrees with the manifest or an index; was it edited?");
        let Some(outcome) = outcome else {
            return if self.prompts_read == self.manifest.counts.prompts { Ok(None) } else { Err(disagrees()) };
        };
        self.prompts_read += 1;
        let mut frames = Vec::new();
        for (capture, (name, stored)) in self.manifest.captures.keys().zip(&mut self.captures).enumerate() {
            let Some(stored) = stored else { continue };
            let span = outcome.frames.get(name).filter(|&&(start, _)| start == stored.frames_read);
            let count = span.ok_or_else(disagrees)?.1;
            for number in 0..count {
                frames.push(stored.frame(capture, || unindexed(&outcome, number as usize, count))?);
            }
        }
        if frames.iter().any(|frame| frame.origin.prompt != outcome.prompt) {
            return Err(disagrees());
        }
        Ok(Some((outcome, frames)))
    }
}

impl Iterator for Reader {
    type Item = Result<(Outcome, Vec<Frame>), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

impl Stored {
    fn open(folder: &Path, info: &CaptureInfo) -> Result<Option<Self>, Error> {
        let Some(file) = &info.file else { return Ok(None) };
        let path = folder.join(file);
        let mut array = open_regular(&path)?;
        let header = super::npy::read_header(&mut array).map_err(Error::reading(&path))?;
        let is_expected = header.shape.iter().map(|&extent| extent as u64).eq(info.shape)
            && info.shape[1] == info.rows.len() as u64
            && info.frame_bytes() > 0
            && !header.layout.is_fortran()
            && header.type_descriptor.as_string().is_some_and(|descr| descr == super::npy::descr(info.dtype));
        if !is_expected {
            return Err(Error::reading(&path)("its shape or type is not the manifest's"));
        }
        let index = info.index.as_ref().map(|index| Lines::open(folder.join(index))).transpose()?;
        Ok(Some(Self { info: info.clone(), path, array, index, frames_read: 0 }))
    }

    fn frame(&mut self, capture: usize, unindexed: impl FnOnce() -> Origin) -> Result<Frame, Error> {
        let length = self.info.frame_bytes();
        let mut bytes = Vec::new();
        let read = self.array.by_ref().take(length).read_to_end(&mut bytes).map_err(Error::reading(&self.path))?;
        let origin =
            self.index.as_mut().map_or_else(|| Ok(Some(unindexed())), Lines::next)?.filter(|_| read as u64 == length);
        let origin = origin
            .ok_or_else(|| Error::reading(&self.path)("it or its index has fewer frames than results.jsonl says"))?;
        self.frames_read += 1;
        Ok(Frame { capture, origin, values: self.info.dtype.decode(&bytes).into() })
    }
}

impl Lines {
    fn open(path: PathBuf) -> Result<Self, Error> {
        Ok(Self { lines: open_regular(&path)?.lines().zip(1..), path })
    }

    fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let found = self.lines.find(|(line, _)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
        let Some((line, number)) = found else { return Ok(None) };
        serde_json::from_str(&line.map_err(Error::reading(&self.path))?).map_err(|error| {
            Error::reading(&self.path)(error.to_string().replace(" at line 1 ", &format!(" at line {number} ")))
        })
    }
}

/// A folder's manifest, unless it names a file elsewhere.
fn confined(folder: &Path, manifest: Manifest) -> Result<Manifest, Error> {
    let mut files = manifest.captures.values().flat_map(|info| info.file.iter().chain(&info.index));
    if let Some(name) = files.find(|name| Path::new(name).file_name().is_none_or(|plain| plain != name.as_str())) {
        return Err(Error::reading(folder)(format!("its manifest names {name:?}, which is outside it")));
    }
    Ok(manifest)
}

/// What can be told of one of a prompt's `count` frames without an index.
fn unindexed(outcome: &Outcome, number: usize, count: u64) -> Origin {
    let is_whole = outcome.answer.is_none() && count == outcome.prompt_token_ids.len() as u64;
    let known = is_whole.then_some(number);
    let token_id = known.map(|position| outcome.prompt_token_ids[position]);
    Origin {
        prompt: outcome.prompt,
        position: known,
        token_id: token_id.filter(|&token| token != MEDIA_TOKEN),
        text: known.and_then(|position| outcome.prompt_tokens.get(position).cloned()),
        phase: if token_id == Some(MEDIA_TOKEN) { FramePhase::Media } else { FramePhase::Prompt },
        positions: Vec::new(),
        count: None,
    }
}
