//! Chooses among a repository's GGUFs by their names.

use std::path::Path;

use super::name::is_gguf;
use crate::models::parts;

/// Draft models and importance matrices, which are published beside models, have these in their names.
const EXTRAS: [&str; 5] = ["imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// A projector loses accuracy when quantised, so these come first.
const PROJECTOR_TYPES: [&str; 3] = ["f16", "bf16", "f32"];

/// Whether a file holds a checkpoint's or an adapter's weights, or lists the files that do.
pub fn is_weights(file: &str) -> bool {
    let file = file.trim_end_matches(".index.json");
    let is_pickle = file.ends_with(".bin") && (file.starts_with("pytorch_model") || file.starts_with("adapter_model"));
    !file.contains('/') && (file.ends_with(".safetensors") || is_pickle)
}

/// The GGUFs among `files`, with only the first part of each split one.
pub fn ggufs(files: &[String]) -> impl Iterator<Item = &str> {
    files.iter().map(String::as_str).filter(|file| is_gguf(file) && parts(Path::new(file))[0] == Path::new(file))
}

/// The models that have the tag, or all if there is none.
pub fn models<'a>(files: &'a [String], tag: Option<&str>) -> Vec<&'a str> {
    let mut found = tagged(files, tag, false);
    prefer(&mut found, |file| !EXTRAS.iter().any(|extra| base_name(file).contains(extra)));
    // Unsloth publishes `UD-Q4_K_M` beside `Q4_K_M`.
    prefer(&mut found, |file| tag.is_none_or(|tag| !has_tag(file, &format!("UD-{tag}"))));
    found
}

/// The best of the projectors that have the tag. Given a model, only the nearest in its folder or above it count.
pub fn projectors<'a>(files: &'a [String], tag: Option<&str>, model: Option<&str>) -> Vec<&'a str> {
    let mut found = tagged(files, tag, true);
    if let Some(model) = model {
        let is_in = |file: &str, folder: &Path| Path::new(file).parent() == Some(folder);
        let nearest = Path::new(model).ancestors().find(|folder| found.iter().any(|file| is_in(file, folder)));
        found.retain(|file| nearest.is_some_and(|folder| is_in(file, folder)));
    }
    PROJECTOR_TYPES.iter().for_each(|dtype| prefer(&mut found, |file| has_tag(&base_name(file), dtype)));
    found
}

/// The last word of a file's name, which by custom is its quantisation.
pub fn tag_of(file: &str) -> &str {
    let is_split = parts(Path::new(file)).len() > 1;
    file.rsplit(['-', '.', '/']).nth(if is_split { 4 } else { 1 }).unwrap_or(file)
}

fn tagged<'a>(files: &'a [String], tag: Option<&str>, is_projector: bool) -> Vec<&'a str> {
    let of_kind = ggufs(files).filter(|file| base_name(file).contains("mmproj") == is_projector);
    of_kind.filter(|file| tag.is_none_or(|tag| has_tag(file, tag))).collect()
}

/// Whether a path has the tag as whole words, so that `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (format!("/{file}/").to_lowercase(), tag.to_lowercase());
    file.match_indices(&tag).any(|(at, _)| {
        file[..at].ends_with(['-', '.', '/', '_']) && file[at + tag.len()..].starts_with(['-', '.', '/'])
    })
}

fn base_name(file: &str) -> String {
    file.rsplit('/').next().unwrap_or(file).to_lowercase()
}

/// Keeps the files that pass the test, unless none does.
fn prefer(files: &mut Vec<&str>, test: impl Fn(&str) -> bool) {
    if files.iter().any(|file| test(file)) {
        files.retain(|file| test(file));
    }
}
