//! Reads a run folder's results and arrays.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use ndarray::Array3;
use serde::de::DeserializeOwned;

use super::file::open_regular;
use super::{CaptureInfo, Error, Manifest, npy};
use crate::engine::{Dtype, Frame, FramePhase, Origin, Outcome};
use crate::llama::MEDIA_TOKEN;

/// Reads a run folder, of a run that finished or failed.
///
/// [`array`](Self::array) loads a whole capture. Iterating needs memory for one prompt only: it gives each prompt's
/// result and its frames, capture by capture. It ends after the first error, such as a file that is cut short.
///
/// ```no_run
/// let run = tapline::output::Reader::open("runs/cities")?;
/// let (frames, layers, width) = run.array("hidden")?.dim();
/// println!("{frames} frames of {layers} x {width} from {}", run.manifest().model.source);
/// for prompt in run {
///     let (result, frames) = prompt?;
///     println!("prompt {} has {} frames", result.prompt, frames.len());
/// }
/// # Ok::<(), tapline::output::Error>(())
/// ```
#[derive(Debug)]
pub struct Reader {
    folder: PathBuf,
    manifest: Manifest,
    results: JsonLines,
    prompts_read: u64,
    has_failed: bool,
    /// In the manifest's order. `None` for a capture whose frames are not read.
    captures: Vec<Option<CaptureFiles>>,
}

#[derive(Debug)]
struct CaptureFiles {
    array: StoredArray,
    ids: Option<StoredArray>,
    index: Option<JsonLines>,
    frames_read: u64,
}

/// An `.npy` file that is read a frame at a time.
#[derive(Debug)]
struct StoredArray {
    path: PathBuf,
    file: BufReader<File>,
    /// None for ids.
    dtype: Option<Dtype>,
    frame_bytes: u64,
}

#[derive(Debug)]
struct JsonLines {
    path: PathBuf,
    /// Each line with its 1-based number.
    lines: std::iter::Zip<std::io::Lines<BufReader<File>>, std::ops::RangeFrom<u64>>,
}

impl Reader {
    /// Opens a run folder. Iterating gives no frames of a capture that was saved without its array or its index.
    ///
    /// Fails if a file is missing or does not match the manifest, or if the folder holds a sweep or unmerged shards.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let (folder, manifest) = (folder.as_ref(), Manifest::read(folder.as_ref())?);
        check_file_names(folder, &manifest)?;
        Self::of(folder, manifest)
    }

    /// Like [`open`](Self::open), but iterating gives only the frames of one capture, whose array must have been saved.
    /// Without its index, a frame's token is known only if the prompt has a frame for each of its tokens.
    pub fn of_capture(folder: impl AsRef<Path>, name: &str) -> Result<Self, Error> {
        let reader = Self::of_captures(folder.as_ref(), Manifest::read(folder.as_ref())?, |other| other == name)?;
        reader.manifest.saved(Some(name))?;
        Ok(reader)
    }

    /// Like [`open`](Self::open), but iterating gives only results, and reads no array.
    pub fn of_results(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::with(folder.as_ref(), Manifest::read(folder.as_ref())?, |_, _| false)
    }

    pub(super) fn of_captures(folder: &Path, manifest: Manifest, wants: impl Fn(&str) -> bool) -> Result<Self, Error> {
        check_file_names(folder, &manifest)?;
        Self::with(folder, manifest, |name, _| wants(name))
    }

    /// Opens the files that `manifest` names, wherever they are, so it must be trusted.
    pub(crate) fn of(folder: &Path, manifest: Manifest) -> Result<Self, Error> {
        Self::with(folder, manifest, |_, info| info.index.is_some())
    }

    fn with(folder: &Path, manifest: Manifest, wants: impl Fn(&str, &CaptureInfo) -> bool) -> Result<Self, Error> {
        let open =
            |(name, info): (&String, _)| if wants(name, info) { CaptureFiles::open(folder, info) } else { Ok(None) };
        let captures = manifest.captures.iter().map(open).collect::<Result<_, _>>()?;
        let results = JsonLines::open(folder.join("results.jsonl"))?;
        Ok(Self { folder: folder.to_owned(), manifest, results, prompts_read: 0, has_failed: false, captures })
    }

    /// Describes the run and each of its captures.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Loads all of a capture as `(frames, rows, width)`, in `f32` whatever its stored type. It works for any saved
    /// capture, however the reader was opened and however far it has been iterated.
    ///
    /// Fails if the run saved no array of this name, or if the file is cut short or does not match the manifest.
    pub fn array(&self, name: &str) -> Result<Array3<f32>, Error> {
        self.whole(name, |info| (info.file.clone(), Some(info.dtype)))
    }

    /// Like [`array`](Self::array), for the id of each of its values. Fails unless the capture's read-out has `top`.
    pub fn ids(&self, name: &str) -> Result<Array3<i32>, Error> {
        Ok(self.whole(name, |info| (info.ids_file(), None))?.mapv(|id| id as i32))
    }

    fn whole(
        &self,
        name: &str,
        file: fn(&CaptureInfo) -> (Option<String>, Option<Dtype>),
    ) -> Result<Array3<f32>, Error> {
        let info = self.manifest.one_saved(Some(name))?.1;
        check_file_names(&self.folder, &self.manifest)?;
        let (file, dtype) = file(info);
        let file = file.ok_or_else(|| Error::Unfit(format!("`{name}` has no ids, since its read-out has no `top`")))?;
        let (mut stored, mut values) = (StoredArray::open(self.folder.join(file), info, dtype)?, Vec::new());
        for _ in 0..info.shape[0] {
            values.extend(stored.next()?.ok_or_else(|| Error::reading(&stored.path)("it is cut short"))?);
        }
        Array3::from_shape_vec(info.shape.map(|extent| extent as usize), values).map_err(Error::reading(&self.folder))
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
                frames.push(stored.frame(capture, || infer_origin(&outcome, number as usize, count))?);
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
        let next = if self.has_failed { None } else { self.read().transpose() }?;
        self.has_failed = next.is_err();
        Some(next)
    }
}

