//! Runs each point of a sweep into a folder of its own, on a model that is loaded once.

use std::path::{Path, PathBuf};

use super::{Error, LoadedModel, ModelCache, Report, Run};
use crate::models::OnProgress;
use crate::output::{RunFolder, SweepSummary};
use crate::pipeline::{ModelChoice, Pipeline};

/// A pipeline with a `sweep`, and where its runs go.
pub struct Sweep<'a> {
    /// The pipeline.
    pub pipeline: &'a Pipeline,
    /// Overrides `output.dir`.
    pub out: Option<&'a Path>,
    /// Keep the points that the folder has, and carry on the one that it has begun.
    pub resumes: bool,
    /// Where models come from.
    pub shelf: &'a ModelCache,
    /// Told of downloads and imports.
    pub progress: &'a OnProgress,
}

impl Sweep<'_> {
    /// Checks every point, and then has `execute` run each, given its name. Returns the folder and its summary.
    ///
    /// If a point fails, those before it stay in `DIR.partial`.
    pub fn execute(
        &self,
        mut execute: impl FnMut(&str, Run, &LoadedModel) -> Result<Report, Error>,
    ) -> Result<(PathBuf, SweepSummary), Error> {
        let dir = self.out.map(Path::to_owned).or_else(|| self.pipeline.output_dir());
        match &dir {
            None if self.resumes => return Err(Error::NoFolder),
            Some(dir) if !self.resumes => RunFolder::check(dir)?,
            _ => {}
        }
        let mut held = None;
        check_points(self.pipeline, self.model(self.pipeline.model(), &mut held)?)?;

        let claimed = super::claim(self.pipeline, dir.as_deref(), self.resumes)?;
        let path = claimed.as_ref().map_or_else(PathBuf::clone, |folder| folder.path().to_owned());
        let seed = getrandom::u32().map_err(|error| self.pipeline.problem(&["sweep"], error))?;
        let mut summary = SweepSummary::new(seed.into(), self.pipeline.sweep_values());
        let earlier = SweepSummary::read(&path)?;
        let is_new = earlier.is_none();
        let is_same = match earlier {
            Some(earlier) => adopt(&mut summary, earlier, &path, claimed.is_err()),
            // Anything but its scratch folder would be a single run's, or points of which there is no record.
            None => {
                claimed.as_ref().is_ok_and(|folder| folder.checkpoint().is_ok_and(|it| it.is_none()))
                    && std::fs::read_dir(&path).is_ok_and(|entries| entries.count() == 1)
            }
        };
        if !is_same {
            return Err(Error::Changed { dir: path, what: vec!["`sweep`".into()] });
        }
        claimed.iter().filter(|_| is_new).try_for_each(|folder| summary.write(folder))?;

        let ran = self.pipeline.points(summary.seed).enumerate().try_for_each(|(index, pipeline)| {
            let (pipeline, point) = (pipeline?, &mut summary.points[index]);
            let run = Run::resume(&pipeline, Some(&path.join(&point.dir)))?;
            point.record(&execute(&point.dir, run, self.model(pipeline.model(), &mut held)?)?.manifest);
            claimed.iter().try_for_each(|folder| summary.write(folder)).map_err(Error::from)
        });
        let prompts = summary.points.iter().map(|point| point.prompts.saturating_sub(point.failed)).sum::<u64>();
        match (ran, claimed) {
            (Ok(()), claimed) => Ok((claimed.map_or_else(Ok, RunFolder::finish)?, summary)),
            (Err(Error::Partial { cause, prompts: more, resumed, .. }), _) => Err(Error::Partial {
                cause,
                prompts: prompts + more,
                kept: path,
                resumed: resumed.map(|more| prompts + more),
            }),
            (Err(cause), Ok(folder)) if is_new && prompts == 0 => {
                folder.discard();
                Err(cause)
            }
            (Err(cause), _) if is_new => {
                Err(Error::Partial { cause: cause.into(), prompts, kept: path, resumed: Some(prompts) })
            }
            (Err(cause), _) => Err(cause),
        }
    }

    fn model<'h>(
        &self,
        choice: &ModelChoice,
        held: &'h mut Option<(ModelChoice, LoadedModel)>,
    ) -> Result<&'h LoadedModel, Error> {
        // The old one goes first, so that the two never take memory together.
        let kept = match held.take().filter(|(old, _)| old == choice) {
            Some(kept) => kept,
            None => (choice.clone(), self.shelf.get(choice, self.progress)?),
        };
        Ok(&held.insert(kept).1)
    }
}

/// Takes over the seed and the points that were begun, and returns whether those are still the same. The rest may
/// have been corrected.
fn adopt(summary: &mut SweepSummary, earlier: SweepSummary, path: &Path, is_whole: bool) -> bool {
    summary.seed = earlier.seed;
    let is_begun = |dir: &str| path.join(dir).exists() || path.join(format!("{dir}.partial")).exists();
    (!is_whole || earlier.points.len() == summary.points.len())
        && earlier.points.into_iter().enumerate().filter(|(_, point)| is_whole || is_begun(&point.dir)).all(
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
            let missing = point.missing_columns(&Run::prepare(&point, None)?.survey.sample[0].columns);
            missing.into_iter().find(|_| !point.skips_errors()).map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}
