//! `/v1/chat/completions` and `/v1/completions`, as one response or as a stream of chunks.

use std::sync::Arc;

use serde_json::json;

use super::response::{
    Choice, Completion, CompletionHeader, CompletionUsage, Content, Logprobs, Message, TokenLogprob,
};
use super::{records, sampling};
use crate::engine::{Finish, Logprob, Outcome, Step};
use crate::llama::Model;
use crate::runner::Event;
use crate::server::ApiError;
use crate::server::http::reply::Reply;
use crate::server::http::request::{self, Fields};
use crate::server::job::{JobHandle, JobRequest};

const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Text,
}

#[derive(Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    include_obfuscation: Option<bool>,
}

/// Builds a response, or its chunks, from the job's events.
struct Responder {
    kind: Kind,
    model: Model,
    header: CompletionHeader,
    streams: bool,
    /// Whether the stream ends with a chunk of token counts.
    streams_usage: bool,
    with_logprobs: bool,
    /// The number of choices for each prompt.
    n: usize,
    choices: Vec<ChoiceState>,
    usage: CompletionUsage,
}

#[derive(Clone, Default)]
struct ChoiceState {
    unsent: Unsent,
    /// The answer so far, including what has been sent.
    answer: String,
    /// Log-probabilities of tokens whose text is not in `answer` yet, each with the byte at which it will start.
    waiting: Vec<(usize, Logprob)>,
}

/// The part of a choice that the client does not have yet. Without streaming, this is all of it.
#[derive(Clone, Default)]
struct Unsent {
    text: String,
    thoughts: String,
    /// Each comes with its token's offset in the answer, in characters.
    logprobs: Vec<(usize, Logprob)>,
    outcome: Option<Box<Outcome>>,
}

