//! Determines a prompt file's format and encoding, and reads its records with the parser for that format.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::bytes::{OpenFile, STANDARD_INPUT};
use super::{RawRecords, encoding, header, json, lines, parquet, table};
use crate::prompt::{Record, is_same_name};

/// How a prompt file is laid out.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Tsv,
    #[serde(alias = "jsonl")]
    Json,
    Parquet,
    Txt,
}

/// A prompt file whose encoding and layout are known. Each call of `records` reads it from the start.
#[derive(Debug, Clone)]
pub struct PromptFile {
    path: PathBuf,
    encoding: &'static Encoding,
    layout: Layout,
    pub used_columns: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
enum Layout {
    Table(table::Dialect),
    Json,
    JsonByColumns,
    Parquet,
    Lines,
}

impl PromptFile {
    /// Detects whichever of `format` and `encoding` is None. A table's header is the line that names one of
    /// `used_columns`, the columns that the pipeline uses.
    pub fn open(
        path: PathBuf,
        format: Option<Format>,
        encoding: Option<&'static Encoding>,
        used_columns: &[String],
    ) -> Result<Self, String> {
        let mut file =
            Self { path, encoding: encoding_rs::UTF_8, layout: Layout::Parquet, used_columns: used_columns.to_vec() };
        file.detect_layout(format, encoding).map_err(|message| file.describe(&message))?;
        Ok(file)
    }

    fn detect_layout(
        &mut self,
        named_format: Option<Format>,
        encoding: Option<&'static Encoding>,
    ) -> Result<(), String> {
        let file = self.reopen()?;
        let mut bytes = file.bytes().map_err(|error| error.to_string())?;
        let first_bytes = bytes.fill_buf().map_err(|error| error.to_string())?;
        let format = named_format.or(match file.extension.as_str() {
            "csv" => Some(Format::Csv),
            "tsv" | "tab" => Some(Format::Tsv),
            "json" | "jsonl" | "ndjson" => Some(Format::Json),
            "parquet" | "pq" => Some(Format::Parquet),
            "txt" | "text" => Some(Format::Txt),
            "" => first_bytes.starts_with(parquet::MAGIC).then_some(Format::Parquet),
            _ if named_format.is_some() => None,
            _ => return Err("it does not end in .csv, .tsv, .json, .jsonl, .parquet or .txt; save it as one, or set `prompts.format`".into()),
        });
        if format == Some(Format::Parquet) {
            return if file.compression.is_some() {
                Err("it is Parquet, which must be unpacked first".into())
            } else {
                Ok(())
            };
        }
        self.encoding = encoding.map_or_else(|| encoding::default_for(&file), Ok).map_err(|error| error.to_string())?;
        if encoding.is_none() && self.encoding == encoding_rs::WINDOWS_1252 {
            tracing::warn!(
                "{}",
                self.describe("it is not UTF-8, and is read as Windows-1252; `prompts.encoding` can name another")
            );
        }

        let mut start = Vec::new();
        self.text(&file)?.take(1 << 20).read_to_end(&mut start).map_err(|error| error.to_string())?;
        let start = str::from_utf8(&start)
            .unwrap_or_else(|error| str::from_utf8(&start[..error.valid_up_to()]).unwrap_or_default());
        let default_delimiter = if matches!(format, Some(Format::Tsv | Format::Txt)) { b'\t' } else { b',' };
        let header = header::find(start, default_delimiter, &|cell| {
            self.used_columns.iter().any(|name| is_same_name(name, cell))
        });
        let is_json = start.trim_start().starts_with(['{', '[']);
        let may_be_table = match format {
            // Spreadsheets export a table as `.txt`, with tabs and a header.
            Some(Format::Txt) => named_format.is_none() && header.has_used_column && header.delimiter == b'\t',
            None => header.has_used_column && !is_json,
            _ => false,
        };
        let is_ambiguous = if header.has_title { header.cells > 1 } else { header.cells == 1 && format.is_some() };
        if may_be_table && is_ambiguous {
            let line = header.lines + 1;
            return Err(format!(
                "line {line}: this may be a table's header, or a prompt; set `prompts.format` to csv, tsv or txt"
            ));
        }
        let is_table = matches!(format, Some(Format::Csv | Format::Tsv)) || may_be_table && !header.has_title;
        if format.is_none() {
            let guess = if is_table {
                "a table"
            } else if is_json {
                "JSON"
            } else {
                "a prompt on each line"
            };
            tracing::info!("{}", self.describe(&format!("it is read as {guess}; `prompts.format` can say otherwise")));
        }
        self.layout = match format {
            _ if is_table => Layout::Table(table::Dialect::detect(self.text(&file)?, header)?),
            Some(Format::Json) => self.json_layout(&file)?,
            None if is_json => self.json_layout(&file)?,
            _ => Layout::Lines,
        };
        if is_table && header.has_title {
            tracing::info!(
                "{}",
                self.describe(&format!(
                    "line {}: this is the header, and what is above it is passed over",
                    header.lines + 1
                ))
            );
        }
        Ok(())
    }

