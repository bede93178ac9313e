//! A projector turns images and sound into rows for one model.

#[cfg_attr(not(feature = "media"), path = "absent.rs")]
mod mtmd;

use std::path::Path;
use std::sync::Arc;

use super::{Encoded, Error, Model, Part, ProjectorOptions, Signal};

/// A loaded projector. Clones share it and can go to other threads, which wait for each other only
/// while encoding.
#[derive(Clone)]
pub struct Projector(Arc<mtmd::RawProjector>);

/// An image or a sound, cut up as the model expects it, and not yet encoded.
pub struct Split {
    projector: Projector,
    chunks: mtmd::Chunks,
}

impl Projector {
    /// Loads a projector's GGUF, often named `mmproj`. Fails if it does not fit `model`, or cannot keep the bounds of
    /// `options`.
    pub fn load(path: impl AsRef<Path>, model: &Model, options: &ProjectorOptions) -> Result<Self, Error> {
        let failed = |cause: String| Error::Projector { path: path.as_ref().to_owned(), cause };
        std::fs::File::open(&path).map_err(|error| failed(error.to_string()))?;
        // Their rows depend on what comes before in the prompt, and we split each item alone.
        if model.architecture() == "deepseek4" || model.architecture().starts_with("hunyuan") || !model.has_tokenizer()
        {
            return Err(failed(format!("media is not supported for this `{}` model", model.architecture())));
        }
        let projector = Self(Arc::new(mtmd::RawProjector::load(path.as_ref(), model, options).map_err(failed)?));
        projector.check_bounds(options).map_err(failed)?;
        Ok(projector)
    }

    /// Whether the projector can encode images.
    pub fn supports_vision(&self) -> bool {
        self.0.supports_vision()
    }

    /// Whether the projector can encode audio.
    pub fn supports_audio(&self) -> bool {
        self.sample_rate().is_some()
    }

    /// The sample rate in Hz that audio must have. Returns None if the projector takes no audio.
    pub fn sample_rate(&self) -> Option<u32> {
        self.0.sample_rate()
    }

    /// Resizes and tiles an image, or cuts up a sound, which is quick compared with encoding. Fails if the projector
    /// does not take this kind of media, or if the signal is empty or malformed.
    pub fn split(&self, signal: &Signal) -> Result<Split, Error> {
        let refuse = |why: &str| Err(Error::Media(why.into()));
        match *signal {
            Signal::Image { .. } if !self.supports_vision() => refuse("the projector takes no images"),
            Signal::Audio { .. } if !self.supports_audio() => refuse("the projector takes no audio"),
            Signal::Image { width, height, ref rgb }
                if rgb.is_empty() || rgb.len() as u128 != 3 * u128::from(width) * u128::from(height) =>
            {
                refuse("the image's bytes do not match its size")
            }
            // Scaled down, the short side would vanish.
            Signal::Image { width, height, .. } if width.max(height) / width.min(height) >= 200 => {
                refuse("one side of the image is 200 or more times the other; crop or pad it")
            }
            Signal::Audio { ref samples } if samples.is_empty() || !samples.iter().all(|sample| sample.is_finite()) => {
                refuse("the audio is empty, or has samples that are not finite")
            }
            _ => Ok(Split { chunks: self.0.split(signal).map_err(Error::Media)?, projector: self.clone() }),
        }
    }

    /// Fails if the projector ignores the bounds on image tokens, as one with a fixed resolution does.
    fn check_bounds(&self, options: &ProjectorOptions) -> Result<(), String> {
        let (least, most) = (options.min_image_tokens.map(usize::from), options.max_image_tokens.map(usize::from));
        if least.or(most).is_none() {
            return Ok(());
        }
        let square = Signal::Image { width: 448, height: 448, rgb: vec![0; 3 * 448 * 448] };
        let parts = self.split(&square).map_err(|error| error.to_string())?.parts();
        let counts = parts.iter().map(Part::rows);
        let (largest, total) = (counts.clone().max().unwrap_or(0), counts.sum::<usize>());
        match most.is_some_and(|most| largest > most) || least.is_some_and(|least| 2 * total < least) {
            true => {
                Err(format!("it makes {largest} tokens at a time whatever the bounds; change or remove `image_tokens`"))
            }
            false => Ok(()),
        }
    }
}

impl Split {
    /// The tokens and blocks of embeddings that it gives in a prompt, in order.
    pub fn parts(&self) -> Vec<Part> {
        self.chunks.parts(&self.projector.0)
    }

    /// Runs the projector, and returns the embeddings of each [`Part::Rows`] in order.
    pub fn encode(&self) -> Result<Vec<Arc<Encoded>>, Error> {
        self.chunks.encode(&self.projector.0).map_err(|cause| Error::Media(format!("the projector failed: {cause}")))
    }
}

impl std::fmt::Debug for Projector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Projector")
    }
}
