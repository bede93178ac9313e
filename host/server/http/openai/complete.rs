//! `/v1/chat/completions` and `/v1/completions`, as one response or as a stream of chunks.

use super::choice::Delta;
use super::logprobs::{self, Echo};
use super::query::{Kind, Query, Update};
use super::response::{Choice, Completion, CompletionHeader, Content, Logprobs, Message, TextLogprobs};
use crate::engine::Finish;
use crate::server::ApiError;
use crate::server::http::reply::Reply;
use crate::server::http::request::Fields;
use crate::server::job::JobHandle;

pub fn respond(kind: Kind, fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let (query, job) = Query::read(kind, fields, handle, &reply.host)?;
    let (prefix, object) = match (kind, query.streams) {
        (Kind::Chat, false) => ("chatcmpl", "chat.completion"),
        (Kind::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        (Kind::Text, _) => ("cmpl", "text_completion"),
    };
    let header = &CompletionHeader {
        id: format!("{prefix}-{}", handle.id),
        object,
        created: jiff::Timestamp::now().as_second(),
        model: query.name.clone(),
        system_fingerprint: job.revision.id.clone(),
    };
    let send_chunk = |reply: &mut Reply, choices, usage| {
        let chunk = Completion { header, choices, usage: query.streams_usage.then_some(usage), prompt_logprobs: None };
        reply.event(None, serde_json::to_string(&chunk).map_err(ApiError::internal)?)
    };

    let (count, mut choices) = (job.rows.len(), Vec::new());
    let usage = query.run(job, handle, reply, |reply, update| match update {
        Update::Started if query.streams && kind == Kind::Chat => {
            (0..count).try_for_each(|index| send_chunk(reply, vec![role_chunk(index)], None))
        }
        Update::Started => Ok(()),
        Update::Delta(index, delta) if query.streams => send_chunk(reply, vec![choice(&query, index, delta)], None),
        Update::Delta(index, delta) => {
            choices.push(choice(&query, index, delta));
            Ok(())
        }
    })?;
    if !query.streams {
        // A chat has one prompt, whose log-probabilities vLLM puts beside the choices.
        let of_chat = choices.iter_mut().filter(|_| kind == Kind::Chat).filter_map(|it| it.prompt_logprobs.take());
        let prompt_logprobs = of_chat.reduce(|first, _| first);
        return reply.json(&Completion { header, choices, usage: Some(Some(usage)), prompt_logprobs });
    }
    if query.streams_usage {
        send_chunk(reply, Vec::new(), Some(usage))?;
    }
    reply.event(None, "[DONE]")
}

fn choice(query: &Query, index: usize, delta: Delta) -> Choice {
    let Delta { text, thoughts: reasoning_content, logprobs, readouts, calls: mut tool_calls, outcome } = delta;
    let (model, echo) = (&query.model, outcome.as_deref().filter(|_| query.echoes).map(Echo::of));
    let logprobs = query.logprobs.map(|top| match (&echo, query.kind) {
        (Some(echo), _) => echo.logprobs(model, top, query.wants_tokens, &logprobs),
        (None, Kind::Text) => TextLogprobs::default().followed_by(0, &logprobs),
        (None, Kind::Chat) => Logprobs::Chat { content: logprobs::of_chat(model, &logprobs) },
    });
    let prompt_logprobs =
        outcome.as_deref().zip(query.prompt_logprobs).map(|(outcome, top)| logprobs::of_prompt(model, outcome, top));

    let has_calls = !tool_calls.is_empty();
    let content = match (query.kind, query.streams) {
        (Kind::Chat, false) => {
            let content = Some(Some(text).filter(|text| !(has_calls && text.is_empty())));
            Content::Chat { message: Message { role: Some("assistant"), content, reasoning_content, tool_calls } }
        }
        (Kind::Chat, true) => {
            tool_calls.iter_mut().enumerate().for_each(|(index, call)| call.index = Some(index));
            let content = (!text.is_empty()).then_some(Some(text));
            Content::ChatChunk { delta: Message { role: None, content, reasoning_content, tool_calls } }
        }
        (Kind::Text, _) => {
            Content::Text { text: echo.map(|it| it.text).unwrap_or_default() + &text, reasoning_content }
        }
    };
    let (answer, plugins) = outcome.map(|outcome| (outcome.answer, outcome.plugins)).unwrap_or_default();
    let finish_reason = answer.as_ref().map(|answer| match answer.finish {
        _ if has_calls => "tool_calls",
        Finish::Eos | Finish::Stop | Finish::ToolCall => "stop",
        Finish::Length => "length",
        Finish::Plugin => "content_filter",
    });
    let stopped_by = answer.and_then(|answer| answer.stopped_by);
    Choice { index, logprobs, finish_reason, content, prompt_logprobs, readouts, stopped_by, plugins }
}

/// The first chunk of a streamed chat choice, which has only the role.
fn role_chunk(index: usize) -> Choice {
    let delta = Message { role: Some("assistant"), content: Some(Some(String::new())), ..Message::default() };
    let (logprobs, finish_reason, prompt_logprobs, readouts, stopped_by, plugins) = Default::default();
    let content = Content::ChatChunk { delta };
    Choice { index, logprobs, finish_reason, content, prompt_logprobs, readouts, stopped_by, plugins }
}
