//! Keeps the catalog in step with the folder.
//!
//! One thread decides, and each build has a thread of its own, so a model that takes minutes to
//! load delays no other edit. A build counts only if its files are still as it found them.

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use tokio::sync::oneshot;

use super::Host;
use super::revision::Revision;
use super::settings::{self, Settings};
use crate::models::OnProgress;
use crate::pipeline::{Change, Sources};
use crate::runner::{Watcher, large_stack_thread};

/// A handle on the thread that decides what to build.
#[derive(Clone)]
pub struct Reloader(Sender<Message>);

enum Message {
    Hint,
    Built { name: String, build: u64, result: Result<Arc<Revision>, String> },
    Reload(oneshot::Sender<()>),
    Stop,
}

/// What the thread knows of a pipeline's file.
#[derive(Default)]
struct Entry {
    /// The path and the files of the latest build.
    path: PathBuf,
    sources: Sources,
    /// The build under way. The result of any other is out of date.
    build: Option<u64>,
    /// A result that was out of date, kept so that the next build finds its weights loaded.
    outdated: Option<Arc<Revision>>,
}

struct State {
    host: Arc<Host>,
    dir: PathBuf,
    progress: fn() -> OnProgress,
    messages: Sender<Message>,
    watcher: Option<Watcher>,
    settings: Option<Sources>,
    entries: BTreeMap<String, Entry>,
    /// Kept until things have settled, so that a renamed pipeline finds its weights loaded.
    removed: Vec<Arc<Revision>>,
    builds: u64,
    waiting: Vec<oneshot::Sender<()>>,
}

impl Reloader {
    pub fn start(host: Arc<Host>, dir: PathBuf, progress: fn() -> OnProgress) -> io::Result<(Self, JoinHandle<()>)> {
        let (messages, inbox) = mpsc::channel();
        let (reloader, hints) = (Self(messages.clone()), messages.clone());
        let watcher = host.settings.events.then(|| Watcher::new(move || drop(hints.send(Message::Hint))));
        let (entries, removed, waiting) = Default::default();
        let state =
            State { host, dir, progress, messages, watcher, settings: None, entries, removed, builds: 0, waiting };
        Ok((reloader, thread::Builder::new().name("reload".into()).spawn(move || state.run(&inbox))?))
    }

    /// Builds what has changed or had failed, at once, and returns when no build is left.
    pub async fn reload(&self) {
        let (done, finished) = oneshot::channel();
        let _ = self.0.send(Message::Reload(done));
        let _ = finished.await;
    }

    pub fn stop(&self) {
        let _ = self.0.send(Message::Stop);
    }
}

impl State {
    fn run(mut self, inbox: &Receiver<Message>) {
        let mut pause = self.host.settings.poll.0;
        loop {
            let first = inbox.recv_timeout(pause).unwrap_or(Message::Hint);
            if matches!(first, Message::Hint) {
                // A file that changes all the time, such as a log, must not cause constant scans.
                thread::sleep(Watcher::SOON / 2);
            }
            let mut retry = false;
            for message in [first].into_iter().chain(inbox.try_iter()) {
                match message {
                    Message::Hint => {}
                    Message::Built { name, build, result } => self.conclude(name, build, result),
                    Message::Reload(done) => {
                        self.waiting.push(done);
                        retry = true;
                    }
                    Message::Stop => return,
                }
            }
            let is_changing = self.scan(retry);
            pause = if is_changing { Watcher::SOON / 2 } else { self.host.settings.poll.0 };
            if self.entries.values().all(|entry| entry.build.is_none()) {
                self.removed.retain(|_| is_changing);
                self.waiting.clear();
            }
        }
    }

    /// Starts the builds that are due. Returns whether to look again soon.
    fn scan(&mut self, retry: bool) -> bool {
        let (is_urgent, mut soon) = (!self.waiting.is_empty(), false);
        let mut is_due = |change| {
            soon |= change == Change::Recent;
            change == Change::Settled || change == Change::Recent && is_urgent
        };
        // If the folder is missing, as it is while it is being replaced, the present pipelines keep serving.
        if let Ok(found) = list(&self.dir) {
            if self.settings.as_ref().is_none_or(|sources| is_due(sources.check())) {
                self.read_settings();
            }
            found.keys().for_each(|name| _ = self.entries.entry(name.clone()).or_default());
            for name in Vec::from_iter(self.entries.keys().cloned()) {
                let has_failed = self.host.catalog.lock().pipelines.get(&name).is_some_and(|it| it.error.is_some());
                let Some(entry) = self.entries.get_mut(&name) else { continue };
                match found.get(&name) {
                    Some(path) if *path != entry.path => {
                        (entry.path, entry.sources, entry.build) = (path.clone(), Sources::absent(path), None);
                    }
                    _ => {}
                }
                // A new file may have gone again before it was ever read.
                let has_vanished = !found.contains_key(&name) && entry.sources.check() == Change::None;
                if is_due(entry.sources.check()) || has_vanished || retry && has_failed && entry.build.is_none() {
                    if found.contains_key(&name) { self.build(name) } else { self.remove(&name) }
                }
            }
        }
        let files =
            self.entries.values().flat_map(|entry| entry.sources.paths()).chain([self.dir.join(settings::FILE)]);
        self.watcher.as_mut().is_some_and(|watcher| watcher.follow(files)) || soon
    }

