//! CSV and TSV. The first row names the columns, and every cell is text, as it was typed.

use std::collections::HashSet;
use std::io::BufRead;

use super::{MAX_ROW, Rows, not_utf8, too_long};

#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    delimiter: u8,
    quoting: bool,
}

impl Dialect {
    /// The header settles the delimiter: `usual` if it has one, or else another that it has.
    /// TSV is often written with no quoting at all, so it is read that way if its quotes do not pair up.
    pub fn detect(reader: &mut impl BufRead, usual: u8) -> Result<Self, String> {
        let start = reader.fill_buf().map_err(|error| error.to_string())?;
        let header = start.split(|byte| b"\r\n".contains(byte)).find(|line| !line.is_empty()).unwrap_or_default();
        let unquoted: Vec<_> = header.split(|&byte| byte == b'"').step_by(2).flatten().collect();
        let delimiter = [usual, b'\t', b';', b','].into_iter().find(|it| unquoted.contains(&it)).unwrap_or(usual);
        match bad_quote(reader, delimiter)? {
            Some(line) if delimiter != b'\t' => Err(format!(
                "line {line}: a cell opens a quote that does not close at the cell's end; \
                 put quotes around the whole cell, and double those inside it"
            )),
            bad => Ok(Self { delimiter, quoting: bad.is_none() }),
        }
    }

    pub fn rows(self, reader: impl BufRead + 'static) -> Rows {
        let mut builder = csv::ReaderBuilder::new();
        let reader = builder
            .delimiter(self.delimiter)
            .quoting(self.quoting)
            .has_headers(false)
            .flexible(true)
            .from_reader(reader);
        let mut header = None;
        let mut row = move |cells: csv::Result<csv::StringRecord>| {
            let line = |position: Option<&csv::Position>| position.map_or(0, csv::Position::line);
            let cells = cells.map_err(|error| match error.kind() {
                csv::ErrorKind::Utf8 { .. } => not_utf8(line(error.position())),
                _ => error.to_string(),
            })?;
            let line = line(cells.position());
            match &header {
                _ if cells.iter().all(|cell| cell.trim().is_empty()) => {}
                None => header = Some(names(&cells, line)?),
                Some(names) if names.len() != cells.len() => {
                    let (found, expected, delimiter) = (cells.len(), names.len(), self.delimiter as char);
                    return Err(format!(
                        "line {line}: the row has {found} cells, but the header has {expected}; \
                         the header must be the first row, and a cell that holds {delimiter:?} needs quotes"
                    ));
                }
                Some(names) => {
                    return Ok(Some((line, names.iter().cloned().zip(cells.iter().map(Into::into)).collect())));
                }
            }
            Ok(None)
        };
        Box::new(reader.into_records().filter_map(move |cells| row(cells).transpose()))
    }
}

/// A column without a name, such as the index that pandas writes, is called `column_N`, from 1.
fn names(header: &csv::StringRecord, line: u64) -> Result<Vec<String>, String> {
    let mut seen = HashSet::new();
    let name = |(cell, number): (&str, u32)| match cell.trim() {
        "" => Ok(format!("column_{number}")),
        name if seen.insert(name.to_owned()) => Ok(name.to_owned()),
        name => Err(format!("line {line}: two columns are named `{name}`")),
    };
    header.iter().zip(1..).map(name).collect()
}

/// The line of the first cell that opens a quote and does not end by closing it. The `csv` crate
/// reads such a cell without complaint, dropping its quotes or swallowing the rows after it.
fn bad_quote(reader: &mut impl BufRead, delimiter: u8) -> Result<Option<u64>, String> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        CellStart,
        Plain,
        Quoted,
        /// After a quote in a quoted cell: its end, or the first of two.
        Closing,
    }
    let (mut state, mut line, mut opened, mut length) = (State::CellStart, 1, 1, 0);
    for byte in std::io::Read::bytes(reader) {
        let byte = byte.map_err(|error| error.to_string())?;
        let ends_row = b"\r\n".contains(&byte);
        state = match (state, byte) {
            (State::CellStart, b'"') => {
                opened = line;
                State::Quoted
            }
            (State::Quoted, b'"') => State::Closing,
            (State::Quoted, _) | (State::Closing, b'"') => State::Quoted,
            _ if ends_row || byte == delimiter => State::CellStart,
            (State::Closing, _) => return Ok(Some(opened)),
            _ => State::Plain,
        };
        line += u64::from(byte == b'\n');
        length = if ends_row && state == State::CellStart { 0 } else { length + 1 };
        if length > MAX_ROW {
            return if state == State::Quoted { Ok(Some(opened)) } else { Err(too_long(line)) };
        }
    }
    Ok((state == State::Quoted).then_some(opened))
}
