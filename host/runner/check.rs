//! All that can be found wrong with a pipeline without running it, and what it would do.

use std::path::Path;

use super::{Error, Forecast, LoadedModel, ModelCache, Run};
use crate::engine::{Engine, SessionEstimate, WINDOW_PROMPTS};
use crate::models::OnProgress;
use crate::output::{self, RunFolder};
use crate::pipeline::{Pipeline, Problem, Resolved, Survey};
use crate::prompt::Record;

/// The failing prompts that are reported, at most.
const MAX_FAILURES: usize = 5;
/// The rows that are rehearsed when their media has to be encoded.
const MEDIA_ROWS: usize = 2;

/// What [`check`] found.
#[derive(Debug, Default)]
pub struct Checked {
    /// What keeps it from running, in the order written.
    pub problems: Vec<Problem>,
    /// What it may say, but surely does not mean.
    pub warnings: Vec<Problem>,
    /// What it would do, if it has no problems.
    pub outlook: Option<Estimate>,
}

/// What a sound pipeline would do.
#[derive(Debug)]
pub struct Estimate {
    /// Its model.
    pub loaded: LoadedModel,
    /// Its plan.
    pub resolved: Resolved,
    /// Its prompts and frames, from a sample of its rows.
    pub forecast: Forecast,
    /// Its first prompts.
    pub first: Forecast,
    /// The points of its sweep, of which all else describes the first. 0 without one.
    pub points: usize,
    /// Its shortcuts and its session. None if no prompt of the sample fits the memory.
    pub estimate: Option<SessionEstimate>,
}

/// Loads a pipeline, its rows, its plugins and its model, and makes some of its prompts. Decodes nothing.
pub fn check(path: &Path, overrides: &[String], progress: &OnProgress) -> Checked {
    let (shelf, mut kept, mut checked) = (ModelCache::mapping(), None, Checked::default());
    let reviewed = Pipeline::review(path, overrides, |pipeline, has_model| {
        let placed = |keys: &'static [&str]| move |error| place(pipeline, keys, error);
        let plugins = super::Plugins::load(pipeline).map_err(placed(&["plugins"]))?;
        let mut loaded = None;
        if has_model {
            let model = kept.insert(shelf.get(pipeline.model(), progress).map_err(placed(&["model", "source"]))?);
            let resolved = pipeline.resolve(&model.model, &model.companions)?;
            super::sweep::check_points(pipeline, model).map_err(placed(&["sweep"]))?;
            plugins.dry_run(pipeline, &resolved, &model.info).map_err(placed(&["plugins"]))?;
            loaded = Some((model.clone(), resolved));
        }
        Ok(loaded)
    });
    checked.problems = reviewed.problems;
    if let Some((pipeline, loaded)) = reviewed.rest {
        match pipeline.output_dir().map(|dir| RunFolder::check(&dir)) {
            Some(Err(error @ (output::Error::Exists(_) | output::Error::Unfinished(_) | output::Error::Unfit(_)))) => {
                checked.warnings.push(pipeline.problem(&["output", "dir"], error));
            }
            Some(Err(error)) => checked.problems.push(pipeline.problem(&["output", "dir"], error)),
            _ => {}
        }
        if let Err(error) = dry_run(&pipeline, loaded, reviewed.has_its_prompts, &mut checked) {
            checked.problems.push(place(&pipeline, &["prompts"], error));
        }
    }
    checked.problems.sort_by_key(|it| it.place.as_ref().map(|place| (place.text.name == "--set", place.bytes.start)));
    checked.outlook.take_if(|_| !checked.problems.is_empty());
    checked
}

fn place(pipeline: &Pipeline, keys: &[&str], error: Error) -> Problem {
    match error {
        Error::Pipeline(problem) => problem,
        Error::Plugin(error) => pipeline.problem(&["plugins", &error.plugin], &error),
        Error::Llama(error @ crate::llama::Error::Projector { .. }) => pipeline.problem(&["model", "projector"], error),
        Error::Llama(error @ crate::llama::Error::Lora { .. }) => pipeline.problem(&["model", "lora"], error),
        Error::Llama(error @ crate::llama::Error::NoGpu { .. }) => pipeline.problem(
            &["model", if pipeline.model().options.devices.is_empty() { "gpu_layers" } else { "device" }],
            error,
        ),
        other => pipeline.problem(keys, other),
    }
}

