//! Chooses the drawing that suits a capture's point or read-out, and gathers its data.

use std::path::Path;

use serde_json::{Value as Json, json};

use super::display::rounded;
use super::{excerpts, features, patches};
use crate::engine::Point;
use crate::output::{CaptureInfo, Error, Reader};

/// Returns null for a capture that has no drawing of its own.
pub fn drawing(folder: &Path, name: &str, info: &CaptureInfo) -> Result<Json, Error> {
    let open = || Reader::of_capture(folder, name);
    let is_at = |point: Point| info.rows.iter().all(|row| row.point == Some(point));
    let (kind, content) = match info.readout.as_deref() {
        _ if info.patch.is_some() => ("patch", patches::mean(open()?)?),
        Some("logits") if info.top.is_some() || names_tokens(open()?, name)? => {
            ("lens", excerpts::excerpts(open()?, info, name)?)
        }
        Some("attribution") => ("attribution", means(open()?, name)?),
        Some("sae") => ("features", features::contexts(open, info)?),
        None if is_at(Point::AttnPattern) => ("pattern", excerpts::excerpts(open()?, info, name)?),
        None if is_at(Point::Router) => ("experts", excerpts::excerpts(open()?, info, name)?),
        _ => return Ok(Json::Null),
    };
    let rows = Vec::from_iter(info.rows.iter().map(|row| json!({"name": row.to_string(), "layer": row.layer})));
    Ok(
        json!({"kind": kind, "content": content, "rows": rows, "heads": info.heads, "units": info.units, "keys": info.keys}),
    )
}

fn names_tokens(reader: Reader, name: &str) -> Result<bool, Error> {
    for read in reader {
        let (outcome, frames) = read?;
        if !frames.is_empty() {
            return Ok(outcome.of.contains_key(name));
        }
    }
    Ok(false)
}

/// The mean of all frames, and the first prompt's text for each named token.
fn means(reader: Reader, name: &str) -> Result<Json, Error> {
    let (mut sums, mut count, mut of) = (Vec::new(), 0u64, None);
    for read in reader {
        let (outcome, frames) = read?;
        let texts = |ids: &Vec<i32>| Vec::from_iter(ids.iter().map(|&id| excerpts::text(&outcome, id)));
        of = of.or_else(|| outcome.of.get(name).map(texts));
        for frame in &frames {
            sums.resize(frame.values.len(), 0.0);
            sums.iter_mut().zip(&*frame.values).for_each(|(sum, &value)| *sum += f64::from(value));
            count += 1;
        }
    }
    let means = Vec::from_iter(sums.iter().map(|sum| rounded((sum / count as f64) as f32)));
    Ok(json!({"of": of.unwrap_or_default(), "frames": count, "means": means}))
}
