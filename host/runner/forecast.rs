//! What a run will make, judged from a sample of its rows without decoding any.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use super::Error;
use crate::engine::{Hooks, Job, JobError, OnError, Plan};
use crate::llama::Model;
use crate::output::CaptureInfo;
use crate::pipeline::{Resolved, Survey};
use crate::prompt::{Prompt, Record};

/// The prompts that are rehearsed, at most.
const MOST: usize = 256;

/// What a run will make.
#[derive(Debug, Clone, Default)]
pub struct Forecast {
    /// Its prompts.
    pub prompts: u64,
    /// Whether every row was in the sample.
    pub is_exact: bool,
    /// For each capture, its frames with the shortest and with the longest answers. `None` if a plugin decides by their values.
    pub frames: Vec<Option<RangeInclusive<u64>>>,
    /// The prompts of the sample, each with the positions that each capture reads and then that each steering changes.
    pub sample: Vec<(Arc<Prompt>, Vec<Vec<usize>>)>,
    /// The errors of the others, each with the index of the capture whose selectors caused it, if any.
    pub failures: Vec<(String, Option<usize>)>,
}

impl Forecast {
    /// `rows` are some of the survey's. `hooks` has any selectors beyond the plan's own.
    pub(super) fn new(
        resolved: &Resolved,
        model: &Model,
        survey: &Survey,
        rows: &[Record],
        hooks: Hooks,
    ) -> Result<Self, Error> {
        let (plan, context) =
            (Plan { on_error: OnError::Fail, ..Plan::clone(&resolved.plan) }, resolved.session.context(model));
        let answer =
            plan.generate.as_ref().map_or(0, |generation| generation.max_tokens.unwrap_or(context).min(context));
        let (mut forecast, mut sums, mut count) = (Self::default(), vec![Some([0, 0]); plan.captures.len()], 0);
        let cut = |count: usize| {
            resolved.plan.prompts.prompts(model, rows.iter().cycle().take(count).cloned().map(Ok::<_, Error>))
        };
        // A sample of short rows may fill next to no window, unless it is gone through several times.
        let is_scant = plan.prompts.window.is_some_and(|window| window.pack) && cut(rows.len()).take(16).count() < 16;
        let read = if is_scant && rows.len() > 8 { (64 * rows.len()).min(survey.rows as usize) } else { rows.len() };
        let mut records = cut(read);
        let mut job = Job::new(Arc::new(plan), model, context, hooks);
        for record in records.by_ref().take(MOST) {
            count += 1;
            let task = match record.and_then(|record| Ok(job.add(&record)?)) {
                Ok(task) => task,
                Err(failure @ (Error::Job(JobError::Prompt { .. }) | Error::Prompt(_))) => {
                    forecast.failures.push((failure.to_string(), job.take_failed_capture()));
                    None
                }
                Err(error) => return Err(error),
            };
            let Some(task) = task else { continue };
            for (sum, (least, most)) in
                sums.iter_mut().zip(job.forecast(&task, 0).into_iter().zip(job.forecast(&task, answer)))
            {
                *sum = sum.zip(least.zip(most)).map(|([a, b], (least, most))| [a + least, b + most]);
            }
            forecast.sample.extend(job.selection(&task));
        }
        let made = count + records.count();
        let scale = |part: u64, whole: u64, of: usize| (part as f64 * whole as f64 / of.max(1) as f64).round() as u64;
        forecast.prompts = if rows.is_empty() { survey.rows } else { scale(made as u64, survey.rows, read) };
        forecast.is_exact = rows.len() as u64 == survey.rows && made == count;
        let all = |sum: usize| scale(sum as u64, forecast.prompts, count);
        forecast.frames = sums.into_iter().map(|sum| sum.map(|[least, most]| all(least)..=all(most))).collect();
        Ok(forecast)
    }

    /// Scales it to a run of only so many of the prompts.
    pub(super) fn narrow(&mut self, prompts: u64) {
        let share = |frames: &u64| (*frames as f64 * prompts as f64 / self.prompts.max(1) as f64) as u64;
        self.frames.iter_mut().flatten().for_each(|frames| *frames = share(frames.start())..=share(frames.end()));
        (self.prompts, self.is_exact) = (prompts, false);
    }

    /// Fails if the captures' arrays, beyond the frames that they have, plainly cannot fit where `dir` will be.
    pub(super) fn check_room<'a>(
        &self,
        dir: &Path,
        captures: impl Iterator<Item = &'a CaptureInfo>,
    ) -> Result<(), Error> {
        let bytes = |(info, frames): (&CaptureInfo, &Option<RangeInclusive<u64>>)| {
            let least = frames.as_ref().map_or(0, |frames| *frames.start());
            // A sample can mislead, unless all its prompts are alike.
            let is_sure = self.is_exact
                || self.sample.windows(2).all(|pair| {
                    pair[0].1.iter().zip(&pair[1].1).take(self.frames.len()).all(|(a, b)| a.len() == b.len())
                });
            let left = (least / if is_sure { 1 } else { 2 }).saturating_sub(info.shape[0]);
            left.saturating_mul(info.frame_bytes()) * u64::from(info.file.is_some())
        };
        let needed = captures.zip(&self.frames).map(bytes).fold(0, u64::saturating_add);
        let dir = std::path::absolute(dir).unwrap_or_default();
        let advice = "capture less, set `output.dtype: f16`, or write elsewhere. A capture that only sinks read is kept for \
                      resuming unless `output.checkpoint` is false";
        match dir.ancestors().find_map(|folder| fs4::available_space(folder).ok()) {
            // Some network file systems say zero for "unknown".
            Some(free) if needed > free && free > 0 => Err(Error::NoRoom { dir, needed, free, advice }),
            _ => Ok(()),
        }
    }
}
