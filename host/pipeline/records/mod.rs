//! A pipeline's input records, streamed from `prompts.items` and from prompt files.

mod bytes;
mod encoding;
mod file;
mod header;
mod json;
mod lines;
mod parquet;
mod table;

use std::path::Path;

pub(super) use bytes::STANDARD_INPUT;
pub(super) use file::{Format, PromptFile};
use sha2::{Digest, Sha256};

use super::{Place, Problem};
use crate::prompt::{Columns, Record, Variants, column};

/// The largest record that is read, in bytes.
const MAX_RECORD: usize = 64 << 20;
/// A survey of a long input keeps between this many records and twice as many.
const MIN_SAMPLE: usize = 64;

/// What a format's parser yields: each record's first line and its columns, or an error that names the line.
type RawRecords = Box<dyn Iterator<Item = Result<(u64, Columns), String>>>;

/// The records that a pipeline runs on: its items, then those of its files.
#[derive(Debug, Clone)]
pub struct Input {
    pub(super) items: Vec<Record>,
    pub(super) files: Vec<PromptFile>,
    pub(super) limit: usize,
    pub(super) variants: Variants,
    /// Where the pipeline names the files, for error messages.
    pub(super) place: Option<Place>,
}

/// A summary of the whole input, from reading it once before the run.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// The number of records.
    pub rows: u64,
    /// The hash of the records' columns and values. It does not depend on how the files were saved.
    pub sha256: String,
    /// Evenly spaced records, starting with the first. A short input is kept whole.
    pub sample: Vec<Record>,
}

impl Input {
    /// Opens one file as an input. A table's header is recognised by any of `columns`.
    pub fn of_file(path: &Path, columns: &[String]) -> Result<Self, Problem> {
        let file = PromptFile::open(path.to_owned(), None, None, columns).map_err(Problem::new)?;
        Ok(Self { items: Vec::new(), files: vec![file], limit: usize::MAX, variants: Variants::default(), place: None })
    }

    /// Streams the records, numbered from 0 and expanded into their variants. Each call reads the files again.
    pub fn records(&self) -> impl Iterator<Item = Result<Record, Problem>> {
        let problem = |message| Problem { place: self.place.clone(), ..Problem::new(message) };
        let records = self.items.iter().cloned().map(Ok).chain(self.files.iter().flat_map(PromptFile::records));
        records.take(self.limit).zip(0..).flat_map(move |(record, number)| match record {
            Ok(record) => {
                let variants = self.variants.expand(Record { number, ..record });
                Vec::from_iter(variants.map(|variant| variant.map_err(|error| problem(error.to_string()))))
            }
            Err(message) => vec![Err(problem(message))],
        })
    }

    /// Like [`records`](Self::records), but ends with an error if the records have changed since `survey` was made.
    pub fn records_of(&self, survey: &Survey) -> impl Iterator<Item = Result<Record, Problem>> {
        let mut hasher = RecordHasher::default();
        self.records().map(Some).chain([None]).filter_map(move |record| match record {
            Some(record) => Some(record.inspect(|record| hasher.add(&record.columns))),
            None if std::mem::take(&mut hasher).finish() == survey.sha256 => None,
            None => Some(Err(Problem {
                place: self.place.clone(),
                ..Problem::new("the rows changed while the run was reading them")
            })),
        })
    }

    /// Reads every record, so that a broken file is reported before any work is done.
    pub fn survey(&self) -> Result<Survey, Problem> {
        let (mut survey, mut hasher, mut stride) = (Survey::default(), RecordHasher::default(), 1);
        let mut used_columns = self.files.first().map(|file| &file.used_columns);
        for record in self.records() {
            let record = record?;
            if used_columns.take_if(|used_columns| is_blank(&record, used_columns)).is_some() {
                tracing::warn!(
                    "{}: every column in use is empty; remove the row if it holds totals or notes",
                    record.origin
                );
            }
            hasher.add(&record.columns);
            survey.rows += 1;
            survey.sample.extend(Some(record).filter(|record| record.number.is_multiple_of(stride)));
            if survey.sample.len() > 2 * MIN_SAMPLE {
                stride *= 2;
                survey.sample.retain(|record| record.number.is_multiple_of(stride));
            }
        }
        Ok(Survey { sha256: hasher.finish(), ..survey })
    }
}

/// Whether the record has a used column, and only white space in all of them.
fn is_blank(record: &Record, used_columns: &[String]) -> bool {
    let mut cells = used_columns.iter().filter_map(|name| column(&record.columns, name)).peekable();
    cells.peek().is_some() && cells.all(|cell| cell.as_str().is_some_and(|text| text.trim().is_empty()))
}

/// Hashes records' columns and values.
#[derive(Default)]
pub struct RecordHasher(Sha256);

impl RecordHasher {
    pub fn add(&mut self, columns: &Columns) {
        self.0.update(serde_json::to_vec(columns).expect("JSON values can be written"));
    }

    pub fn finish(self) -> String {
        crate::models::hex(&self.0.finalize())
    }
}

fn too_long(line: u64) -> String {
    format!("line {line}: the row is over {} MiB long", MAX_RECORD >> 20)
}
