//! The page at `/`. Its files hold nothing of the host's state, so they need no token. All that they fetch does.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;

use crate::server::Host;

/// Each file's route, type and text.
const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/main.js", SCRIPT, include_str!("main.js")),
    ("/page/host.js", SCRIPT, include_str!("host.js")),
    ("/page/parameters.js", SCRIPT, include_str!("parameters.js")),
    ("/page/answer.js", SCRIPT, include_str!("answer.js")),
];
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The page may run only its own files, call only this host, and be framed by no other.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn routes() -> Router<Arc<Host>> {
    FILES.into_iter().fold(Router::new(), |router, (route, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(route, get(async move || (headers, text)))
    })
}

pub fn has_file(route: &str) -> bool {
    FILES.iter().any(|file| file.0 == route)
}
