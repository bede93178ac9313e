//! A stand-in for the Hugging Face hub on loopback, which can be made to misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::Work;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What it does in place of a sound answer.
#[derive(Clone, Copy)]
pub enum Fault {
    /// Sends a page with this status and these header lines.
    Page(u16, &'static str),
    /// Closes the connection after half of what was asked for.
    Cut,
    /// Sends the headers and then nothing.
    Stall,
}

/// Is given each request as it is logged, and says how it goes wrong.
type Faults = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

struct State {
    folder: PathBuf,
    head: String,
    faults: Faults,
    requests: Vec<String>,
}

/// Serves a folder as every revision of `org/repo` and `repo`, and as any other repository to the token `secret`.
/// As on the real hub, a large file is a redirect to another host.
pub struct Hub(Arc<Mutex<State>>);

impl Hub {
    pub fn start(work: &mut Work, folder: PathBuf) -> Self {
        let state = State { folder, head: COMMIT.into(), faults: Box::new(|_| None), requests: Vec::new() };
        let (hub, [front, cdn]) =
            (Self(Arc::new(Mutex::new(state))), [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()));
        work.set_env("HF_ENDPOINT", &format!("http://{}", front.local_addr().unwrap()));
        for (variable, value) in [("HF_HUB_OFFLINE", "0"), ("HF_TOKEN", ""), ("no_proxy", "127.0.0.1")] {
            work.set_env(variable, value);
        }
        let redirect = format!("http://{}", cdn.local_addr().unwrap());
        for (listener, redirect) in [(front, Some(redirect)), (cdn, None)] {
            let state = hub.0.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let (state, redirect) = (state.clone(), redirect.clone());
                    std::thread::spawn(move || answer(&state, stream, redirect.as_deref()));
                }
            });
        }
        hub
    }

    pub fn misbehave(&self, faults: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        self.0.lock().unwrap().faults = Box::new(faults);
    }

    pub fn move_branches_to(&self, commit: &str) {
        self.0.lock().unwrap().head = commit.into();
    }

    /// Each as its method, its path and any range. Those that were redirected count once.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap().requests)
    }
}

pub fn etag(path: &Path) -> String {
    Sha256::digest(fs::read(path).unwrap()).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn listing(folder: &Path, commit: &str) -> Vec<u8> {
    let files =
        walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten().filter(|it| it.path().is_file());
    let files = files.map(|file| json!({"rfilename": file.path().strip_prefix(folder).unwrap()}));
    json!({"sha": commit, "siblings": Vec::from_iter(files)}).to_string().into_bytes()
}

fn answer(state: &Mutex<State>, mut stream: TcpStream, redirect: Option<&str>) {
    let lines =
        Vec::from_iter(BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let [method, url, ..] = Vec::from_iter(lines[0].split(' '))[..] else { return };
    let listed = url.strip_prefix("/api/models").and_then(|rest| rest.split_once("/revision/"));
    let Some((repo, rest)) = listed.or_else(|| url.split_once("/resolve/")) else { return };
    let (name, (revision, file)) = (repo.rsplit('/').next().unwrap(), rest.split_once('/').unwrap_or((rest, "")));
    let mut state = state.lock().unwrap();
    let (path, commit) =
        (state.folder.join(file), if revision.len() == 40 { revision.to_owned() } else { state.head.clone() });
    let bytes = fs::read(&path).ok();
    let is_allowed = match redirect {
        Some(_) => name == "repo" || header("authorization: ") == Some("Bearer secret"),
        // The token must not follow a redirect to another host.
        None => header("authorization: ").is_none(),
    };
    let redirect = redirect.filter(|_| is_allowed && bytes.as_ref().is_some_and(|bytes| bytes.len() > 20_000));
    let request = format!("{method} {url} {}", header("range: ").unwrap_or_default()).trim_end().to_owned();
    let is_final = redirect.is_none() || method == "HEAD";
    let fault = is_final.then(|| (state.faults)(&request)).flatten();
    state.requests.extend(is_final.then_some(request));
    drop(state);

    let (status, headers, body) = match (fault, bytes) {
        (Some(Fault::Page(status, headers)), _) => (status, headers.to_owned(), b"<html>Sorry</html>".to_vec()),
        _ if !is_allowed => (401, "X-Error-Code: RepoNotFound\r\n".into(), Vec::new()),
        _ if revision == "none" => (404, "X-Error-Code: RevisionNotFound\r\n".into(), Vec::new()),
        _ if listed.is_some() => (200, String::new(), listing(&path, &commit)),
        (_, None) => (404, format!("X-Error-Code: EntryNotFound\r\nX-Repo-Commit: {commit}\r\n"), Vec::new()),
        (_, Some(bytes)) => {
            let (about, size) = (format!("X-Repo-Commit: {commit}\r\nX-Xet-Hash: 00\r\n"), bytes.len());
            let start = header("range: bytes=").map(|range| range.split('-').next().unwrap().parse::<usize>().unwrap());
            match (redirect, start) {
                (Some(cdn), _) => {
                    let linked = format!("X-Linked-ETag: \"{}\"\r\nX-Linked-Size: {size}\r\n", etag(&path));
                    (302, format!("{about}{linked}Location: {cdn}{url}\r\n"), b"Found".to_vec())
                }
                (_, Some(start)) => {
                    (206, format!("Content-Range: bytes {start}-{}/{size}\r\n", size - 1), bytes[start..].to_vec())
                }
                (_, None) => (200, format!("{about}ETag: W/\"{}\"\r\n", &etag(&path)[..40]), bytes),
            }
        }
    };
    let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    let sent = match fault {
        _ if method == "HEAD" => 0,
        Some(Fault::Stall) => 0,
        Some(Fault::Cut) => body.len() / 2,
        _ => body.len(),
    };
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    if matches!(fault, Some(Fault::Stall)) {
        let _ = stream.read(&mut [0]);
    }
}
