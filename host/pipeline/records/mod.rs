//! Rows of input, streamed from items and prompt files.

mod bytes;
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

/// The longest row that is read.
const MAX_ROW: usize = 64 << 20;
/// A survey keeps up to twice this many rows.
const SAMPLE: usize = 64;

/// A row's values and the line on which it starts, or a message that names the line.
type Rows = Box<dyn Iterator<Item = Result<(u64, Columns), String>>>;

/// A pipeline's rows.
#[derive(Debug, Clone)]
pub struct Input {
    pub(super) items: Vec<Record>,
    pub(super) files: Vec<PromptFile>,
    pub(super) limit: usize,
    pub(super) variants: Variants,
    /// Where the files are named.
    pub(super) place: Option<Place>,
}

/// What reading all the rows once has shown.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// Their number.
    pub rows: u64,
    /// Of their columns and values, and so the same however the files were saved.
    pub sha256: String,
    /// Evenly spaced rows from the first on. All of them, if they are few.
    pub sample: Vec<Record>,
}

impl Input {
    /// The rows of one file, of which at least one of these columns is wanted.
    pub fn of_file(path: &Path, columns: &[String]) -> Result<Self, Problem> {
        let file = PromptFile::open(path.to_owned(), None, None, columns).map_err(Problem::new)?;
        Ok(Self { items: Vec::new(), files: vec![file], limit: usize::MAX, variants: Variants::default(), place: None })
    }

    /// The rows, or each one's variants, numbered from 0. Each call reads the files anew, and holds one row at a time.
    pub fn records(&self) -> impl Iterator<Item = Result<Record, Problem>> {
        let problem = |message| Problem { place: self.place.clone(), ..Problem::new(message) };
        let rows = self.items.iter().cloned().map(Ok).chain(self.files.iter().flat_map(PromptFile::records));
        rows.take(self.limit).zip(0..).flat_map(move |(record, number)| match record {
            Ok(record) => {
                let variants = self.variants.expand(Record { number, ..record }).into_iter();
                Vec::from_iter(variants.map(|variant| variant.map_err(|error| problem(error.to_string()))))
            }
            Err(message) => vec![Err(problem(message))],
        })
    }

    /// Like [`records`](Self::records), with an error at the end unless they were those of the survey.
    pub fn records_of(&self, survey: &Survey) -> impl Iterator<Item = Result<Record, Problem>> {
        let mut hasher = Sha256::new();
        self.records().map(Some).chain([None]).filter_map(move |record| match record {
            Some(record) => Some(record.and_then(|record| hash(&mut hasher, &record).map(|()| record))),
            None if crate::models::hex(&hasher.finalize_reset()) == survey.sha256 => None,
            None => Some(Err(Problem {
                place: self.place.clone(),
                ..Problem::new("the rows changed while the run was reading them")
            })),
        })
    }

    /// Reads all the rows, which finds a broken file before any work is done.
    pub fn survey(&self) -> Result<Survey, Problem> {
        let (mut survey, mut hasher, mut stride) = (Survey::default(), Sha256::new(), 1);
        let mut wanted = self.files.first().map(|file| &file.wanted);
        for record in self.records() {
            let record = record?;
            if wanted.take_if(|wanted| is_hollow(&record, wanted)).is_some() {
                tracing::warn!(
                    "{}: every column in use is empty; remove the row if it holds totals or notes",
                    record.origin
                );
            }
            hash(&mut hasher, &record)?;
            survey.rows += 1;
            survey.sample.extend(Some(record).filter(|record| record.number.is_multiple_of(stride)));
            if survey.sample.len() > 2 * SAMPLE {
                stride *= 2;
                survey.sample.retain(|record| record.number.is_multiple_of(stride));
            }
        }
        Ok(Survey { sha256: crate::models::hex(&hasher.finalize()), ..survey })
    }
}

fn is_hollow(record: &Record, wanted: &[String]) -> bool {
    let mut cells = wanted.iter().filter_map(|name| column(&record.columns, name)).peekable();
    cells.peek().is_some() && cells.all(|cell| cell.as_str().is_some_and(|text| text.trim().is_empty()))
}

fn hash(hasher: &mut Sha256, record: &Record) -> Result<(), Problem> {
    serde_json::to_vec(&record.columns).map(|bytes| hasher.update(bytes)).map_err(Problem::new)
}

fn too_long(line: u64) -> String {
    format!("line {line}: the row is over {} MiB long", MAX_ROW >> 20)
}
