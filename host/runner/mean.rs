//! The first pass of `patch: {from: mean}`, which finds each patched site's mean over the whole input.

use std::sync::Arc;

use super::run::SurveyedInput;
use super::{ActiveJob, CancelToken, Error, Event, Prepared, Runner, Scheduling};
use crate::engine::{Dtype, Hooks, OnError, Plan, Reuse};
use crate::output::MeanSums;

impl Runner {
    /// Returns the pipeline's plan, with the means if it needs any. It goes on from `sums`, and gives them to `save` after
    /// each chunk.
    pub(super) fn plan_with_means(
        &self,
        (prepared, input): (&Prepared, &SurveyedInput),
        mut sums: MeanSums,
        cancel: &CancelToken,
        save: &mut dyn FnMut(&MeanSums) -> Result<(), Error>,
    ) -> Result<Arc<Plan>, Error> {
        let plan = &prepared.resolved.plan;
        let Some(captures) = plan.patch.as_ref().and_then(|it| it.captures_for_mean(&plan.captures[it.capture].tokens))
        else {
            return Ok(plan.clone());
        };
        sums.sums.resize(captures.iter().map(|capture| capture.width()).sum(), 0.0);
        // A prompt that fails here fails in the run too, and is reported there.
        let (reported, on_error) = (Some(vec![true; captures.len()]), OnError::Skip);
        let first = Plan { captures, patch: None, dtype: Dtype::F32, on_error, ..Plan::clone(plan) };
        let steering_selectors = prepared.open_plugins(None)?.hooks.steering_selectors;
        let spill = Some(Box::new(tempfile::spooled_tempfile(0)) as _);
        let hooks = Hooks { steering_selectors, spill, ..Hooks::default() };
        let mut active = ActiveJob::new(self.workers()?, prepared, first.into(), hooks, reported, cancel.clone());

        let done = sums.prompts;
        let records = input.prompts(prepared).filter(|record| record.as_ref().map_or(true, |it| it.number >= done));
        active.decode_records(
            records,
            Scheduling::Alone { reuse: Reuse::Identical, cap: None },
            &mut |event, job, _| {
                match event {
                    Event::Finished(outcome, frames) => sums.add(outcome.prompt, &frames),
                    Event::Progress { .. } if job.is_done() => save(&sums)?,
                    _ => {}
                }
                Ok::<_, Error>(())
            },
        )?;
        active.job.close()?;

        let mut plan = Plan::clone(plan);
        plan.patch.iter_mut().for_each(|patching| Arc::make_mut(patching).set_means(&sums.means()));
        Ok(plan.into())
    }
}
