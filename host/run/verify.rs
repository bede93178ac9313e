//! Runs some of a run's prompts again on the plain path, and compares their rows.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::{Error, Loaded};
use crate::engine::{
    Collector, Dtype, Engine, EngineOptions, Fault, Frame, FramePhase, Generation, Job, OnError, Outcome, Parts, Plan,
    Sink,
};
use crate::llama::{CacheType, Kernels, Model, Precision, Stage};
use crate::output::Verified;
use crate::pipeline::{Pipeline, Resolved};
use crate::prompt::{Prompt, Record};

/// The likeliest tokens among which a near-tie is looked for.
const RIVALS: usize = 20;
/// The widest gap between two logits that counts as a tie, in units of the bound on a row's error.
const TIE: f32 = 20.0;

/// A prompt as a sink saw it.
pub struct Seen {
    record: Record,
    outcome: Outcome,
    frames: Vec<Frame>,
}

/// A sink that keeps `wanted` of `total` prompts, evenly spread. For one that failed it keeps the next.
pub struct Sample {
    wanted: u64,
    total: u64,
    finished: u64,
    taken: u64,
    frames: Vec<Frame>,
    kept: Sender<Seen>,
}

impl Sample {
    pub fn new(wanted: u64, total: u64) -> (Self, Receiver<Seen>) {
        let (kept, seen) = mpsc::channel();
        (
            Self {
                wanted: wanted.min(total.max(1)),
                total: total.max(1),
                finished: 0,
                taken: 0,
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
        if self.wants_this_one() && outcome.error.is_none() {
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
pub fn verify(resolved: &Resolved, loaded: &Loaded, parts: Parts, found: Vec<Seen>) -> Result<Verified, Error> {
    let mut engine = Engine::new(&loaded.model, reference_session(resolved))?;
    let mut plan = Plan { on_error: OnError::Skip, dtype: Dtype::F32, ..Plan::clone(&resolved.plan) };
    plan.generate.iter_mut().for_each(|generation| Arc::make_mut(generation).logprobs = Some(RIVALS));
    let (collector, again) = Collector::new();
    let mut job =
        Job::new(plan.into(), &loaded.model, engine.context(), Parts { sinks: vec![Box::new(collector)], ..parts });
    job.run(&mut engine, found.iter().map(|seen| seen.record.clone()))?;
    job.close()?;

    let stored = match resolved.plan.dtype {
        Dtype::F32 => 0.0,
        Dtype::F16 => half::f16::EPSILON.to_f32() / 2.0,
        Dtype::Bf16 => half::bf16::EPSILON.to_f32() / 2.0,
    };
    let mut verified = Verified { bound: loaded.model.tolerance() + stored, ..Verified::default() };
    for (found, (outcome, frames)) in found.iter().zip(again.try_iter()) {
        compare(&resolved.plan, found, &Seen { record: found.record.clone(), outcome, frames }, &mut verified);
    }
    verified.passed = verified.worst <= verified.bound && (verified.rows > 0 || verified.diverged < verified.prompts);
    Ok(verified)
}

fn compare(plan: &Plan, found: &Seen, expected: &Seen, verified: &mut Verified) {
    let number = found.outcome.prompt;
    verified.prompts += 1;
    if let Some(error) = &expected.outcome.error {
        (verified.worst, verified.worst_at) = (f32::MAX, Some(format!("prompt {number}, which now fails: {error}")));
    }
    let [ours, theirs] = [found, expected].map(|seen| seen.outcome.answer.as_ref().map_or(&[][..], |it| &it.token_ids));
    let agreed = found.outcome.prompt_token_ids.len() + ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    verified.diverged += u64::from(ours != theirs);
    let parting = agreed - found.outcome.prompt_token_ids.len();
    let is_greedy = |it: &Arc<Generation>| matches!(it.sampler.stages()[..], [Stage::Greedy]) && it.eog_ramp.is_none();
    let best = expected.outcome.answer.as_ref().and_then(|answer| answer.logprobs.as_ref()?.get(parting));
    if let Some((token, best)) = ours.get(parting).zip(best).filter(|_| plan.generate.as_ref().is_some_and(is_greedy))
        && !best.top.iter().any(|it| it.token_id == *token && best.logprob - it.logprob <= TIE * verified.bound)
    {
        (verified.worst, verified.worst_at) = (
            f32::MAX,
            Some(format!("prompt {number}, whose answers part at token {agreed}, where there is no near-tie")),
        );
    }

    let key = |frame: &Frame| (frame.capture, frame.origin.position);
    for frame in &found.frames {
        let is_comparable =
            ours == theirs || frame.origin.phase != FramePhase::Pooled && frame.origin.position < Some(agreed);
        // A selector that judges by values may keep other frames this time.
        let twin = expected.frames.binary_search_by_key(&key(frame), key).ok().filter(|_| is_comparable);
        let (Some(twin), capture) = (twin, &plan.captures[frame.capture]) else { continue };
        let rows = frame.values.chunks(capture.width()).zip(expected.frames[twin].values.chunks(capture.width()));
        for ((row, twin), site) in rows.zip(capture.sites.iter()) {
            let square = |value: f32| f64::from(value).powi(2);
            let distance: f64 = row.iter().zip(twin).map(|(a, b)| square(a - b)).sum();
            let error = (distance / twin.iter().copied().map(square).sum::<f64>().max(1e-30)).sqrt() as f32;
            verified.rows += 1;
            if error > verified.worst {
                let token = frame.origin.position.map_or("pooled".into(), |position| format!("token {position}"));
                verified.worst = error.min(f32::MAX);
                verified.worst_at = Some(format!("prompt {number}, {token}, `{}`, {}", capture.name, site.label));
            }
        }
    }
}
