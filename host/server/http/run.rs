//! `POST /v1/pipelines/NAME/run`, answered as JSON, as `.npz` or as server-sent events.

use std::io::{Cursor, Write};
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use zip::write::SimpleFileOptions;

use super::reply::{self, Reply};
use super::request::{self, Fields};
use crate::engine::{Frame, Origin, Outcome, Step};
use crate::output::{CaptureInfo, npy};
use crate::prompt::{Columns, Record};
use crate::runner::Event;
use crate::server::ApiError;
use crate::server::Host;
use crate::server::job::{JobHandle, JobRequest};
use crate::server::revision::Revision;

const NPZ: &str = "application/x-npz";

pub async fn run(
    State(host): State<Arc<Host>>,
    name: Result<Path<String>, PathRejection>,
    request: Request,
) -> Result<Response, ApiError> {
    let Path(name) = name.map_err(ApiError::invalid)?;
    let accepted = request.headers().get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    let wants_npz = prefers_npz(&Vec::from_iter(accepted).join(",").to_ascii_lowercase());
    reply::answer(host, request, move |fields, handle, reply| work(&name, wants_npz, fields, handle, reply)).await
}

/// Whether an `Accept` header, in lower case, names `.npz` with a weight that is above 0 and no less than JSON's.
fn prefers_npz(accept: &str) -> bool {
    let weight_of = |is_meant: &dyn Fn(&str) -> bool| {
        let ranges = accept.split(',').map(|range| range.split(';').map(str::trim));
        let weights = ranges.filter_map(|mut words| {
            words.next().filter(|kind| is_meant(kind))?;
            words.find_map(|word| word.strip_prefix("q=")).map_or(Some(1.0), |weight| weight.parse().ok())
        });
        weights.reduce(f32::max)
    };
    let npz =
        weight_of(&|kind| kind.ends_with("npz") || ["application/zip", "application/octet-stream"].contains(&kind));
    // The most specific range that covers JSON gives its weight.
    let json =
        ["application/json", "application/*", "*/*"].into_iter().find_map(|range| weight_of(&|kind| kind == range));
    npz.is_some_and(|npz| npz > 0.0 && npz >= json.unwrap_or(0.0))
}

fn work(
    name: &str,
    wants_npz: bool,
    mut fields: Fields,
    handle: &JobHandle,
    reply: &mut Reply,
) -> Result<(), ApiError> {
    let revision = request::revision(&reply.host, name)?;
    let mut rows = fields.require::<Vec<Value>>("prompts")?.into_iter().map(row).collect::<Result<Vec<_>, _>>()?;
    request::add_parameters(&revision, &mut fields, &mut rows, handle.limits)?;
    let streams = fields.take("stream")?.unwrap_or(false);
    if streams && wants_npz {
        return Err(ApiError::field("stream", "cannot be combined with an `.npz` answer"));
    }
    let plan = request::plan(&revision, &mut fields, &["max_tokens"], handle.limits)?;
    fields.finish()?;

    let mut head = json!({"revision": revision.id, "job": handle.id, "seed": plan.generate.as_ref().map(|it| it.seed)});
    let job =
        JobRequest { revision: revision.clone(), plan, rows, captures: revision.saved().map(|it| it.0).collect() };
    if streams {
        head["captures"] = revision.saved().map(|(_, name, info)| (name, describe(info, Value::Null))).collect();
        reply.run(handle, job, |reply, event| stream(&revision, &head, reply, event))?;
        return reply.event(Some("done"), json!({"revision": revision.id}));
    }

    let mut whole =
        Whole { results: Vec::new(), arrays: vec![Default::default(); revision.prepared.resolved.captures.len()] };
    reply.run(handle, job, |_, event| {
        if let Event::Finished(outcome, frames) = event {
            whole.add(&revision, *outcome, frames);
        }
        Ok(())
    })?;
    let answer = whole.describe(&revision, head, !wants_npz);
    match wants_npz {
        true => reply.whole(NPZ, whole.npz(&revision, &answer).map_err(ApiError::internal)?),
        false => reply.json(&answer),
    }
}

fn row(value: Value) -> Result<Columns, ApiError> {
    match value {
        Value::String(text) => Ok(Record::from_text(0, text).columns),
        Value::Object(columns) => Ok(columns),
        _ => Err(ApiError::field("prompts", "must be a list of texts, or of rows such as {\"text\": \"...\"}")),
    }
}