    fn build(&mut self, name: String) {
        let Some(entry) = self.entries.get_mut(&name) else { return };
        self.builds += 1;
        let (build, sources, path) = (self.builds, Sources::default(), entry.path.clone());
        sources.note(&path);
        (entry.build, entry.sources) = (Some(build), sources.clone());
        let (host, messages, progress, named) = (self.host.clone(), self.messages.clone(), self.progress, name.clone());
        let spawned = large_stack_thread("build").spawn(move || {
            let result = catch_unwind(AssertUnwindSafe(|| {
                Revision::build(host.runner().on_download(progress()), &path, &sources)
            }));
            let result = result.map_or(Err("loading it panicked".into()), |built| built.map_err(|it| it.to_string()));
            let _ = messages.send(Message::Built { name: named, build, result: result.map(Arc::new) });
        });
        if let Err(error) = spawned {
            self.conclude(name, build, Err(format!("cannot start a thread to load it: {error}")));
        }
    }

    fn conclude(&mut self, name: String, build: u64, result: Result<Arc<Revision>, String>) {
        let Some(entry) = self.entries.get_mut(&name) else { return };
        let is_latest = entry.build.take_if(|latest| *latest == build).is_some();
        if entry.build.is_some() || entry.sources.check() != Change::None {
            entry.outdated = result.ok().or(entry.outdated.take());
            return;
        } else if !is_latest {
            return;
        }
        entry.outdated = None;

        let before = self.host.catalog.lock().pipelines.get(&name).cloned().unwrap_or_default();
        let mut listed = before.clone();
        listed.error = result.as_ref().err().cloned();
        match result {
            Ok(revision) if before.active.as_ref().is_some_and(|active| active.id == revision.id) => {}
            Ok(revision) => {
                tracing::info!("{name}: serving revision {}", revision.id);
                self.host.metrics.reloaded("applied");
                listed.active = Some(revision);
            }
            Err(_) if listed.error == before.error => {}
            Err(error) => {
                let serving = before.active.as_ref().map(|active| format!("; revision {} goes on serving", active.id));
                tracing::warn!("{name}: refused{}: {error}", serving.unwrap_or_default());
                self.host.metrics.reloaded("refused");
            }
        }
        self.host.catalog.lock().pipelines.insert(name, listed);
    }

    fn remove(&mut self, name: &str) {
        self.entries.remove(name);
        let listed = self.host.catalog.lock().pipelines.remove(name);
        if let Some(listed) = listed {
            self.removed.extend(listed.active);
            tracing::info!("{name}: removed");
        }
    }

    fn read_settings(&mut self) {
        let read = Settings::read(&self.dir, self.settings.insert(Sources::default()));
        let mut catalog = self.host.catalog.lock();
        catalog.settings_error = read.as_ref().err().cloned();
        match read {
            Ok(settings) => {
                (catalog.limits, catalog.needs_restart) =
                    (settings.limits, settings.needing_restart(&self.host.settings));
                if !catalog.needs_restart.is_empty() {
                    tracing::warn!("{}: restart to apply `{}`", settings::FILE, catalog.needs_restart.join("`, `"));
                }
            }
            Err(error) => tracing::warn!("the settings stay as they were: {error}"),
        }
    }
}

/// The pipelines' files by name. `.yaml` wins over `.yml`, and hidden files, such as editors' backups, are skipped.
fn list(dir: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let mut paths = std::fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort_by(|a, b| b.cmp(a));
    let named = |path: PathBuf| {
        let name = path.file_stem()?.to_str().filter(|name| !name.starts_with('.'))?.to_owned();
        let extension = path.extension()?.to_ascii_lowercase();
        ((extension == "yaml" || extension == "yml") && path.is_file()).then_some((name, path))
    };
    Ok(paths.into_iter().filter_map(named).collect())
}
