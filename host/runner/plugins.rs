//! A pipeline's plugins. Each is compiled once, and gets fresh instances for each job.

use std::path::Path;

use indexmap::IndexMap;
use serde_json::{Value as Json, json};

use super::Error;
use crate::engine::{Hooks, Selector, Sink, Tokens};
use crate::output::{self, CaptureInfo, Manifest, ModelInfo, PluginInfo};
use crate::pipeline::{Pipeline, Resolved, Use, Wiring};
use crate::plugin::{self, CaptureView, Cause, Declaration, ModelView, Plugin, Role, Scene};

pub struct Plugins {
    loaded: Vec<Plugin>,
}

pub struct Opened {
    pub hooks: Hooks,
    /// For each capture, whether it takes generated tokens, now that the selectors have said.
    pub has_generated: Vec<bool>,
}

impl Plugins {
    /// Compiles each, and checks that it has the roles that it is used in.
    pub fn load(pipeline: &Pipeline) -> Result<Self, Error> {
        let wiring = pipeline.wiring();
        let loaded = wiring.plugins.iter().cloned().map(Plugin::load).collect::<Result<Vec<_>, _>>();
        let loaded = loaded.map_err(|error| blame(pipeline, error))?;
        wiring
            .uses
            .iter()
            .try_for_each(|used| loaded[used.plugin].require(used.role))
            .map_err(|error| blame(pipeline, error))?;
        Ok(Self { loaded })
    }

    /// Opens an instance for each use. Sinks write under `folder/plugins`, and without a folder there are none.
    pub(super) fn open(
        &self,
        pipeline: &Pipeline,
        resolved: &Resolved,
        model: &ModelInfo,
        folder: Option<&Path>,
    ) -> Result<Opened, Error> {
        let is_pooled =
            |index: usize| !matches!(resolved.plan.captures[index].tokens, Tokens::Selected { pool: None, .. });
        let mut scene = scene(model, &resolved.captures);
        let mut hooks = Hooks::default();
        let mut open = |Use { plugin, role, captures, steering }: &Use| {
            let plugin = &self.loaded[*plugin];
            match role {
                Role::Selector if let Some(steering) = steering => {
                    let selector = plugin.selector(&scene, None).map_err(|mut error| {
                        if let Cause::Refused(why) = &mut error.cause {
                            *why += "; a selector for steering has no capture, and cannot read values";
                        }
                        error
                    })?;
                    if selector.reads_frames() {
                        let cause = Cause::Load("a selector for steering cannot read values".into());
                        return Err(plugin::Error { plugin: plugin.declaration().name.clone(), cause });
                    }
                    hooks.steering_selectors.push((*steering, Box::new(selector)));
                }
                Role::Selector => {
                    let selector = plugin.selector(&scene, captures[0])?;
                    scene.has_generated[captures[0]] |= selector.selects_generated() && !is_pooled(captures[0]);
                    hooks.selectors.push((captures[0], Box::new(selector)));
                }
                Role::Stop => hooks.stops.push(Box::new(plugin.stop(&scene, captures)?)),
                Role::Sink => {
                    hooks.sinks.extend(folder.map(|folder| sink(plugin, &scene, captures, folder)).transpose()?)
                }
            }
            Ok(())
        };
        pipeline.wiring().uses.iter().try_for_each(&mut open).map_err(|error| blame(pipeline, error))?;
        Ok(Opened { hooks, has_generated: scene.has_generated })
    }

    /// Opens them all and drops them, which finds one that refuses its configuration.
    pub fn dry_run(&self, pipeline: &Pipeline, resolved: &Resolved, model: &ModelInfo) -> Result<(), Error> {
        let scratch =
            tempfile::tempdir().map_err(|cause| output::Error::Write { path: std::env::temp_dir(), cause })?;
        self.open(pipeline, resolved, model, Some(scratch.path())).map(drop)
    }

    /// Describes each plugin for the manifest.
    pub fn info(&self) -> IndexMap<String, PluginInfo> {
        self.loaded.iter().map(|plugin| (plugin.declaration().name.clone(), info(plugin))).collect()
    }
}