impl CaptureFiles {
    fn open(folder: &Path, info: &CaptureInfo) -> Result<Option<Self>, Error> {
        let Some(file) = &info.file else { return Ok(None) };
        let array = StoredArray::open(folder.join(file), info, Some(info.dtype))?;
        let ids = info.ids_file().map(|ids| StoredArray::open(folder.join(ids), info, None)).transpose()?;
        let index = info.index.as_ref().map(|index| JsonLines::open(folder.join(index))).transpose()?;
        Ok(Some(Self { array, ids, index, frames_read: 0 }))
    }

    fn frame(&mut self, capture: usize, infer_origin: impl FnOnce() -> Origin) -> Result<Frame, Error> {
        let short = |array: &StoredArray| {
            Error::reading(&array.path)("it or its index has fewer frames than results.jsonl says")
        };
        let origin = self.index.as_mut().map_or_else(|| Ok(Some(infer_origin())), JsonLines::next)?;
        let (mut values, origin) = self.array.next()?.zip(origin).ok_or_else(|| short(&self.array))?;
        if let Some(ids) = &mut self.ids {
            values.extend(ids.next()?.ok_or_else(|| short(ids))?);
        }
        self.frames_read += 1;
        Ok(Frame { capture, origin, values: values.into() })
    }
}

impl StoredArray {
    fn open(path: PathBuf, info: &CaptureInfo, dtype: Option<Dtype>) -> Result<Self, Error> {
        let mut file = open_regular(&path)?;
        let header = npy::read_header(&mut file).map_err(Error::reading(&path))?;
        let frame_bytes =
            info.shape[1].saturating_mul(info.shape[2]).saturating_mul(dtype.map_or(4, Dtype::size) as u64);
        let is_expected = header.shape.iter().map(|&extent| extent as u64).eq(info.shape)
            && info.shape[1] == info.rows.len() as u64
            && frame_bytes > 0
            && !header.layout.is_fortran()
            && header.type_descriptor.as_string().is_some_and(|descr| descr == dtype.map_or(npy::IDS, npy::descr));
        match is_expected {
            true => Ok(Self { path, file, dtype, frame_bytes }),
            false => Err(Error::reading(&path)("its shape or type is not the manifest's")),
        }
    }

    /// Reads the next frame's values. Returns None if the array ends before the frame does.
    fn next(&mut self) -> Result<Option<Vec<f32>>, Error> {
        let mut bytes = Vec::new();
        self.file.by_ref().take(self.frame_bytes).read_to_end(&mut bytes).map_err(Error::reading(&self.path))?;
        let decode =
            |bytes: Vec<u8>| self.dtype.map_or_else(|| npy::decode(npy::IDS, &bytes), |it| Some(it.decode(&bytes)));
        Ok(Some(bytes).filter(|bytes| bytes.len() as u64 == self.frame_bytes).and_then(decode))
    }
}

impl JsonLines {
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

/// Fails if the manifest names a file outside its folder.
fn check_file_names(folder: &Path, manifest: &Manifest) -> Result<(), Error> {
    let mut files = manifest.captures.values().flat_map(|info| info.file.iter().chain(&info.index));
    match files.find(|name| Path::new(name).file_name().is_none_or(|plain| plain != name.as_str())) {
        Some(name) => Err(Error::reading(folder)(format!("its manifest names {name:?}, which is outside it"))),
        None => Ok(()),
    }
}

/// Infers the origin of frame `number` of a prompt's `count`, for a capture that has no index.
fn infer_origin(outcome: &Outcome, number: usize, count: u64) -> Origin {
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
