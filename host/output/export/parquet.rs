//! Exports a capture as a Parquet table with one entry for each frame.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use arrow_array::{ArrayRef, FixedSizeListArray, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::{ArrowError, Field};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use super::common::{BATCH_VALUES, column, failed, hook_names};
use crate::engine::Frame;
use crate::output::{CaptureInfo, Error, Joined, NewFile};
use crate::prompt::cell_text;

/// A frame, with its prompt's id and its record's columns as JSON.
type TableRow = (Frame, Rc<(Option<String>, String)>);

pub fn write(source: &Joined, (name, info): (&String, &CaptureInfo), out: &Path) -> Result<(), Error> {
    let file = NewFile::create(out)?;
    let schema = batch(&[], info).map_err(failed(out))?.schema();
    // Dictionary encoding pays only where values repeat, which floats do not.
    let plain = WriterProperties::builder().set_dictionary_enabled(false);
    let properties = ["id", "text", "phase", "columns"]
        .into_iter()
        .fold(plain, |it, name| it.set_column_dictionary_enabled(name.into(), true));
    let mut writer = ArrowWriter::try_new(file.reopen()?, schema, Some(properties.build())).map_err(failed(out))?;
    let mut flush = |rows: &[TableRow]| {
        writer.write(&batch(rows, info).map_err(failed(out))?).and_then(|()| writer.flush()).map_err(failed(out))
    };
    let (mut rows, mut size) = (Vec::new(), 0);
    source.each(Some(name), |outcome, frames| {
        let id = (!outcome.id.is_null()).then(|| cell_text(&outcome.id).into_owned());
        let about = Rc::new((id, serde_json::Value::from(outcome.columns).to_string()));
        for frame in frames {
            size += frame.values.len() + about.1.len() / 4;
            rows.push((frame, about.clone()));
            if size >= BATCH_VALUES {
                size = 0;
                flush(&std::mem::take(&mut rows))?;
            }
        }
        Ok(())
    })?;
    flush(&rows)?;
    writer.into_inner().map_err(failed(out))?.into_inner().map_err(|error| failed(out)(error.into_error()))?;
    file.finish()
}

fn batch(rows: &[TableRow], info: &CaptureInfo) -> Result<RecordBatch, ArrowError> {
    let origins = || rows.iter().map(|(frame, _)| &frame.origin);
    let phases = origins().map(|it| (info.index.is_some() || it.position.is_some()).then(|| it.phase.to_string()));
    let about: [(&str, ArrayRef); 7] = [
        ("prompt", Arc::new(Int64Array::from_iter_values(origins().map(|it| it.prompt as i64)))),
        ("id", Arc::new(StringArray::from_iter(rows.iter().map(|(_, about)| about.0.as_deref())))),
        ("position", Arc::new(Int64Array::from_iter(origins().map(|it| it.position.map(|it| it as i64))))),
        ("token_id", Arc::new(Int32Array::from_iter(origins().map(|it| it.token_id)))),
        ("text", Arc::new(StringArray::from_iter(origins().map(|it| it.text.as_deref())))),
        ("phase", Arc::new(StringArray::from_iter(phases))),
        ("columns", Arc::new(StringArray::from_iter_values(rows.iter().map(|(_, about)| &about.1)))),
    ];
    let mut columns = Vec::from(about.map(|(name, array)| (name.to_owned(), array, true)));
    let width = info.shape[2] as usize;
    let lists = |name: String, values: ArrayRef| {
        let item = Arc::new(Field::new_list_field(values.data_type().clone(), false));
        FixedSizeListArray::try_new(item, width as i32, values, None)
            .map(|lists| (name, Arc::new(lists) as ArrayRef, false))
    };
    for (row, name) in hook_names(info).into_iter().enumerate() {
        let of_row = |row: usize| column(rows.iter().map(|(frame, _)| frame), row, width);
        // A frame's ids follow its rows.
        let ids = info
            .top
            .map(|_| Int32Array::from_iter_values(of_row(info.rows.len() + row).values().iter().map(|&id| id as i32)));
        let ids = ids.map(|ids| lists(format!("{name}.ids"), Arc::new(ids))).transpose()?;
        columns.extend([lists(name, Arc::new(of_row(row)))?].into_iter().chain(ids));
    }
    RecordBatch::try_from_iter_with_nullable(columns)
}