fn describe(info: &CaptureInfo, frames: Value) -> Value {
    let mut described =
        json!({"shape": [frames, info.shape[1], info.shape[2]], "rows": info.rows, "dtype": info.dtype});
    let stored = json!(info);
    for key in ["heads", "units", "keys", "readout", "top", "patch"].into_iter().filter(|key| !stored[key].is_null()) {
        described[key] = stored[key].clone();
    }
    described
}

/// A line of `results.jsonl`, which does not store `cached_tokens`.
fn result(outcome: &Outcome) -> Value {
    let mut line = json!(outcome);
    if outcome.cached_tokens > 0 {
        line["usage"]["cached_tokens"] = outcome.cached_tokens.into();
    }
    line
}

struct Whole {
    results: Vec<Value>,
    /// For each capture, the bytes of its values and of their ids, and its index.
    arrays: Vec<(Vec<u8>, Vec<u8>, Vec<Origin>)>,
}

impl Whole {
    fn add(&mut self, revision: &Revision, outcome: Outcome, frames: Vec<Frame>) {
        self.results.push(result(&outcome));
        for Frame { capture, origin, values } in frames {
            let (info, (bytes, id_bytes, origins)) =
                (&revision.prepared.resolved.captures[capture], &mut self.arrays[capture]);
            let (values, ids) = info.split(&values);
            info.dtype.encode(values, bytes);
            id_bytes.extend(npy::id_bytes(ids));
            origins.push(origin);
        }
    }

    fn describe(&self, revision: &Revision, mut head: Value, with_data: bool) -> Value {
        let mut captures = Map::new();
        for (index, name, info) in revision.saved() {
            let (bytes, ids, origins) = &self.arrays[index];
            let mut capture = describe(info, origins.len().into());
            if with_data {
                capture["data"] = BASE64_STANDARD.encode(bytes).into();
                info.top.inspect(|_| capture["ids"] = BASE64_STANDARD.encode(ids).into());
            }
            if info.index.is_some() {
                capture["index"] = json!(origins);
            }
            captures.insert(name.to_owned(), capture);
        }
        (head["results"], head["captures"]) = (json!(self.results), captures.into());
        head
    }

    /// The arrays, and the rest of the answer as `response.json`, which no capture can be named.
    fn npz(&self, revision: &Revision, rest: &Value) -> zip::result::ZipResult<Vec<u8>> {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).large_file(true);
        for (index, name, info) in revision.saved() {
            let (bytes, ids, origins) = &self.arrays[index];
            let ids = info.top.map(|_| (format!("{name}.ids.npy"), npy::IDS, ids));
            for (file, descr, bytes) in [(format!("{name}.npy"), npy::descr(info.dtype), bytes)].into_iter().chain(ids)
            {
                archive.start_file(file, options)?;
                archive.write_all(&npy::header(descr, [origins.len() as u64, info.shape[1], info.shape[2]]))?;
                archive.write_all(bytes)?;
            }
        }
        archive.start_file("response.json", options)?;
        archive.write_all(rest.to_string().as_bytes())?;
        Ok(archive.finish()?.into_inner())
    }
}

/// Each frame is sent once: with its token if it is sure to be kept, and else when its prompt is over.
fn stream(revision: &Revision, head: &Value, reply: &mut Reply, event: Event) -> Result<(), ApiError> {
    let is_live = |frame: &Frame| revision.is_live(frame);
    let send = |reply: &mut Reply, frame: &Frame| {
        let Some((_, name, info)) = revision.saved().find(|(index, ..)| *index == frame.capture) else { return Ok(()) };
        let (mut event, mut bytes) = (json!(frame.origin), Vec::new());
        let (values, ids) = info.split(&frame.values);
        info.dtype.encode(values, &mut bytes);
        info.top.inspect(|_| event["ids"] = BASE64_STANDARD.encode(npy::id_bytes(ids)).into());
        (event["capture"], event["data"]) = (name.into(), BASE64_STANDARD.encode(bytes).into());
        reply.event(Some("frame"), event)
    };
    match event {
        Event::Started { .. } => reply.event(Some("start"), head),
        Event::Step(Step { prompt, token, text, thoughts, logprob, frames, finish, .. }) => {
            let event = json!({"prompt": prompt, "token_id": token, "text": text, "thoughts": thoughts, "logprob": logprob, "finish": finish});
            reply.event(Some("token"), event)?;
            frames.iter().filter(|frame| is_live(frame)).try_for_each(|frame| send(reply, frame))
        }
        Event::Finished(outcome, frames) => {
            frames.iter().filter(|frame| !is_live(frame)).try_for_each(|frame| send(reply, frame))?;
            reply.event(Some("result"), result(&outcome))
        }
        _ => Ok(()),
    }
}
