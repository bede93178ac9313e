//! One prompt file: telling its format and encoding, and handing it to the reader for those.

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::{Rows, STANDARD_INPUT, bytes, header, json, lines, parquet, table};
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

#[derive(Debug, Clone)]
pub struct PromptFile {
    path: PathBuf,
    encoding: &'static Encoding,
    layout: Layout,
    /// The columns that the pipeline uses.
    pub wanted: Vec<String>,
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
    /// `wanted` are the columns that the pipeline uses, by which a table's header is known.
    pub fn open(
        path: PathBuf,
        format: Option<Format>,
        encoding: Option<&'static Encoding>,
        wanted: &[String],
    ) -> Result<Self, String> {
        let mut file = Self { path, encoding: encoding_rs::UTF_8, layout: Layout::Parquet, wanted: wanted.to_vec() };
        file.settle(format, encoding, wanted).map_err(|message| file.describe(&message))?;
        Ok(file)
    }

    fn settle(
        &mut self,
        named: Option<Format>,
        encoding: Option<&'static Encoding>,
        wanted: &[String],
    ) -> Result<(), String> {
        let file = bytes::open(&self.path).map_err(|error| format!("it cannot be read: {error}"))?;
        let mut raw = bytes::raw(&file).map_err(|error| error.to_string())?;
        let magic = raw.fill_buf().map_err(|error| error.to_string())?;
        let format = named.or(match file.extension.as_str() {
            "csv" => Some(Format::Csv),
            "tsv" | "tab" => Some(Format::Tsv),
            "json" | "jsonl" | "ndjson" => Some(Format::Json),
            "parquet" | "pq" => Some(Format::Parquet),
            "txt" | "text" => Some(Format::Txt),
            "" => magic.starts_with(parquet::MAGIC).then_some(Format::Parquet),
            _ if named.is_some() => None,
            _ => return Err("it does not end in .csv, .tsv, .json, .jsonl, .parquet or .txt; save it as one, or set `prompts.format`".into()),
        });
        if format == Some(Format::Parquet) {
            return if file.is_compressed() {
                Err("it is Parquet, which must be unpacked first".into())
            } else {
                Ok(())
            };
        }
        self.encoding = encoding.map_or_else(|| bytes::encoding(&file), Ok).map_err(|error| error.to_string())?;
        if encoding.is_none() && self.encoding == encoding_rs::WINDOWS_1252 {
            tracing::warn!(
                "{}",
                self.describe("it is not UTF-8, and is read as Windows-1252; `prompts.encoding` can name another")
            );
        }

        let mut start = Vec::new();
        bytes::text(&file, self.encoding)?.take(1 << 20).read_to_end(&mut start).map_err(|error| error.to_string())?;
        let start = str::from_utf8(&start)
            .unwrap_or_else(|error| str::from_utf8(&start[..error.valid_up_to()]).unwrap_or_default());
        let usual = if matches!(format, Some(Format::Tsv | Format::Txt)) { b'\t' } else { b',' };
        let header = header::find(start, usual, &|cell| wanted.iter().any(|name| is_same_name(name, cell)));
        let is_json = start.trim_start().starts_with(['{', '[']);
        let may_be_table = match format {
            // What spreadsheets save as text has tabs and a header.
            Some(Format::Txt) => named.is_none() && header.is_wanted && header.delimiter == b'\t',
            None => header.is_wanted && !is_json,
            _ => false,
        };
        let is_unclear = if header.has_title { header.cells > 1 } else { header.cells == 1 && format.is_some() };
        if may_be_table && is_unclear {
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
            _ if is_table => Layout::Table(table::Dialect::detect(bytes::text(&file, self.encoding)?, header)?),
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

    fn json_layout(&self, file: &bytes::Source) -> Result<Layout, String> {
        let read = |with_lists| {
            Ok::<_, String>(json::rows_of_columns(bytes::text(file, self.encoding)?, &self.wanted, with_lists))
        };
        let note = |rows: Vec<_>| {
            self.describe(&format!(
                "it holds columns, and is read as {} rows; if it is one row, put it in [ ]",
                rows.len()
            ))
        };
        if let Some(rows) = read(false)? {
            tracing::info!("{}", note(rows));
        } else if let Some(rows) = read(file.extension == "json")? {
            tracing::warn!("{}", note(rows));
        } else {
            return Ok(Layout::Json);
        }
        Ok(Layout::JsonByColumns)
    }

    fn rows(&self) -> Result<Rows, String> {
        let file = bytes::open(&self.path).map_err(|error| format!("it cannot be read: {error}"))?;
        match self.layout {
            Layout::Table(dialect) => dialect.rows(bytes::text(&file, self.encoding)?),
            Layout::Json => Ok(json::rows(bytes::text(&file, self.encoding)?, &self.wanted)),
            Layout::JsonByColumns => {
                let rows = json::rows_of_columns(bytes::text(&file, self.encoding)?, &self.wanted, true);
                Ok(Box::new((1..).zip(rows.ok_or("it changed while it was being read")?).map(Ok)))
            }
            Layout::Lines => Ok(lines::text(bytes::text(&file, self.encoding)?)),
            Layout::Parquet => parquet::rows(&file.file),
        }
    }

    /// They end after an error.
    pub fn records(&self) -> impl Iterator<Item = Result<Record, String>> {
        let unit = if matches!(self.layout, Layout::Parquet | Layout::JsonByColumns) { "row" } else { "line" };
        let rows = self.rows().unwrap_or_else(|message| Box::new([Err(message)].into_iter()));
        rows.scan(false, |has_failed, row| (!std::mem::replace(has_failed, row.is_err())).then_some(row)).map(
            move |row| match row {
                Ok((line, columns)) => {
                    Ok(Record { number: 0, columns, origin: self.describe(&format!("{unit} {line}")) })
                }
                Err(message) => Err(self.describe(&message)),
            },
        )
    }

    fn describe(&self, detail: &str) -> String {
        let name =
            if self.path == Path::new(STANDARD_INPUT) { "standard input".into() } else { self.path.to_string_lossy() };
        format!("{name}{} {detail}", if detail.starts_with("it ") { ":" } else { "," })
    }
}
