//! Finds all that is wrong with a pipeline without running it, and estimates what it would do.

use std::path::Path;

use super::plugins::Plugins;
use super::run::{NO_WINDOW, SurveyedInput, stored_captures};
use super::{Error, Forecast, LoadedModel};
use crate::engine::{CHUNK_PROMPTS, Engine, SessionEstimate};
use crate::models::OnProgress;
use crate::output::{self, RunFolder};
use crate::pipeline::{Pipeline, Problem, Resolved, Review};
use crate::prompt::Record;

/// The most failing prompts that are reported.
const MAX_FAILURES: usize = 5;
/// How many records are made into prompts when their media has to be encoded, which is slow.
const MEDIA_RECORDS: usize = 2;

/// What [`check`] found.
#[derive(Debug, Default)]
pub struct Checked {
    /// What keeps the pipeline from running, in the order written.
    pub problems: Vec<Problem>,
    /// Settings that are legal, but probably mistakes.
    pub warnings: Vec<Problem>,
    /// None if there are problems.
    pub estimate: Option<Estimate>,
}

/// What a sound pipeline would do. For a sweep, it describes the first run.
#[derive(Debug)]
pub struct Estimate {
    pub loaded: LoadedModel,
    pub resolved: Resolved,
    /// The numbers of prompts and frames, judged from a sample of the records.
    pub forecast: Forecast,
    /// The first few prompts.
    pub first: Forecast,
    /// The number of runs in the sweep. 0 without one.
    pub sweep_runs: usize,
    /// The fast paths and the session's size. None if no prompt of the sample fits the memory.
    pub session: Option<SessionEstimate>,
}

/// Loads a pipeline, its model, its plugins and its records, and makes some of its prompts. Decodes nothing.
pub fn check(path: &Path, overrides: &[String], progress: &OnProgress) -> Checked {
    let mut checked = Checked::default();
    checked.problems = match Pipeline::review(path, overrides) {
        Ok(mut review) => {
            checked.estimate = examine(&mut review, progress, &mut checked.warnings);
            review.finish()
        }
        Err(problems) => problems,
    };
    checked.problems.sort_by_key(|it| it.place.as_ref().map(|place| (place.is_override(), place.bytes.start)));
    checked.estimate.take_if(|_| !checked.problems.is_empty());
    checked
}

/// Checks each part whose inputs are sound, so that one problem hides as few others as it can.
fn examine(review: &mut Review, progress: &OnProgress, warnings: &mut Vec<Problem>) -> Option<Estimate> {
    let model = load_model(review, progress);
    let has_prompts = !review.has_problem(&["prompts"]);
    let plugins = load_plugins(review, model.as_ref());
    let Review { pipeline, problems } = &*review;
    if let Some((loaded, _)) = &model
        && let Err(error) = super::sweep::check_points(pipeline, loaded)
    {
        problems.add(place(pipeline, &["sweep"], error));
        review.resolve_sweep(&loaded.model, &loaded.companions);
    }
    match pipeline.output_dir().map(|dir| RunFolder::check(&dir)) {
        Some(Err(error @ (output::Error::Exists(_) | output::Error::Unfinished(_) | output::Error::Unfit(_)))) => {
            warnings.push(pipeline.problem(&["output", "dir"], error));
        }
        Some(Err(error)) => problems.add(pipeline.problem(&["output", "dir"], error)),
        _ => {}
    }

    let input = match SurveyedInput::read(pipeline) {
        // What is left of `prompts` may name no records, or no columns by which to find a header.
        Err(_) if !has_prompts => return None,
        surveyed => problems.keep(surveyed)?,
    };
    let missing = pipeline.missing_columns(&input.survey.sample[0].columns);
    let can_prompt = has_prompts && (missing.is_empty() || pipeline.skips_errors());
    missing.into_iter().for_each(|problem| fail_prompt(review, warnings, problem));
    let ((loaded, resolved), plugins) = model.zip(plugins).filter(|_| can_prompt)?;
    problems.keep(
        dry_run(review, &input, &plugins, loaded, resolved, warnings).map_err(|it| place(pipeline, &["prompts"], it)),
    )
}

fn load_model(review: &mut Review, progress: &OnProgress) -> Option<(LoadedModel, Resolved)> {
    if review.has_problem(&["model", "source"]) {
        return None;
    }
    let loaded = LoadedModel::new(review.pipeline.model(), progress);
    let loaded = review.problems.keep(loaded.map_err(|error| place(&review.pipeline, &["model", "source"], error)))?;
    let resolved = review.resolve(&loaded.model, &loaded.companions)?;
    Some((loaded, resolved))
}

