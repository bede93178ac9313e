//! Warns where a pipeline uses a probe or a direction on other rows than it was fitted on.

use std::path::Path;

use super::load::Pipeline;
use super::problem::Problem;
use super::resolve::Resolved;
use super::sources::Sources;
use super::spec::ReadoutSpec;
use super::vectors::Vectors;
use crate::engine::{Label, Point};
use crate::output::{ModelInfo, Provenance};

impl Pipeline {
    /// A warning for each way in which a steering vector, a projection or a plugin's file does not suit its use.
    pub(crate) fn mismatches(&self, resolved: &Resolved, model: &ModelInfo) -> Vec<Problem> {
        let recorded = |path: &Path| Provenance::read(&Sources::default().read(path).ok()?);
        let mut found = Vec::new();
        let mut warn = |keys: &[&str], path: &Path, mismatches: Vec<String>| {
            found.extend(mismatches.iter().map(|it| self.problem(keys, format!("{} {it}", path.display()))));
        };

        for (name, steering) in &*self.spec.steer {
            let Some(path) = steering.file().map(|file| self.folder().path.join(file)) else { continue };
            let point = Some(steering.point.map_or(Point::ResidPost, Into::into));
            let steered = Label { point, layer: None, tensor: None, token: None };
            // A direction is usually found at some tokens and added at others.
            let mismatches =
                recorded(&path).map(|it| it.mismatches(&Provenance::of(model, &().into(), &steered), false));
            warn(&["steer", name, "vector"], &path, mismatches.unwrap_or_default());
        }

        for ((name, written), info) in self.spec.capture.iter().zip(resolved.captures.values()) {
            let Some(ReadoutSpec::Project(file)) = &*written.readout else { continue };
            let path = self.folder().path.join(file);
            let rows = info.rows.iter().map(|row| Provenance::of(model, &resolved.record["capture"][name], row));
            let mut mismatches = recorded(&path).map(|it| it.least_mismatches(rows)).unwrap_or_default();
            let fitted = Vectors::read(super::sources::Folder { sources: &Sources::default(), ..self.folder() }, file);
            let is_captured = |&layer: &i64| {
                info.rows
                    .iter()
                    .any(|row| row.layer.is_none() || row.layer == crate::engine::resolve_index(layer, model.layers))
            };
            let layers = fitted.ok().and_then(|it| it.layers).filter(|layers| !layers.iter().any(is_captured));
            mismatches
                .extend(layers.map(|layers| format!("is for the layers {layers:?}, none of which `{name}` captures")));
            warn(&["capture", name, "readout"], &path, mismatches);
        }

        for (index, plugin) in self.wiring.plugins.iter().enumerate() {
            let given = self.wiring.uses.iter().filter(|used| used.plugin == index).flat_map(|used| &used.captures);
            let mut captures = Vec::from_iter(given.filter_map(|&capture| resolved.captures.get_index(capture)));
            // The bundled plugins read only the capture that `config.capture` names.
            if let Some(chosen) = captures.iter().find(|(name, _)| plugin.config["capture"] == **name) {
                captures = vec![*chosen];
            }
            // A stop condition is given every capture, and only one with a file compares them with anything.
            let compares_rows = !plugin.files.is_empty()
                || self.spec.plugins.get(&plugin.name).is_some_and(|it| it.source == "builtin:stats");
            let ranked = captures.iter().filter(|(_, info)| info.top.is_some() && compares_rows);
            let about = |(name, _): &(&String, _)| {
                format!("is given `{name}`, whose values are by rank and of other ids in each frame")
            };
            warn(&["plugins", &plugin.name], plugin.name.as_ref(), ranked.map(about).collect());
            for (name, path) in &plugin.files {
                let rows = captures.iter().flat_map(|(capture, info)| {
                    info.rows.iter().map(|row| Provenance::of(model, &resolved.record["capture"][*capture], row))
                });
                let mismatches = recorded(path).map(|it| it.least_mismatches(rows));
                warn(&["plugins", &plugin.name, "files", name], path, mismatches.unwrap_or_default());
            }
        }
        found
    }
}
