//! Hints from the file system that files may have changed. [`Sources::check`] tells whether they have.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher as _};

use crate::pipeline::{Change, Sources};

/// Watches the folders that hold some files. A file itself cannot be watched, because editors replace it to save it.
pub struct Watcher {
    events: Option<RecommendedWatcher>,
    /// Each watched folder with its inode, since a watch stays with the folder that was there when it began.
    folders: BTreeSet<(PathBuf, u64)>,
}

impl Watcher {
    /// How often to look anyway, for file systems that send no events.
    pub const POLL: Duration = Duration::from_secs(2);
    /// How often to look while files are changing.
    pub const SOON: Duration = Duration::from_millis(40);

    /// Calls `hint` from a thread of its own. Where the system has no events to give, it never does.
    pub fn new(hint: impl Fn() + Send + 'static) -> Self {
        let events = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            if !event.is_ok_and(|event| matches!(event.kind, EventKind::Access(_))) {
                hint();
            }
        });
        let events = events.inspect_err(|error| tracing::warn!("edits will be found by polling alone: {error}"));
        Self { events: events.ok(), folders: BTreeSet::new() }
    }

    /// Watches the folders of these files and no others. Returns whether any folder is new, in which case an edit
    /// may have been missed just before.
    pub fn follow(&mut self, files: impl IntoIterator<Item = PathBuf>) -> bool {
        let wanted: BTreeSet<_> = files.into_iter().flat_map(|file| folders(&file)).collect();
        let is_new = !wanted.is_subset(&self.folders);
        // Polling covers a folder that cannot be watched.
        if let Some(events) = &mut self.events {
            self.folders.difference(&wanted).for_each(|(folder, _)| drop(events.unwatch(folder)));
            for (folder, _) in wanted.difference(&self.folders) {
                let _ = events.watch(folder, RecursiveMode::NonRecursive);
            }
        }
        self.folders = wanted;
        is_new
    }

    /// Blocks until one of the files has changed and all have been left alone for a moment.
    pub fn wait(sources: &Sources) {
        let (hint, hints) = mpsc::sync_channel(1);
        let mut watcher = Self::new(move || hint.try_send(()).unwrap_or_default());
        loop {
            watcher.follow(sources.paths());
            match sources.check() {
                Change::Settled => return,
                Change::Recent => {}
                Change::None => hints.recv_timeout(Self::POLL).unwrap_or_default(),
            }
            std::thread::sleep(Self::SOON);
        }
    }
}

/// The folders in which a change can change what `file` is: its own, its target's, those that hold
/// a link on the way, and the last one that exists.
fn folders(file: &Path) -> Vec<(PathBuf, u64)> {
    let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    let turns = file.ancestors().filter(|step| *step == file || step.is_symlink() || !step.exists());
    let target = file.canonicalize().ok();
    let identify = |folder: &Path| Some((folder.canonicalize().ok()?, folder.metadata().ok()?.ino()));
    turns.chain(target.as_deref()).filter_map(Path::parent).filter_map(identify).collect()
}
