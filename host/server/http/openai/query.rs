//! What the three routes that generate have in common: reading a request, and running it.

use std::num::NonZeroUsize;
use std::sync::Arc;

use serde_json::{Value, json};

use super::choice::{ChoiceState, Delta};
use super::readouts::Readouts;
use super::response::CompletionUsage;
use super::tools::Tools;
use super::{chat, records, sampling};
use crate::engine::Scoring;
use crate::llama::Model;
use crate::runner::Event;
use crate::server::http::reply::Reply;
use crate::server::http::request::{self, Fields};
use crate::server::job::{JobHandle, JobRequest};
use crate::server::{ApiError, Host};

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Text,
}

/// What a request wants to be told.
pub struct Query {
    pub kind: Kind,
    /// The pipeline's name.
    pub name: String,
    pub model: Model,
    pub streams: bool,
    /// Whether the stream ends with a chunk of token counts.
    pub streams_usage: bool,
    /// The number of choices for each prompt.
    pub n: usize,
    /// The number of alternatives to report for each generated token, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens, in a field of their own.
    pub prompt_logprobs: Option<usize>,
    /// Whether a choice begins with its prompt.
    pub echoes: bool,
    /// Whether `max_tokens` is above 0.
    pub wants_tokens: bool,
    pub tools: Option<Tools>,
    pub readouts: Readouts,
}

#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    include_obfuscation: Option<bool>,
}

pub enum Update {
    /// Every prompt has been checked.
    Started,
    /// More of the choice with this index. Without streaming, it is the whole choice.
    Delta(usize, Delta),
}

impl Query {
    pub fn read(
        kind: Kind,
        mut fields: Fields,
        handle: &JobHandle,
        host: &Host,
    ) -> Result<(Self, JobRequest), ApiError> {
        let (name, limits) = (fields.require::<String>("model")?, handle.limits);
        let revision = request::revision(host, &name)?;
        let model = revision.prepared.loaded.model.clone();
        let mut plan = request::plan(&revision, &mut fields, &["max_tokens", "max_completion_tokens"], limits)?;
        records::adapt_plan(&revision, &mut plan)?;
        let no_generate = || ApiError::field("model", "names a pipeline that has no `generate`");
        plan.generate.as_ref().ok_or_else(no_generate)?;

        let (mut prompts, tools) = match kind {
            Kind::Chat => chat::read(&revision, &mut fields, &mut plan)?,
            Kind::Text => (records::prompts(&mut fields, "prompt", limits)?, None),
        };
        request::add_parameters(&revision, &mut fields, &mut prompts, limits)?;
        let n = fields.take::<NonZeroUsize>("n")?.map_or(1, usize::from);
        limits.check_prompts(prompts.len().saturating_mul(n))?;
        limits.check_copies(&prompts, n)?;
        let rows: Vec<_> = prompts.into_iter().flat_map(|record| std::iter::repeat_n(record, n)).collect();

        let generation = plan.generate.as_mut().map(Arc::make_mut).ok_or_else(no_generate)?;
        sampling::apply(&model, generation, tools.as_ref(), &mut fields)?;
        let (logprobs, prompt_logprobs) = (top_logprobs(kind, &mut fields)?, top(&mut fields, "prompt_logprobs")?);
        generation.logprobs = logprobs;
        let wants_tokens = generation.max_tokens != Some(0);
        let echoes = kind == Kind::Text && fields.take("echo")?.unwrap_or(false);
        let ranking = logprobs.filter(|_| echoes).max(prompt_logprobs).map(|top| Scoring::ranking(&model, top));
        let unscorable = |why| ApiError::field("model", format!("names a model whose prompts cannot be scored: {why}"));
        plan.score = ranking.transpose().map_err(unscorable)?.map(Arc::new);

        let streams = fields.take("stream")?.unwrap_or(false);
        let StreamOptions { include_usage, include_obfuscation } = fields.take("stream_options")?.unwrap_or_default();
        if include_obfuscation == Some(true) {
            return Err(ApiError::field("stream_options", "cannot have `include_obfuscation`"));
        }
        let (streams_usage, readouts) =
            (streams && include_usage == Some(true), Readouts::read(&revision, &mut fields)?);
        refuse_unsupported(fields, n)?;

        let job = JobRequest { revision, plan, rows, captures: readouts.captures.clone() };
        let query = Self {
            kind,
            name,
            model,
            streams,
            streams_usage,
            n,
            logprobs,
            prompt_logprobs,
            echoes,
            wants_tokens,
            tools,
            readouts,
        };
        Ok((query, job))
    }

