//! Runs some of a run's prompts again on the plain path, and compares their rows.

mod compare;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use self::compare::{Comparison, Seen};
use super::{ActiveJob, CancelToken, Error, Event, Prepared, Runner, Scheduling};
use crate::engine::{Dtype, EngineOptions, Fault, Frame, OnError, Outcome, Plan, Reuse, Sink};
use crate::llama::{CacheType, Kernels, Precision};
use crate::output::Verified;
use crate::pipeline::Resolved;
use crate::prompt::Prompt;

/// Where two answers part, a near-tie is looked for among this many of the likeliest tokens.
const RIVALS: usize = 20;

/// A sink that keeps `wanted` of `total` prompts, evenly spread. For one that failed or has nothing to
/// compare, it keeps the next.
pub struct Sample {
    wanted: u64,
    total: u64,
    finished: u64,
    taken: u64,
    needs_frames: bool,
    frames: Vec<Frame>,
    kept: Sender<Seen>,
}

impl Sample {
    pub fn new(plan: &Plan, wanted: u64, total: u64) -> (Self, Receiver<Seen>) {
        let (kept, seen) = mpsc::channel();
        (
            Self {
                wanted: wanted.min(total.max(1)),
                total: total.max(1),
                finished: 0,
                taken: 0,
                needs_frames: !plan.captures.is_empty(),
                frames: Vec::new(),
                kept,
            },
            seen,
        )
    }

    fn wants_this_one(&self) -> bool {
        let is_due =
            u128::from(self.finished) * u128::from(self.wanted) >= u128::from(self.taken) * u128::from(self.total);
        is_due && self.taken < self.wanted
    }
}

impl Sink for Sample {
    fn frame(&mut self, _: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        let kept = self.wants_this_one().then(|| frame.clone());
        self.frames.extend(kept);
        Ok(())
    }

    fn finish_prompt(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        if self.wants_this_one() && outcome.error.is_none() && !(self.needs_frames && self.frames.is_empty()) {
            self.taken += 1;
            let frames = std::mem::take(&mut self.frames);
            let _ = self.kept.send(Seen { record: prompt.record.clone(), outcome: outcome.clone(), frames });
        }
        self.finished += 1;
        Ok(())
    }

    fn close(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

/// The settings of the plain path with llama.cpp's own kernels, an `f32` cache and no flash attention. They share as
/// little as possible with the run, so that a fault in our kernels shows.
fn reference_session(resolved: &Resolved) -> EngineOptions {
    EngineOptions {
        fast: Some(false),
        batch: None,
        // The run may have fitted its cap only with a smaller type of cache.
        memory: None,
        precision: Some(Precision::Exact),
        cache_type: Some(CacheType::F32),
        kernels: Some(Kernels::Stock),
        ..resolved.session.clone()
    }
}

/// Fails before the run if it captures a tensor that the plain path will not have.
pub fn check_sites(Prepared { pipeline, resolved, loaded, .. }: &Prepared) -> Result<(), Error> {
    let graph = loaded.model.graph_for(reference_session(resolved).arithmetic(&loaded.model))?;
    for capture in &resolved.plan.captures {
        if let Some(site) = capture.sites.iter().find(|site| site.check_in(graph).is_err()) {
            let message = format!("--verify runs without flash attention, and then there is no {}", site.label);
            return Err(pipeline.problem(&["capture", &capture.name], message).into());
        }
    }
    Ok(())
}

/// Runs the prompts that a [`Sample`] kept again, with fresh instances of the selectors and stop conditions.
/// It cannot be cancelled, since the run is complete and resuming it would verify nothing.
pub fn verify(runner: &mut Runner, prepared: &Prepared, found: Vec<Seen>) -> Result<Verified, Error> {
    let Prepared { resolved, loaded, .. } = prepared;
    let mut plan = Plan { on_error: OnError::Skip, dtype: Dtype::F32, ..Plan::clone(&resolved.plan) };
    plan.generate.iter_mut().for_each(|generation| Arc::make_mut(generation).logprobs = Some(RIVALS));
    let hooks = prepared.open_plugins(None)?.hooks;
    let plugin_captures = hooks.selectors.iter().map(|(capture, _)| *capture).collect();

    runner.use_engine(&loaded.model, &reference_session(resolved), &None)?;
    let every_capture = Some(vec![true; plan.captures.len()]);
    let mut active = ActiveJob::new(runner.workers()?, prepared, plan.into(), hooks, every_capture, CancelToken::new());
    // No later job needs this session, so it is freed with the job.
    runner.workers = None;

    let stored = match resolved.plan.dtype {
        Dtype::F32 => 0.0,
        Dtype::F16 => half::f16::EPSILON.to_f32() / 2.0,
        Dtype::Bf16 => half::bf16::EPSILON.to_f32() / 2.0,
    };
    let mut comparison = Comparison {
        plan: &resolved.plan,
        plugin_captures,
        is_end_of_generation: &|token| loaded.model.is_end_of_generation(token),
        verified: Verified { bound: loaded.model.tolerance() + stored, ..Verified::default() },
    };
    let (records, mut pending) = (found.iter().map(|seen| Ok(seen.record.clone())), found.iter());
    let scheduling = Scheduling::Alone { reuse: Reuse::Identical, cap: None };
    active.decode_records::<Error>(records, scheduling, &mut |event, _, _| {
        if let Event::Finished(outcome, frames) = event
            && let Some(found) = pending.next()
        {
            comparison.add(found, &Seen { record: found.record.clone(), outcome: *outcome, frames });
        }
        Ok(())
    })?;
    active.job.close()?;

    let mut verified = comparison.verified;
    let has_compared =
        if resolved.plan.captures.is_empty() { verified.diverged < verified.prompts } else { verified.rows > 0 };
    verified.passed = has_compared && verified.worst <= verified.bound;
    Ok(verified)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_spread_evenly_and_passes_over_failures() {
        let (mut sample, kept) = Sample::new(&Plan::default(), 3, 9);
        // There are more prompts than estimated, as there can be with windows.
        for prompt in 0..12 {
            let mut outcome = Outcome { prompt, error: (prompt == 3).then(String::new), ..Outcome::default() };
            sample.finish_prompt(&Arc::default(), &mut outcome).unwrap();
        }
        assert_eq!(Vec::from_iter(kept.try_iter().map(|seen| seen.outcome.prompt)), [0, 4, 6]);
    }
}