pub fn respond(kind: Kind, mut fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let name: String = fields.require("model")?;
    let revision = request::revision(&reply.host, &name)?;
    let model = revision.prepared.loaded.model.clone();
    let mut plan = request::plan(&revision, &mut fields, &["max_tokens", "max_completion_tokens"], handle.limits)?;
    records::adapt_plan(&revision, &mut plan)?;
    let generation = plan.generate.as_mut().map(Arc::make_mut);
    let generation = generation.ok_or_else(|| ApiError::field("model", "names a pipeline that has no `generate`"))?;
    generation.sampler = sampling::chain(&model, &generation.sampler, &mut fields)?;
    generation.logprobs = top_logprobs(kind, &mut fields)?;
    let with_logprobs = generation.logprobs.is_some();

    let prompts = if kind == Kind::Chat {
        records::conversation(&mut fields)?
    } else {
        records::prompts(&mut fields, "prompt", handle.limits)?
    };
    let n = fields.take::<std::num::NonZeroUsize>("n")?.map_or(1, usize::from);
    handle.limits.check_prompts(prompts.len().saturating_mul(n))?;
    handle.limits.check_copies(&prompts, n)?;
    let rows: Vec<_> = prompts.into_iter().flat_map(|record| std::iter::repeat_n(record, n)).collect();
    let streams = fields.take("stream")?.unwrap_or(false);
    let StreamOptions { include_usage, include_obfuscation } = fields.take("stream_options")?.unwrap_or_default();
    if include_obfuscation == Some(true) {
        return Err(ApiError::field("stream_options", "cannot have `include_obfuscation`"));
    }
    let streams_usage = streams && include_usage == Some(true);
    refuse_unsupported(fields, n)?;

    let (prefix, object) = match (kind, streams) {
        (Kind::Chat, false) => ("chatcmpl", "chat.completion"),
        (Kind::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        (Kind::Text, _) => ("cmpl", "text_completion"),
    };
    let header = CompletionHeader {
        id: format!("{prefix}-{}", handle.id),
        object,
        created: jiff::Timestamp::now().as_second(),
        model: name,
        system_fingerprint: revision.id.clone(),
    };
    let (choices, usage) = (vec![ChoiceState::default(); rows.len()], CompletionUsage::default());
    let mut responder = Responder { kind, model, header, streams, streams_usage, with_logprobs, n, choices, usage };
    reply.run(handle, JobRequest { revision, plan, rows, with_frames: false }, |reply, event| {
        responder.take_event(reply, event)
    })?;
    responder.finish(reply)
}

/// Returns how many alternatives to report for each token, or None if the request wants no log-probabilities.
fn top_logprobs(kind: Kind, fields: &mut Fields) -> Result<Option<usize>, ApiError> {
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

/// Refuses any field that is left, unless it has a default value that clients send unasked.
fn refuse_unsupported(mut fields: Fields, n: usize) -> Result<(), ApiError> {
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

impl Responder {
    fn take_event(&mut self, reply: &mut Reply, event: Event) -> Result<(), ApiError> {
        let index = match event {
            Event::Started { .. } if self.streams && self.kind == Kind::Chat => {
                return (0..self.choices.len()).try_for_each(|index| self.send_chunk(reply, Some(role_chunk(index))));
            }
            Event::Step(step) => {
                let index = step.prompt as usize;
                if !self.choices[index].add(step) {
                    return Ok(());
                }
                index
            }
            Event::Finished(outcome, _) => {
                let (index, usage) = (outcome.prompt as usize, &mut self.usage);
                usage.prompt_tokens += if index.is_multiple_of(self.n) { outcome.usage.prompt } else { 0 };
                usage.completion_tokens += outcome.usage.generated;
                usage.completion_tokens_details.reasoning_tokens += outcome.usage.thinking;
                usage.total_tokens = usage.prompt_tokens + usage.completion_tokens;
                self.choices[index].unsent.outcome = Some(outcome);
                index
            }
            _ => return Ok(()),
        };
        if self.streams {
            let choice = self.take_unsent(index);
            self.send_chunk(reply, Some(choice))?;
        }
        Ok(())
    }

    fn finish(mut self, reply: &mut Reply) -> Result<(), ApiError> {
        if !self.streams {
            let choices = (0..self.choices.len()).map(|index| self.take_unsent(index)).collect();
            return reply.json(&Completion { header: &self.header, choices, usage: Some(Some(self.usage)) });
        }
        if self.streams_usage {
            self.send_chunk(reply, None)?;
        }
        reply.event(None, "[DONE]")
    }

    /// Sends a chunk with one choice or, given None, the last chunk with the token counts.
    fn send_chunk(&self, reply: &mut Reply, choice: Option<Choice>) -> Result<(), ApiError> {
        let usage = self.streams_usage.then(|| choice.is_none().then_some(self.usage));
        let chunk = Completion { header: &self.header, choices: Vec::from_iter(choice), usage };
        reply.event(None, serde_json::to_string(&chunk).map_err(ApiError::internal)?)
    }

    fn take_unsent(&mut self, index: usize) -> Choice {
        let Unsent { text, thoughts: reasoning_content, logprobs, outcome } =
            std::mem::take(&mut self.choices[index].unsent);
        let content = match (self.kind, self.streams) {
            (Kind::Chat, false) => {
                Content::Chat { message: Message { role: Some("assistant"), content: Some(text), reasoning_content } }
            }
            (Kind::Chat, true) => {
                let content = Some(text).filter(|text| !text.is_empty());
                Content::ChatChunk { delta: Message { role: None, content, reasoning_content } }
            }
            (Kind::Text, _) => Content::Text { text, reasoning_content },
        };
        let (answer, plugins) = outcome.map(|outcome| (outcome.answer, outcome.plugins)).unwrap_or_default();
        let finish_reason = answer.as_ref().map(|answer| match answer.finish {
            Finish::Eos | Finish::Stop | Finish::ToolCall => "stop",
            Finish::Length => "length",
            Finish::Plugin => "content_filter",
        });
        let logprobs = self.with_logprobs.then(|| self.logprobs(logprobs));
        let stopped_by = answer.and_then(|answer| answer.stopped_by);
        Choice { index, logprobs, finish_reason, content, stopped_by, plugins }
    }

    fn logprobs(&self, logprobs: Vec<(usize, Logprob)>) -> Logprobs {
        let (text_offset, chosen): (_, Vec<_>) = logprobs.into_iter().unzip();
        if self.kind == Kind::Text {
            // Reversed, so that of several tokens with the same text the likeliest is inserted last and wins.
            let top = |it: &Logprob| {
                let tokens = [it].into_iter().chain(it.top.iter().rev());
                tokens.map(|token| (token.text.clone(), token.logprob.into())).collect()
            };
            return Logprobs::Text {
                tokens: chosen.iter().map(|it| it.text.clone()).collect(),
                token_logprobs: chosen.iter().map(|it| it.logprob.into()).collect(),
                top_logprobs: chosen.iter().map(top).collect(),
                text_offset,
            };
        }
        let entry = |it: &Logprob| TokenLogprob {
            token: it.text.clone(),
            logprob: it.logprob.into(),
            bytes: self.model.piece(it.token_id).ok().map(Vec::from),
            top_logprobs: None,
        };
        let with_top =
            |it: &Logprob| TokenLogprob { top_logprobs: Some(it.top.iter().map(entry).collect()), ..entry(it) };
        Logprobs::Chat { content: chosen.iter().map(with_top).collect() }
    }
}

/// The first chunk of a streamed chat choice, which has only the role.
fn role_chunk(index: usize) -> Choice {
    let delta = Message { role: Some("assistant"), content: Some(String::new()), reasoning_content: String::new() };
    let content = Content::ChatChunk { delta };
    Choice { index, logprobs: None, finish_reason: None, content, stopped_by: None, plugins: Default::default() }
}

impl ChoiceState {
    /// Adds a generated token, and returns whether there is now text to send.
    fn add(&mut self, step: Step) -> bool {
        let Self { unsent, answer, waiting } = self;
        unsent.text += &step.text;
        unsent.thoughts += &step.thoughts;
        *answer += &step.text;
        // A log-probability is sent only with its token's text, which may still turn out to be part of a stop string.
        waiting.extend(step.logprob.filter(|_| !step.is_thought).map(|logprob| (step.start, logprob)));
        let is_complete = matches!(step.finish, Some(Finish::Eos | Finish::Length));
        for (start, logprob) in waiting.extract_if(.., |(start, _)| is_complete || *start < answer.len()) {
            unsent.logprobs.push((answer.get(..start).unwrap_or(answer).chars().count(), logprob));
        }
        !(unsent.text.is_empty() && unsent.thoughts.is_empty())
    }
}
