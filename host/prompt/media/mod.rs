//! A prompt's images and sounds: finding, reading and encoding them.

#[cfg_attr(not(feature = "media"), path = "absent.rs")]
mod decode;
mod place;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
pub use decode::decode_media;
pub(super) use place::{in_messages, in_text};
use sha2::{Digest, Sha256};

use super::{Columns, Error, Template};
use crate::llama::{Encoded, Part, Projector, Signal, Split};

/// Marks the place of the next image or sound in a prompt's text.
pub const MEDIA_MARKER: &str = "<__media__>";
const MAX_ITEMS: usize = 64;
const MAX_FILE: u64 = 256 << 20;
/// How many encoded items are cached. Data sets often ask several consecutive questions about one image.
const REMEMBERED: usize = 8;

/// Where prompts get their images and sounds from, and how those are encoded.
#[derive(Debug, Clone, Default)]
pub struct Media {
    /// Encodes the media. Without a projector, any media is an error.
    pub projector: Option<Projector>,
    /// The media that every prompt gets, besides any in its messages.
    pub items: Vec<MediaItem>,
    /// The folder that paths are relative to. Without it, records may only give data URLs.
    pub folder: Option<PathBuf>,
    /// The engine's `ubatch`, if that is fixed. An image that needs more rows in one pass is then refused early.
    pub ubatch: Option<usize>,
    /// A prompt whose media has more rows than this is refused before any further item is opened.
    pub max_rows: Option<usize>,
}

/// An image or sound that each prompt gets.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum MediaItem {
    /// Renders a path or a data URL for each record. If it comes out empty, the record gets no such item.
    Template(Template),
    /// The same file's bytes for every record.
    Bytes(Arc<[u8]>),
}

/// Encoded media, and its place in a prompt.
#[derive(Debug, Clone, PartialEq)]
pub struct Placed {
    /// The position of the first row among the prompt's tokens.
    pub start: usize,
    /// The embeddings that the model takes in place of tokens.
    pub encoded: Arc<Encoded>,
    /// A hash of the rows and their coordinates, which is never 0.
    pub(crate) hash: u64,
}

impl Placed {
    pub(super) fn new(start: usize, encoded: Arc<Encoded>) -> Self {
        let digest = Sha256::new_with_prefix(bytemuck::cast_slice(encoded.values()))
            .chain_update(bytemuck::cast_slice(encoded.coords()))
            .finalize();
        Self { start, hash: bytemuck::pod_read_unaligned::<u64>(&digest[..8]) | 1, encoded }
    }

    /// The positions that the rows take among the prompt's tokens.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.encoded.count()
    }
}

pub(super) enum MediaSource {
    /// A data URL or a path.
    Url(String),
    Bytes(Arc<[u8]>),
}

/// An image or sound that has been decoded and split, so its number of rows is known.
#[derive(Clone)]
pub(super) struct Decoded {
    pub is_audio: bool,
    pub parts: Vec<Part>,
    hash: [u8; 32],
    encoded: Vec<Arc<Encoded>>,
}

/// Loads and encodes the media of one job.
pub(super) struct MediaLoader {
    media: Media,
    recent: VecDeque<Decoded>,
    /// The current prompt's items. The split is `None` for one that came encoded from the cache.
    pub opened: Vec<(Decoded, Option<Split>)>,
}

impl MediaLoader {
    pub fn new(media: Media) -> Self {
        Self { media, recent: VecDeque::new(), opened: Vec::new() }
    }

    /// Starts a new prompt, and returns the sources of the recipe's items for its record.
    pub fn begin(&mut self, columns: &Columns) -> Result<Vec<MediaSource>, Error> {
        self.opened.clear();
        let source = |item: &MediaItem| match item {
            MediaItem::Bytes(bytes) => Ok(Some(MediaSource::Bytes(bytes.clone()))),
            MediaItem::Template(template) => {
                Ok(Some(template.render(columns)?.trim().to_owned()).filter(|it| !it.is_empty()).map(MediaSource::Url))
            }
        };
        self.media.items.iter().map(source).filter_map(Result::transpose).collect()
    }

