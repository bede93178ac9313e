//! A prompt file's bytes, as often as they are needed, and as UTF-8 whatever they were saved in.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

pub const STANDARD_INPUT: &str = "-";
const BUFFER: usize = 1 << 16;

/// An open prompt file.
pub struct Source {
    pub file: Arc<File>,
    /// In lower case, and without that of any compression.
    pub extension: String,
    compression: Option<Compression>,
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Zstandard,
}

impl Source {
    pub fn is_compressed(&self) -> bool {
        self.compression.is_some()
    }
}

pub fn open(path: &Path) -> io::Result<Source> {
    let extension = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let compression = match extension(path).as_str() {
        "gz" => Some(Compression::Gzip),
        "zst" | "zstd" => Some(Compression::Zstandard),
        _ => None,
    };
    let extension = if compression.is_some() { extension(&path.with_extension("")) } else { extension(path) };
    Ok(Source { file: open_file(path)?, extension, compression })
}

/// A pipe can be read only once, so it is copied to a temporary file, once.
fn open_file(path: &Path) -> io::Result<Arc<File>> {
    static COPIES: LazyLock<Mutex<HashMap<PathBuf, Arc<File>>>> = LazyLock::new(Mutex::default);
    let is_input = path == Path::new(STANDARD_INPUT);
    match (!is_input).then(|| path.metadata()).transpose()? {
        Some(about) if about.is_file() => return Ok(Arc::new(File::open(path)?)),
        Some(about) if !std::os::unix::fs::FileTypeExt::is_fifo(&about.file_type()) => {
            return Err(io::Error::other("it is not a regular file"));
        }
        None if io::IsTerminal::is_terminal(&io::stdin()) => {
            return Err(io::Error::other("it is a terminal; pipe the rows in"));
        }
        _ => {}
    }
    let mut copies = COPIES.lock().unwrap_or_else(PoisonError::into_inner);
    if !copies.contains_key(path) {
        let mut copy = tempfile::tempfile()?;
        if is_input { io::copy(&mut io::stdin(), &mut copy) } else { io::copy(&mut File::open(path)?, &mut copy) }?;
        copies.insert(path.to_owned(), Arc::new(copy));
    }
    Ok(copies[path].clone())
}

/// Reads and unpacks a file from its start, whoever else is reading it.
pub fn raw(source: &Source) -> io::Result<BufReader<Box<dyn Read>>> {
    struct At(Arc<File>, u64);
    impl Read for At {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
        }
    }
    struct Unpacked<R>(R);
    impl<R: Read> Read for Unpacked<R> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer).map_err(|error| io::Error::other(format!("it cannot be unpacked: {error}")))
        }
    }
    let stored = At(source.file.clone(), 0);
    let reader: Box<dyn Read> = match source.compression {
        None => Box::new(stored),
        Some(Compression::Gzip) => Box::new(Unpacked(flate2::read::MultiGzDecoder::new(stored))),
        Some(Compression::Zstandard) => {
            let mut decoder = zstd::Decoder::new(stored)?;
            // For files made with `zstd --long=31`.
            decoder.window_log_max(31)?;
            Box::new(Unpacked(decoder))
        }
    };
    Ok(BufReader::with_capacity(BUFFER, reader))
}

/// Its text, without any byte order mark, which overrides `encoding`. Bytes that the encoding does not have are an error.
pub fn text(file: &Source, encoding: &'static Encoding) -> Result<impl BufRead + use<>, String> {
    let decoder = encoding.new_decoder();
    let bytes = raw(file).map_err(|error| error.to_string())?;
    Ok(Decoded { bytes, decoder, text: vec![0; BUFFER], unread: 0..0, line: 1, is_over: false })
}

/// UTF-16 by its mark or its zeros, and else UTF-8 if all of it is. Else Windows-1252, provided that the
/// text looks Western and no part of it is UTF-8.
pub fn encoding(file: &Source) -> io::Result<&'static Encoding> {
    let mut bytes = raw(file)?;
    let start = bytes.fill_buf()?;
    let zeros = |parity: usize| start.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
    match (Encoding::for_bom(start), zeros(0), zeros(1)) {
        _ if start.starts_with(&[0xFF, 0xFE, 0, 0]) => return Err(io::Error::other("it is UTF-32; save it as UTF-8")),
        (Some((encoding, _)), ..) => return Ok(encoding),
        (_, even, odd) if odd > 8 * even && odd > start.len() / 8 => return Ok(UTF_16LE),
        (_, even, odd) if even > 8 * odd && even > start.len() / 8 => return Ok(UTF_16BE),
        (_, 0, 0) => {}
        _ => return Err(io::Error::other("it is not text")),
    }
    let Err(error) = io::copy(&mut text(file, UTF_8).map_err(io::Error::other)?, &mut io::sink()) else {
        return Ok(UTF_8);
    };

    let (mut run, mut is_western) = (Vec::new(), true);
    for byte in bytes.bytes().chain([Ok(0)]) {
        match byte? {
            byte @ 0x80.. if run.len() < 8 => run.push(byte),
            _ if run.is_empty() => {}
            _ => {
                is_western &= run.len() < 5 && (str::from_utf8(&run).is_err() || ends_a_word(&run));
                run.clear();
            }
        }
    }
    let advice = "save it as UTF-8, or name its encoding as `prompts.encoding`";
    if is_western {
        Ok(WINDOWS_1252)
    } else {
        Err(io::Error::other(format!("{error}, nor is all of it Windows-1252; {advice}")))
    }
}

/// Whether bytes that are valid UTF-8 are likelier an accented letter and punctuation, as in `ß“`. Western text
/// in UTF-8 has other first bytes.
fn ends_a_word(run: &[u8]) -> bool {
    matches!(run, [0xC9 | 0xDF..=0xE1 | 0xE4..=0xEF, rest @ ..] if rest.iter().all(|byte| matches!(byte, 0x85 | 0x91..=0x97 | 0xA0 | 0xAB | 0xBB)))
}

struct Decoded<R> {
    bytes: R,
    decoder: Decoder,
    text: Vec<u8>,
    unread: std::ops::Range<usize>,
    line: usize,
    is_over: bool,
}

impl<R: BufRead> BufRead for Decoded<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.is_over {
            let bytes = self.bytes.fill_buf()?;
            self.is_over = bytes.is_empty();
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(bytes, &mut self.text, self.is_over);
            self.bytes.consume(read);
            self.line += self.text[..written].iter().filter(|&&byte| byte == b'\n').count();
            if let DecoderResult::Malformed(..) = result {
                self.is_over = true;
                return Err(io::Error::other(format!(
                    "line {}: the text is not {}",
                    self.line,
                    self.decoder.encoding().name()
                )));
            }
            self.unread = 0..written;
        }
        Ok(&self.text[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl<R: BufRead> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&count| self.consume(count))
    }
}
