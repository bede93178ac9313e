//! Runs some of a run's prompts again on the plain path, and compares their rows.

mod compare;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use self::compare::Comparison;
use super::{Error, LoadedModel};
use crate::engine::{Collector, Dtype, Engine, EngineOptions, Fault, Frame, Hooks, Job, OnError, Outcome, Plan, Sink};
use crate::llama::{CacheType, Kernels, Model, Precision};
use crate::output::Verified;
use crate::pipeline::{Pipeline, Resolved};
use crate::prompt::{Prompt, Record};

/// The likeliest tokens among which a near-tie is looked for.
const RIVALS: usize = 20;

/// A prompt as a sink saw it.
pub struct Seen {
    record: Record,
    outcome: Outcome,
    frames: Vec<Frame>,
}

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

/// The plain path with llama.cpp's own kernels, an `f32` cache and no flash attention. It shares as little with the run
/// as can be.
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
pub fn check_sites(pipeline: &Pipeline, resolved: &Resolved, model: &Model) -> Result<(), Error> {
    let graph = model.graph_for(reference_session(resolved).arithmetic(model))?;
    for capture in &resolved.plan.captures {
        if let Some(site) = capture.sites.iter().find(|site| site.check_in(graph).is_err()) {
            let message = format!("--verify runs without flash attention, and then there is no {}", site.label);
            return Err(pipeline.problem(&["capture", &capture.name], message).into());
        }
    }
    Ok(())
}

/// `parts` are fresh instances of the run's selectors and stop conditions.
pub fn verify(resolved: &Resolved, loaded: &LoadedModel, parts: Hooks, found: Vec<Seen>) -> Result<Verified, Error> {
    let mut engine = Engine::new(&loaded.model, reference_session(resolved))?;
    let mut plan = Plan { on_error: OnError::Skip, dtype: Dtype::F32, ..Plan::clone(&resolved.plan) };
    plan.generate.iter_mut().for_each(|generation| Arc::make_mut(generation).logprobs = Some(RIVALS));
    let plugin_captures = parts.selectors.iter().map(|(capture, _)| *capture).collect();
    let (collector, again) = Collector::new();
    let mut job =
        Job::new(plan.into(), &loaded.model, engine.context(), Hooks { sinks: vec![Box::new(collector)], ..parts });
    job.run(&mut engine, found.iter().map(|seen| seen.record.clone()))?;
    job.close()?;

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
    for (found, (outcome, frames)) in found.iter().zip(again.try_iter()) {
        comparison.add(found, &Seen { record: found.record.clone(), outcome, frames });
    }
    let mut verified = comparison.verified;
    let has_compared =
        if resolved.plan.captures.is_empty() { verified.diverged < verified.prompts } else { verified.rows > 0 };
    verified.passed = has_compared && verified.worst <= verified.bound;
    Ok(verified)
}
