//! A pipeline as the manifest records it.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::model::ModelChoice;
use super::records::STANDARD_INPUT;
use super::spec::{List, Point, ReadoutSpec, ScaleSpec, SelectorSpec, Shape, Spec, StageSpec};
use crate::models::{self, Source};

/// Keys that hold users' own data, in which a null means something.
const DATA: [&str; 5] = ["config", "items", "tools", "variables", "json_schema"];

/// The keys as written, with absolute paths, and with the defaults that decide what is captured filled in.
pub fn record(spec: &Spec, model: &ModelChoice, base: &Path) -> Json {
    let absolute = |path: &Path| std::path::absolute(base.join(path)).unwrap_or_else(|_| base.join(path));
    let fix_text = |path: &mut String| *path = absolute(path.as_ref()).to_string_lossy().into_owned();
    let fix = |path: &mut Option<PathBuf>| *path = path.as_deref().map(absolute);
    // A name such as `gpt2` is written out, so that it means the same in any folder.
    let fix_source = |written: &mut String, source: &Source| match source.is_path() {
        true => fix_text(written),
        false => *written = source.to_string(),
    };

    let mut spec = spec.clone();
    *spec.model.weights = models::was_imported(&model.source).then(|| spec.model.weights.unwrap_or_default());
    let mut adapters = spec.model.adapters();
    adapters.iter_mut().zip(&model.lora).for_each(|(written, lora)| fix_source(&mut written.source, &lora.source));
    *spec.model.lora =
        (!adapters.is_empty()).then(|| Shape::List(List(adapters.into_iter().map(Shape::Map).collect())));
    for steering in spec.steer.values_mut() {
        match &mut *steering.vector {
            Some(Shape::Scalar(file)) => *file = absolute(file),
            Some(Shape::Map(feature)) if !feature.sae.starts_with("hf:") => fix_text(&mut feature.sae),
            _ => {}
        }
        if steering.vector.is_some() || steering.from.is_some() {
            steering.scale.get_or_insert(ScaleSpec::Number(1.0));
            *steering.mode = Some(steering.mode());
        }
        *steering.tokens = Some(steering.tokens());
    }
    if let Some(patch) = &mut *spec.patch {
        *patch.point = Some(patch.point());
        patch.each.get_or_insert_default();
        patch.tokens.get_or_insert(Shape::Scalar(SelectorSpec::Prompt));
    }
    let draft = spec.generate.as_mut().and_then(|generate| generate.draft.as_mut()?.source.as_mut());
    draft.into_iter().zip(&model.helper).for_each(|(written, helper)| fix_source(written, &helper.source));
    spec.model.projector.iter_mut().zip(&model.projector).for_each(|(written, source)| fix_source(written, source));
    fix_source(&mut spec.model.source, &model.source);

    for item in spec
        .prompts
        .media
        .iter_mut()
        .flat_map(Shape::as_mut_slice)
        .filter(|item| !item.contains('{') && !item.contains(':') && !item.is_empty())
    {
        fix_text(item);
    }
    spec.prompts
        .file
        .iter_mut()
        .flat_map(Shape::as_mut_slice)
        .filter(|file| *file != STANDARD_INPUT)
        .for_each(fix_text);
    if let Some(Shape::Map(chat)) = &mut *spec.prompts.chat {
        fix(&mut chat.template);
    }
    for stage in spec.generate.iter_mut().filter_map(|generate| generate.sampler.as_deref_mut()).flatten() {
        if let StageSpec::Grammar(grammar) = stage {
            fix(&mut grammar.file);
        }
    }
    for plugin in spec.plugins.values_mut() {
        if !plugin.source.starts_with("builtin:") {
            fix_text(&mut plugin.source);
        }
        plugin.files.values_mut().for_each(|file| *file = absolute(file));
    }
    fix(&mut spec.output.dir);
    for readout in spec.capture.values_mut().filter_map(|capture| capture.readout.as_mut()) {
        match readout {
            ReadoutSpec::Project(file) => *file = absolute(file),
            ReadoutSpec::Sae(sae) if !sae.source.starts_with("hf:") => fix_text(&mut sae.source),
            _ => {}
        }
    }
    for capture in spec.capture.values_mut().filter(|capture| capture.rows.is_none()) {
        *capture.point = capture.point.or(capture.tensor.is_none().then_some(Point::ResidPost));
        capture.tokens.get_or_insert(Shape::Scalar(SelectorSpec::Last));
    }
    // Through text, so that an `f32` of 0.8 is not widened to 0.800000011920929.
    let mut record = serde_json::to_string(&spec).and_then(|text| serde_json::from_str(&text)).unwrap_or_default();
    drop_nulls(&mut record);
    record
}

/// Removes the keys that were not written.
fn drop_nulls(value: &mut Json) {
    match value {
        Json::Object(entries) => {
            entries.retain(|_, value| !value.is_null());
            entries
                .iter_mut()
                .filter(|(key, _)| !DATA.contains(&key.as_str()))
                .for_each(|(_, value)| drop_nulls(value));
        }
        Json::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
