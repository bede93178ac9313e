//! The report's section for one capture, computed from a sample of its frames.

use std::collections::BTreeMap;
use std::path::Path;

use indexmap::IndexSet;
use ndarray::{Array2, ArrayView1, ArrayView2};
use rayon::prelude::*;
use serde_json::{Value as Json, json};

use super::display::{pieces, rounded, shortened};
use super::drawings::drawing;
use crate::analysis::labels::{self, ColumnLookup};
use crate::analysis::probe::Splits;
use crate::analysis::{Labelling, LayerScore, Probe, ProbeOptions, pca, random_key, unfit};
use crate::engine::{Frame, Label};
use crate::output::{Error, Reader};

const MAX_FRAMES: usize = 2000;
/// The most values that the sample holds.
const MAX_VALUES: usize = 128 << 20;
const SHADED_PROMPTS: usize = 12;
const SHADED_TOKENS: usize = 300;

struct SampledFrame {
    frame: Frame,
    /// The prompt's text, or if the prompt has several frames, the text that leads up to this one's token.
    text: String,
    label: String,
    group: String,
}

pub fn section(folder: &Path, name: &str, labelling: Option<&Labelling>, probe: Option<&Probe>) -> Result<Json, Error> {
    let reader = Reader::of_capture(folder, name)?;
    let info = reader.manifest().captures[name].clone();
    let drawing = drawing(folder, name, &info)?;
    if info.top.is_some() || info.patch.is_some() {
        // Such frames are no points in one space, so they have no norms or components.
        return Ok(
            json!({"name": name, "frames": info.shape[0], "width": info.shape[2], "dots": [], "drawing": drawing}),
        );
    }
    let (width, lookup) =
        (info.shape[2] as usize, labelling.map(|it| ColumnLookup::new(it, reader.manifest())).transpose()?);
    let targets = probe.map(|probe| probe.targets(reader.manifest(), Some(name))).transpose()?;
    let scorer = probe.zip(targets.and_then(|targets| Some(targets.first()?.row)));
    let room = (MAX_VALUES / info.rows.len().saturating_mul(width)).clamp(1, MAX_FRAMES);

    // Keeping the frames with the lowest random keys gives a uniform sample in one pass.
    let (mut sample, mut spellings, mut shaded, mut count) = (BTreeMap::new(), BTreeMap::new(), Vec::new(), 0);
    for read in reader {
        let (outcome, frames) = read?;
        if frames.iter().any(|frame| !frame.values.iter().all(|value| value.is_finite())) {
            return Err(unfit(format!("a frame of prompt {} is not finite", outcome.prompt)));
        }
        let pieces = pieces(&outcome);
        if shaded.len() < SHADED_PROMPTS
            && frames.iter().filter(|frame| frame.origin.position.is_some()).count() > usize::from(scorer.is_none())
        {
            shaded.push(heatmap(outcome.prompt, &pieces, &frames, width, scorer));
        }
        let cell = |name: Option<&String>| {
            lookup.as_ref().zip(name).map(|(lookup, name)| lookup.text(&outcome, name)).transpose()
        };
        let is_per_token = frames.len() > 1;
        for frame in frames {
            let key = random_key(0, count);
            count += 1;
            if sample.len() < room || sample.last_key_value().is_some_and(|(&last, _)| key < last) {
                let end = frame
                    .origin
                    .position
                    .filter(|_| is_per_token)
                    .map_or(outcome.prompt_tokens.len(), |it| it.saturating_add(1))
                    .min(pieces.len());
                let text = shortened(&pieces[if is_per_token { end.saturating_sub(40) } else { 0 }..end].concat());
                let label = cell(labelling.map(|it| &it.label))?.unwrap_or_default();
                let label = spellings.entry(labels::canonical(&label)).or_insert(label).clone();
                let group = lookup.as_ref().map(|lookup| lookup.group(&outcome)).transpose()?.unwrap_or_default();
                sample.insert(key, (count, SampledFrame { frame, text, label, group }));
            }
            if sample.len() > room {
                sample.pop_last();
            }
        }
    }
    let dots = Vec::from_iter(BTreeMap::from_iter(sample.into_values()).into_values());

    let matrix =
        |row: usize| Array2::from_shape_fn((dots.len(), width), |(dot, at)| dots[dot].frame.values[row * width + at]);
    let rows = Vec::from_iter(0..if dots.is_empty() { 0 } else { info.rows.len() });
    let layer_scores = labelling.map(|labelling| layer_scores(&dots, labelling, &info.rows, matrix));
    Ok(json!({
        "name": name, "frames": count, "width": width, "label": labelling.map(|it| &it.label),
        "rows": Vec::from_par_iter(rows.par_iter().map(|&row| describe(&info.rows[row], matrix(row).view()))),
        "dots": Vec::from_iter(dots.iter().map(|dot| json!({"prompt": dot.frame.origin.prompt, "text": dot.text, "label": dot.label}))),
        "probe": match layer_scores {
            Some(Ok(layer_scores)) => layer_scores,
            Some(Err(error)) if labelling.is_some_and(|it| it.positive.is_some()) => return Err(error),
            Some(Err(why)) => json!({"absent": why.to_string()}),
            None => Json::Null,
        },
        "drawing": drawing, "shaded": shaded, "scored_row": scorer.map(|(_, row)| row),
    }))
}

