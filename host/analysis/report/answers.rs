//! The report's table that compares the first prompts' answers across runs.

use std::path::PathBuf;

use serde_json::{Value as Json, json};

use super::display::{rounded, shortened};
use crate::output::{Error, Reader};

const MAX_PROMPTS: usize = 30;
const MAX_RUNS: usize = 48;

/// Returns null if nothing was generated. `scores` is empty, or has a probe's score for each prompt of each run.
pub fn side_by_side(runs: &[PathBuf], scores: &[Vec<Option<f32>>]) -> Result<Json, Error> {
    let (mut columns, mut has_answers, mut total) = (Vec::new(), false, 0);
    for (index, run) in runs.iter().enumerate().take(MAX_RUNS) {
        let (reader, mut cells) = (Reader::of_results(run)?, Vec::new());
        total = total.max(reader.manifest().counts.prompts);
        for read in reader.take(MAX_PROMPTS) {
            let (outcome, _) = read?;
            let answer = outcome.answer.as_ref();
            has_answers |= answer.is_some();
            let score = scores.get(index).and_then(|scores| *scores.get(cells.len())?).map(rounded);
            cells.push(json!({
                "score": score,
                "prompt": shortened(&outcome.prompt_tokens.concat()),
                "own": (["text", "prompt"].iter().find_map(|name| outcome.columns.get(*name)?.as_str()).map(shortened)),
                "text": answer.map(|it| shortened(&it.text)), "finish": answer.map(|it| it.finish), "error": outcome.error,
            }));
        }
        columns.push(json!({"name": run.file_name().map(|name| name.to_string_lossy()), "cells": cells}));
    }
    Ok(if has_answers { json!({"runs": runs.len(), "prompts": total, "columns": columns}) } else { Json::Null })
}