fn info(plugin: &Plugin) -> PluginInfo {
    let hashes = plugin.hashes().clone();
    PluginInfo { source: plugin.declaration().source.to_string(), sha256: hashes.sha256, files: hashes.files }
}

fn sink(plugin: &Plugin, scene: &Scene, captures: &[usize], run: &Path) -> Result<Box<dyn Sink>, plugin::Error> {
    Ok(Box::new(plugin.sink(scene, captures, &run.join("plugins").join(&plugin.declaration().name))?))
}

/// Fresh instances of a stored run's sinks. Each must be as it was unless `overrides` name it, and the manifest
/// then records it as it is now.
pub fn recorded_sinks(
    manifest: &mut Manifest,
    overrides: &[String],
    folder: &Path,
) -> Result<Vec<Box<dyn Sink>>, Error> {
    let (wiring, scene) =
        (Wiring::recorded(&manifest.pipeline, overrides)?, scene(&manifest.model, &manifest.captures));
    let changes = |set: &String, used: &Use| set.starts_with(&format!("plugins.{}.", wiring.plugins[used.plugin].name));
    let is_for_a_sink = |set: &&String| {
        let mut roles = wiring.uses.iter().filter(|used| changes(set, used)).map(|used| used.role);
        // A use as a sink is listed last, so this plugin has no other use.
        roles.next() == Some(Role::Sink)
    };
    if let Some(set) = overrides.iter().find(|set| !is_for_a_sink(set)) {
        return Err(Error::Replay(format!(
            "`{set}`: a merge can only change a sink, as in plugins.NAME.limits.output=8GiB"
        )));
    }
    let open = |used: &Use| {
        let plugin = Plugin::load(wiring.plugins[used.plugin].clone())?;
        let (Declaration { name, source, config, files, limits }, now) = (plugin.declaration(), info(&plugin));
        let is_same = manifest.plugins.get(name).is_some_and(|then| then.is_same(&now));
        if overrides.iter().any(|set| changes(set, used)) {
            let files = Json::from_iter(files.iter().map(|(name, path)| (name.as_str(), path.to_string_lossy())));
            manifest.pipeline["plugins"][name] =
                json!({"source": source.to_string(), "config": config, "files": files, "limits": limits});
        } else if !is_same {
            return Err(Error::Replay(format!(
                "the sink `{name}` or one of its files has changed since the shards ran; to use it as it is now, add --set plugins.{name}.source={source}"
            )));
        }
        if used.captures.iter().any(|&index| index >= scene.captures.len()) {
            return Err(Error::Replay("the manifest's pipeline and its captures disagree; was it edited?".into()));
        }
        manifest.plugins.insert(name.clone(), now);
        Ok(sink(&plugin, &scene, &used.captures, folder)?)
    };
    wiring.uses.iter().filter(|used| used.role == Role::Sink).map(open).collect()
}

/// What plugins are told of a run, live or replayed.
pub fn scene(model: &ModelInfo, captures: &IndexMap<String, CaptureInfo>) -> Scene {
    let [layers, width, vocab, context] = [model.layers, model.width, model.vocab, model.context].map(|it| it as u32);
    let capture = |(name, info): (&String, &CaptureInfo)| CaptureView {
        name: name.clone(),
        width: info.shape[2] as u32,
        layers: info.rows.iter().map(|row| row.layer.map(|layer| layer as u32)).collect(),
    };
    let model = ModelView { architecture: model.architecture.clone(), layers, width, vocab, context };
    let has_generated = captures.values().map(|info| info.has_generated).collect();
    Scene { model, captures: captures.iter().map(capture).collect(), has_generated }
}

/// Makes the error point at the pipeline's key that caused it, unless the plugin's own code failed.
fn blame(pipeline: &Pipeline, error: plugin::Error) -> Error {
    let keys: &[&str] = match &error.cause {
        Cause::Failed { .. } => return error.into(),
        Cause::Refused(_) => &["config"],
        Cause::File { name, .. } => &["files", name],
        _ => &["source"],
    };
    pipeline.problem(&[&["plugins", &error.plugin], keys].concat(), &error).into()
}
