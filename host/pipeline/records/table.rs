//! CSV and TSV. The header names the columns, and every cell is text, as it was typed.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::io::{self, BufRead, Read};
use std::rc::Rc;

use super::header::Header;
use super::{MAX_RECORD, RawRecords, too_long};

/// How one table was saved: its header, delimiter, quoting and line breaks.
#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    header: Header,
    quoting: bool,
    /// CRLF or CR, if the file has no lone LF. A tool that converted the line endings also converted those inside
    /// cells, so they are changed back to LF.
    line_break: Option<&'static str>,
}

impl Dialect {
    /// Scans the whole text. TSV is often written with no quoting at all, so it is read that way if
    /// its quotes do not pair up.
    pub fn detect(mut text: impl BufRead, header: Header) -> Result<Self, String> {
        skip_to_header(&mut text, header)?;
        match scan_quotes(text, header)? {
            Err(line) if header.delimiter != b'\t' => Err(format!(
                "line {line}: a cell opens a quote that does not close at the cell's end; \
                 put quotes around the whole cell, and double those inside it"
            )),
            scanned => Ok(Self { header, quoting: scanned.is_ok(), line_break: scanned.unwrap_or_default() }),
        }
    }

    pub fn records(self, mut text: impl BufRead + 'static) -> Result<RawRecords, String> {
        skip_to_header(&mut text, self.header)?;
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.header.delimiter).quoting(self.quoting).has_headers(false).flexible(true);
        let (mut header, starts) = (None, LineStarts::default());
        let text = LineTracker { text, starts: starts.clone(), offset: 0, line: self.header.lines + 1, previous: 0 };
        let mut record = move |cells: csv::Result<csv::StringRecord>| {
            let cells = cells.map_err(|error| error.to_string())?;
            let offset = cells.position().map_or(0, csv::Position::byte);
            while starts.borrow_mut().pop_front_if(|start| start.0 < offset).is_some() {}
            let line = starts.borrow().front().map_or(0, |start| start.1);
            let bare = || cells.iter().map(|cell| cell.trim_start_matches('\u{FEFF}'));
            let is_blank = |from| cells.iter().skip(from).all(|cell| cell.trim().is_empty());
            match &header {
                _ if is_blank(0) => {}
                None => header = Some((names(&cells, line)?, cells)),
                // Skips a repeated header, which concatenating files leaves.
                Some((_, first)) if bare().eq(first) && (cells.len() > 1 || cells != *first) => {}
                Some((_, first))
                    if cells.len() > 1
                        && cells.len() == first.len()
                        && first.iter().all(|name| bare().any(|cell| cell == name)) =>
                {
                    return Err(format!(
                        "line {line}: this repeats the header in another order; give the parts as separate files"
                    ));
                }
                Some((names, first))
                    if cells.len() < named_cells(first)
                        || !is_blank(names.len())
                        || names.len() == 1 && cells.len() > 1 =>
                {
                    let (found, expected, delimiter) = (cells.len(), names.len(), self.header.delimiter as char);
                    let advice = match found < expected {
                        true => "remove the line if it is no row, or give it its empty cells".into(),
                        false => format!("a cell that holds {delimiter:?} needs quotes"),
                    };
                    return Err(format!(
                        "line {line}: the row has {found} cells, but the header has {expected}; {advice}"
                    ));
                }
                Some((names, _)) => {
                    let text = |cell: &str| {
                        self.line_break.map_or(cell.into(), |line_break| cell.replace(line_break, "\n").into())
                    };
                    return Ok(Some((line, names.iter().cloned().zip(cells.iter().map(text)).collect())));
                }
            }
            Ok(None)
        };
        Ok(Box::new(builder.from_reader(text).into_records().filter_map(move |cells| record(cells).transpose())))
    }
}

/// The byte offset and number of each non-empty line that the parser has buffered but not yet passed.
type LineStarts = Rc<RefCell<VecDeque<(u64, u64)>>>;

/// A reader that notes where lines start, for error messages. The `csv` crate's own line numbers count only LFs, and
/// point at the end of the previous record.
struct LineTracker<R> {
    text: R,
    starts: LineStarts,
    offset: u64,
    line: u64,
    previous: u8,
}

