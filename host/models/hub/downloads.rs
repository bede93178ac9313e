//! Lists the models in the hub's cache.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ggufs::Choice;
use super::store::HubCache;
use super::{Repo, choose, name, settings};
use crate::models::inventory::{Entry, Kind};
use crate::models::{OnProgress, import, parts};

/// Returns an entry for each GGUF, each revision of a checkpoint that can be imported, and each repository's
/// unfinished downloads.
pub fn downloads() -> Vec<Entry> {
    let Some(cache) = settings::cache() else { return Vec::new() };
    let (choices, mut entries) = (Choice::all(), Vec::new());
    for repo in HubCache::repos(&cache) {
        let store = HubCache::new(&cache, &repo);
        let mut add =
            |names, kind, path, files| entries.push(Entry::new(names, kind, path, files, Some(store.clone())));
        for commit in store.commits() {
            let (files, path) = (store.files(&commit), |file: &str| store.path(&commit, file));
            for file in choose::ggufs(&files) {
                let is_it =
                    |it: &&Choice| it.repo == repo && it.commit == commit && it.file == file && !it.is_projector;
                let mut all = Vec::from_iter(choices.iter().filter(is_it).map(|choice| choice.source.clone()));
                all.sort();
                all.extend(names(&repo, &store, &commit, file, Some(file)));
                add(all, Kind::Gguf, path(file), parts(&path(file)));
            }
            if let Some(config) = usable_config(&files, &path("config.json")) {
                let own: Vec<PathBuf> = files.iter().filter(|file| !name::is_gguf(file)).map(|it| path(it)).collect();
                add(names(&repo, &store, &commit, config, None), Kind::Checkpoint, path(""), own);
            }
        }
        if let unfinished @ [first, ..] = &store.unfinished()[..] {
            add(vec![format!("hf:{repo}")], Kind::Unfinished, first.clone(), unfinished.to_vec());
        }
    }
    entries
}

/// Returns the file that describes a checkpoint or an adapter, if its weights are there and tapline can import it.
fn usable_config(files: &[String], config: &Path) -> Option<&'static str> {
    match files.iter().any(|file| file == import::peft::SETTINGS) {
        _ if !files.iter().any(|file| choose::is_weights(file)) => None,
        true => Some(import::peft::SETTINGS),
        false => import::accepts(config).then_some("config.json"),
    }
}

/// Every name under which tapline would take `first_file` from this commit, the usual one first.
fn names(repo: &str, store: &HubCache, commit: &str, first_file: &str, gguf: Option<&str>) -> Vec<String> {
    let (quiet, mut revisions): (OnProgress, _) = (Arc::new(|_| {}), store.revisions());
    revisions.retain(|revision| revision != "main");
    let revisions = ["main"].into_iter().chain(revisions.iter().map(String::as_str)).chain([commit]);
    let repos = revisions.filter_map(|revision| Repo::open(repo, Some(revision), &quiet).ok());
    let same =
        repos.filter(|repo| repo.revision == commit || repo.cached_commit(first_file).as_deref() == Some(commit));
    same.map(|repo| repo.source(None, gguf).to_string()).collect()
}
