//! Requests to the hub, with the settings, timeouts and retries of Python's `huggingface_hub`.

use std::cell::OnceCell;
use std::io::Read;
use std::time::Duration;

use reqwest::blocking::{self, RequestBuilder, Response};
use reqwest::header::{ETAG, HeaderMap, LOCATION, RANGE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};

use super::settings;

/// The waits before each retry, in seconds.
const WAITS: [u64; 5] = [1, 2, 4, 8, 8];
/// A server that asks for a longer wait is not waited for.
const LONGEST_WAIT: u64 = 600;
/// The hub's CDN refuses to send over 50 GB in one answer.
const LONGEST_RANGE: u64 = 10 << 30;

/// What the hub says of a file.
pub struct Entry {
    pub commit: String,
    /// Names its content. For a large file it is the SHA-256.
    pub etag: String,
    pub size: Option<u64>,
}

/// Why a request did not succeed.
pub enum Failure {
    /// The commit has no such file. It is named if the hub itself said so, and not a mirror or a proxy.
    NoFile {
        commit: Option<String>,
    },
    /// It may pass. The server may have said how many seconds that takes.
    Passing {
        cause: String,
        wait: Option<u64>,
    },
    Lasting(String),
}

impl Failure {
    pub fn passing(error: &dyn std::error::Error) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Passing { cause: root.to_string(), wait: None }
    }
}

/// Counts the failures in a row of one request.
#[derive(Default)]
pub struct Retries(usize);

impl Retries {
    /// Waits if the failure is worth another try, and else returns it.
    pub fn wait(&mut self, file: &str, failure: Failure) -> Result<(), Failure> {
        let Failure::Passing { cause, wait } = failure else { return Err(failure) };
        let Some(seconds) = WAITS.get(self.0).map(|&usual| wait.unwrap_or(usual)).filter(|&it| it <= LONGEST_WAIT)
        else {
            return Err(Failure::Lasting(format!("{cause}, after {} tries", self.0 + 1)));
        };
        self.0 += 1;
        tracing::warn!("cannot get {file} from the hub: {cause}; trying again in {seconds} s");
        std::thread::sleep(Duration::from_secs(seconds));
        Ok(())
    }
}

/// It touches nothing until its first request.
#[derive(Default)]
pub struct Client {
    asking: OnceCell<blocking::Client>,
    fetching: OnceCell<blocking::Client>,
}

impl Client {
    pub fn entry(&self, repo: &str, revision: &str, file: &str) -> Result<Entry, Failure> {
        // The redirect to the CDN has the headers that we want. One within the hub is for a renamed repository.
        let within_hub = Policy::custom(|attempt| match attempt.previous() {
            [first, rest @ ..] if rest.len() < 10 && first.origin() == attempt.url().origin() => attempt.follow(),
            _ => attempt.stop(),
        });
        let (client, url) = (made(&self.asking, within_hub, "HF_HUB_ETAG_TIMEOUT")?, url(repo, revision, file)?);
        let mut retries = Retries::default();
        let response = loop {
            match send(client.head(url.clone())) {
                Ok(response) => break response,
                Err(failure) => retries.wait(file, failure)?,
            }
        };
        let headers = response.headers();
        let etag = header(headers, "x-linked-etag").or(header(headers, ETAG.as_str()));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_file_name(etag));
        let size = header(headers, "x-linked-size")
            .or(header(headers, "content-length").filter(|_| !headers.contains_key(LOCATION)));
        let (commit, etag) = commit(headers).zip(etag).ok_or_else(|| {
            Failure::Lasting(
                "the answer names no commit and ETag, so it is not the hub's; check HF_ENDPOINT and any proxy".into(),
            )
        })?;
        Ok(Entry { commit, etag: etag.to_owned(), size: size.and_then(|size| size.parse().ok()) })
    }

    /// Asks once for a file's bytes from `start`. Returns the offset at which the answer begins, and the answer.
    pub fn bytes(
        &self,
        repo: &str,
        file: &str,
        entry: &Entry,
        start: u64,
    ) -> Result<(u64, impl Read + use<>), Failure> {
        let client = made(&self.fetching, Policy::default(), "HF_HUB_DOWNLOAD_TIMEOUT")?;
        let mut request = client.get(url(repo, &entry.commit, file)?);
        if let Some(size) = entry.size.filter(|&size| start > 0 || size > LONGEST_RANGE) {
            request = request.header(RANGE, format!("bytes={start}-{}", size.min(start + LONGEST_RANGE) - 1));
        }
        let response = send(request)?;
        let range =
            header(response.headers(), "content-range").and_then(|it| it.strip_prefix("bytes ")?.split_once('-'));
        let (offset, length) = (range.and_then(|(first, _)| first.parse().ok()), response.content_length());
        match response.status() {
            StatusCode::PARTIAL_CONTENT if offset == Some(start) => Ok((start, response)),
            StatusCode::OK if entry.size.zip(length).is_none_or(|(size, length)| size == length) => Ok((0, response)),
            // Such as a proxy's own page.
            status => Err(Failure::Passing { cause: format!("the answer ({status}) is not the file"), wait: None }),
        }
    }
}

