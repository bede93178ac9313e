//! Builds a response's items, and sends the events that a stream has for them.

use serde_json::{Value, json};

use crate::engine::{Finish, Outcome};
use crate::server::ApiError;
use crate::server::http::openai::choice::Delta;
use crate::server::http::openai::logprobs;
use crate::server::http::openai::query::Query;
use crate::server::http::openai::response::{CompletionUsage, FunctionCall, Readout, ToolCallBody};
use crate::server::http::reply::Reply;

pub struct Output<'a> {
    query: &'a Query,
    job: &'a str,
    /// All of the response but its items.
    head: Value,
    items: Vec<Value>,
    /// The item whose text is still growing.
    open: Option<OpenItem>,
    readouts: Vec<Readout>,
    outcome: Box<Outcome>,
    events: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    Thoughts,
    Answer,
}

struct OpenItem {
    kind: TextKind,
    id: String,
    text: String,
    logprobs: Vec<Value>,
}

impl OpenItem {
    fn part_type(&self) -> &'static str {
        if self.kind == TextKind::Thoughts { "reasoning_text" } else { "output_text" }
    }

    fn part(&self) -> Value {
        match self.kind {
            TextKind::Thoughts => json!({"type": self.part_type(), "text": self.text}),
            TextKind::Answer => {
                json!({"type": self.part_type(), "text": self.text, "annotations": [], "logprobs": self.logprobs})
            }
        }
    }

    fn item(&self, status: &str, parts: &[Value]) -> Value {
        match self.kind {
            TextKind::Thoughts => {
                json!({"id": self.id, "type": "reasoning", "status": status, "summary": [], "content": parts})
            }
            TextKind::Answer => {
                json!({"id": self.id, "type": "message", "status": status, "role": "assistant", "content": parts})
            }
        }
    }
}

impl<'a> Output<'a> {
    /// `repeated` has the request's fields that the response repeats.
    pub fn new(query: &'a Query, job: &'a str, repeated: Value) -> Self {
        let head = json!({
            "id": format!("resp_{job}"), "object": "response", "created_at": jiff::Timestamp::now().as_second(),
            "model": query.name, "status": "in_progress", "error": null, "incomplete_details": null, "store": false,
            "output": [], "usage": null,
        });
        let (items, open, readouts, outcome, events) = Default::default();
        Self { query, job, head: merged(head, repeated), items, open, readouts, outcome, events }
    }

    pub fn start(&mut self, reply: &mut Reply) -> Result<(), ApiError> {
        ["created", "in_progress"]
            .into_iter()
            .try_for_each(|name| self.send(reply, name, json!({"response": self.head})))
    }

    pub fn add(&mut self, reply: &mut Reply, delta: Delta) -> Result<(), ApiError> {
        let Delta { text, thoughts, logprobs, readouts, calls, outcome } = delta;
        self.readouts.extend(readouts);
        if !thoughts.is_empty() {
            self.write(reply, TextKind::Thoughts, &thoughts, Vec::new())?;
        }
        let has_answer = self.open.as_ref().is_some_and(|open| open.kind == TextKind::Answer);
        // An answer without calls has a message, even if that is empty.
        if !text.is_empty() || outcome.is_some() && calls.is_empty() && !has_answer {
            let logprobs = logprobs::of_chat(&self.query.model, &logprobs).iter().map(|it| json!(it)).collect();
            self.write(reply, TextKind::Answer, &text, logprobs)?;
        }
        if let Some(outcome) = outcome {
            self.outcome = outcome;
            self.close(reply)?;
        }
        calls.into_iter().try_for_each(|call| self.call(reply, call))
    }

