//! Compares manifests, to decide whether a run can be resumed and whether shards belong together.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::Manifest;

/// Keys that do not affect the output, and paths, whose content is compared instead.
const IGNORED_KEYS: &[&str] = &[
    "on_error",
    "output.dir",
    "session.memory",
    "session.threads",
    "session.threads_batch",
    "model.source",
    "model.device",
    "model.projector",
    "generate.draft.source",
    "prompts.file",
    "prompts.items",
    "prompts.format",
    "prompts.encoding",
    "prompts.limit",
    "prompts.chat.template",
];

impl Manifest {
    /// Warns if the parts of one run were not all computed by the same code.
    pub(crate) fn warn_if_mixed<'a>(parts: impl IntoIterator<Item = &'a Self>) {
        let name = |it: &Self| format!("{} on llama.cpp {}", it.versions.tapline, it.versions.llama_cpp_sys);
        if let versions @ [_, _, ..] = &Vec::from_iter(BTreeSet::from_iter(parts.into_iter().map(name)))[..] {
            tracing::warn!("the run's parts are by tapline {}, which may round differently", versions.join(" and "));
        }
    }

    /// Sorts this manifest's captures, plugins and steerings like `other`'s, since a tool such as `jq -S` may have
    /// reordered them. Steerings are left alone if two input files have the same hash, because the list of hashes then
    /// cannot reveal a real change of order.
    pub(crate) fn order_like(&mut self, other: &Self) {
        self.captures.sort_by_cached_key(|name, _| other.captures.get_index_of(name));
        let files_differ = BTreeSet::from_iter(&self.inputs.files).len() == self.inputs.files.len();
        for key in ["capture", "plugins"].into_iter().chain(files_differ.then_some("steer")) {
            let order = other.pipeline[key].as_object();
            if let Some((entries, order)) = self.pipeline.get_mut(key).and_then(Json::as_object_mut).zip(order) {
                let mut sorted = Vec::from_iter(std::mem::take(entries));
                sorted.sort_by_key(|(name, _)| order.keys().position(|other| other == name));
                entries.extend(sorted);
            }
        }
    }

    /// Describes each difference that makes `now` a different run from this one.
    pub(crate) fn changes(&self, now: &Self) -> Vec<String> {
        let then = self;
        let has_same_plugins = then.plugins.len() == now.plugins.len()
            && then.plugins.iter().all(|(name, then)| now.plugins.get(name).is_some_and(|now| then.is_same(now)));
        let whole = [
            (then.model.hashes() != now.model.hashes(), "the model".into()),
            (
                then.inputs.sha256 != now.inputs.sha256,
                format!("the data ({} rows then, {} now)", then.inputs.rows, now.inputs.rows),
            ),
            (then.inputs.files != now.inputs.files, "a template, vector or other file that the pipeline names".into()),
            (!has_same_plugins, "a plugin's code or files".into()),
        ];
        let mut found = Vec::from_iter(whole.into_iter().filter_map(|(differs, what)| differs.then_some(what)));
        diff_keys("", &then.pipeline, &now.pipeline, &mut found);
        found
    }
}

fn diff_keys(path: &str, then: &Json, now: &Json, found: &mut Vec<String>) {
    let is_ignored = matches!(
        Vec::from_iter(path.split('.'))[..],
        ["plugins", _, "source" | "files" | "limits"]
            | ["steer", _, "vector"]
            | ["capture", _, "readout", "project"]
            | ["capture", _, "readout", "sae", "source"]
            | ["model", "lora", _, "source"]
            | ["generate", "sampler", _, "grammar", "file"]
    );
    let show = |value: &Json| {
        if value.is_null() { "not set".into() } else { value.to_string().chars().take(60).collect::<String>() }
    };
    match (then.as_object(), now.as_object()) {
        _ if is_ignored || IGNORED_KEYS.contains(&path) => {}
        // The interval between checkpoints does not affect the output, but turning them on or off does.
        _ if path == "output.checkpoint" && (*then == "false") == (*now == "false") => {}
        _ if let Some((old, new)) = then
            .as_array()
            .zip(now.as_array())
            .filter(|(old, new)| old.len() == new.len() && old.iter().any(Json::is_object)) =>
        {
            old.iter()
                .zip(new)
                .enumerate()
                .for_each(|(index, (old, new))| diff_keys(&format!("{path}.{index}"), old, new, found));
        }
        // Captures, steerings and plugins act in the order written, so the order matters.
        (Some(old), Some(new))
            if old.len() == new.len()
                && !old.keys().eq(new.keys())
                && then == now
                && matches!(path, "capture" | "steer" | "plugins") =>
        {
            found.push(format!("the order of `{path}`"));
        }
        (Some(old), Some(new)) => {
            for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
                diff_keys(format!("{path}.{key}").trim_start_matches('.'), &then[key], &now[key], found);
            }
        }
        _ if then != now => found.push(format!("`{path}` (then {}, now {})", show(then), show(now))),
        _ => {}
    }
}