/// The timeout is for connecting and for each read, and not for the whole of a download.
fn made<'a>(
    cell: &'a OnceCell<blocking::Client>,
    policy: Policy,
    timeout: &str,
) -> Result<&'a blocking::Client, Failure> {
    if let Some(client) = cell.get() {
        return Ok(client);
    }
    let builder = blocking::Client::builder().user_agent(concat!("tapline/", env!("CARGO_PKG_VERSION")));
    let client = builder.redirect(policy).timeout(settings::timeout(timeout)).build();
    let client = client.map_err(|error| Failure::Lasting(format!("cannot set up a connection: {error}")))?;
    Ok(cell.get_or_init(|| client))
}

fn url(repo: &str, revision: &str, file: &str) -> Result<Url, Failure> {
    let wrong = || Failure::Lasting("HF_ENDPOINT is no URL such as https://host".into());
    let mut url =
        Url::parse(&settings::endpoint()).ok().filter(|url| url.scheme().starts_with("http")).ok_or_else(wrong)?;
    let parts = repo.split('/').chain(["resolve", revision]).chain(file.split('/'));
    url.path_segments_mut().map_err(|()| wrong())?.pop_if_empty().extend(parts);
    Ok(url)
}

fn send(mut request: RequestBuilder) -> Result<Response, Failure> {
    if let Some(token) = settings::token() {
        request = request.bearer_auth(token);
    }
    let response = request.header("accept-encoding", "identity").send().map_err(|error| match error {
        _ if error.is_builder() => Failure::Lasting("the token has a character that cannot be sent".into()),
        _ => Failure::passing(&error),
    })?;
    let (status, headers) = (response.status(), response.headers());
    let said = header(headers, "x-error-message").map(|message| format!(": {message}")).unwrap_or_default();
    let cause = format!("the server answered {status}{said}");
    Err(match (status.as_u16(), header(headers, "x-error-code")) {
        _ if !status.is_client_error() && !status.is_server_error() => return Ok(response),
        (408 | 429 | 500 | 502..=504, _) => Failure::Passing { cause, wait: asked_wait(headers) },
        (_, Some("RevisionNotFound")) => Failure::Lasting("the repository has no such branch, tag or commit".into()),
        (_, Some("GatedRepo")) => {
            Failure::Lasting("the repository is gated; accept its terms on the hub, and set HF_TOKEN".into())
        }
        (_, Some("RepoNotFound")) | (401, _) | (403, None) => Failure::Lasting(format!(
            "the repository does not exist, or is private or gated; check its name, and set HF_TOKEN ({cause})"
        )),
        (404, Some("EntryNotFound")) => Failure::NoFile { commit: commit(headers) },
        (404, None) => Failure::NoFile { commit: None },
        _ => Failure::Lasting(cause),
    })
}

/// The seconds in `RateLimit: "api";r=0;t=55`, or else in `Retry-After`.
fn asked_wait(headers: &HeaderMap) -> Option<u64> {
    let fields = Vec::from_iter(header(headers, "ratelimit").unwrap_or_default().split([';', ',']).map(str::trim));
    let reset = fields.iter().find_map(|field| field.strip_prefix("t=")).filter(|_| fields.contains(&"r=0"));
    // The time is rounded down.
    let reset = reset.and_then(|seconds| seconds.parse::<u64>().ok()?.checked_add(1));
    reset.or_else(|| header(headers, RETRY_AFTER.as_str())?.parse().ok())
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn commit(headers: &HeaderMap) -> Option<String> {
    header(headers, "x-repo-commit").filter(|commit| is_file_name(commit)).map(str::to_owned)
}

/// A commit and an ETag become names in the cache.
pub fn is_file_name(name: &str) -> bool {
    (1..200).contains(&name.len()) && !name.starts_with('.') && !name.contains(['/', '\\'])
}