    pub fn finish(mut self, reply: &mut Reply, usage: CompletionUsage) -> Result<(), ApiError> {
        let (status, reason) = (self.status(), self.cut_short_by());
        let mut end = json!({
            "status": status,
            "incomplete_details": reason.map(|reason| json!({"reason": reason})),
            "output": self.items,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": merged(json!(usage.prompt_tokens_details), json!({"cache_write_tokens": 0})),
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": usage.completion_tokens_details,
                "total_tokens": usage.total_tokens,
            },
        });
        let stopped_by = self.outcome.answer.as_ref().and_then(|answer| answer.stopped_by.as_ref());
        let ours = [
            ("readouts", json!(self.readouts)),
            ("stopped_by", json!(stopped_by)),
            ("plugins", json!(self.outcome.plugins)),
        ];
        for (name, value) in ours.into_iter().filter(|(_, value)| ![json!(null), json!([]), json!({})].contains(value))
        {
            end[name] = value;
        }
        let response = merged(self.head.take(), end);
        if self.query.streams { self.send(reply, status, json!({"response": response})) } else { reply.json(&response) }
    }

    fn cut_short_by(&self) -> Option<&'static str> {
        match self.outcome.answer.as_ref()?.finish {
            Finish::Length => Some("max_output_tokens"),
            Finish::Plugin => Some("content_filter"),
            Finish::Eos | Finish::Stop | Finish::ToolCall => None,
        }
    }

    fn status(&self) -> &'static str {
        if self.cut_short_by().is_some() { "incomplete" } else { "completed" }
    }

    fn write(&mut self, reply: &mut Reply, kind: TextKind, text: &str, logprobs: Vec<Value>) -> Result<(), ApiError> {
        let mut open = match self.open.take_if(|open| open.kind == kind) {
            Some(open) => open,
            None => {
                self.close(reply)?;
                let id = self.next_id(if kind == TextKind::Thoughts { "rs" } else { "msg" });
                let open = OpenItem { kind, id, text: String::new(), logprobs: Vec::new() };
                self.send_of_item(reply, "output_item.added", json!({"item": open.item("in_progress", &[])}))?;
                self.send_of_part(reply, &open, "content_part.added", json!({"part": open.part()}))?;
                open
            }
        };
        let name = format!("{}.delta", open.part_type());
        self.send_of_part(reply, &open, &name, json!({"delta": text, "logprobs": logprobs}))?;
        open.text += text;
        open.logprobs.extend(logprobs);
        self.open = Some(open);
        Ok(())
    }

    fn close(&mut self, reply: &mut Reply) -> Result<(), ApiError> {
        let Some(open) = self.open.take() else { return Ok(()) };
        let name = format!("{}.done", open.part_type());
        self.send_of_part(reply, &open, &name, json!({"text": open.text, "logprobs": open.logprobs}))?;
        self.send_of_part(reply, &open, "content_part.done", json!({"part": open.part()}))?;
        self.push(reply, open.item(self.status(), &[open.part()]))
    }

    fn call(&mut self, reply: &mut Reply, call: ToolCallBody) -> Result<(), ApiError> {
        let (id, FunctionCall { name, arguments }) = (self.next_id("fc"), call.function);
        let item = |status: &str, arguments: &str| json!({"id": id, "type": "function_call", "status": status, "call_id": call.id, "name": name, "arguments": arguments});
        self.send_of_item(reply, "output_item.added", json!({"item": item("in_progress", "")}))?;
        self.send_of_item(reply, "function_call_arguments.delta", json!({"item_id": id, "delta": arguments}))?;
        self.send_of_item(
            reply,
            "function_call_arguments.done",
            json!({"item_id": id, "name": name, "arguments": arguments}),
        )?;
        self.push(reply, item("completed", &arguments))
    }

    fn push(&mut self, reply: &mut Reply, item: Value) -> Result<(), ApiError> {
        self.send_of_item(reply, "output_item.done", json!({"item": item}))?;
        self.items.push(item);
        Ok(())
    }

    fn next_id(&self, prefix: &str) -> String {
        format!("{prefix}_{}_{}", self.job, self.items.len())
    }

    fn send_of_part(&mut self, reply: &mut Reply, open: &OpenItem, name: &str, data: Value) -> Result<(), ApiError> {
        self.send_of_item(reply, name, merged(json!({"item_id": open.id, "content_index": 0}), data))
    }

    fn send_of_item(&mut self, reply: &mut Reply, name: &str, data: Value) -> Result<(), ApiError> {
        self.send(reply, name, merged(json!({"output_index": self.items.len()}), data))
    }

    /// Does nothing unless the request streams.
    fn send(&mut self, reply: &mut Reply, name: &str, data: Value) -> Result<(), ApiError> {
        if !self.query.streams {
            return Ok(());
        }
        let name = format!("response.{name}");
        self.events += 1;
        reply.event(Some(&name), merged(json!({"type": name, "sequence_number": self.events - 1}), data))
    }
}

/// Both must be objects. The second one's fields win.
fn merged(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}
