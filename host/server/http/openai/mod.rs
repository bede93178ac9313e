//! The OpenAI-compatible routes. A request's `model` is the name of a pipeline.

mod chat;
mod choice;
mod complete;
mod embed;
mod foreign_ids;
mod logprobs;
mod query;
mod readouts;
mod reasoning;
mod records;
mod response;
mod responses;
mod sampling;
mod tools;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::routing::{get, post};
use axum::{Json, Router};

pub use self::chat::chat_prompt;
use self::query::Kind;
use self::response::{ModelCard, ModelList};
use super::{reply, request};
use crate::server::ApiError;
use crate::server::Host;
use crate::server::revision::Revision;

pub fn routes() -> Router<Arc<Host>> {
    let complete = |kind: Kind| {
        post(async move |State(host), request: Request| {
            reply::answer(host, request, move |fields, handle, reply| complete::respond(kind, fields, handle, reply))
                .await
        })
    };
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{name}", get(model))
        .route("/v1/chat/completions", complete(Kind::Chat))
        .route("/v1/completions", complete(Kind::Text))
        .route(
            "/v1/responses",
            post(async |State(host), request: Request| reply::answer(host, request, responses::respond).await),
        )
        .route(
            "/v1/embeddings",
            post(async |State(host), request: Request| {
                let client = foreign_ids::Client::of(request.headers());
                reply::answer(host, request, move |fields, handle, reply| embed::respond(client, fields, handle, reply))
                    .await
            }),
        )
}

async fn models(State(host): State<Arc<Host>>) -> Json<ModelList> {
    let catalog = host.catalog.lock();
    let served = catalog.pipelines.iter().filter_map(|(name, listed)| Some(model_card(name, listed.active.as_ref()?)));
    Json(ModelList { data: served.collect() })
}

async fn model(
    State(host): State<Arc<Host>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    let Path(name) = name.map_err(ApiError::invalid)?;
    Ok(Json(model_card(&name, &*request::revision(&host, &name)?)))
}

fn model_card(name: &str, revision: &Revision) -> ModelCard {
    ModelCard { id: name.into(), created: revision.built, owned_by: "tapline" }
}
