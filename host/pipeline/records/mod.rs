//! Rows of input, streamed from items and prompt files.

mod lines;
mod table;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use super::Problem;
use crate::prompt::{Columns, Record};

/// The longest row that is read.
const MAX_ROW: usize = 64 << 20;

/// A row's values and the line on which it starts, or a message that names the line.
type Rows = Box<dyn Iterator<Item = Result<(u64, Columns), String>>>;

/// A pipeline's rows.
#[derive(Debug, Clone)]
pub struct Input {
    pub(super) items: Vec<Record>,
    pub(super) files: Vec<PromptFile>,
    pub(super) limit: usize,
}

impl Input {
    /// The rows, numbered from 0. Each call reads the files anew, and holds one row at a time.
    pub fn records(&self) -> impl Iterator<Item = Result<Record, Problem>> {
        let rows = self.items.iter().cloned().map(Ok).chain(self.files.iter().flat_map(PromptFile::records));
        rows.take(self.limit).zip(0..).map(|(record, number)| Ok(Record { number, ..record? }))
    }

    /// The number of rows. Reading them all finds a broken file before any work is done.
    pub fn count(&self) -> Result<u64, Problem> {
        self.records().try_fold(0, |count, record| record.map(|_| count + 1))
    }
}

#[derive(Debug, Clone)]
pub(super) struct PromptFile {
    pub path: PathBuf,
    format: Format,
}

#[derive(Debug, Clone, Copy)]
enum Format {
    Table(table::Dialect),
    JsonLines,
    Text,
}

impl PromptFile {
    pub fn open(path: PathBuf) -> Result<Self, String> {
        let mut file = Self { path, format: Format::Text };
        let mut reader = file.reader()?;
        let extension = file.path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let format = match extension.as_str() {
            "csv" => table::Dialect::detect(&mut reader, b',').map(Format::Table),
            "tsv" | "tab" => table::Dialect::detect(&mut reader, b'\t').map(Format::Table),
            "jsonl" | "ndjson" => Ok(Format::JsonLines),
            "txt" | "text" => Ok(Format::Text),
            _ => {
                return Err(format!(
                    "{} does not end in .csv, .tsv, .jsonl or .txt, so its format is unknown",
                    file.path.display()
                ));
            }
        };
        file.format = format.map_err(|message| file.describe(&message))?;
        Ok(file)
    }

    /// The file's text, after any byte order mark.
    fn reader(&self) -> Result<BufReader<File>, String> {
        let cannot = |cause: &dyn ToString| format!("cannot read {}: {}", self.path.display(), cause.to_string());
        if !self.path.metadata().map_err(|error| cannot(&error))?.is_file() {
            return Err(cannot(&"it is not a regular file"));
        }
        let mut reader = BufReader::new(File::open(&self.path).map_err(|error| cannot(&error))?);
        match reader.fill_buf().map_err(|error| cannot(&error))? {
            [0xEF, 0xBB, 0xBF, ..] => reader.consume(3),
            start if start.contains(&0) => return Err(cannot(&"it is UTF-16 or binary; save it as UTF-8")),
            _ => {}
        }
        Ok(reader)
    }

    fn records(&self) -> impl Iterator<Item = Result<Record, Problem>> {
        let rows: Rows = match (self.reader(), self.format) {
            (Ok(reader), Format::Table(dialect)) => dialect.rows(reader),
            (Ok(reader), Format::JsonLines) => lines::json(reader),
            (Ok(reader), Format::Text) => lines::text(reader),
            (Err(message), _) => Box::new([Err(message)].into_iter()),
        };
        rows.map(|row| match row {
            Ok((line, columns)) => Ok(Record { number: 0, columns, origin: self.describe(&format!("line {line}")) }),
            Err(message) => Err(Problem::new(self.describe(&message))),
        })
    }

    fn describe(&self, detail: &str) -> String {
        format!("{}, {detail}", self.path.display())
    }
}

fn not_utf8(line: u64) -> String {
    format!("line {line}: the text is not UTF-8; save the file as UTF-8")
}

fn too_long(line: u64) -> String {
    format!("line {line}: the row is over {} MiB long", MAX_ROW >> 20)
}