/// A prompt's tokens, from shortly before its first frame. Those that have a frame get their norms and probe score.
fn heatmap(prompt: u64, pieces: &[&str], frames: &[Frame], width: usize, scorer: Option<(&Probe, usize)>) -> Json {
    let by_position = BTreeMap::from_iter(frames.iter().filter_map(|frame| Some((frame.origin.position?, frame))));
    let start = by_position.keys().next().map_or(0, |first| first.saturating_sub(SHADED_TOKENS / 5));
    let token = |(position, text): (usize, &&str)| {
        let rows =
            by_position.get(&position).map(|frame| Vec::from_iter(frame.values.chunks(width).map(ArrayView1::from)));
        let norms = rows.as_ref().map(|rows| Vec::from_iter(rows.iter().map(|row| rounded(row.dot(row).sqrt()))));
        let score = rows.zip(scorer).map(|(rows, (probe, row))| rounded(probe.probability(rows[row])));
        json!({"text": text, "norms": norms, "score": score})
    };
    let tokens = Vec::from_iter(pieces.iter().enumerate().skip(start).take(SHADED_TOKENS).map(token));
    json!({"prompt": prompt, "cut": [start > 0, start.saturating_add(tokens.len()) < pieces.len()], "tokens": tokens})
}

/// One row's norm percentiles and first two principal components. `frames` must not be empty.
fn describe(row: &Label, frames: ArrayView2<f32>) -> Json {
    let mut norms = Vec::from_iter(frames.rows().into_iter().map(|frame| frame.dot(&frame).sqrt()));
    norms.sort_by(f32::total_cmp);
    let centred = &frames - &pca::mean(frames, 0..frames.nrows()).mapv(|value| value as f32);
    let places = centred.dot(&pca::components(centred.view(), 2, 100, 1e-3).t());
    let total = centred.pow2().sum().max(f32::MIN_POSITIVE);
    json!({
        "name": row.to_string(), "layer": row.layer,
        "norms": ([10, 50, 90].map(|percent| rounded(norms[(norms.len() - 1) * percent / 100]))),
        "explained": ([0, 1].map(|axis| rounded(places.column(axis).pow2().sum() / total))),
        "places": Vec::from_iter(places.rows().into_iter().map(|place| [place[0], place[1]].map(rounded))),
    })
}

/// Cross-validates a probe for each row on the sample, as `tapline probe` does on all frames.
fn layer_scores(
    dots: &[SampledFrame],
    labelling: &Labelling,
    rows: &[Label],
    matrix: impl Fn(usize) -> Array2<f32> + Sync,
) -> Result<Json, Error> {
    let labels = Vec::from_iter(dots.iter().map(|dot| labels::canonical(&dot.label)));
    let (positive, mut names) = (labels::positive(&labels.iter().cloned().collect(), labelling)?, IndexSet::new());
    let classes = Vec::from_iter(labels.iter().map(|label| *label == positive));
    let groups = Vec::from_iter(dots.iter().map(|dot| names.insert_full(&dot.group).0));
    let splits = Splits::new(&classes, &groups, true, &ProbeOptions::default())?;
    let scores: Vec<LayerScore> = Vec::from_par_iter(
        (0..rows.len()).into_par_iter().map(|row| splits.run(&rows[row], matrix(row).view(), None).0),
    );
    Ok(json!({"positive": positive, "folds": splits.folds, "layers": scores}))
}