/// Loads the plugins and, given a model, opens them. `Plugins` stops at the first that fails, so that one is left out
/// and the rest are tried again.
fn load_plugins(review: &mut Review, model: Option<&(LoadedModel, Resolved)>) -> Option<Plugins> {
    loop {
        let pipeline = &review.pipeline;
        let opened = Plugins::load(pipeline).and_then(|plugins| {
            model.iter().try_for_each(|(loaded, resolved)| plugins.dry_run(pipeline, resolved, &loaded.info))?;
            Ok(plugins)
        });
        match opened.map_err(|error| place(pipeline, &["plugins"], error)) {
            Ok(plugins) => return Some(plugins),
            Err(problem) => review.reject_plugin(problem).then_some(())?,
        }
    }
}

/// Turns an error into a problem at the key that caused it, or else at `keys`.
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

/// Reports what would fail some prompts. With `on_error: skip` that is only a warning.
fn fail_prompt(review: &Review, warnings: &mut Vec<Problem>, problem: Problem) {
    if review.pipeline.skips_errors() { warnings.push(problem) } else { review.problems.add(problem) }
}

/// Makes prompts of a sample of the records, runs the selectors on them, and sizes the output and the session.
fn dry_run(
    review: &Review,
    SurveyedInput { input, survey, .. }: &SurveyedInput,
    plugins: &Plugins,
    loaded: LoadedModel,
    resolved: Resolved,
    warnings: &mut Vec<Problem>,
) -> Result<Estimate, Error> {
    let pipeline = &review.pipeline;
    let forecast = |records: &[Record]| {
        let hooks = plugins.open(pipeline, &resolved, &loaded.info, None)?.hooks;
        Forecast::new(&resolved, &loaded.model, survey, records, hooks)
    };
    let has_media = resolved.plan.prompts.media.projector.is_some();
    let first = input.records().take(if has_media { MEDIA_RECORDS } else { 3 }).collect::<Result<Vec<_>, _>>()?;
    let mut first = forecast(&first)?;
    let forecast = if has_media { first.clone() } else { forecast(&survey.sample)? };
    if forecast.is_exact && forecast.prompts == 0 {
        review.problems.add(pipeline.problem(&["prompts", "window"], NO_WINDOW));
    }
    if first.sample.is_empty() {
        first = forecast.clone();
    }

    let failures = indexmap::IndexSet::<_>::from_iter(first.failures.iter().chain(&forecast.failures));
    for (message, capture) in failures.into_iter().take(MAX_FAILURES) {
        let keys = capture.map_or(vec!["prompts"], |it| match resolved.captures[it].patch {
            Some(_) => vec!["patch"],
            None => vec!["capture", &resolved.plan.captures[it].name, "tokens"],
        });
        fail_prompt(review, warnings, pipeline.problem(&keys, message));
    }
    if let Some((prompt, _)) = first.sample.first() {
        warnings.extend(pipeline.warnings(&resolved, &loaded.model, prompt, forecast.prompts));
    }
    warnings.extend(pipeline.mismatches(&resolved, &loaded.info));
    let stored = stored_captures(pipeline, &resolved.captures);
    if let Err(error) = forecast.check_room(&pipeline.output_dir().unwrap_or("runs".into()), stored.values()) {
        warnings.push(pipeline.problem(&["capture"], error));
    }
    let engine = Engine::drafting(&loaded.model, resolved.session.clone(), resolved.draft.clone())?;
    let mut lengths = Vec::from_iter(forecast.sample.iter().chain(&first.sample).map(|(it, _)| it.tokens.len()));
    if let Some(refusal) = lengths.iter().max().and_then(|&longest| engine.refusal(&resolved.plan, longest)) {
        let problem = pipeline.problem(&["session", "memory"], format!("a prompt does not fit: {refusal}"));
        fail_prompt(review, warnings, problem);
    }
    // The sample stands for one chunk of the run, which is what a session is sized for.
    lengths.extend(lengths.is_empty().then_some(1));
    let chunk = Vec::from_iter(lengths.into_iter().cycle().take((forecast.prompts as usize).clamp(1, CHUNK_PROMPTS)));
    let session = engine.estimate(&resolved.plan, &chunk)?;
    Ok(Estimate { loaded, resolved, forecast, first, sweep_runs: pipeline.sweep_values().len(), session })
}
