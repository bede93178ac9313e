//! The routes, and the life of connections.

mod guard;
mod openai;
mod page;
mod reply;
mod request;
mod run;
mod tokenize;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::reply::HangUp;
use super::reload::Reloader;
use super::{ApiError, Host};

/// Connections beyond the queue's length, for refusals, monitoring and idle clients.
const SPARE_CONNECTIONS: usize = 512;

/// Serves until `stop` returns, and then until the requests are finished, the time to drain is up,
/// or it returns again.
pub async fn serve(
    listener: std::net::TcpListener,
    host: Arc<Host>,
    reloader: Reloader,
    mut stop: impl AsyncFnMut(),
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, routes) = (TcpListener::from_std(listener)?, routes(&host, reloader));
    let (graceful, mut connections) = (GracefulShutdown::new(), JoinSet::new());
    loop {
        let has_room = connections.len() < host.settings.queue + SPARE_CONNECTIONS;
        let accepted = tokio::select! {
            accepted = listener.accept(), if has_room => accepted,
            Some(_) = connections.join_next() => continue,
            () = stop() => break,
        };
        let Ok((stream, _)) = accepted else {
            // Most likely out of file descriptors, which a closing connection will cure.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let hang_up = HangUp::default();
        let service = TowerToHyperService::new(routes.clone().layer(Extension(hang_up.clone())));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(host.catalog.lock().limits.stall.0);
        let connection = graceful.watch(builder.serve_connection(TokioIo::new(stream), service));
        connections.spawn(async move {
            tokio::select! { _ = connection => {}, () = hang_up.0.notified() => {} }
        });
    }

    drop(listener);
    tracing::info!("finishing {} jobs", host.jobs());
    tokio::select! {
        () = graceful.shutdown() => {}
        () = tokio::time::sleep(host.settings.drain.0) => {}
        () = stop() => {}
    }
    // Closing the connections cancels their jobs, whose sinks still get to close.
    connections.shutdown().await;
    tokio::select! { _ = host.queue.acquire_many(host.settings.queue as u32) => {}, () = tokio::time::sleep(host.settings.drain.0) => {}, () = stop() => {} }
    Ok(())
}

fn routes(host: &Arc<Host>, reloader: Reloader) -> Router {
    let metrics = async |State(host): State<Arc<Host>>| {
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], host.render_metrics())
    };
    Router::new()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .route("/v1/pipelines", get(async |State(host): State<Arc<Host>>| Json(host.catalog.listing())))
        .route("/v1/pipelines/{name}/run", post(run::run))
        .route("/v1/reload", post(reload).layer(Extension(reloader)))
        .merge(openai::routes())
        .merge(tokenize::routes())
        .merge(page::routes())
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "there is no such route; try GET /v1/pipelines"))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method")
        })
        .layer(middleware::from_fn_with_state(host.clone(), guard::guard))
        .with_state(host.clone())
}

async fn reload(State(host): State<Arc<Host>>, Extension(reloader): Extension<Reloader>) -> Json<Value> {
    reloader.reload().await;
    let (pipelines, catalog) = (host.catalog.listing(), host.catalog.lock());
    let is_ok = catalog.settings_error.is_none() && catalog.pipelines.values().all(|listed| listed.error.is_none());
    let settings = json!({"error": catalog.settings_error, "needs_restart": catalog.needs_restart});
    Json(json!({"ok": is_ok, "pipelines": pipelines, "settings": settings}))
}
