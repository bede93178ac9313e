//! Resolves `generate` against a model.

use super::cursor::Cursor;
use super::problem::Problem;
use super::sampler;
use super::sources::Folder;
use super::spec::{GenerateSpec, Shape, Spec, ThinkingSpec};
use crate::engine::{EogRamp, Generation, Markers, Thinking};
use crate::llama::{Memory, Model};
use crate::prompt::thought_markers;

const MAX_LOGPROBS: usize = 1000;
const MAX_SAMPLES: u64 = 1000;

/// Checks `generate.samples`, which needs no model.
pub fn samples(spec: &Spec, root: &Cursor) -> Option<u64> {
    let (count, at) = (spec.generate.as_ref()?.samples.0?, root.key("generate"));
    at.forbid(&[("samples", spec.prompts.window.is_some())], "with `prompts.window`");
    let wrong = || at.key("samples").problem(format!("there must be from 1 to {MAX_SAMPLES} samples"));
    at.keep(Some(count).filter(|count| (1..=MAX_SAMPLES).contains(count)).ok_or_else(wrong))
}

/// `template` is the text of the chat template in use. `spec.seed` must have been drawn if it was not written.
pub fn generation(
    spec: &GenerateSpec,
    model: &Model,
    template: Option<&str>,
    folder: Folder,
    at: &Cursor,
) -> Result<Generation, Problem> {
    if at.check(model.graph())?.memory() == Memory::Bidirectional {
        return Err(at.problem("this model is an encoder, and cannot generate"));
    }
    let stages = spec.sampler.as_ref().map(|stages| stages.as_slice());
    let mut generation = Generation::new(sampler::Resolver { model, folder }.chain(stages, &at.key("sampler"))?);
    generation.max_tokens = *spec.max_tokens;
    generation.samples = spec.samples.filter(|&count| count > 0);
    generation.seed = spec.seed.unwrap_or_default();
    generation.stop = at.keep_all(spec.stops().iter().enumerate().filter_map(|(index, stop)| match stop {
        Shape::Scalar(text) if text.is_empty() => {
            Some(Err(at.key("stop").key(index).problem("a stop string cannot be empty")))
        }
        Shape::Scalar(text) => Some(Ok(text.clone())),
        _ => None,
    }));
    generation.tool_calls = spec.tool_calls.0.clone().and_then(|it| markers(it.open, it.close, &at.key("tool_calls")));
    generation.thinking = thinking(spec.thinking.as_ref(), template, &at.key("thinking"));
    generation.logprobs = *spec.logprobs;
    if generation.logprobs > Some(MAX_LOGPROBS) {
        at.key("logprobs").refuse(format!("at most {MAX_LOGPROBS} log-probabilities are reported for a token"));
        generation.logprobs = None;
    }
    if let Some(ramp) = *spec.eog_ramp {
        let at = at.key("eog_ramp");
        if !(0.0..1.0).contains(&ramp.start) {
            at.key("start").refuse("`start` is a share of `max_tokens`: at least 0, and below 1");
        }
        if !(0.0..=f32::MAX).contains(&ramp.max_bias) {
            at.key("max_bias").refuse("`max_bias` must be finite, and at least 0");
        }
        generation.eog_ramp = Some(EogRamp { start: ramp.start, max_bias: ramp.max_bias });
    }
    Ok(generation)
}

fn thinking(spec: Option<&ThinkingSpec>, template: Option<&str>, at: &Cursor) -> Option<Thinking> {
    let ThinkingSpec { budget, open, close } = spec.cloned().unwrap_or_default();
    let found = template.and_then(thought_markers);
    let written = open.0.or(found.map(|it| it.0.into())).zip(close.0.or(found.map(|it| it.1.into())));
    if written.is_none() && spec.is_some() {
        let problem = at.problem("the chat template has no thought markers that tapline knows");
        at.report(problem.help("name both, as in {open: <think>, close: </think>}"));
    }
    let (open, close) = written?;
    Some(Thinking { markers: markers(open, close, at)?, budget: *budget })
}

fn markers(open: String, close: String, at: &Cursor) -> Option<Markers> {
    if open.is_empty() || close.is_empty() {
        at.refuse("a marker cannot be empty");
        return None;
    }
    Some(Markers { open, close })
}
