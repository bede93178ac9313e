//! The encoding of a prompt file when `prompts.encoding` names none.
//!
//! These rules are part of the compatibility promise. A statistical detector would read some accepted files as other
//! text, so none is used, and any further encoding must be named by the user.

use std::io::{self, BufRead, Read};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::bytes::OpenFile;

/// Returns the encoding of the byte order mark, or UTF-16 if alternate bytes are often zero, or UTF-8 if the whole
/// file is valid, or else Windows-1252. Fails for binary data, and where Windows-1252 is likely to be wrong.
pub fn default_for(file: &OpenFile) -> io::Result<&'static Encoding> {
    let mut bytes = file.bytes()?;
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
    let Err(error) = io::copy(&mut file.text(UTF_8)?, &mut io::sink()) else {
        return Ok(UTF_8);
    };

    // Western text has only short runs of non-ASCII bytes. A run that is valid UTF-8 means that encodings are mixed.
    let (mut run, mut is_western) = (Vec::new(), true);
    for byte in bytes.bytes().chain([Ok(0)]) {
        match byte? {
            byte @ 0x80.. if run.len() < 8 => run.push(byte),
            _ if run.is_empty() => {}
            _ => {
                is_western &= run.len() < 5 && (str::from_utf8(&run).is_err() || is_letter_and_punctuation(&run));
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

/// Whether a run is an accented letter and punctuation in Windows-1252, as in `ß“`, and so valid UTF-8 only by chance.
fn is_letter_and_punctuation(run: &[u8]) -> bool {
    matches!(run, [0xC9 | 0xDF..=0xE1 | 0xE4..=0xEF, rest @ ..] if rest.iter().all(|byte| matches!(byte, 0x85 | 0x91..=0x97 | 0xA0 | 0xAB | 0xBB)))
}
