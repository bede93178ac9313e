//! Chat and plain completions, whole or streamed.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{rows, sampling};
use crate::engine::{Finish, Logprob, Outcome, Step};
use crate::llama::Model;
use crate::server::ApiError;
use crate::server::http::reply::Reply;
use crate::server::http::request::{self, Fields};
use crate::server::job::{JobHandle, JobRequest, Update};

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Text,
}

/// What there is to say of one choice: all of it, or what is new since the last chunk.
#[derive(Clone, Default)]
struct Choice {
    text: String,
    thoughts: String,
    /// Each with the number of characters before its token.
    logprobs: Vec<(usize, Logprob)>,
    /// All the text so far, and the log-probabilities of tokens beyond it, each with its first byte.
    shown: String,
    held: Vec<(usize, Logprob)>,
    outcome: Option<Box<Outcome>>,
}

#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    include_obfuscation: Option<bool>,
}

struct Completion {
    kind: Kind,
    model: Model,
    /// The fields that every chunk repeats.
    head: Value,
    streams: bool,
    with_logprobs: bool,
    /// The choices for each prompt.
    n: usize,
    choices: Vec<Choice>,
    /// Prompt, generated and thinking tokens.
    usage: [u64; 3],
}

pub fn work(kind: Kind, mut fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let name: String = fields.require("model")?;
    let revision = request::revision(&reply.host, &name)?;
    let model = revision.loaded.model.clone();
    let mut plan = request::plan(&revision, &mut fields, &["max_tokens", "max_completion_tokens"], handle.limits)?;
    rows::adapt(&revision, &mut plan)?;
    let generation = plan.generate.as_mut().map(Arc::make_mut);
    let generation = generation.ok_or_else(|| ApiError::field("model", "names a pipeline that has no `generate`"))?;
    generation.sampler = sampling::chain(&model, &generation.sampler, &mut fields)?;
    generation.logprobs = logprobs(kind, &mut fields)?;
    let with_logprobs = generation.logprobs.is_some();

    let prompts = if kind == Kind::Chat {
        rows::conversation(&mut fields)?
    } else {
        rows::prompts(&mut fields, "prompt", handle.limits)?
    };
    let n = fields.take::<std::num::NonZeroUsize>("n")?.map_or(1, usize::from);
    handle.limits.check_prompts(prompts.len().saturating_mul(n))?;
    handle.limits.check_copies(&prompts, n)?;
    let rows: Vec<_> = prompts.into_iter().flat_map(|row| std::iter::repeat_n(row, n)).collect();
    let streams = fields.take("stream")?.unwrap_or(false);
    let StreamOptions { include_usage, include_obfuscation } = fields.take("stream_options")?.unwrap_or_default();
    if include_obfuscation == Some(true) {
        return Err(ApiError::field("stream_options", "cannot have `include_obfuscation`"));
    }
    let with_usage = streams && include_usage == Some(true);
    refuse_the_rest(fields, n)?;

    let (prefix, object) = match (kind, streams) {
        (Kind::Chat, false) => ("chatcmpl", "chat.completion"),
        (Kind::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        (Kind::Text, _) => ("cmpl", "text_completion"),
    };
    let (id, created) = (format!("{prefix}-{}", handle.id), jiff::Timestamp::now().as_second());
    let mut head =
        json!({"id": id, "object": object, "created": created, "model": name, "system_fingerprint": revision.id});
    if with_usage {
        head["usage"] = Value::Null;
    }
    let choices = vec![Choice::default(); rows.len()];
    let mut completion = Completion { kind, model, head, streams, with_logprobs, n, choices, usage: [0; 3] };
    reply.run(handle, JobRequest { revision, plan, rows, with_frames: false }, |reply, update| {
        completion.update(reply, update)
    })?;

    if !streams {
        let choices = (0..completion.choices.len()).map(|index| completion.take(index)).collect();
        return reply.json(&completion.envelope(choices, true));
    }
    if with_usage {
        reply.event(None, completion.envelope(Vec::new(), true))?;
    }
    reply.event(None, "[DONE]")
}

fn logprobs(kind: Kind, fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    let name = if kind == Kind::Chat { "top_logprobs" } else { "logprobs" };
    let top = fields.take(name)?;
    if top > Some(MAX_TOP_LOGPROBS) {
        return Err(ApiError::field(name, format!("may be at most {MAX_TOP_LOGPROBS}")));
    }
    match kind {
        Kind::Chat if fields.take("logprobs")? == Some(true) => Ok(top.or(Some(0))),
        Kind::Chat if top > Some(0) => Err(ApiError::field(name, "needs `logprobs: true`")),
        Kind::Chat => Ok(None),
        Kind::Text => Ok(top),
    }
}

/// Clients send some fields with values that ask for nothing.
fn refuse_the_rest(mut fields: Fields, n: usize) -> Result<(), ApiError> {
    fields.expect("echo", &[json!(false)])?;
    fields.expect("store", &[json!(false)])?;
    fields.expect("suffix", &[json!("")])?;
    fields.expect("best_of", &[json!(n)])?;
    fields.expect("tools", &[json!([])])?;
    fields.expect("tool_choice", &[json!("none"), json!("auto")])?;
    fields.expect("parallel_tool_calls", &[json!(false), json!(true)])?;
    fields.expect("modalities", &[json!(["text"])])?;
    fields.expect("service_tier", &[json!("auto"), json!("default")])?;
    fields.finish()
}

impl Completion {
    fn update(&mut self, reply: &mut Reply, update: Update) -> Result<(), ApiError> {
        let index = match update {
            Update::Accepted if self.streams && self.kind == Kind::Chat => {
                let opening = |index| json!({"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": null, "finish_reason": null});
                return (0..self.choices.len())
                    .try_for_each(|index| reply.event(None, self.envelope(vec![opening(index)], false)));
            }
            Update::Accepted => return Ok(()),
            Update::Step(step) => {
                let index = step.prompt as usize;
                if !self.choices[index].add(step) {
                    return Ok(());
                }
                index
            }
            Update::Finished(outcome, _) => {
                let (index, usage) = (outcome.prompt as usize, outcome.usage);
                self.usage[0] += if index.is_multiple_of(self.n) { usage.prompt } else { 0 };
                self.usage[1] += usage.generated;
                self.usage[2] += usage.thinking;
                self.choices[index].outcome = Some(outcome);
                index
            }
        };
        if self.streams {
            let choice = self.take(index);
            reply.event(None, self.envelope(vec![choice], false))?;
        }
        Ok(())
    }

    /// What has not been said of a choice yet.
    fn take(&mut self, index: usize) -> Value {
        let Choice { shown, held, .. } = &mut self.choices[index];
        let rest = Choice { shown: std::mem::take(shown), held: std::mem::take(held), ..Choice::default() };
        let Choice { text, thoughts, logprobs, outcome, .. } = std::mem::replace(&mut self.choices[index], rest);
        let answer = outcome.as_ref().and_then(|outcome| outcome.answer.as_ref());
        let finish = answer.map(|answer| match answer.finish {
            Finish::Eos | Finish::Stop | Finish::ToolCall => "stop",
            Finish::Length => "length",
            Finish::Plugin => "content_filter",
        });
        let logprobs = self.with_logprobs.then(|| self.logprobs(&logprobs));
        let mut choice = json!({"index": index, "logprobs": logprobs, "finish_reason": finish});
        let content = match (self.kind, self.streams) {
            (Kind::Chat, false) => {
                choice["message"] = json!({"role": "assistant", "content": text});
                &mut choice["message"]
            }
            (Kind::Chat, true) => {
                choice["delta"] = if text.is_empty() { json!({}) } else { json!({"content": text}) };
                &mut choice["delta"]
            }
            (Kind::Text, _) => {
                choice["text"] = text.into();
                &mut choice
            }
        };
        if !thoughts.is_empty() {
            content["reasoning_content"] = thoughts.into();
        }
        if let Some(stopped_by) = answer.and_then(|answer| answer.stopped_by.as_ref()) {
            choice["stopped_by"] = json!(stopped_by);
        }
        if let Some(outcome) = outcome.filter(|outcome| !outcome.plugins.is_empty()) {
            choice["plugins"] = outcome.plugins.into();
        }
        choice
    }

    fn logprobs(&self, logprobs: &[(usize, Logprob)]) -> Value {
        let each = |field: &dyn Fn(usize, &Logprob) -> Value| {
            Vec::from_iter(logprobs.iter().map(|(offset, it)| field(*offset, it)))
        };
        if self.kind == Kind::Text {
            return json!({
                "tokens": each(&|_, it| json!(it.text)),
                "token_logprobs": each(&|_, it| json!(it.logprob)),
                // Backwards, so that the likeliest stands for tokens that read the same.
                "top_logprobs": each(&|_, it| [it].into_iter().chain(it.top.iter().rev()).map(|top| (top.text.clone(), top.logprob)).collect()),
                "text_offset": each(&|offset, _| json!(offset)),
            });
        }
        let entry = |it: &Logprob| json!({"token": it.text, "logprob": it.logprob, "bytes": self.model.piece(it.token_id).ok()});
        let content = each(&|_, it| {
            let mut chosen = entry(it);
            chosen["top_logprobs"] = it.top.iter().map(entry).collect();
            chosen
        });
        json!({"content": content})
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let (mut envelope, [prompt, generated, thinking]) = (self.head.clone(), self.usage);
        envelope["choices"] = choices.into();
        if with_usage {
            envelope["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "completion_tokens_details": {"reasoning_tokens": thinking},
            });
        }
        envelope
    }
}

impl Choice {
    /// Returns whether there is now anything to say.
    fn add(&mut self, step: Step) -> bool {
        self.text += &step.text;
        self.shown += &step.text;
        self.thoughts += &step.thoughts;
        // A log-probability waits for its token's text, which a stop may yet withhold.
        self.held.extend(step.logprob.filter(|_| !step.is_thought).map(|logprob| (step.start, logprob)));
        let is_whole = matches!(step.finish, Some(Finish::Eos | Finish::Length));
        for (start, logprob) in self.held.extract_if(.., |(start, _)| is_whole || *start < self.shown.len()) {
            self.logprobs.push((self.shown.get(..start).unwrap_or(&self.shown).chars().count(), logprob));
        }
        !(self.text.is_empty() && self.thoughts.is_empty())
    }
}