    /// Adds the prompt's next item. Returns whether it is audio.
    pub fn open(&mut self, source: MediaSource) -> Result<bool, Error> {
        let name = match &source {
            MediaSource::Url(path) if !path.starts_with("data:") => {
                format!(" ({})", &path[..path.floor_char_boundary(200)])
            }
            _ => String::new(),
        };
        let number = self.opened.len();
        let opened =
            self.read(source).map_err(|problem| Error::Media(format!("media item {number}{name}: {problem}")))?;
        self.opened.push(opened);
        Ok(self.opened[number].0.is_audio)
    }

    /// Encodes the current prompt's items, and returns their blocks of rows in order.
    pub fn encode(&mut self) -> Result<Vec<Arc<Encoded>>, Error> {
        let mut all = Vec::new();
        for (mut item, split) in std::mem::take(&mut self.opened) {
            if let Some(split) = split {
                item.encoded = split.encode()?;
                self.recent.truncate(REMEMBERED - 1);
                self.recent.push_front(item.clone());
            }
            all.extend(item.encoded);
        }
        Ok(all)
    }

    fn read(&self, source: MediaSource) -> Result<(Decoded, Option<Split>), String> {
        let projector = self.media.projector.as_ref().ok_or("there is no projector; set `model.projector`")?;
        if self.opened.len() >= MAX_ITEMS {
            return Err(format!("a prompt may have at most {MAX_ITEMS}"));
        }
        let so_far: usize = self.opened.iter().flat_map(|(item, _)| &item.parts).map(Part::rows).sum();
        if let Some(limit) = self.media.max_rows.filter(|&limit| so_far > limit) {
            return Err(format!("those before it already make {so_far} tokens, and `media_tokens` is {limit}"));
        }
        let bytes = match source {
            MediaSource::Bytes(bytes) => bytes,
            MediaSource::Url(written) => self.fetch(&written)?.into(),
        };
        let hash = Sha256::digest(&bytes).into();
        if let Some(item) = self.recent.iter().find(|item| item.hash == hash) {
            return Ok((item.clone(), None));
        }
        let signal = decode_media(&bytes, projector.sample_rate())?;
        let split = projector.split(&signal).map_err(|error| error.to_string())?;
        let item = Decoded {
            is_audio: matches!(signal, Signal::Audio { .. }),
            parts: split.parts(),
            hash,
            encoded: Vec::new(),
        };
        for part in &item.parts {
            if let (&Part::Rows { count, is_causal: false }, Some(ubatch)) = (part, self.media.ubatch)
                && count > ubatch
            {
                let advice = "raise `session.ubatch`, or lower `model.image_tokens.max`";
                return Err(format!(
                    "its {count} tokens must go through the model together, but `ubatch` is {ubatch}; {advice}"
                ));
            }
        }
        Ok((item, Some(split)))
    }

    fn fetch(&self, written: &str) -> Result<Vec<u8>, String> {
        if let Some(url) = written.strip_prefix("data:") {
            let (_, data) = url.split_once(";base64,").ok_or("a data URL must be in base64")?;
            let data = data.replace(|c: char| c == '=' || c.is_ascii_whitespace(), "");
            return BASE64_STANDARD_NO_PAD
                .decode(data)
                .map_err(|error| format!("the data URL is not valid base64: {error}"));
        }
        let path = match &self.media.folder {
            None => return Err("only data URLs are taken here, as in data:image/png;base64,...".into()),
            Some(_) if written.contains("://") => {
                return Err("tapline fetches no URLs; download it, and give its path".into());
            }
            Some(folder) => folder.join(written),
        };
        let cannot = |cause: std::io::Error| format!("cannot read {}: {cause}", path.display());
        match path.metadata().map_err(cannot)? {
            about if about.is_file() && about.len() <= MAX_FILE => std::fs::read(&path).map_err(cannot),
            _ => Err(format!("it must be a regular file of at most {} MiB", MAX_FILE >> 20)),
        }
    }
}
