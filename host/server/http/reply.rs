//! The bridge between a connection and its job's thread.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;

use super::request::Fields;
use crate::runner::{Event, large_stack_thread};
use crate::server::ApiError;
use crate::server::Host;
use crate::server::job::{JobHandle, JobRequest};
use crate::server::settings::RequestLimits;

/// A whole answer goes out in pieces, so that a client that stops reading it is noticed.
const PIECE: usize = 256 << 10;
const EVENT_STREAM: &str = "text/event-stream";

/// A job's side of its connection. Writing blocks while the client is behind.
pub struct Reply {
    pub host: Arc<Host>,
    limits: RequestLimits,
    revision: String,
    head: Option<oneshot::Sender<Result<Head, (ApiError, String)>>>,
    pieces: mpsc::Sender<Bytes>,
    is_stream: bool,
    /// The end of a whole answer, which goes out once the job has left the queue.
    tail: Bytes,
    hang_up: HangUp,
    runtime: Handle,
}

/// Closes the connection that a request came on.
#[derive(Clone, Default)]
pub struct HangUp(pub Arc<Notify>);

struct Head {
    content_type: &'static str,
    length: Option<usize>,
    revision: String,
}

/// Reads a request's body, takes a place in the queue, and runs `work` on a thread of its own.
pub async fn answer(
    host: Arc<Host>,
    request: Request,
    work: impl FnOnce(Fields, &JobHandle, &mut Reply) -> Result<(), ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let limits = host.catalog.lock().limits;
    let hang_up = request.extensions().get::<HangUp>().cloned().unwrap_or_default();
    let full = || {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("the queue of {} requests is full; try again soon", host.settings.queue),
        )
    };
    let reading = timeout(limits.stall.0, host.readers.acquire()).await.map_err(|_| full())?;
    let body = read(request.into_body(), limits).await?;
    drop(reading);

    let permit = host.queue.clone().try_acquire_owned().map_err(|_| full())?;

    let ((handle, cancel_on_drop), (head, headed), (pieces, mut written)) =
        (JobHandle::new(limits), oneshot::channel(), mpsc::channel(4));
    let id = handle.id.clone();
    let (revision, runtime) = (String::new(), Handle::current());
    let mut reply = Reply {
        host,
        limits,
        revision,
        head: Some(head),
        pieces,
        is_stream: false,
        tail: Bytes::new(),
        hang_up,
        runtime,
    };
    let spawned = large_stack_thread("job").spawn(move || {
        let worked = catch_unwind(AssertUnwindSafe(|| work(Fields::parse(&body)?, &handle, &mut reply)));
        // Before the answer ends, so that a client that sends its next request at once finds room.
        drop(permit);
        reply.end(worked.unwrap_or_else(|_| Err(ApiError::internal("the job panicked"))));
    });
    spawned.map_err(|error| ApiError::internal(format!("cannot start a thread: {error}")))?;

    let Head { content_type, length, revision } = match headed.await.map_err(ApiError::internal)? {
        Ok(head) => head,
        Err((error, revision)) => {
            return Ok(([("tapline-revision", revision), ("tapline-job", id)], error).into_response());
        }
    };
    let pieces = futures_util::stream::poll_fn(move |context| {
        let _while_the_body_lives = &cancel_on_drop;
        written.poll_recv(context).map(|piece| piece.map(Ok::<_, Infallible>))
    });
    let mut response = Response::builder()
        .header(header::CONTENT_TYPE, content_type)
        .header(header::CACHE_CONTROL, "no-store")
        .header("tapline-revision", revision)
        .header("tapline-job", id);
    if let Some(length) = length {
        response = response.header(header::CONTENT_LENGTH, HeaderValue::from(length));
    }
    response.body(Body::from_stream(pieces)).map_err(ApiError::internal)
}

async fn read(mut body: Body, limits: RequestLimits) -> Result<Vec<u8>, ApiError> {
    let check = |length: u64| match length > limits.body.0 {
        true => Err(ApiError::too_large(format!("a body of {length} or more bytes"), limits.body, "body")),
        false => Ok(()),
    };
    check(axum::body::HttpBody::size_hint(&body).lower())?;
    let stalled =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("nothing came for {} (`limits.stall`)", limits.stall));
    let mut bytes = Vec::new();
    while let Some(frame) = timeout(limits.stall.0, body.frame()).await.map_err(stalled)? {
        bytes.extend(frame.map_err(ApiError::invalid)?.into_data().unwrap_or_default());
        check(bytes.len() as u64)?;
    }
    Ok(bytes)
}

impl Reply {
    /// Runs a job, with `tell` turning its events into the response.
    pub fn run(
        &mut self,
        handle: &JobHandle,
        job: JobRequest,
        mut tell: impl FnMut(&mut Self, Event) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.revision = job.revision.id.clone();
        handle.run(&self.host.clone().metrics, job, &mut |event| tell(self, event))
    }

    /// Sends a server-sent event. From the first one on, an error is an event too.
    pub fn event(&mut self, name: Option<&str>, data: impl std::fmt::Display) -> Result<(), ApiError> {
        self.begin(EVENT_STREAM, None);
        self.is_stream = true;
        let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
        self.write(format!("{name}data: {data}\n\n").into())
    }

    pub fn json(&mut self, value: &impl serde::Serialize) -> Result<(), ApiError> {
        self.whole("application/json", serde_json::to_vec(value).map_err(ApiError::internal)?)
    }

    pub fn whole(&mut self, content_type: &'static str, bytes: Vec<u8>) -> Result<(), ApiError> {
        self.begin(content_type, Some(bytes.len()));
        let mut bytes = Bytes::from(bytes);
        self.tail = bytes.split_off(bytes.len().saturating_sub(PIECE));
        self.write(bytes)
    }

    fn begin(&mut self, content_type: &'static str, length: Option<usize>) {
        if let Some(head) = self.head.take() {
            let _ = head.send(Ok(Head { content_type, length, revision: self.revision.clone() }));
        }
    }

    fn write(&mut self, mut bytes: Bytes) -> Result<(), ApiError> {
        while !bytes.is_empty() {
            let sent = self.pieces.send_timeout(bytes.split_to(bytes.len().min(PIECE)), self.limits.stall.0);
            if self.runtime.block_on(sent).is_err() {
                self.is_stream = false;
                self.hang_up.0.notify_one();
                return Err(ApiError::gone());
            }
        }
        Ok(())
    }

    fn end(mut self, result: Result<(), ApiError>) {
        let tail = std::mem::take(&mut self.tail);
        let Err(error) = result.and_then(|()| self.write(tail)) else { return };
        if error.status.is_server_error() {
            tracing::warn!("a job failed: {}", error.message);
        }
        match self.head.take() {
            Some(head) => drop(head.send(Err((error, self.revision)))),
            None if self.is_stream => drop(self.event(Some("error"), error.body())),
            None => {}
        }
    }
}
