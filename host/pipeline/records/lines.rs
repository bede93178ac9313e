//! Plain text, with one record on each line. Blank lines are skipped.

use std::io::{BufRead, Read};

use super::{MAX_RECORD, RawRecords, too_long};
use crate::prompt::Record;

pub fn records(reader: impl BufRead + 'static) -> RawRecords {
    Box::new(lines(reader).map(|line| line.map(|(number, text)| (number, Record::from_text(0, text).columns))))
}

/// Returns the lines that are not blank, with their numbers. A line ends at LF, CRLF or a lone CR.
fn lines(mut reader: impl BufRead) -> impl Iterator<Item = Result<(u64, String), String>> {
    let mut pending = Vec::new().into_iter();
    let next = move || loop {
        if let Some(line) = pending.next() {
            return Some(Ok(line));
        }
        let mut bytes = Vec::new();
        match reader.by_ref().take(MAX_RECORD as u64 + 1).read_until(b'\n', &mut bytes) {
            Ok(0) => return None,
            Ok(length) if length > MAX_RECORD => return Some(Ok(bytes)),
            Ok(_) => {}
            Err(error) => return Some(Err(error)),
        }
        let line = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
        let parts = line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r');
        pending = parts.map(<[u8]>::to_vec).collect::<Vec<_>>().into_iter();
    };
    let checked = std::iter::from_fn(next).zip(1..).map(|(bytes, number)| match bytes {
        Ok(bytes) if bytes.len() > MAX_RECORD => Err(too_long(number)),
        Ok(bytes) => Ok((number, String::from_utf8_lossy(&bytes).trim_start_matches('\u{FEFF}').to_owned())),
        Err(error) => Err(error.to_string()),
    });
    checked.filter(|line| !line.as_ref().is_ok_and(|(_, text)| text.trim().is_empty()))
}