    /// Runs the job, with `tell` turning its updates into the response.
    pub fn run(
        &self,
        job: JobRequest,
        handle: &JobHandle,
        reply: &mut Reply,
        mut tell: impl FnMut(&mut Reply, Update) -> Result<(), ApiError>,
    ) -> Result<CompletionUsage, ApiError> {
        let mut choices = Vec::from_iter(job.rows.iter().map(|_| ChoiceState::default()));
        let mut usage = CompletionUsage::default();
        reply.run(handle, job, |reply, event| match event {
            Event::Started { .. } => tell(reply, Update::Started),
            Event::Step(step) => {
                let index = step.prompt as usize;
                choices[index].add(self, step);
                // The prompt that a choice echoes comes only with its end.
                let delta = (self.streams && !self.echoes).then(|| choices[index].take_if_any(self)).flatten();
                delta.map_or(Ok(()), |delta| tell(reply, Update::Delta(index, delta)))
            }
            Event::Finished(outcome, frames) => {
                let index = outcome.prompt as usize;
                usage.add(&outcome, index.is_multiple_of(self.n));
                tell(reply, Update::Delta(index, std::mem::take(&mut choices[index]).finish(self, outcome, &frames)?))
            }
            _ => Ok(()),
        })?;
        Ok(usage)
    }
}

fn top(fields: &mut Fields, name: &str) -> Result<Option<usize>, ApiError> {
    match fields.take(name)? {
        top if top > Some(MAX_TOP_LOGPROBS) => Err(ApiError::field(name, format!("may be at most {MAX_TOP_LOGPROBS}"))),
        top => Ok(top),
    }
}

/// Returns how many alternatives to report for each token, or None if the request wants no log-probabilities.
fn top_logprobs(kind: Kind, fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    let name = if kind == Kind::Chat { "top_logprobs" } else { "logprobs" };
    let top = top(fields, name)?;
    match kind {
        Kind::Chat if fields.take("logprobs")? == Some(true) => Ok(top.or(Some(0))),
        Kind::Chat if top > Some(0) => Err(ApiError::field(name, "needs `logprobs: true`")),
        Kind::Chat => Ok(None),
        Kind::Text => Ok(top),
    }
}

/// Refuses any field that is left, unless it changes nothing here or has a default value that clients send unasked.
fn refuse_unsupported(mut fields: Fields, n: usize) -> Result<(), ApiError> {
    // These ask OpenAI how to store, bill and route a request.
    for name in ["service_tier", "prompt_cache_key", "prompt_cache_retention"] {
        fields.take::<String>(name)?;
    }
    fields.take::<bool>("store")?;
    fields.take::<bool>("parallel_tool_calls")?;
    let usual: [(&str, &[Value]); 7] = [
        ("echo", &[json!(false)]),
        ("suffix", &[json!("")]),
        ("best_of", &[json!(n)]),
        ("tools", &[json!([])]),
        ("tool_choice", &[json!("none"), json!("auto")]),
        ("modalities", &[json!(["text"])]),
        ("verbosity", &[json!("medium")]),
    ];
    usual.into_iter().try_for_each(|(name, values)| fields.expect(name, values))?;
    fields.finish()
}