fn dry_run(
    pipeline: &Pipeline,
    loaded: Option<(LoadedModel, Resolved)>,
    has_its_prompts: bool,
    checked: &mut Checked,
) -> Result<(), Error> {
    let run = match Run::prepare(pipeline, None) {
        // What is left of `prompts` may name no rows, or no columns by which to find a header.
        Err(_) if !has_its_prompts => return Ok(()),
        run => run?,
    };
    let missing = pipeline.missing_columns(&run.survey.sample[0].columns);
    let is_sound = missing.is_empty() || pipeline.skips_errors();
    if pipeline.skips_errors() { &mut checked.warnings } else { &mut checked.problems }.extend(missing);
    let Some((loaded, resolved)) = loaded.filter(|_| is_sound && has_its_prompts) else { return Ok(()) };

    let forecast = |survey: &Survey, rows: &[Record]| {
        Forecast::new(
            &resolved,
            &loaded.model,
            survey,
            rows,
            run.plugins.open(pipeline, &resolved, &loaded.info, None)?.parts,
        )
    };
    let has_media = resolved.plan.prompts.media.projector.is_some();
    let first = run.input.records().take(if has_media { MEDIA_ROWS } else { 3 }).collect::<Result<Vec<_>, _>>()?;
    let mut first = forecast(&run.survey, &first)?;
    let forecast = if has_media { first.clone() } else { forecast(&run.survey, &run.survey.sample)? };
    if forecast.is_exact && forecast.prompts == 0 {
        checked.problems.push(pipeline.problem(&["prompts", "window"], super::NO_WINDOW));
    }
    if first.sample.is_empty() {
        first = forecast.clone();
    }

    let failures = indexmap::IndexSet::<_>::from_iter(first.failures.iter().chain(&forecast.failures));
    let list = if pipeline.skips_errors() { &mut checked.warnings } else { &mut checked.problems };
    list.extend(failures.into_iter().take(MAX_FAILURES).map(|failure| {
        let capture = resolved.captures.keys().find(|name| failure.contains(&format!("): capture `{name}`: ")));
        pipeline.problem(&capture.map_or(vec!["prompts"], |name| vec!["capture", name, "tokens"]), failure)
    }));
    if let Some((prompt, _)) = first.sample.first() {
        checked.warnings.extend(pipeline.warnings(&resolved, &loaded.model, prompt, forecast.prompts));
    }
    checked.warnings.extend(pipeline.mismatches(&resolved, &loaded.info));
    let dir = pipeline.output_dir().unwrap_or("runs".into());
    if let Err(error) = forecast
        .check_room(&dir, super::checkpointer::stored(pipeline, &run.manifest(&resolved, &loaded, None)).values())
    {
        checked.warnings.push(pipeline.problem(&["capture"], error));
    }
    let engine = Engine::drafting(&loaded.model, resolved.session.clone(), resolved.draft.clone())?;
    let mut lengths = Vec::from_iter(forecast.sample.iter().chain(&first.sample).map(|(it, _)| it.tokens.len()));
    if let Some(refusal) = lengths.iter().max().and_then(|&longest| engine.refusal(&resolved.plan, longest)) {
        let list = if pipeline.skips_errors() { &mut checked.warnings } else { &mut checked.problems };
        list.push(pipeline.problem(&["session", "memory"], format!("a prompt does not fit: {refusal}")));
    }
    // The sample stands for one window of the run, which is what a session is sized for.
    lengths.extend(lengths.is_empty().then_some(1));
    let window = Vec::from_iter(lengths.into_iter().cycle().take((forecast.prompts as usize).clamp(1, WINDOW_PROMPTS)));
    let estimate = engine.estimate(&resolved.plan, &window)?;
    checked.outlook =
        Some(Estimate { loaded, resolved, forecast, first, points: pipeline.sweep_values().len(), estimate });
    Ok(())
}
