//! Making a [`Pipeline`], with all the checks that need no model.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::cursor::Cursor;
use super::model::ModelChoice;
use super::plugins::Wiring;
use super::problem::{Problem, Problems};
use super::sources::{Folder, Sources};
use super::spec::Spec;
use super::sweep::Sweep;
use super::yaml::Node;
use super::{draft, generate, model, patch, plugins, prompts, score, steer};
use crate::engine::OnError;
use crate::plugin::{Declaration, Role};
use crate::prompt::{Recipe, Variants};
use crate::units::Time;

/// The name of a pipeline that has no file. As a path, it lies in the working folder.
const UNNAMED: &str = "pipeline";

/// A pipeline that has passed every check that needs neither its model nor its prompts.
#[derive(Debug, Clone)]
pub struct Pipeline {
    path: PathBuf,
    /// The tree that `spec` was read from. For a sweep, that of the first run.
    pub(super) root: Node,
    pub(super) spec: Spec,
    model: ModelChoice,
    pub(super) recipe: Recipe,
    variants: Variants,
    pub(super) wiring: Wiring,
    sources: Sources,
    draws_seed: bool,
    checkpoint: Option<Duration>,
    pub(super) sweep: Option<Sweep>,
    /// The functions that `steer.NAME.call` can name.
    pub(crate) functions: steer::Functions,
    /// Whether its jobs take their records from the caller, so that none is known in advance.
    pub(crate) is_given_records: bool,
}

