//! Gets a GGUF that is named by its repository, and perhaps a tag, and not by its file.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::client::{FetchError, Listing};
use super::{Repo, choose, settings, store};
use crate::models::{Error, Located, Role, Source, cache, sha256_of};

/// What a name was found to mean. It is kept in tapline's cache, so that the name works offline and keeps its meaning.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    /// The name, as it was first written.
    pub source: String,
    pub repo: String,
    pub commit: String,
    pub file: String,
    pub projector: Option<String>,
    /// Whether the name was that of a projector, and `file` is one.
    pub is_projector: bool,
}

impl Choice {
    /// Every choice made so far. Its files may have been removed since.
    pub fn all() -> Vec<Self> {
        let entries = cache::folder("choices").ok().and_then(|folder| fs::read_dir(folder).ok());
        entries.into_iter().flatten().flatten().filter_map(|entry| Self::read(entry.path())).collect()
    }

    fn read(path: PathBuf) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }
}

impl Repo<'_> {
    /// Whether `hf:ORG/REPO` has been found to mean a GGUF.
    pub fn is_known_gguf(&self, role: Role) -> bool {
        self.earlier_choice(None, role).is_some()
    }

    /// Explains a failed import. Returns the repository's files if it has GGUFs and no checkpoint.
    ///
    /// Its config.json tells nothing, since many such repositories have one.
    pub fn listing_of_only_ggufs(&self) -> Option<Listing> {
        let has_weights = |files: &[String]| files.iter().any(|file| choose::is_weights(file));
        let is_checkpoint = self.commit.as_ref().is_some_and(|commit| has_weights(&self.store.files(commit)));
        if self.has_failed || is_checkpoint || settings::is_offline() {
            return None;
        }
        let listing = self.listing().ok()?;
        (!has_weights(&listing.files) && choose::ggufs(&listing.files).next().is_some()).then_some(listing)
    }

    /// Gets the one GGUF that has the tag. `listing` saves a request if the caller has it.
    pub fn chosen_gguf(&mut self, tag: Option<&str>, role: Role, listing: Option<Listing>) -> Result<Located, Error> {
        let choice = match self.earlier_choice(tag, role) {
            Some(choice) => choice,
            None => {
                let choice = self.choose(tag, role, listing.map_or_else(|| self.listing(), Ok)?)?;
                // Offline, the choice was only among the cached files.
                if let Some(marker) = self.choice_marker(tag, role).filter(|_| !settings::is_offline()) {
                    store::write_marker(&marker, &serde_json::json!(choice).to_string());
                }
                choice
            }
        };
        (self.commit, self.first_file) = (Some(choice.commit.clone()), choice.file.clone());
        let files = self.gguf(&choice.file)?;
        self.store.record_commit(self.revision, &choice.commit);
        let projector = choice.projector.filter(|_| role == Role::Model);
        let projector = projector.map(|file| self.gguf(&file)).transpose()?.map(|mut parts| parts.remove(0));
        Ok(Located { files, projector, commit: Some(choice.commit) })
    }

    fn choice_marker(&self, tag: Option<&str>, role: Role) -> Option<PathBuf> {
        // A repository's only GGUF can be its adapter while its model is a checkpoint.
        let key = (self.name, self.revision, tag.map(str::to_lowercase), role.noun());
        Some(cache::folder("choices").ok()?.join(sha256_of(serde_json::json!(key).to_string().as_bytes())))
    }

    fn earlier_choice(&self, tag: Option<&str>, role: Role) -> Option<Choice> {
        let choice = Choice::read(self.choice_marker(tag, role)?)?;
        self.store.path(&choice.commit, &choice.file).exists().then_some(choice)
    }

    /// Lists the repository's files, or offline those of them that are cached.
    fn listing(&self) -> Result<Listing, Error> {
        let failure = |cause: &str| self.failure("the list of files", cause);
        if settings::is_offline() {
            let commit = self.store.commit_of(self.revision).unwrap_or_else(|| self.revision.to_owned());
            let files = Some(self.store.files(&commit)).filter(|files| !files.is_empty());
            return Ok(Listing { files: files.ok_or_else(|| failure(super::NOT_CACHED))?, commit });
        }
        self.client.listing(self.name, self.commit.as_deref().unwrap_or(self.revision)).map_err(|error| match error {
            FetchError::NotFound { .. } => failure(&format!(
                "there is no such repository, or the server lists no files; name the file, as in hf:{}/FILE.gguf",
                self.name
            )),
            FetchError::Transient { cause, .. } | FetchError::Permanent(cause) => failure(&cause),
        })
    }

    fn choose(&self, tag: Option<&str>, role: Role, Listing { commit, files }: Listing) -> Result<Choice, Error> {
        let is_projector = role == Role::Projector;
        let select =
            |tag| if is_projector { choose::projectors(&files, tag, None) } else { choose::models(&files, tag) };
        let found = select(tag);
        if let [file] = found[..] {
            let projector = if is_projector { None } else { self.projector_of(file, &files) };
            let (source, repo) = (self.source(tag, None).to_string(), self.name.to_owned());
            return Ok(Choice { source, repo, commit, file: file.to_owned(), projector, is_projector });
        }
        let kind = if is_projector { "projector" } else { "GGUF" };
        let (count, choices) = match found.len() {
            0 => (format!("no {kind}"), select(None)),
            count => (format!("{count} {kind}s"), found),
        };
        let named = tag.map(|tag| format!(" named `{tag}`")).unwrap_or_default();
        let place = if settings::is_offline() { " in the cache, and HF_HUB_OFFLINE is set" } else { "" };
        let advice = if choices.is_empty() { "" } else { "; choose one of these:" };
        let lines = choices.into_iter().map(|file| match Some(choose::tag_of(file)) {
            tag if select(tag) == [file] => format!("\n    {}", self.source(tag, None)),
            _ => format!("\n    {}", self.source(None, Some(file))),
        });
        let (repo, lines) = (self.source(None, None), String::from_iter(lines));
        Err(Error::Source(format!("{repo} has {count}{named}{place}{advice}{lines}")))
    }

    fn projector_of(&self, model: &str, files: &[String]) -> Option<String> {
        let found = choose::projectors(files, None, Some(model));
        if found.len() > 1 {
            let (repo, found) = (self.name, found.join(", "));
            tracing::warn!("{repo} has several projectors ({found}); for images or audio, set `model.projector`");
            return None;
        }
        found.first().map(|&file| file.to_owned())
    }

    /// The name of this revision, or of a part of it.
    pub(super) fn source(&self, tag: Option<&str>, file: Option<&str>) -> Source {
        let (repo, revision) = (self.name.to_owned(), Some(self.revision.to_owned()).filter(|it| it != "main"));
        match tag {
            Some(tag) => Source::HubTag { repo, tag: tag.to_owned(), revision },
            None => Source::Hub { repo, file: file.map(str::to_owned), revision },
        }
    }
}
