//! Exports a capture in the layout of `datasets.Dataset.save_to_disk`: an Arrow stream and two JSON files.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, FixedSizeListArray, Int32Array, ListArray, RecordBatch};
use arrow_buffer::OffsetBuffer;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{ArrowError, DataType, Field, Schema};
use serde_json::{Value as Json, json};

use super::common::{BATCH_VALUES, column, failed, hook_names, new_folder};
use crate::engine::Frame;
use crate::output::file::rename_folder;
use crate::output::{CaptureInfo, Error, Joined};

const DATA: &str = "data-00000-of-00001.arrow";

pub fn write(source: &Joined, (name, info): (&String, &CaptureInfo), out: &Path) -> Result<(), Error> {
    if info.top.is_some() {
        return Err(Error::Unfit(format!(
            "`{name}` has ids, for which SAELens's cache has no place; export it as Parquet"
        )));
    }
    let folder = new_folder(out)?;
    let (mut writer, mut context, mut waiting) = (None, 0, Vec::new());
    let mut flush = |frames: Vec<Frame>, context: usize| {
        let batch = batch(&frames, info, context)?;
        match &mut writer {
            Some(writer) => writer,
            none => {
                none.insert(StreamWriter::try_new_buffered(File::create(folder.path().join(DATA))?, &batch.schema())?)
            }
        }
        .write(&batch)
    };
    source.each(Some(name), |outcome, frames| {
        if outcome.error.is_some() {
            return Ok(());
        }
        let (number, count) = (outcome.prompt, frames.len());
        if context == 0 {
            context = count;
        }
        if count != context || count == 0 {
            let advice = "SAELens needs equally many in each, so use `prompts.window` and `tokens: prompt`";
            return Err(Error::Unfit(format!(
                "prompt {number} has {count} frames, after prompts of {context}; {advice}"
            )));
        }
        if frames.iter().any(|frame| frame.origin.token_id.is_none()) {
            let advice = "it is pooled, of media, or of a capture of only some tokens that has no index";
            return Err(Error::Unfit(format!("a frame of prompt {number} has no known token: {advice}")));
        }
        waiting.extend(frames);
        if waiting.len() * waiting[0].values.len() >= BATCH_VALUES {
            flush(std::mem::take(&mut waiting), context).map_err(failed(out))?;
        }
        Ok(())
    })?;
    if context == 0 {
        return Err(Error::Unfit(format!("`{name}` has no frames")));
    }
    if !waiting.is_empty() {
        flush(waiting, context).map_err(failed(out))?;
    }

    let fingerprint = crate::models::sha256_of(json!([source.manifest, name]).to_string().as_bytes());
    let state = json!({
        "_data_files": [{"filename": DATA}], "_fingerprint": fingerprint[..16], "_format_columns": null,
        "_format_kwargs": {}, "_format_type": null, "_output_all_columns": false, "_split": null,
    });
    let about =
        json!({"citation": "", "description": "", "features": features(info, context), "homepage": "", "license": ""});
    let finish = || {
        if let Some(writer) = writer {
            writer.into_inner()?.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        }
        fs::write(folder.path().join("state.json"), format!("{state:#}\n"))?;
        fs::write(folder.path().join("dataset_info.json"), format!("{about:#}\n"))?;
        Ok::<_, ArrowError>(rename_folder(folder.path(), out)?)
    };
    finish().map_err(failed(out))
}

fn features(info: &CaptureInfo, context: usize) -> Json {
    let array = json!({"shape": [context, info.shape[2]], "dtype": "float32", "_type": "Array2D"});
    let tokens = json!({"feature": {"dtype": "int32", "_type": "Value"}, "length": context, "_type": "Sequence"});
    hook_names(info).into_iter().map(|name| (name, array.clone())).chain([("token_ids".into(), tokens)]).collect()
}

fn batch(frames: &[Frame], info: &CaptureInfo, context: usize) -> Result<RecordBatch, ArrowError> {
    let width = info.shape[2] as usize;
    if frames.len().saturating_mul(width) > i32::MAX as usize {
        return Err(ArrowError::OffsetOverflowError(frames.len().saturating_mul(width)));
    }
    let item = |kind: &DataType| Arc::new(Field::new_list_field(kind.clone(), true));
    let nest = |values: ArrayRef, length: usize| {
        let offsets = OffsetBuffer::from_lengths(std::iter::repeat_n(length, values.len() / length));
        ListArray::try_new(item(values.data_type()), offsets, values, None).map(|list| Arc::new(list) as ArrayRef)
    };
    let extension = [
        ("ARROW:extension:name".to_owned(), "datasets.features.features.Array2DExtensionType".to_owned()),
        ("ARROW:extension:metadata".to_owned(), json!([[context, width], "float32"]).to_string()),
    ];
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for (row, name) in hook_names(info).into_iter().enumerate() {
        let array = nest(nest(Arc::new(column(frames.iter(), row, width)), width)?, context)?;
        fields.push(Field::new(name, array.data_type().clone(), true).with_metadata(extension.clone()));
        columns.push(array);
    }
    let tokens = Int32Array::from_iter(frames.iter().map(|frame| frame.origin.token_id));
    let tokens: ArrayRef =
        Arc::new(FixedSizeListArray::try_new(item(&DataType::Int32), context as i32, Arc::new(tokens), None)?);
    fields.push(Field::new("token_ids", tokens.data_type().clone(), true));
    columns.push(tokens);
    let notes = [("huggingface".to_owned(), json!({"info": {"features": features(info, context)}}).to_string())];
    RecordBatch::try_new(Arc::new(Schema::new_with_metadata(fields, notes)), columns)
}
