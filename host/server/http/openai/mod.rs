//! OpenAI's protocol, where `model` is a pipeline's name.

mod complete;
mod embed;
mod rows;
mod sampling;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use self::complete::Kind;
use super::{reply, request};
use crate::server::ApiError;
use crate::server::Host;
use crate::server::revision::Revision;

pub fn routes() -> Router<Arc<Host>> {
    let complete = |kind: Kind| {
        post(async move |State(host), request: Request| {
            reply::answer(host, request, move |fields, handle, reply| complete::work(kind, fields, handle, reply)).await
        })
    };
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{name}", get(model))
        .route("/v1/chat/completions", complete(Kind::Chat))
        .route("/v1/completions", complete(Kind::Text))
        .route(
            "/v1/embeddings",
            post(async |State(host), request: Request| reply::answer(host, request, embed::work).await),
        )
}

async fn models(State(host): State<Arc<Host>>) -> Json<Value> {
    let catalog = host.catalog.lock();
    let served = catalog.pipelines.iter().filter_map(|(name, listed)| Some(describe(name, listed.active.as_ref()?)));
    Json(json!({"object": "list", "data": Vec::from_iter(served)}))
}

async fn model(
    State(host): State<Arc<Host>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(ApiError::invalid)?;
    Ok(Json(describe(&name, &*request::revision(&host, &name)?)))
}

fn describe(name: &str, revision: &Revision) -> Value {
    json!({"id": name, "object": "model", "created": revision.built, "owned_by": "tapline"})
}
