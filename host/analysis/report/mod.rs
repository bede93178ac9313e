//! One HTML page about a run or a sweep. The page draws itself from JSON, and puts users' text only into text nodes.

mod answers;
mod display;
mod drawings;
mod excerpts;
mod features;
mod frames;
mod patches;

use std::io::Write;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use serde_json::json;

use super::{Labelling, Probe, unfit};
use crate::output::{Error, Manifest, NewFile, SweepSummary};

const PAGE: &str = include_str!("page.html");
const SCRIPT: &str = concat!(include_str!("elements.js"), include_str!("drawings.js"), include_str!("sections.js"));

#[derive(Debug, Clone, Default, serde::Deserialize)]
pub struct ReportOptions {
    /// The only capture to show. Default: all that were saved.
    pub capture: Option<String>,
    /// The column that colours the scatter plot. If it has two classes, probes are trained on it too.
    pub labelling: Option<Labelling>,
    /// A saved probe, whose score shades the text.
    pub probe: Option<PathBuf>,
}

/// Writes the page of a run or a sweep. A sweep's charts are those of its first point, and a probe scores all.
///
/// Returns how the rows that a probe scores differ from those that it was fitted on.
pub fn report(folder: &Path, options: &ReportOptions, out: &Path) -> Result<Vec<String>, Error> {
    let sweep = SweepSummary::read(folder)?;
    let runs = match &sweep {
        Some(sweep) => {
            Vec::from_iter(sweep.points.iter().filter(|point| point.prompts > 0).map(|point| folder.join(&point.dir)))
        }
        None => vec![folder.to_owned()],
    };
    let first = runs.first().ok_or_else(|| unfit("no point of the sweep has finished"))?;
    let (manifest, mut file) = (Manifest::read(first)?, NewFile::create(out)?);
    let probe = options.probe.as_ref().map(|path| Probe::read(path, manifest.model.layers)).transpose()?;
    let needs_frames = options.capture.is_some() || options.labelling.is_some() || probe.is_some();
    let captures = manifest
        .saved(options.capture.as_deref())
        .or_else(|error| if needs_frames { Err(error) } else { Ok(Vec::new()) })?;
    let section = |(name, _): &(&String, _)| frames::section(first, name, options.labelling.as_ref(), probe.as_ref());
    let sections = captures.iter().map(section).collect::<Result<Vec<_>, _>>()?;
    let (mut scores, mut mismatches) = (Vec::new(), IndexSet::new());
    for (probe, run) in probe.iter().flat_map(|probe| runs.iter().map(move |run| (probe, run))) {
        let targets = probe.targets(&Manifest::read(run)?, options.capture.as_deref())?;
        // Each capture of the first run is shaded, and the best one of each run is scored.
        let shown = targets.iter().take(if run == first { usize::MAX } else { 1 });
        mismatches.extend(shown.flat_map(|target| target.mismatches.clone()));
        let predictions = targets.first().map(|target| probe.predict(run, target)).transpose()?.into_iter().flatten();
        scores.push(predictions.map(|it| Ok(it?.probability)).collect::<Result<Vec<_>, Error>>()?);
    }
    if probe.is_some() && scores.iter().all(Vec::is_empty) {
        return Err(unfit("no capture has a row of the probe's layer and width"));
    }

    let name = std::path::absolute(folder).ok().and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
    let mut pipeline = manifest.pipeline.clone();
    // Prompts are shown in their place, and may be many.
    pipeline
        .pointer_mut("/prompts/items")
        .into_iter()
        .for_each(|items| *items = format!("{} rows", manifest.inputs.rows).into());
    let data = json!({
        "name": name, "manifest": Manifest { pipeline, ..manifest }, "captures": sections,
        "points": sweep.as_ref().map(|sweep| &sweep.points),
        "sweep": sweep.map(|sweep| sweep_table(&sweep, &scores)), "answers": answers::side_by_side(&runs, &scores)?,
    });
    // Escaping `<` keeps the data from closing its script element.
    let data = data.to_string().replace('<', "\\u003c");
    file.with(|out| {
        write!(
            out,
            "{PAGE}<script type=\"application/json\" id=\"data\">{data}</script>\n<script>\n{SCRIPT}</script>\n"
        )
    })?;
    file.finish().map(|()| mismatches.into_iter().collect())
}

/// The sweep's table, with a column for each finished run's mean probe score if there are scores.
fn sweep_table(sweep: &SweepSummary, scores: &[Vec<Option<f32>>]) -> Vec<Vec<String>> {
    let (mut table, mut finished) = (sweep.table(), scores.iter());
    let mut mean = |has_run: bool| {
        let scores = Vec::from_iter(has_run.then(|| finished.next())??.iter().flatten().map(|&it| f64::from(it)));
        (!scores.is_empty()).then(|| format!("{:.3}", scores.iter().sum::<f64>() / scores.len() as f64))
    };
    let means = sweep.points.iter().map(|point| mean(point.prompts > 0).unwrap_or_default());
    let column = ["mean probe score".to_owned()].into_iter().chain(means).filter(|_| !scores.is_empty());
    table.iter_mut().zip(column).for_each(|(row, cell)| row.push(cell));
    table
}
