//! Requests to the hub, with the settings, timeouts and retries of Python's `huggingface_hub`.

use std::cell::OnceCell;
use std::io::Read;
use std::time::Duration;

use reqwest::blocking::{self, RequestBuilder, Response};
use reqwest::header::{ETAG, HeaderMap, LOCATION, RANGE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};

use super::{name, settings};

/// The seconds to wait before each retry. The request fails after the last.
const DELAYS: [u64; 5] = [1, 2, 4, 8, 8];
/// The request fails if the server asks for a wait of more seconds than this.
const LONGEST_WAIT: u64 = 600;
/// The hub's CDN refuses to send over 50 GB in one answer.
const LONGEST_RANGE: u64 = 10 << 30;
/// The most bytes that are read of a list of files.
const LONGEST_LISTING: u64 = 64 << 20;

/// The files of a repository at one commit.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

/// The hub's metadata for one file.
pub struct RemoteFile {
    pub commit: String,
    /// Identifies the content. For a large file it is the SHA-256.
    pub etag: String,
    pub size: Option<u64>,
}

pub enum FetchError {
    /// There is no such file. `commit` is set if the hub itself said so, and None for a mirror or a proxy.
    NotFound {
        commit: Option<String>,
    },
    /// A retry may succeed. `wait` is the number of seconds that the server asked for.
    Transient {
        cause: String,
        wait: Option<u64>,
    },
    Permanent(String),
}

impl FetchError {
    pub fn transient(error: &dyn std::error::Error) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Transient { cause: root.to_string(), wait: None }
    }
}

/// Counts the consecutive failures of one request.
#[derive(Default)]
pub struct Retries(usize);

impl Retries {
    /// Waits if the failure is worth another try, and else returns it.
    pub fn wait(&mut self, file: &str, failure: FetchError) -> Result<(), FetchError> {
        let FetchError::Transient { cause, wait } = failure else { return Err(failure) };
        let Some(seconds) = DELAYS.get(self.0).map(|&usual| wait.unwrap_or(usual)).filter(|&it| it <= LONGEST_WAIT)
        else {
            return Err(FetchError::Permanent(format!("{cause}, after {} tries", self.0 + 1)));
        };
        self.0 += 1;
        tracing::warn!("cannot get {file} from the hub: {cause}; trying again in {seconds} s");
        std::thread::sleep(Duration::from_secs(seconds));
        Ok(())
    }
}

/// The HTTP clients. Each is built on first use, so a cached model needs no network or TLS setup.
#[derive(Default)]
pub struct Client {
    metadata_client: OnceCell<blocking::Client>,
    download_client: OnceCell<blocking::Client>,
}

impl Client {
    /// Asks for a file's commit, ETag and size, with retries.
    pub fn metadata(&self, repo: &str, revision: &str, file: &str) -> Result<RemoteFile, FetchError> {
        let (client, url) = (self.metadata_client()?, file_url(repo, revision, file)?);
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
            FetchError::Permanent(
                "the answer names no commit and ETag, so it is not the hub's; check HF_ENDPOINT and any proxy".into(),
            )
        })?;
        Ok(RemoteFile { commit, etag: etag.to_owned(), size: size.and_then(|size| size.parse().ok()) })
    }

    /// Asks for a revision's commit and the paths of all its files, with retries.
    pub fn listing(&self, repo: &str, revision: &str) -> Result<Listing, FetchError> {
        let url = url(["api", "models"].into_iter().chain(repo.split('/')).chain(["revision", revision]))?;
        let (client, mut retries) = (self.metadata_client()?, Retries::default());
        let attempt = || {
            let mut body = Vec::new();
            let read = send(client.get(url.clone()))?.take(LONGEST_LISTING).read_to_end(&mut body);
            read.map(|_| body).map_err(|error| FetchError::transient(&error))
        };
        let answer: serde_json::Value = loop {
            match attempt() {
                Ok(body) => break serde_json::from_slice(&body).unwrap_or_default(),
                Err(failure) => retries.wait("the list of files", failure)?,
            }
        };
        let commit = answer["sha"].as_str().filter(|commit| is_file_name(commit));
        let (commit, files) = commit.zip(answer["siblings"].as_array()).ok_or_else(|| {
            FetchError::Permanent(
                "the answer lists no files, so it is not the hub's; check HF_ENDPOINT and any proxy".into(),
            )
        })?;
        let files = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(|file| name::is_plain(file));
        Ok(Listing { commit: commit.to_owned(), files: files.map(str::to_owned).collect() })
    }

    fn metadata_client(&self) -> Result<&blocking::Client, FetchError> {
        // The redirect to the CDN carries the metadata, so it is not followed. A renamed repository redirects
        // within the hub.
        let within_hub = Policy::custom(|attempt| match attempt.previous() {
            [first, rest @ ..] if rest.len() < 10 && first.origin() == attempt.url().origin() => attempt.follow(),
            _ => attempt.stop(),
        });
        get_or_build(&self.metadata_client, within_hub, "HF_HUB_ETAG_TIMEOUT")
    }

    /// Asks once for a file's bytes from `start`. Returns the offset at which the answer begins, and the answer.
    pub fn bytes(
        &self,
        repo: &str,
        file: &str,
        remote: &RemoteFile,
        start: u64,
    ) -> Result<(u64, impl Read + use<>), FetchError> {
        let client = get_or_build(&self.download_client, Policy::default(), "HF_HUB_DOWNLOAD_TIMEOUT")?;
        let mut request = client.get(file_url(repo, &remote.commit, file)?);
        if let Some(size) = remote.size.filter(|&size| start > 0 || size > LONGEST_RANGE) {
            request = request.header(RANGE, format!("bytes={start}-{}", size.min(start + LONGEST_RANGE) - 1));
        }
        let response = send(request)?;
        let range =
            header(response.headers(), "content-range").and_then(|it| it.strip_prefix("bytes ")?.split_once('-'));
        let (offset, length) = (range.and_then(|(first, _)| first.parse().ok()), response.content_length());
        match response.status() {
            StatusCode::PARTIAL_CONTENT if offset == Some(start) => Ok((start, response)),
            StatusCode::OK if remote.size.zip(length).is_none_or(|(size, length)| size == length) => Ok((0, response)),
            // For example, a proxy's own page.
            status => {
                Err(FetchError::Transient { cause: format!("the answer ({status}) is not the file"), wait: None })
            }
        }
    }
}

