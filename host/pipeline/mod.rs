//! From YAML as written to a checked plan with nothing left to resolve, and prompt files.
//!
//! [`Pipeline::load`] checks all that needs no model, and [`Pipeline::resolve`] the rest.

mod capture;
mod cursor;
mod draft;
mod generate;
mod mismatches;
mod model;
mod plugins;
mod problem;
mod prompts;
mod record;
mod records;
mod review;
mod sampler;
mod schema;
mod sources;
mod spec;
mod steer;
mod sweep;
mod vectors;
mod warnings;
mod yaml;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
pub use model::{Companions, ModelChoice};
pub use plugins::{Use, Wiring};
pub use problem::{Place, Problem, Text};
pub use records::{Input, Survey};
pub use schema::schema;
use serde::Deserialize;
use serde_json::Value as Json;
pub use sources::{Change, Sources};

use self::cursor::Cursor;
use self::spec::Spec;
use self::sweep::Sweep;
use self::yaml::Node;
use crate::engine::{EngineOptions, OnError, Plan};
use crate::llama::{self, Draft, Model};

use crate::output::{CaptureInfo, Files};
use crate::plugin::Declaration;
use crate::prompt::{ChatUse, DEFAULT_COLUMNS, Recipe, Variants};
use crate::units::Time;

/// A pipeline that is sound as far as can be told without its model.
#[derive(Debug)]
pub struct Pipeline {
    path: PathBuf,
    root: Node,
    spec: Spec,
    model: ModelChoice,
    recipe: Recipe,
    variants: Variants,
    wiring: Wiring,
    sources: Sources,
    has_seed: bool,
    checkpoint: Option<Duration>,
    sweep: Option<Sweep>,
}

/// A pipeline resolved against its model.
#[derive(Debug, Clone)]
pub struct Resolved {
    /// What each job does.
    pub plan: Arc<Plan>,
    /// How the engine batches.
    pub session: EngineOptions,
    /// What the engine drafts with.
    pub draft: Option<Draft>,
    /// The arrays of a run folder, in the plan's order.
    pub captures: IndexMap<String, CaptureInfo>,
    /// The SHA-256 of each file that resolving it read, in order.
    pub files: Vec<String>,
    /// The pipeline for the manifest. Run as it is from anywhere, it does the same again.
    pub record: Json,
}

impl Resolved {
    /// Changes the seed, if it generates.
    pub fn reseed(&mut self, seed: u64) {
        if let Some(generation) = &mut Arc::make_mut(&mut self.plan).generate {
            Arc::make_mut(generation).seed = seed;
            self.record["generate"]["seed"] = seed.into();
        }
    }
}

