//! Parquet. Lists and structs become JSON arrays and objects, and bytes that are not UTF-8 become base64.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use serde_json::Value as Json;

use super::RawRecords;

pub const MAGIC: &[u8] = b"PAR1";

pub fn records(file: &File) -> Result<RawRecords, String> {
    let file = file.try_clone().map_err(|error| error.to_string())?;
    let mut records = catch_panic(|| Ok(SerializedFileReader::new(file)?.into_iter()))?;
    let mut next = move || {
        let record = records.next().transpose()?;
        Ok(record.map(|record| record.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()))
    };
    Ok(Box::new(
        (1..).map_while(move |number| Some(catch_panic(&mut next).transpose()?.map(|columns| (number, columns)))),
    ))
}

fn value(field: &Field) -> Json {
    match field {
        // Converts through text, so that 0.1 is not widened to 0.10000000149011612.
        Field::Float(value) => value.to_string().parse::<f64>().map_or(Json::Null, Json::from),
        // Older writers store text as plain bytes.
        Field::Bytes(bytes) if let Ok(text) = str::from_utf8(bytes.data()) => text.into(),
        other => other.to_json_value(),
    }
}

/// Turns a panic into an error. The `parquet` crate panics on some damaged files and on unknown types.
fn catch_panic<T>(call: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T, String> {
    let result =
        catch_unwind(AssertUnwindSafe(call)).map_err(|_| "it is damaged, or has a column of an unusual type")?;
    result.map_err(|error| format!("it cannot be read as Parquet: {error}"))
}