/// `timeout` names an environment variable. It applies to connecting and to each read, not to a whole download.
fn get_or_build<'a>(
    cell: &'a OnceCell<blocking::Client>,
    policy: Policy,
    timeout: &str,
) -> Result<&'a blocking::Client, FetchError> {
    if let Some(client) = cell.get() {
        return Ok(client);
    }
    let builder = blocking::Client::builder().user_agent(concat!("tapline/", env!("CARGO_PKG_VERSION")));
    let client = builder.redirect(policy).timeout(settings::timeout(timeout)).build();
    let client = client.map_err(|error| FetchError::Permanent(format!("cannot set up a connection: {error}")))?;
    Ok(cell.get_or_init(|| client))
}

fn file_url(repo: &str, revision: &str, file: &str) -> Result<Url, FetchError> {
    url(repo.split('/').chain(["resolve", revision]).chain(file.split('/')))
}

fn url<'a>(parts: impl Iterator<Item = &'a str>) -> Result<Url, FetchError> {
    let wrong = || FetchError::Permanent("HF_ENDPOINT is no URL such as https://host".into());
    let mut url =
        Url::parse(&settings::endpoint()).ok().filter(|url| url.scheme().starts_with("http")).ok_or_else(wrong)?;
    url.path_segments_mut().map_err(|()| wrong())?.pop_if_empty().extend(parts);
    Ok(url)
}

fn send(mut request: RequestBuilder) -> Result<Response, FetchError> {
    if let Some(token) = settings::token() {
        request = request.bearer_auth(token);
    }
    let response = request.header("accept-encoding", "identity").send().map_err(|error| match error {
        _ if error.is_builder() => FetchError::Permanent("the token has a character that cannot be sent".into()),
        _ => FetchError::transient(&error),
    })?;
    let (status, headers) = (response.status(), response.headers());
    let detail = header(headers, "x-error-message").map(|message| format!(": {message}")).unwrap_or_default();
    let cause = format!("the server answered {status}{detail}");
    Err(match (status.as_u16(), header(headers, "x-error-code")) {
        _ if !status.is_client_error() && !status.is_server_error() => return Ok(response),
        (408 | 429 | 500 | 502..=504, _) => FetchError::Transient { cause, wait: requested_delay(headers) },
        (_, Some("RevisionNotFound")) => {
            FetchError::Permanent("the repository has no such branch, tag or commit".into())
        }
        (_, Some("GatedRepo")) => {
            FetchError::Permanent("the repository is gated; accept its terms on the hub, and set HF_TOKEN".into())
        }
        (_, Some("RepoNotFound")) | (401, _) | (403, None) => FetchError::Permanent(format!(
            "the repository does not exist, or is private or gated; check its name, and set HF_TOKEN. \
             If you meant a folder, check its path ({cause})"
        )),
        (404, Some("EntryNotFound")) => FetchError::NotFound { commit: commit(headers) },
        (404, None) => FetchError::NotFound { commit: None },
        _ => FetchError::Permanent(cause),
    })
}

/// Returns the seconds in `RateLimit: "api";r=0;t=55`, or else in `Retry-After`.
fn requested_delay(headers: &HeaderMap) -> Option<u64> {
    let fields = Vec::from_iter(header(headers, "ratelimit").unwrap_or_default().split([';', ',']).map(str::trim));
    let reset = fields.iter().find_map(|field| field.strip_prefix("t=")).filter(|_| fields.contains(&"r=0"));
    // The server rounds the time down.
    let reset = reset.and_then(|seconds| seconds.parse::<u64>().ok()?.checked_add(1));
    reset.or_else(|| header(headers, RETRY_AFTER.as_str())?.parse().ok())
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn commit(headers: &HeaderMap) -> Option<String> {
    header(headers, "x-repo-commit").filter(|commit| is_file_name(commit)).map(str::to_owned)
}

/// Whether a commit or an ETag is safe to use as a file name in the cache.
pub fn is_file_name(name: &str) -> bool {
    (1..200).contains(&name.len()) && !name.starts_with('.') && !name.contains(['/', '\\'])
}