    fn json_layout(&self, file: &OpenFile) -> Result<Layout, String> {
        let read =
            |with_lists| Ok::<_, String>(json::records_from_columns(self.text(file)?, &self.used_columns, with_lists));
        let note = |records: Vec<_>| {
            self.describe(&format!(
                "it holds columns, and is read as {} rows; if it is one row, put it in [ ]",
                records.len()
            ))
        };
        if let Some(records) = read(false)? {
            tracing::info!("{}", note(records));
        } else if let Some(records) = read(file.extension == "json")? {
            tracing::warn!("{}", note(records));
        } else {
            return Ok(Layout::Json);
        }
        Ok(Layout::JsonByColumns)
    }

    fn raw_records(&self) -> Result<RawRecords, String> {
        let file = self.reopen()?;
        match self.layout {
            Layout::Table(dialect) => dialect.records(self.text(&file)?),
            Layout::Json => Ok(json::records(self.text(&file)?, &self.used_columns)),
            Layout::JsonByColumns => {
                let records = json::records_from_columns(self.text(&file)?, &self.used_columns, true);
                Ok(Box::new((1..).zip(records.ok_or("it changed while it was being read")?).map(Ok)))
            }
            Layout::Lines => Ok(lines::records(self.text(&file)?)),
            Layout::Parquet => parquet::records(&file.file),
        }
    }

    /// Streams the records. The first error is the last item.
    pub fn records(&self) -> impl Iterator<Item = Result<Record, String>> {
        let unit = if matches!(self.layout, Layout::Parquet | Layout::JsonByColumns) { "row" } else { "line" };
        let records = self.raw_records().unwrap_or_else(|message| Box::new([Err(message)].into_iter()));
        records
            .scan(false, |has_failed, record| (!std::mem::replace(has_failed, record.is_err())).then_some(record))
            .map(move |record| match record {
                Ok((line, columns)) => {
                    Ok(Record { number: 0, columns, origin: self.describe(&format!("{unit} {line}")) })
                }
                Err(message) => Err(self.describe(&message)),
            })
    }

    fn reopen(&self) -> Result<OpenFile, String> {
        OpenFile::new(&self.path).map_err(|error| format!("it cannot be read: {error}"))
    }

    fn text(&self, file: &OpenFile) -> Result<impl BufRead + use<>, String> {
        file.text(self.encoding).map_err(|error| error.to_string())
    }

    /// Puts the file's name before a message.
    fn describe(&self, detail: &str) -> String {
        let name =
            if self.path == Path::new(STANDARD_INPUT) { "standard input".into() } else { self.path.to_string_lossy() };
        format!("{name}{} {detail}", if detail.starts_with("it ") { ":" } else { "," })
    }
}
