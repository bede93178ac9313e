//! JSON: an array of records, one record after another as in JSON Lines, or one object of whole columns.
//! A record is an object or a string.

use std::io::Read;

use serde_json::Value as Json;

use super::{MAX_RECORD, RawRecords, too_long};
use crate::prompt::{Columns, Record, cell_text, is_conversation, is_same_name};
use crate::python_json::{self, Malformed, Parsed};

const CHUNK: usize = 1 << 16;

/// Streams the records. A lone surrogate is an error in one of `used_columns`, and U+FFFD elsewhere.
pub fn records(reader: impl Read + 'static, used_columns: &[String]) -> RawRecords {
    let mut parser = RecordParser::new(reader, used_columns);
    Box::new(std::iter::from_fn(move || parser.next().inspect_err(|_| parser.state = State::Done).transpose()))
}

/// Returns the records of a file that is one object of equally long columns, or None for any other file.
///
/// pandas saves a column as an object keyed by record number, and `to_dict` makes it a list. Lists count as
/// columns only if `with_lists` is set, since a single record of tokens and tags looks the same.
pub fn records_from_columns(reader: impl Read, used_columns: &[String], with_lists: bool) -> Option<Vec<Columns>> {
    let mut parser = RecordParser::new(reader, used_columns);
    let (_, columns) = parser.next().ok()??;
    if parser.state != State::TopLevel || parser.peek().ok()?.is_some() {
        return None;
    }
    let mut records = Vec::<Columns>::new();
    for (name, column) in &columns {
        let cells = match (column, columns.values().next()?) {
            // A list of messages or of token ids is one prompt, not a column.
            _ if is_conversation(column) => return None,
            (Json::Array(items), _) if is_same_name(name, "token_ids") && items.iter().all(Json::is_number) => {
                return None;
            }
            (Json::Array(items), Json::Array(first)) if with_lists && items.len() == first.len() => {
                Vec::from_iter(items)
            }
            (Json::Object(cells), Json::Object(first)) if cells.len() == first.len() => {
                first.keys().map(|key| key.parse::<i64>().ok().and(cells.get(key))).collect::<Option<_>>()?
            }
            _ => return None,
        };
        records.resize_with(cells.len(), Columns::new);
        records.iter_mut().zip(cells).for_each(|(record, cell)| drop(record.insert(name.clone(), cell.clone())));
    }
    Some(records).filter(|records| !records.is_empty())
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Start,
    /// Records follow each other without an enclosing array.
    TopLevel,
    InArray,
    Done,
}

/// Parses one record at a time, so that the whole file is never in memory.
struct RecordParser<R> {
    reader: R,
    used_columns: Vec<String>,
    /// Bytes read from the file. The first `consumed` of them are already parsed.
    buffer: Vec<u8>,
    consumed: usize,
    /// Reported only after the records that were read before it.
    read_error: Option<String>,
    line: u64,
    state: State,
}

impl<R: Read> RecordParser<R> {
    fn new(reader: R, used_columns: &[String]) -> Self {
        let used_columns = used_columns.to_vec();
        Self { reader, used_columns, buffer: Vec::new(), consumed: 0, read_error: None, line: 1, state: State::Start }
    }

    fn next(&mut self) -> Result<Option<(u64, Columns)>, String> {
        if self.state == State::Done {
            return Ok(None);
        }
        let state = self.state;
        let is_closed = match state {
            State::Start if self.skip(b'[')? => {
                self.state = State::InArray;
                self.skip(b']')?
            }
            State::InArray if self.skip(b',')? => false,
            State::InArray if self.skip(b']')? => true,
            State::InArray => return Err(format!("line {}: expected `,` or `]`; is the file cut short?", self.line)),
            _ => {
                self.state = State::TopLevel;
                false
            }
        };
        match (self.peek()?, self.line) {
            (None, _) if is_closed || self.state == State::TopLevel => Ok(None),
            (_, line) if is_closed => Err(format!("line {line}: something follows the array of rows")),
            (Some(b'{' | b'"'), line) => Ok(Some((line, self.record()?))),
            (_, line) => Err(format!("line {line}: expected an object such as {{\"text\": \"...\"}}, or a string")),
        }
    }

    fn record(&mut self) -> Result<Columns, String> {
        let line = self.line;
        let Parsed { value, length, unpaired } = loop {
            let buffered = self.buffer.len() - self.consumed;
            let Malformed { cause, at, .. } = match python_json::parse_start(&self.buffer[self.consumed..]) {
                Ok(parsed) => break parsed,
                Err(error) => error,
            };
            // An error near the buffer's end may only mean that a keyword or an escape is incomplete.
            let may_be_cut = at + 16 >= buffered;
            if may_be_cut && buffered >= MAX_RECORD {
                return Err(too_long(line) + ". If it is a whole data set, save that as JSON Lines");
            } else if !(may_be_cut && self.read_more()?) {
                return Err(format!("line {line}: the row that starts here is not valid JSON: {cause}"));
            }
        };
        self.consume(length);
        let columns = match value {
            Json::Object(columns) => columns,
            text => Record::with_column(0, "text", text).columns,
        };
        let has_lost_character = |(name, value): &(&String, &Json)| {
            self.used_columns.iter().any(|used| is_same_name(used, name)) && cell_text(value).contains('\u{FFFD}')
        };
        match unpaired.and_then(|escape| Some((escape, columns.iter().find(has_lost_character)?.0))) {
            Some((escape, name)) => {
                Err(format!("line {line}: `{name}` has {escape}, which is half of a character such as an emoji"))
            }
            None => Ok(columns),
        }
    }

    /// Doubles the buffered bytes. Returns false at the end of the file.
    fn read_more(&mut self) -> Result<bool, String> {
        self.read_error.take().map_or(Ok(()), Err)?;
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        let buffered = self.buffer.len();
        let more = buffered.max(CHUNK).min(MAX_RECORD - buffered) as u64;
        let read = self.reader.by_ref().take(more).read_to_end(&mut self.buffer);
        self.read_error = read.err().map(|error| error.to_string());
        Ok(self.buffer.len() > buffered || self.read_error.is_some())
    }

    fn consume(&mut self, count: usize) {
        self.line += self.buffer[self.consumed..][..count].iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.consumed += count;
    }

    /// Skips white space, and returns the next byte without consuming it.
    fn peek(&mut self) -> Result<Option<u8>, String> {
        loop {
            match self.buffer.get(self.consumed).copied() {
                Some(byte) if byte.is_ascii_whitespace() => self.consume(1),
                None if self.read_more()? => {}
                next => return Ok(next),
            }
        }
    }

    /// Consumes `byte` if it comes next, and returns whether it did.
    fn skip(&mut self, byte: u8) -> Result<bool, String> {
        let is_next = self.peek()? == Some(byte);
        self.consume(usize::from(is_next));
        Ok(is_next)
    }
}
