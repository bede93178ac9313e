//! Opens a prompt file, and streams its decompressed bytes or its decoded text.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use encoding_rs::Encoding;
use encoding_rs_rw::{DecodingReader, MalformedError};

/// The path that stands for standard input.
pub const STANDARD_INPUT: &str = "-";

type Stream = BufReader<Box<dyn Read>>;

/// An open prompt file. Any number of streams can read it at once, each from the start.
pub struct OpenFile {
    pub file: Arc<File>,
    /// In lower case, and without a compression suffix: `csv` for `a.CSV.gz`.
    pub extension: String,
    pub compression: Option<Compression>,
}

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstandard,
}

impl OpenFile {
    pub fn new(path: &Path) -> io::Result<Self> {
        let extension = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let compression = match extension(path).as_str() {
            "gz" => Some(Compression::Gzip),
            "zst" | "zstd" => Some(Compression::Zstandard),
            _ => None,
        };
        let extension = if compression.is_some() { extension(&path.with_extension("")) } else { extension(path) };
        Ok(Self { file: open_file(path)?, extension, compression })
    }

    /// Streams the file's bytes after decompression.
    pub fn bytes(&self) -> io::Result<Stream> {
        let (file, mut offset) = (self.file.clone(), 0);
        let stored = stream(move |buffer| file.read_at(buffer, offset).inspect(|&count| offset += count as u64));
        let mut decoder: Box<dyn Read> = match self.compression {
            None => return Ok(stored),
            Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(stored)),
            Some(Compression::Zstandard) => {
                let mut decoder = zstd::Decoder::new(stored)?;
                // Allows files made with `zstd --long=31`.
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
        };
        Ok(stream(move |buffer| {
            decoder.read(buffer).map_err(|error| io::Error::other(format!("it cannot be unpacked: {error}")))
        }))
    }

    /// Streams the file's text as UTF-8. A byte order mark overrides `encoding` and is removed.
    /// Bytes that are invalid in the encoding give a read error that names their line.
    pub fn text(&self, mut encoding: &'static Encoding) -> io::Result<Stream> {
        let (mut reader, mut line) = (DecodingReader::new(self.bytes()?, encoding.new_decoder()), 1);
        Ok(stream(move |buffer| {
            let result = reader.read(buffer);
            encoding = reader.decoder_ref().map_or(encoding, |decoder| decoder.encoding());
            let count = result.map_err(|error| match MalformedError::wrapped_in(&error) {
                Some(_) => io::Error::other(format!("line {line}: the text is not {}", encoding.name())),
                None => error,
            })?;
            line += buffer[..count].iter().filter(|&&byte| byte == b'\n').count();
            Ok(count)
        }))
    }
}

/// Opens a regular file. A pipe can be read only once, so its first use copies it to a temporary file.
fn open_file(path: &Path) -> io::Result<Arc<File>> {
    static COPIES: LazyLock<Mutex<HashMap<PathBuf, Arc<File>>>> = LazyLock::new(Mutex::default);
    let is_stdin = path == Path::new(STANDARD_INPUT);
    match (!is_stdin).then(|| path.metadata()).transpose()? {
        Some(metadata) if metadata.is_file() => return Ok(Arc::new(File::open(path)?)),
        Some(metadata) if !metadata.file_type().is_fifo() => {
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
        if is_stdin { io::copy(&mut io::stdin(), &mut copy) } else { io::copy(&mut File::open(path)?, &mut copy) }?;
        copies.insert(path.to_owned(), Arc::new(copy));
    }
    Ok(copies[path].clone())
}

/// Makes a buffered reader from a function that behaves like [`Read::read`].
fn stream(read: impl FnMut(&mut [u8]) -> io::Result<usize> + 'static) -> Stream {
    struct ReadFn<F>(F);
    impl<F: FnMut(&mut [u8]) -> io::Result<usize>> Read for ReadFn<F> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0(buffer)
        }
    }
    BufReader::with_capacity(1 << 16, Box::new(ReadFn(read)))
}
