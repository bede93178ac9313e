//! Decodes image files to pixels, and audio files to samples.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageReader};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters};
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

use crate::llama::Signal;

const MAX_PIXELS: u64 = 64 << 20;
const MAX_MINUTES: usize = 30;
const SAMPLE_RATES: std::ops::RangeInclusive<u32> = 1000..=384_000;

/// Decodes a PNG, JPEG, GIF, WebP or BMP image, rotated upright and flattened onto white, or WAV, FLAC or MP3 audio, as
/// mono at `sample_rate`. Fails on a damaged or oversized file, and on audio without a `sample_rate`.
pub fn decode_media(bytes: &[u8], sample_rate: Option<u32>) -> Result<Signal, String> {
    let decoded = std::panic::catch_unwind(|| match image::guess_format(bytes) {
        Ok(_) => decode_image(bytes).map_err(|error| format!("the image cannot be read: {error}")),
        Err(_) => decode_audio(bytes, sample_rate).map_err(|error| error.to_string()),
    });
    decoded.unwrap_or_else(|_| Err("the file is damaged".into()))
}

type Failure = Box<dyn std::error::Error>;

fn decode_image(bytes: &[u8]) -> Result<Signal, Failure> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(format!("{width} by {height} is over {} megapixels; scale it down", MAX_PIXELS >> 20).into());
    }
    if is_cut_jpeg(bytes) {
        return Err("the JPEG is cut short".into());
    }
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let on_white = |[red, green, blue, alpha]: [u8; 4]| {
        [red, green, blue].map(|value| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8)
    };
    let (width, height) = (image.width(), image.height());
    Ok(Signal::Image { width, height, rgb: image.into_rgba8().pixels().flat_map(|pixel| on_white(pixel.0)).collect() })
}

/// Whether a JPEG lacks its end marker, in which case the decoder would silently fill the rest with grey. The headers
/// are skipped, since a thumbnail in them has an end marker of its own.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(&[0xFF, 0xD8]) else { return false };
    while let [0xFF, 0xC0..=0xD9 | 0xDB..=0xFE, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == [0xFF, 0xD9])
}

fn decode_audio(bytes: &[u8], wanted_rate: Option<u32>) -> Result<Signal, Failure> {
    let unknown = "it is none of PNG, JPEG, GIF, WebP, BMP, WAV, FLAC and MP3, or is damaged";
    let stream = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
    let probed =
        symphonia::default::get_probe().probe(&Default::default(), stream, Default::default(), Default::default());
    let mut format = probed.map_err(|_| unknown)?;
    let track = format.default_track(TrackType::Audio).ok_or(unknown)?;
    let (id, codec) = (track.id, track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or(unknown)?);
    let wanted_rate = wanted_rate.ok_or("it is audio, and the projector takes none")?;
    let rate =
        codec.sample_rate.filter(|rate| SAMPLE_RATES.contains(rate)).ok_or("its sample rate is not a usable one")?;

    let damaged = |error| format!("the audio cannot be read: {error}");
    let mut decoder =
        symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default()).map_err(damaged)?;
    let (mut samples, mut interleaved) = (Vec::new(), Vec::<f32>::new());
    while let Some(packet) = format.next_packet().map_err(damaged)? {
        if packet.track_id == id {
            let buffer = decoder.decode(&packet).map_err(damaged)?;
            buffer.copy_to_vec_interleaved(&mut interleaved);
            let channels = buffer.num_planes().max(1);
            samples.extend(interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
        }
        if samples.len() > MAX_MINUTES * 60 * rate.min(48_000) as usize {
            return Err(format!("the audio is longer than {MAX_MINUTES} minutes at 48 kHz; cut it up").into());
        }
    }
    if rate != wanted_rate && !samples.is_empty() {
        let (ratio, sinc) = (f64::from(wanted_rate) / f64::from(rate), SincInterpolationParameters::default());
        let mut resampler = Async::<f32>::new_sinc(ratio, 1.0, &sinc, 1024, 1, FixedAsync::Input)?;
        samples = resampler
            .process_all(&InterleavedSlice::new(&samples, 1, samples.len())?, samples.len(), None)?
            .take_data();
    }
    Ok(Signal::Audio { samples })
}
