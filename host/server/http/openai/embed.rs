//! `/v1/embeddings`. A prompt's embedding is the one frame that the pipeline captures, with its rows concatenated.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::foreign_ids::{self, Client};
use super::records;
use super::response::{Embedding, EmbeddingList, EmbeddingUsage, Vector};
use crate::engine::Dtype;
use crate::runner::Event;
use crate::server::ApiError;
use crate::server::http::reply::Reply;
use crate::server::http::request::{self, Fields};
use crate::server::job::{JobHandle, JobRequest};

pub fn respond(client: Client, mut fields: Fields, handle: &JobHandle, reply: &mut Reply) -> Result<(), ApiError> {
    let name: String = fields.require("model")?;
    let revision = request::revision(&reply.host, &name)?;
    let [(index, _, capture)] = Vec::from_iter(revision.saved())[..] else {
        return Err(ApiError::field("model", "must name a pipeline that saves exactly one capture"));
    };
    if capture.top.is_some() {
        return Err(ApiError::field(
            "model",
            "names a pipeline whose capture has `top`; its values mean nothing without their ids",
        ));
    }
    fields.expect("dimensions", &[json!(capture.shape[1] * capture.shape[2])])?;
    let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(ApiError::field("encoding_format", "must be `float` or `base64`")),
    };
    foreign_ids::check(client, &revision.prepared.loaded.model, &mut fields)?;
    let mut rows = records::prompts(&mut fields, "input", handle.limits)?;
    request::add_parameters(&revision, &mut fields, &mut rows, handle.limits)?;
    let mut plan = request::plan(&revision, &mut fields, &[], handle.limits)?;
    records::adapt_plan(&revision, &mut plan)?;
    fields.finish()?;

    let (mut data, mut tokens) = (Vec::new(), 0);
    reply.run(handle, JobRequest { revision: revision.clone(), plan, rows, captures: vec![index] }, |_, event| {
        let Event::Finished(outcome, frames) = event else { return Ok(()) };
        let [frame] = &frames[..] else {
            let found = format!("gives {} frames for input {}", frames.len(), outcome.prompt);
            return Err(ApiError::field(
                "model",
                format!("names a pipeline that {found}; an embedding is one, so set `pool`"),
            ));
        };
        let embedding = if is_base64 {
            let mut bytes = Vec::new();
            Dtype::F32.encode(&frame.values, &mut bytes);
            Vector::Base64(BASE64_STANDARD.encode(bytes))
        } else {
            Vector::Float(frame.values.iter().copied().map(f64::from).collect())
        };
        data.push(Embedding { index: outcome.prompt, embedding });
        tokens += outcome.usage.prompt;
        Ok(())
    })?;
    let usage = EmbeddingUsage { prompt_tokens: tokens, total_tokens: tokens };
    reply.json(&EmbeddingList { model: name, data, usage })
}
