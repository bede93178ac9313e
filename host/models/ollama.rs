//! Finds a model in Ollama's store on this machine.
//!
//! There, the file `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, each of which is a file in `blobs`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use walkdir::WalkDir;

use super::{Error, Located, Role};

/// The store of the service that Ollama's installer sets up on Linux.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";

#[derive(Deserialize)]
struct Manifest {
    /// Null for a model that runs in Ollama's cloud.
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// Writes `[HOST/][NAMESPACE/]MODEL[:TAG]` as `ollama list` does, or returns None if it is not of that form.
pub(super) fn short_name(name: &str) -> Option<String> {
    let (path, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let path = path.strip_prefix("registry.ollama.ai/").unwrap_or(path);
    let path = path.strip_prefix("library/").unwrap_or(path);
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c));
    (path.split('/').count() <= 3 && path.split('/').chain([tag]).all(is_word)).then(|| format!("{path}:{tag}"))
}

/// Returns the path of a model's manifest. As in Ollama, the case of the letters does not matter.
pub(crate) fn manifest(name: &str) -> Result<PathBuf, Error> {
    let stores = match std::env::var_os("OLLAMA_MODELS").filter(|path| !path.is_empty()) {
        Some(path) => vec![path.into()],
        None => dirs::home_dir()
            .map(|home| home.join(".ollama/models"))
            .into_iter()
            .chain([SERVICE_STORE.into()])
            .collect::<Vec<PathBuf>>(),
    };
    let (wanted, mut others, mut unread) = (short_name(name).unwrap_or_default(), String::new(), String::new());
    for folder in stores.iter().map(|store| store.join("manifests")) {
        for entry in WalkDir::new(&folder).min_depth(4).max_depth(4).follow_links(true).sort_by_file_name() {
            match entry.map(|entry| (name_of(entry.path(), &folder), entry.into_path())) {
                Ok((Some(found), path)) if found.eq_ignore_ascii_case(&wanted) => return Ok(path),
                Ok((found, _)) => others.extend(found.map(|found| format!("\n    ollama:{found}"))),
                Err(error) if error.io_error().is_some_and(|it| it.kind() == std::io::ErrorKind::NotFound) => {}
                Err(error) => unread = format!(" ({error})"),
            }
        }
    }
    let places = Vec::from_iter(stores.iter().map(|store| store.display().to_string())).join(" or ");
    let others = if others.is_empty() { others } else { format!(". These are there:{others}") };
    Err(Error::Source(format!(
        "Ollama has no model {name} in {places}{unread}; run `ollama pull {name}`, or set OLLAMA_MODELS{others}"
    )))
}

fn name_of(manifest: &Path, folder: &Path) -> Option<String> {
    let (path, tag) = manifest.strip_prefix(folder).ok()?.to_str()?.rsplit_once('/')?;
    short_name(&format!("{path}:{tag}")).filter(|_| !tag.starts_with('.'))
}

pub(super) fn locate(name: &str, role: Role) -> Result<Located, Error> {
    let path = manifest(name)?;
    let bytes = std::fs::read(&path).map_err(Error::file(&path))?;
    let Manifest { layers } = serde_json::from_slice(&bytes).map_err(|error| Error::damaged(&path, error))?;
    let blobs = path.ancestors().nth(5).unwrap_or(&path).join("blobs");
    let layer = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        let digest = match Vec::from_iter(layers.iter().flatten().filter(|it| it.media_type == media_type))[..] {
            [] => return Ok(None),
            [layer] => &layer.digest,
            _ => return Err(Error::Source(format!("ollama:{name} has several {kind} files, and tapline takes one"))),
        };
        let hash = digest.strip_prefix("sha256:").filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let hash = hash.ok_or_else(|| Error::damaged(&path, format!("`{digest}` is no SHA-256")))?;
        let blob = blobs.join(format!("sha256-{hash}"));
        match blob.metadata() {
            Ok(_) => Ok(Some(blob)),
            Err(error) => Err(Error::damaged(&path, format!("{}: {error}; pull {name} again", blob.display()))),
        }
    };
    let kind = role.noun();
    let file =
        layer(kind)?.ok_or_else(|| Error::Source(format!("ollama:{name} has no {kind} GGUF on this machine")))?;
    if kind == "model" && layer("adapter")?.is_some() {
        return Err(Error::Source(format!(
            "ollama:{name} is a model with a LoRA adapter; set `model.lora` to ollama:{name}, and `model.source` to {}",
            file.display()
        )));
    }
    let projector = if role == Role::Model { layer("projector")? } else { None };
    Ok(Located { files: vec![file], projector, commit: None })
}
