//! A sweep runs each combination of the swept values, called a point, into a folder of its own.

use std::path::{Path, PathBuf};

use super::plugins::Plugins;
use super::run::{Claim, Run, SurveyedInput, claim};
use super::{Error, Event, LoadedModel, Report, RunOptions, Runner};
use crate::output::SweepSummary;
use crate::pipeline::Pipeline;

/// A sweep that has finished.
#[derive(Debug)]
#[non_exhaustive]
pub struct SweepReport {
    /// The folder that holds a run folder for each point.
    pub dir: PathBuf,
    /// Each point's values, folder name and counts.
    pub summary: SweepSummary,
}

impl Runner {
    /// Runs each point of a pipeline's `sweep` like [`run`](Self::run), after it has checked them all.
    /// If a point fails, those before it stay in `DIR.partial`.
    pub fn sweep(
        &mut self,
        pipeline: &Pipeline,
        options: RunOptions,
        mut on_event: impl FnMut(Event),
    ) -> Result<SweepReport, Error> {
        if !pipeline.is_sweep() {
            return Err(pipeline.problem(&["sweep"], "the pipeline has no `sweep`; use `Runner::run`").into());
        }
        let dir = options.dir(pipeline)?;
        check_points(pipeline, &self.load_model(pipeline.model())?)?;
        let (path, folder) = match claim(pipeline, dir.as_deref(), options.resume)? {
            Claim::Open(folder) => (folder.path().to_owned(), Some(folder)),
            Claim::Complete(path) => (path, None),
        };
        let seed = getrandom::u32().map_err(|error| pipeline.problem(&["sweep"], error))?;
        let mut summary = SweepSummary::new(seed.into(), pipeline.sweep_values());
        let earlier = SweepSummary::read(&path)?;
        let is_new = earlier.is_none();
        let is_same = match earlier {
            Some(earlier) => adopt(&mut summary, earlier, &path, folder.is_none()),
            // Without a summary, the folder must hold only its scratch folder. Anything else belongs to another run.
            None => {
                folder.as_ref().is_some_and(|folder| folder.checkpoint().is_ok_and(|it| it.is_none()))
                    && std::fs::read_dir(&path).is_ok_and(|entries| entries.count() == 1)
            }
        };
        if !is_same {
            return Err(Error::Changed { dir: path, what: vec!["`sweep`".into()] });
        }
        folder.iter().filter(|_| is_new).try_for_each(|folder| summary.write(folder))?;

        let options = RunOptions { resume: true, ..options };
        let ran = pipeline.points(summary.seed).enumerate().try_for_each(|(index, pipeline)| {
            let (pipeline, point) = (pipeline?, &mut summary.points[index]);
            on_event(Event::SweepPoint(point.dir.clone()));
            point.record(&self.run_point(&pipeline, path.join(&point.dir), &options, &mut on_event)?.manifest);
            folder.iter().try_for_each(|folder| summary.write(folder)).map_err(Error::from)
        });
        let prompts = summary.points.iter().map(|point| point.prompts.saturating_sub(point.failed)).sum::<u64>();
        match (ran, folder) {
            (Ok(()), folder) => Ok(SweepReport { dir: folder.map_or(Ok(path), |folder| folder.finish())?, summary }),
            (Err(Error::Partial { cause, prompts: more, resumed, .. }), _) => Err(Error::Partial {
                cause,
                prompts: prompts + more,
                kept: path,
                resumed: resumed.map(|more| prompts + more),
            }),
            (Err(cause), Some(folder)) if is_new && prompts == 0 => {
                folder.discard();
                Err(cause)
            }
            (Err(cause), _) if is_new => {
                Err(Error::Partial { cause: cause.into(), prompts, kept: path, resumed: Some(prompts) })
            }
            (Err(cause), _) => Err(cause),
        }
    }

    /// Unlike a run of its own, a point keeps the sweep's seed, and keeps the model even if its file is replaced.
    fn run_point(
        &mut self,
        pipeline: &Pipeline,
        dir: PathBuf,
        options: &RunOptions,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<Report, Error> {
        let (input, plugins) = (SurveyedInput::read(pipeline)?, Plugins::load(pipeline)?);
        let loaded = match &self.model {
            Some((choice, loaded)) if choice == pipeline.model() => loaded.clone(),
            _ => self.load_model(pipeline.model())?,
        };
        let prepared = self.prepare_with(pipeline, plugins, loaded)?;
        Run { runner: self, prepared, input, options, on_event }.execute(Some(dir))
    }
}

/// Takes an earlier sweep's seed and the points that it began, and returns whether those points are still the same.
/// The user may have corrected the others.
fn adopt(summary: &mut SweepSummary, earlier: SweepSummary, path: &Path, is_complete: bool) -> bool {
    summary.seed = earlier.seed;
    let is_begun = |dir: &str| path.join(dir).exists() || path.join(format!("{dir}.partial")).exists();
    (!is_complete || earlier.points.len() == summary.points.len())
        && earlier.points.into_iter().enumerate().filter(|(_, point)| is_complete || is_begun(&point.dir)).all(
            |(index, point)| {
                summary
                    .points
                    .get_mut(index)
                    .filter(|ours| ours.dir == point.dir && ours.values == point.values)
                    .map(|ours| *ours = point)
                    .is_some()
            },
        )
}

/// Finds the mistakes of later points, as far as they show without loading another model.
pub(super) fn check_points(pipeline: &Pipeline, loaded: &LoadedModel) -> Result<(), Error> {
    let mut keys = pipeline.sweep_values().into_iter().take(1).flat_map(|values| values.into_keys());
    let has_own_files = keys.any(|key| key.starts_with("prompts") || key.starts_with("plugins"));
    for point in pipeline.points(0) {
        let point = point?;
        if point.model() == pipeline.model() {
            point.resolve(&loaded.model, &loaded.companions)?;
        }
        if has_own_files {
            Plugins::load(&point)?;
            let missing = point.missing_columns(&SurveyedInput::read(&point)?.survey.sample[0].columns);
            missing.into_iter().find(|_| !point.skips_errors()).map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}
