//! JSON: an array of rows, one row after another as in JSON Lines, or one object of whole columns.
//! A row is an object or a text.

use std::io::Read;

use serde_json::Value as Json;

use super::{MAX_ROW, Rows, too_long};
use crate::prompt::{Columns, Record, cell_text, is_conversation, is_same_name};
use crate::python_json::{self, Malformed, Parsed};

const CHUNK: usize = 1 << 16;

/// `wanted` are the columns in use.
pub fn rows(reader: impl Read + 'static, wanted: &[String]) -> Rows {
    let mut values = Values::new(reader, wanted);
    Box::new(std::iter::from_fn(move || values.next().inspect_err(|_| values.state = State::Over).transpose()))
}

/// The rows of a file that is one object of equally long columns. Returns None for any other file.
///
/// pandas saves a column as an object whose keys are the rows' numbers, and `to_dict` makes it a list. Columns that
/// are lists count only `with_lists`, since a single row of tokens and tags looks the same.
pub fn rows_of_columns(reader: impl Read, wanted: &[String], with_lists: bool) -> Option<Vec<Columns>> {
    let mut values = Values::new(reader, wanted);
    let (_, columns) = values.next().ok()??;
    if values.state != State::Series || values.peek().ok()?.is_some() {
        return None;
    }
    let mut rows = Vec::<Columns>::new();
    for (name, column) in &columns {
        let cells = match (column, columns.values().next()?) {
            // A list that is a prompt by itself.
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
        rows.resize_with(cells.len(), Columns::new);
        rows.iter_mut().zip(cells).for_each(|(row, cell)| drop(row.insert(name.clone(), cell.clone())));
    }
    Some(rows).filter(|rows| !rows.is_empty())
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Start,
    Series,
    InArray,
    Over,
}

struct Values<R> {
    reader: R,
    wanted: Vec<String>,
    /// What has been read, of which the first `taken` bytes have been dealt with.
    buffer: Vec<u8>,
    taken: usize,
    /// An error in reading, which waits until the rows before it have been given.
    failure: Option<String>,
    line: u64,
    state: State,
}

impl<R: Read> Values<R> {
    fn new(reader: R, wanted: &[String]) -> Self {
        let wanted = wanted.to_vec();
        Self { reader, wanted, buffer: Vec::new(), taken: 0, failure: None, line: 1, state: State::Start }
    }

    fn next(&mut self) -> Result<Option<(u64, Columns)>, String> {
        if self.state == State::Over {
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
                self.state = State::Series;
                false
            }
        };
        match (self.peek()?, self.line) {
            (None, _) if is_closed || self.state == State::Series => Ok(None),
            (_, line) if is_closed => Err(format!("line {line}: something follows the array of rows")),
            (Some(b'{' | b'"'), line) => Ok(Some((line, self.row()?))),
            (_, line) => Err(format!("line {line}: expected an object such as {{\"text\": \"...\"}}, or a string")),
        }
    }

    fn row(&mut self) -> Result<Columns, String> {
        let line = self.line;
        let Parsed { value, length, half } = loop {
            let held = self.buffer.len() - self.taken;
            let Malformed { cause, at, .. } = match python_json::parse_start(&self.buffer[self.taken..]) {
                Ok(parsed) => break parsed,
                Err(error) => error,
            };
            // An error at the buffer's end may only be that of a word or an escape that is cut in two.
            let may_be_cut = at + 16 >= held;
            if may_be_cut && held >= MAX_ROW {
                return Err(too_long(line) + ". If it is a whole data set, save that as JSON Lines");
            } else if !(may_be_cut && self.read_more()?) {
                return Err(format!("line {line}: the row that starts here is not valid JSON: {cause}"));
            }
        };
        self.take(length);
        let columns = match value {
            Json::Object(columns) => columns,
            text => Record::with_column(0, "text", text).columns,
        };
        let is_spoiled = |(name, value): &(&String, &Json)| {
            self.wanted.iter().any(|wanted| is_same_name(wanted, name)) && cell_text(value).contains('\u{FFFD}')
        };
        match half.and_then(|half| Some((half, columns.iter().find(is_spoiled)?.0))) {
            Some((half, name)) => {
                Err(format!("line {line}: `{name}` has {half}, which is half of a character such as an emoji"))
            }
            None => Ok(columns),
        }
    }

    /// Doubles what is held. Returns false at the end of the file.
    fn read_more(&mut self) -> Result<bool, String> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.buffer.drain(..std::mem::take(&mut self.taken));
        let held = self.buffer.len();
        let read = self.reader.by_ref().take(held.max(CHUNK).min(MAX_ROW - held) as u64).read_to_end(&mut self.buffer);
        self.failure = read.err().map(|error| error.to_string());
        Ok(self.buffer.len() > held || self.failure.is_some())
    }

    fn take(&mut self, count: usize) {
        self.line += self.buffer[self.taken..][..count].iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.taken += count;
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>, String> {
        loop {
            match self.buffer.get(self.taken).copied() {
                Some(byte) if byte.is_ascii_whitespace() => self.take(1),
                None if self.read_more()? => {}
                next => return Ok(next),
            }
        }
    }

    fn skip(&mut self, byte: u8) -> Result<bool, String> {
        let is_next = self.peek()? == Some(byte);
        self.take(usize::from(is_next));
        Ok(is_next)
    }
}
