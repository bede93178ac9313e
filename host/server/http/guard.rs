//! Who may call: the token, and what keeps web pages out.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::page;
use crate::server::ApiError;
use crate::server::Host;

pub async fn guard(State(host): State<Arc<Host>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let response = match check(&host, &route, &request) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    host.metrics.responded(&route, response.status().as_u16());
    response
}

fn check(host: &Host, route: &str, request: &Request) -> Result<(), ApiError> {
    let text = |name: HeaderName| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let authority = text(header::HOST).unwrap_or_default();

    // DNS rebinding lets a web page reach this host, but the page cannot know the token.
    if host.token.is_none() && !is_ours(authority, &host.settings.hosts) {
        let advice = "use localhost, or list it under `hosts` in tapline.toml";
        return Err(ApiError::new(StatusCode::FORBIDDEN, format!("this host is not known as `{authority}`; {advice}")));
    }
    if text(header::ORIGIN).is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != authority)) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "web pages of other origins may not use this host"));
    }
    if let Some(token) = host.token.as_ref().filter(|_| route != "/health" && !page::has_file(route)) {
        let (scheme, given) = text(header::AUTHORIZATION).and_then(|value| value.split_once(' ')).unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("bearer") || !bool::from(given.trim().as_bytes().ct_eq(token.as_bytes())) {
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "send the token as `Authorization: Bearer TOKEN`"));
        }
    }
    // Without a CORS preflight, a web page can post only forms and plain text.
    let media_type = text(header::CONTENT_TYPE).map(|value| value.split(';').next().unwrap_or_default().trim());
    let is_json = media_type.map_or(route == "/v1/reload", |it| it.eq_ignore_ascii_case("application/json"));
    if request.method() == Method::POST && !is_json {
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send `Content-Type: application/json`"));
    }
    Ok(())
}

fn is_ours(authority: &str, listed: &[String]) -> bool {
    let Ok(authority) = authority.parse::<Authority>() else { return false };
    let name = authority.host();
    name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
        || listed.iter().map(String::as_str).chain(["localhost"]).any(|known| known.eq_ignore_ascii_case(name))
}
