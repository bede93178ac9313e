//! The ways in which people write the name of a model on the hub.

use percent_encoding::percent_decode_str;
use reqwest::Url;

use crate::models::Source;

const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
/// The parts of the site that hold no models.
const SECTIONS: [&str; 7] = ["datasets", "spaces", "buckets", "collections", "papers", "docs", "blog"];
/// In a URL, each of these is followed by a revision.
const VIEWS: [&str; 5] = ["tree", "blob", "resolve", "raw", "commit"];

/// Reads `[ORG/]REPO[/FILE.gguf|:TAG][@REVISION]`.
pub fn plain(name: &str) -> Option<Source> {
    let (path, revision) = name.split_once('@').map_or((name, None), |(path, revision)| (path, Some(revision)));
    // No revision has a colon, so the tag may come last too.
    if let Some((revision, tag)) = revision.and_then(|revision| revision.split_once(':')) {
        return checked(path, Part::Tag(tag), Some(revision));
    }
    match (path.split_once(':'), path.match_indices('/').nth(1)) {
        (Some((repo, tag)), _) if is_repo(repo) => checked(repo, Part::Tag(tag), revision),
        (_, Some((slash, _))) => checked(&path[..slash], Part::File(&path[slash + 1..]), revision),
        _ => checked(path, Part::Whole, revision),
    }
}

/// Reads what follows `hf://` in the hub's own notation, `[models/]ORG/REPO[@REVISION][/PATH]`.
pub fn uri(text: &str) -> Option<Source> {
    let text = text.strip_prefix("models/").unwrap_or(text).trim_end_matches('/');
    match text.split_once('@') {
        _ if text.split('/').next().is_some_and(|first| SECTIONS.contains(&first)) => None,
        Some((repo, rest)) if is_repo(repo) => at_revision(repo, &decoded(rest)?, false),
        _ => plain(text),
    }
}

/// Returns the URL that `text` is, with or without `https://`, if it is on the hub's site.
pub fn site_url(text: &str) -> Option<Url> {
    let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") }).ok()?;
    url.host_str().is_some_and(|host| HOSTS.contains(&host)).then_some(url)
}

/// Reads the address of a repository's page, or of a revision, a folder or a file in it.
pub fn page(url: &Url) -> Option<Source> {
    let parts = decoded(url.path().trim_matches('/')).filter(|parts| !SECTIONS.contains(&parts[0].as_str()))?;
    // The oldest repositories, such as `gpt2`, have no organisation.
    let view = [2, 1].into_iter().find(|&at| at + 1 < parts.len() && VIEWS.contains(&parts[at].as_str()));
    // The site adds this when a GGUF is chosen on the page.
    let shown = url.query_pairs().find(|(key, file)| key == "show_file_info" && is_gguf(file));
    let source = match view {
        Some(at) => at_revision(&parts[..at].join("/"), &parts[at + 1..], parts[at] == "tree")?,
        None => plain(&parts.join("/"))?,
    };
    match (source, shown) {
        (Source::Hub { repo, revision, .. } | Source::HubTag { repo, revision, .. }, Some((_, file))) => {
            checked(&repo, Part::File(&file), revision.as_deref())
        }
        (source, _) => Some(source),
    }
}

pub fn is_gguf(file: &str) -> bool {
    file.to_lowercase().ends_with(".gguf")
}

fn decoded(path: &str) -> Option<Vec<String>> {
    path.split('/').map(|part| Some(percent_decode_str(part).decode_utf8().ok()?.into_owned())).collect()
}

/// `parts` are a revision, and then the path of a file or a folder.
fn at_revision(repo: &str, parts: &[String], is_folder: bool) -> Option<Source> {
    let (revision, path) = parts.split_at_checked(if parts[0] == "refs" { 3 } else { 1 })?;
    let (revision, joined) = (revision.join("/"), path.join("/"));
    let part = match path {
        [] => Part::Whole,
        _ if is_gguf(&joined) => Part::File(&joined),
        _ if is_folder => Part::Tag(&joined),
        // One file of a checkpoint, such as its config.json.
        [file] if file.contains('.') => Part::Whole,
        _ => return None,
    };
    checked(repo, part, Some(revision.as_str()).filter(|revision| *revision != "main"))
}

enum Part<'a> {
    Whole,
    File(&'a str),
    Tag(&'a str),
}

fn checked(repo: &str, part: Part, revision: Option<&str>) -> Option<Source> {
    let is_valid = is_repo(repo) && revision.is_none_or(is_plain);
    let (repo, revision) = (repo.to_owned(), revision.map(str::to_owned));
    match part {
        _ if !is_valid => None,
        Part::Whole => (repo.contains('/') || !is_gguf(&repo)).then_some(Source::Hub { repo, file: None, revision }),
        Part::File(file) => {
            (is_plain(file) && is_gguf(file)).then(|| Source::Hub { repo, file: Some(file.to_owned()), revision })
        }
        Part::Tag(tag) => is_plain(tag).then(|| Source::HubTag { repo, tag: tag.to_owned(), revision }),
    }
}

fn is_repo(repo: &str) -> bool {
    is_plain(repo)
        && repo.matches('/').count() < 2
        && repo.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c))
}

/// Whether a name can become a path in the cache without leaving it.
pub fn is_plain(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