impl Pipeline {
    /// Reads a YAML file. Relative paths in it are relative to the file's folder.
    ///
    /// Like the other constructors, it returns the first problem that it finds. `tapline check` lists them all.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Problem> {
        Self::load(path.as_ref(), &[])
    }

    /// Reads YAML text. Relative paths in it are relative to the working folder.
    pub fn from_yaml(yaml: &str) -> Result<Self, Problem> {
        if yaml.contains('\0') {
            // The parser would take it for the end of the text.
            return Err(Problem::new("this is not valid YAML: it has a NUL character"));
        }
        Self::parse(UNNAMED.as_ref(), yaml.strip_prefix('\u{FEFF}').unwrap_or(yaml), &[])
    }

    /// Takes the same keys as values. A string is never read as YAML, so `"null"` and `"[a]"` stay text. Relative
    /// paths are relative to the working folder, and a problem's place is its key path.
    pub fn from_value(value: Json) -> Result<Self, Problem> {
        Self::from_value_with(value, &[])
    }

    /// Like [`from_value`](Self::from_value), and applies the overrides before anything is checked.
    pub(crate) fn from_value_with(value: Json, overrides: &[String]) -> Result<Self, Problem> {
        Self::strict(UNNAMED.as_ref(), Node::from_value(UNNAMED.into(), value, 0)?, overrides, &Sources::default())
    }

    /// Returns a copy with `KEY=VALUE` overrides applied in order, as `--set` takes them: for example
    /// `capture.resid.layers=[3, 7]`. The value `null` removes a key.
    pub fn with_overrides(&self, overrides: &[impl AsRef<str>]) -> Result<Self, Problem> {
        let written = self.sweep.as_ref().map_or(&self.root, |sweep| &sweep.root);
        Self::strict(&self.path, written.clone(), overrides, &self.sources)
    }

    /// The file's name without its extension, or `pipeline` if there is no file. New run folders are named after it.
    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Reads a file, and applies the overrides before anything is checked.
    #[doc(hidden)]
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, Problem> {
        Self::load_noting(path, overrides, &Sources::default())
    }

    /// Like [`load`](Self::load). Every file that this and later calls read or name is noted in
    /// `sources`, also when they fail, so that the caller can tell when to try again.
    pub(crate) fn load_noting(path: &Path, overrides: &[String], sources: &Sources) -> Result<Self, Problem> {
        Self::strict(path, read(path, sources)?, overrides, sources)
    }

    /// Like [`load`](Self::load), with the file's content given.
    #[doc(hidden)]
    pub fn parse(path: &Path, yaml: &str, overrides: &[String]) -> Result<Self, Problem> {
        Self::strict(path, Node::parse(path.display().to_string(), yaml)?, overrides, &Sources::default())
    }

    fn strict(path: &Path, root: Node, overrides: &[impl AsRef<str>], sources: &Sources) -> Result<Self, Problem> {
        Problems::first(|problems| Self::build(path, root, overrides, sources, problems))
    }

    /// Leaves out what is wrong, and adds to `problems`. Fails only if the tree is no mapping.
    pub(super) fn build(
        path: &Path,
        mut root: Node,
        overrides: &[impl AsRef<str>],
        sources: &Sources,
        problems: &Problems,
    ) -> Result<Self, Problem> {
        overrides.iter().filter_map(|it| root.set(it.as_ref()).err()).for_each(|problem| problems.add(problem));
        let sweep = Sweep::take(&mut root, problems);
        let tree = sweep.as_ref().map_or(root, |sweep| sweep.tree(0, problems));
        Ok(Self { sweep, ..Self::of_tree(path, tree, sources, problems)? })
    }

    fn of_tree(path: &Path, mut root: Node, sources: &Sources, problems: &Problems) -> Result<Self, Problem> {
        let mut spec: Spec = root.deserialize(problems)?;
        let (at, folder) = (Cursor::new(&root, problems), Folder::of(path, sources));
        if root.child("model").is_none() {
            at.key("model").refuse("the key `model` is missing");
        }
        if spec.version != 1 {
            let problem = at.key("version").problem(format!("there is no version {}", spec.version));
            at.report(problem.help("this tapline reads version 1"));
        }
        if spec.capture.is_empty()
            && spec.generate.is_none()
            && spec.score.is_none()
            && spec.patch.is_none()
            && !["generate", "score", "patch"].iter().any(|key| at.key(key).has_problem())
        {
            let help = "add `capture: {resid: {layers: [-1]}}`, or `generate: {max_tokens: 64}`";
            at.report(at.key("capture").problem("the pipeline does nothing").help(help));
        }
        at.key("capture").check_names(spec.capture.keys());
        at.key("steer").check_names(spec.steer.keys());
        spec.steer.iter().for_each(|(name, written)| steer::check(written, &at.key("steer").key(name)));
        spec.score.iter().for_each(|written| score::check(written, &at.key("score")));
        spec.patch.iter().for_each(|written| patch::check(written, &spec, &at));
        let unseeded = spec.generate.as_mut().filter(|generate| generate.seed.is_none());
        let draws_seed = unseeded.is_some();
        if let Some(generate) = unseeded {
            // 32 bits, which every reader of the manifest's JSON holds exactly.
            *generate.seed = at.keep(at.key("generate").check(getrandom::u32())).map(u64::from);
        }
        let mut model = model::choice(&spec.model, folder, &at.key("model"));
        if let Some(written) = spec.generate.as_ref().and_then(|generate| generate.draft.as_ref()) {
            draft::add_helper(written, &mut model, folder, &at.key("generate").key("draft"));
        }
        let checkpoint = match spec.output.checkpoint.as_deref().unwrap_or("30s") {
            "false" => None,
            time => {
                let time = Time::try_from(time.to_owned()).map_err(|error| error + ", or `false`");
                at.keep(at.key("output").key("checkpoint").check(time)).map(|time| time.0)
            }
        };
        let recipe = prompts::recipe(&spec.prompts, &at.key("prompts"));
        let variants = Variants {
            samples: generate::samples(&spec, &at),
            parameters: super::parameters::parameters(&spec, &at.key("parameters")),
            ..prompts::variants(&spec.prompts, &at.key("prompts"))
        };
        let wiring = plugins::wiring(&spec, folder.path, &at);
        wiring.plugins.iter().flat_map(Declaration::paths).for_each(|path| sources.note(path));
        let (path, sources, functions) = (path.to_owned(), sources.clone(), Default::default());
        Ok(Self {
            path,
            root,
            spec,
            model,
            recipe,
            variants,
            wiring,
            sources,
            draws_seed,
            checkpoint,
            sweep: None,
            functions,
            is_given_records: false,
        })
    }

    /// The folder that paths in the pipeline are relative to.
    pub(super) fn folder(&self) -> Folder<'_> {
        Folder::of(&self.path, &self.sources)
    }

    /// Whether it generates with a seed that was drawn at random, because none was written.
    pub(crate) fn draws_seed(&self) -> bool {
        self.draws_seed
    }

    #[doc(hidden)]
    pub fn model(&self) -> &ModelChoice {
        &self.model
    }

    pub(crate) fn wiring(&self) -> &Wiring {
        &self.wiring
    }

    pub(crate) fn has_sinks(&self) -> bool {
        self.wiring.uses.iter().any(|used| used.role == Role::Sink)
    }

    pub(crate) fn output_dir(&self) -> Option<PathBuf> {
        self.spec.output.dir.as_ref().map(|dir| self.folder().path.join(dir))
    }

    /// The longest time between checkpoints. None if they are off.
    pub(crate) fn checkpoint(&self) -> Option<Duration> {
        self.checkpoint
    }

    /// Whether it has `on_error: skip`.
    pub(crate) fn skips_errors(&self) -> bool {
        OnError::from(self.spec.on_error) == OnError::Skip
    }

    pub(crate) fn variants(&self) -> &Variants {
        &self.variants
    }

    /// The names in `prompts.chat.request_variables`, if it is written.
    pub(crate) fn request_variables(&self) -> Option<&[String]> {
        let Some(super::spec::Shape::Map(chat)) = &*self.spec.prompts.chat else { return None };
        chat.request_variables.as_ref().map(|names| names.as_slice())
    }

    /// Makes a problem at a key path, such as `["model", "source"]`.
    pub(crate) fn problem(&self, keys: &[&str], message: impl ToString) -> Problem {
        let root = self.sweep.as_ref().filter(|_| keys.first() == Some(&"sweep")).map_or(&self.root, |it| &it.root);
        let keys = Vec::from_iter(keys.iter().map(|&key| key.to_owned()));
        Problem { place: Some(root.place_of(&keys).clone()), keys, ..Problem::new(message) }
    }

    /// Whether it has a `sweep`. If so, the other methods describe the sweep's first run.
    pub(crate) fn is_sweep(&self) -> bool {
        self.sweep.is_some()
    }

    /// The swept keys' values in each run, in order.
    pub(crate) fn sweep_values(&self) -> Vec<IndexMap<String, Json>> {
        self.sweep.iter().flat_map(|sweep| (0..sweep.runs()).map(|run| sweep.values(run))).collect()
    }

    /// The pipeline of each run of the sweep. Those that name no seed all get this one.
    pub(crate) fn points(&self, seed: u64) -> impl Iterator<Item = Result<Self, Problem>> {
        self.sweep.iter().flat_map(move |sweep| {
            (0..sweep.runs()).map(move |run| {
                let mut pipeline = Problems::first(|problems| self.of_run(sweep, run, problems))?;
                if let Some(generate) = pipeline.spec.generate.as_mut().filter(|_| pipeline.draws_seed) {
                    *generate.seed = Some(seed);
                }
                Ok(pipeline)
            })
        })
    }

    pub(super) fn of_run(&self, sweep: &Sweep, run: usize, problems: &Problems) -> Result<Self, Problem> {
        let pipeline = Self::of_tree(&self.path, sweep.tree(run, problems), &self.sources, problems)?;
        Ok(Self { functions: self.functions.clone(), ..pipeline })
    }
}

pub fn read(path: &Path, sources: &Sources) -> Result<Node, Problem> {
    Node::parse(path.display().to_string(), &sources.read_text(path).map_err(Problem::new)?)
}