impl Pipeline {
    /// Reads a pipeline file, and applies `KEY=VALUE` overrides to it in order.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, Problem> {
        Self::load_noting(path, overrides, &Sources::default())
    }

    /// Like [`load`](Self::load). Every file that this and later calls read or name is noted in
    /// `sources`, also when they fail, so that the caller can tell when to try again.
    pub fn load_noting(path: &Path, overrides: &[String], sources: &Sources) -> Result<Self, Problem> {
        Self::build(path, &sources.read_text(path).map_err(Problem::new)?, overrides, sources.clone())
    }

    /// Like [`load`](Self::load), with the content given. Paths in it are relative to `path`'s folder.
    pub fn parse(path: &Path, yaml: &str, overrides: &[String]) -> Result<Self, Problem> {
        Self::build(path, yaml, overrides, Sources::default())
    }

    fn build(path: &Path, yaml: &str, overrides: &[String], sources: Sources) -> Result<Self, Problem> {
        let mut root = Node::parse(path.display().to_string(), yaml)?;
        overrides.iter().try_for_each(|assignment| root.set(assignment))?;
        Self::of_tree(path, root, sources)
    }

    fn of_tree(path: &Path, root: Node, sources: Sources) -> Result<Self, Problem> {
        if let Some(sweep) = Sweep::of(&root)? {
            let first = Self::of_tree(path, sweep.tree(0)?, sources)?;
            return Ok(Self { sweep: Some(sweep), ..first });
        }
        let mut spec = Spec::deserialize(&root)?;
        let at = Cursor::new(&root);
        if spec.version != 1 {
            return Err(at
                .key("version")
                .problem(format!("there is no version {}", spec.version))
                .help("this tapline reads version 1"));
        }
        if spec.capture.is_empty() && spec.generate.is_none() {
            return Err(at
                .key("capture")
                .problem("the pipeline does nothing")
                .following(&["capture", "generate"])
                .help("add `capture: {resid: {layers: [-1]}}`, or `generate: {max_tokens: 64}`"));
        }
        at.key("capture").check_names(spec.capture.keys())?;
        at.key("steer").check_names(spec.steer.keys())?;
        let has_seed = spec.generate.as_ref().is_none_or(|generate| generate.seed.is_some());
        if let Some(generate) = spec.generate.as_mut().filter(|_| !has_seed) {
            // 32 bits, which every reader of the manifest's JSON holds exactly.
            generate.seed = Some(at.key("generate").check(getrandom::u32())?.into());
        }
        let model = model::choice(&spec, folder_of(path), &sources, &at)?;
        let checkpoint = match spec.output.checkpoint.as_deref().unwrap_or("30s") {
            "false" => None,
            time => Some(
                at.key("output")
                    .key("checkpoint")
                    .check(Time::try_from(time.to_owned()).map_err(|error| error + ", or `false`"))?
                    .0,
            ),
        };
        let recipe = prompts::recipe(&spec.prompts, &at.key("prompts"))?;
        let variants = prompts::variants(&spec.prompts, &at.key("prompts"))?;
        let wiring = plugins::wiring(&spec, folder_of(path), &at)?;
        wiring.plugins.iter().flat_map(Declaration::paths).for_each(|path| sources.note(path));
        Ok(Self {
            path: path.to_owned(),
            root,
            spec,
            model,
            recipe,
            variants,
            wiring,
            sources,
            has_seed,
            checkpoint,
            sweep: None,
        })
    }

    /// The files that it has read or named so far.
    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// Whether it generates with a seed that was drawn, because it names none.
    pub fn draws_seed(&self) -> bool {
        !self.has_seed
    }

    /// The file's name without its extension.
    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The model that it wants.
    pub fn model(&self) -> &ModelChoice {
        &self.model
    }

    /// Its plugins, and what each is used as.
    pub fn wiring(&self) -> &Wiring {
        &self.wiring
    }

    /// `output.dir`.
    pub fn output_dir(&self) -> Option<PathBuf> {
        self.spec.output.dir.as_ref().map(|dir| folder_of(&self.path).join(dir))
    }

    /// The longest time between checkpoints, unless they are off.
    pub fn checkpoint(&self) -> Option<Duration> {
        self.checkpoint
    }

    /// Whether it has `on_error: skip`.
    pub fn skips_errors(&self) -> bool {
        self.spec.on_error == OnError::Skip
    }

    /// The prompts that it makes of each row.
    pub(crate) fn variants(&self) -> &Variants {
        &self.variants
    }

    /// Finds its rows.
    pub fn input(&self) -> Result<Input, Problem> {
        let mut wanted = match (&self.recipe.messages, &self.recipe.template) {
            (Some(messages), _) => vec![messages.clone()],
            (_, Some(template)) => template.columns().to_vec(),
            _ => DEFAULT_COLUMNS.map(String::from).into(),
        };
        wanted.extend(self.templates().into_iter().flat_map(|(_, template)| template.columns().to_vec()));
        // The file need not have what the variants add, and must have what they are made from.
        wanted.retain(|name| self.variants.columns().all(|added| added != name));
        wanted.extend(self.variants.0.values().flat_map(IndexMap::values).flat_map(|it| it.columns().to_vec()));
        prompts::input(
            &self.spec.prompts,
            &wanted,
            &self.variants,
            folder_of(&self.path),
            &self.sources,
            &Cursor::new(&self.root).key("prompts"),
        )
    }

    /// A problem at a key, such as `["model", "source"]`.
    pub fn problem(&self, keys: &[&str], message: impl ToString) -> Problem {
        let written =
            self.sweep.as_ref().filter(|_| keys.first() == Some(&"sweep")).map_or(&self.root, |sweep| &sweep.root);
        Problem::new(message).at(written.place_of(keys))
    }

    /// Checks layers, points, tensors and session settings against the model.
    pub fn resolve(&self, model: &Model, companions: &Companions) -> Result<Resolved, Problem> {
        let (spec, at, read_before) = (&self.spec, Cursor::new(&self.root), self.sources.hashes().len());
        if let Some(expected) = &spec.model.architecture {
            at.key("model").key("architecture").check(model.require_architecture(expected))?;
        }
        let graph = at.key("model").key("source").check(model.graph())?;
        let draft = spec.generate.as_ref().and_then(|generate| generate.draft.as_ref());
        let draft =
            draft.map(|draft| draft::draft(draft, model, companions, &at.key("generate").key("draft"))).transpose()?;
        spec.session.check(model, draft.as_ref()).map_err(|error| match error {
            llama::Error::Setting { name, .. } => at.key("session").key(name).problem(error),
            _ => at.key("session").problem(error),
        })?;
        let resolver = capture::Resolver {
            graph,
            session_graph: at.key("session").check(model.graph_for(spec.session.arithmetic(model)))?,
            layers: model.layers(),
            generates: spec.generate.is_some(),
            has_projector: companions.projector.is_some(),
        };

        let mut plan =
            Plan { prompts: self.recipe.clone(), dtype: spec.output.dtype, on_error: spec.on_error, ..Plan::default() };
        let base = folder_of(&self.path);
        plan.prompts.chat = prompts::chat(&spec.prompts, model, base, &self.sources, &at.key("prompts"))?;
        plan.prompts.media = prompts::media(spec, companions, base, &self.sources, &at)?;
        plan.prompts.window = prompts::window(&spec.prompts, model, spec.session.context(model), &at.key("prompts"))?;
        if let Some(written) = &spec.generate {
            let template = match &plan.prompts.chat {
                ChatUse::Always(chat) => Some(chat.template.source().to_owned()),
                _ => model.chat_template(false),
            };
            plan.generate = Some(
                generate::Resolver { model, base, sources: &self.sources, template }
                    .generation(written, &at.key("generate"))?
                    .into(),
            );
        }
        for (name, written) in &spec.steer {
            plan.steer.push(steer::steering(
                name,
                written,
                &resolver,
                base,
                &self.sources,
                &at.key("steer").key(name),
            )?);
        }
        let mut captures = IndexMap::new();
        for (name, written) in &spec.capture {
            let capture = resolver.capture(name, written, &at.key("capture").key(name))?;
            let array = written.save.unwrap_or(true);
            let files = Files { array, index: written.index.unwrap_or(array) };
            captures.insert(name.clone(), CaptureInfo::new(&capture, plan.dtype, files));
            plan.captures.push(capture);
        }
        Ok(Resolved {
            plan: Arc::new(plan),
            session: spec.session.clone(),
            draft,
            captures,
            files: self.sources.hashes().split_off(read_before),
            record: record::record(spec, &self.model, base),
        })
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}
