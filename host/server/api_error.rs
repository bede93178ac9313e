//! Errors as JSON, in the shape that OpenAI's clients read.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::engine::JobError;
use crate::prompt;
use crate::runner::Error;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    field: Option<String>,
    /// In place of the status's name.
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), field: None, code: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// The message is the field's name followed by `problem`.
    pub fn field(field: &str, problem: impl Display) -> Self {
        Self { field: Some(field.to_owned()), ..Self::invalid(format!("`{field}` {problem}")) }
    }

    /// For a request that was translated: calls a field by the name that the client gave it.
    pub fn renamed(mut self, ours: &str, theirs: &str) -> Self {
        if self.field.as_deref() == Some(ours) {
            self.message = self.message.replacen(ours, theirs, 1);
            self.field = Some(theirs.to_owned());
        }
        self
    }

    pub fn too_large(found: impl Display, limit: impl Display, key: &str) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request has {found}, and the limit is {limit} (`limits.{key}`)"),
        )
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// The error of a job whose client has left. Nobody will read it.
    pub fn gone() -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "the client has gone")
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let code = self.code.or(self.status.canonical_reason()).unwrap_or_default().to_lowercase().replace(' ', "_");
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Cancelled => Self::gone(),
            Error::Job(JobError::Prompt { ref message, .. }) if prompt::Error::means_too_long(message) => {
                Self { code: Some("context_length_exceeded"), ..Self::invalid(error) }
            }
            Error::Prompt(_) | Error::Job(JobError::Prompt { .. }) => Self::invalid(error),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        response.headers_mut().extend(match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}