impl<R: Read> Read for LineTracker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, mut starts) = (self.text.read(buffer)?, self.starts.borrow_mut());
        for &byte in &buffer[..count] {
            match (self.previous, byte) {
                (b'\r', b'\n') => {}
                (_, b'\r' | b'\n') => self.line += 1,
                (previous, _) if self.offset == 0 || b"\r\n".contains(&previous) => {
                    starts.push_back((self.offset, self.line))
                }
                _ => {}
            }
            (self.previous, self.offset) = (byte, self.offset + 1);
        }
        Ok(count)
    }
}

fn skip_to_header(text: &mut impl BufRead, header: Header) -> Result<(), String> {
    io::copy(&mut text.take(header.offset as u64), &mut io::sink()).map(drop).map_err(|error| error.to_string())
}

/// Counts the header's cells, without the empty ones at its end.
fn named_cells(header: &csv::StringRecord) -> usize {
    header.len() - header.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// Returns the column names. An unnamed column, such as pandas' index, is called `column_N`, counted from 1.
fn names(header: &csv::StringRecord, line: u64) -> Result<Vec<String>, String> {
    let mut seen = HashSet::new();
    let name = |(cell, number): (&str, u32)| match cell.trim() {
        "" => Ok(format!("column_{number}")),
        name if seen.insert(name.to_owned()) => Ok(name.to_owned()),
        name => Err(format!("line {line}: two columns are named `{name}`")),
    };
    header.iter().zip(1..).map(name).collect()
}

/// Checks the quoting, and returns the value for [`Dialect::line_break`].
///
/// The inner error is the line of the first cell that opens a quote and does not end by closing it. The `csv` crate
/// accepts such a cell, and silently drops its quotes or swallows the records after it.
fn scan_quotes(
    text: impl BufRead,
    Header { delimiter, lines, cells, .. }: Header,
) -> Result<Result<Option<&'static str>, u64>, String> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        CellStart,
        Plain,
        Quoted,
        /// After a quote in a quoted cell: its end, or the first of two.
        Closing,
    }
    let (mut state, mut line, mut opened, mut length) = (State::CellStart, lines + 1, 1, 0);
    let (mut previous, mut has_lone_lf, mut line_break) = (0, false, "\r");
    // The number of delimiters in the current quoted cell, and the first quoted cell that looks like whole records.
    let (mut inside, mut suspect) = (0, None);
    for byte in text.bytes() {
        let byte = byte.map_err(|error| error.to_string())?;
        let ends_record = b"\r\n".contains(&byte);
        state = match (state, byte) {
            (State::CellStart, b'"') => {
                (opened, inside) = (line, 0);
                State::Quoted
            }
            (State::Quoted, b'"') => State::Closing,
            (State::Quoted, _) | (State::Closing, b'"') => State::Quoted,
            _ if ends_record || byte == delimiter => State::CellStart,
            (State::Closing, _) => return Ok(Err(opened)),
            _ => State::Plain,
        };
        inside += u64::from(state == State::Quoted && byte == delimiter);
        if state == State::Closing
            && delimiter == b'\t'
            && inside > 0
            && inside == (line - opened) * cells.saturating_sub(1) as u64
        {
            suspect.get_or_insert((opened, line));
        }
        if byte == b'\n' {
            (has_lone_lf, line_break) = (has_lone_lf || previous != b'\r', "\r\n");
        }
        previous = byte;
        line += u64::from(byte == b'\n');
        length = if ends_record && state == State::CellStart { 0 } else { length + 1 };
        if length > MAX_RECORD {
            return if state == State::Quoted { Ok(Err(opened)) } else { Err(too_long(line)) };
        }
    }
    if let Some((first, last)) = suspect.filter(|_| state != State::Quoted) {
        tracing::warn!(
            "lines {first} to {last} of a TSV file are read as one quoted cell; if they are rows, save it as CSV or JSON"
        );
    }
    Ok(if state == State::Quoted { Err(opened) } else { Ok((!has_lone_lf).then_some(line_break)) })
}
