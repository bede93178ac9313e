//! Checks `plugins`, and finds the places that use them.

use std::path::Path;

use indexmap::IndexMap;

use super::cursor::Cursor;
use super::problem::{Problem, Problems};
use super::spec::{PluginSpec, SelectorSpec, Shape, SinkSpec, Spec};
use super::yaml::Node;
use crate::engine::Patching;
use crate::plugin::{BUILTINS, Declaration, Role, Source};

/// A pipeline's plugins, and what each is used as.
#[derive(Debug, Clone, Default)]
pub struct Wiring {
    /// In the order declared.
    pub plugins: Vec<Declaration>,
    /// Selectors first, then stop conditions, then sinks.
    pub uses: Vec<Use>,
}

/// One use of a plugin, which is one instance in each job.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Use {
    /// The index in `Wiring::plugins`.
    pub plugin: usize,
    /// Selector, stop condition or sink.
    pub role: Role,
    /// By index in the plan: a selector's one capture, or those that a stop condition or a sink is given.
    pub captures: Vec<usize>,
    /// For a selector under `steer`, the index of that steering in the plan.
    pub steering: Option<usize>,
}

impl Wiring {
    /// The captures that any sink is given, by index.
    pub(crate) fn sink_captures(&self) -> impl Iterator<Item = usize> {
        self.uses.iter().filter(|used| used.role == Role::Sink).flat_map(|used| used.captures.iter().copied())
    }

    /// The wiring of a manifest's pipeline, whose model and prompts need not be at hand. Paths in `overrides` are
    /// relative to the working folder.
    pub(crate) fn recorded(pipeline: &serde_json::Value, overrides: &[String]) -> Result<Self, Problem> {
        let parts = ["model", "capture", "steer", "generate", "plugins", "output"]
            .map(|key| (key.to_owned(), pipeline[key].clone()));
        let text = serde_json::Value::from_iter(parts.into_iter().filter(|(_, value)| !value.is_null())).to_string();
        let mut root = Node::parse("the manifest's pipeline".into(), &text)?;
        overrides.iter().try_for_each(|assignment| root.set(assignment))?;
        Problems::first(|problems| {
            let spec = root.deserialize(problems)?;
            Ok(wiring(&spec, &std::env::current_dir().unwrap_or_default(), &Cursor::new(&root, problems)))
        })
    }
}

/// A plugin that has a problem is left out, with its uses.
pub fn wiring(spec: &Spec, base: &Path, root: &Cursor) -> Wiring {
    root.key("plugins").check_names(spec.plugins.keys());
    let uses = uses(spec, root);
    // A use that has a problem may have been meant for any plugin and any capture.
    let mut lists = vec![root.key("generate").key("stop"), root.key("output").key("sinks")];
    lists.extend(spec.capture.keys().map(|name| root.key("capture").key(name).key("tokens")));
    lists.extend(spec.steer.keys().map(|name| root.key("steer").key(name).key("tokens")));
    let has_all_uses = !lists.iter().any(Cursor::has_problem);

    let mut plugins = IndexMap::new();
    for (index, (name, written)) in spec.plugins.iter().enumerate().take_while(|_| !root.is_full()) {
        let at = root.key("plugins").key(name);
        if uses.iter().any(|used| used.plugin == index) {
            let declared = at.keep(declaration(name, written, base, &at)).filter(|_| !at.has_problem());
            plugins.extend(declared.map(|declared| (index, declared)));
        } else if has_all_uses {
            let help =
                format!("put {{plugin: {name}}} in a capture's `tokens`, in `generate.stop` or in `output.sinks`");
            at.report(at.problem(format!("the plugin `{name}` is never used")).help(help));
        }
    }
    for (index, (name, capture)) in spec.capture.iter().enumerate().filter(|(_, (_, it))| *it.save == Some(false)) {
        let at = root.key("capture").key(name);
        let is_unread = has_all_uses
            && !root.key("plugins").has_problem()
            && !uses.iter().any(|used| used.captures.contains(&index));
        at.forbid(&[("save", is_unread)], "to turn off a capture that no plugin reads");
        at.forbid(&[("index", *capture.index == Some(true))], "with `save: false`");
    }
    let uses = uses.into_iter().filter_map(|used| Some(Use { plugin: plugins.get_index_of(&used.plugin)?, ..used }));
    Wiring { uses: uses.collect(), plugins: plugins.into_values().collect() }
}

fn declaration(name: &str, spec: &PluginSpec, base: &Path, at: &Cursor) -> Result<Declaration, Problem> {
    let source = Source::parse(&spec.source, base).ok_or_else(|| {
        let names = BUILTINS.each_ref().map(|builtin| Source::Builtin(builtin).to_string());
        at.key("source").problem("there is no such bundled plugin").choices(&spec.source, &names)
    })?;
    let files = spec.files.iter().map(|(name, path)| (name.clone(), base.join(path))).collect();
    Ok(Declaration { name: name.to_owned(), source, config: spec.config.clone().into(), files, limits: spec.limits })
}

/// Here `Use::plugin` is an index in `spec.plugins`.
fn uses(spec: &Spec, root: &Cursor) -> Vec<Use> {
    let mut uses: Vec<Use> = Vec::new();
    let mut add = |name: &str, role, (captures, steering): (Vec<usize>, Option<usize>), at: Cursor| {
        let Some(plugin) = find(&spec.plugins, &root.key("plugins"), name, "plugin", &at.key("plugin")) else { return };
        let repeats = |used: &Use| {
            (used.plugin, used.role) == (plugin, role)
                && (role != Role::Selector || (&used.captures, used.steering) == (&captures, steering))
        };
        if uses.iter().any(repeats) {
            let problem = at.problem(format!("the plugin `{name}` is listed twice here"));
            return at.report(problem.help("declare it again under another name"));
        }
        uses.push(Use { plugin, role, captures, steering });
    };
    let captures =
        (0..).zip(&*spec.capture).map(|(index, (name, it))| ("capture", name, &it.tokens, (vec![index], None)));
    let steerings =
        (0..).zip(&*spec.steer).map(|(index, (name, it))| ("steer", name, &it.tokens, (Vec::new(), Some(index))));
    for (key, name, tokens, target) in captures.chain(steerings) {
        let at = root.key(key).key(name).key("tokens");
        for (selector, at) in tokens.iter().flat_map(|tokens| at.each(tokens)) {
            if let SelectorSpec::Plugin(plugin) = selector {
                add(plugin, Role::Selector, target.clone(), at);
            }
        }
    }
    let names = spec.capture.keys().cloned().chain(spec.patch.iter().map(|_| Patching::NAME.to_owned()));
    let names = IndexMap::from_iter(names.map(|name| (name, ())));
    let all_captures = || Vec::from_iter(0..names.len());
    for (index, stop) in spec.generate.iter().flat_map(|generate| generate.stops()).enumerate() {
        if let Shape::Map(stop) = stop {
            add(&stop.plugin, Role::Stop, (all_captures(), None), root.key("generate").key("stop").key(index));
        }
    }
    for (index, SinkSpec { plugin, captures }) in spec.output.sinks.iter().enumerate() {
        let at = root.key("output").key("sinks").key(index);
        let capture = |(index, name): (usize, &String)| {
            find(&names, &root.key("capture"), name, "capture", &at.key("captures").key(index))
        };
        let mut captures =
            captures.as_ref().map_or_else(all_captures, |names| names.iter().enumerate().filter_map(capture).collect());
        captures.sort_unstable();
        captures.dedup();
        add(plugin, Role::Sink, (captures, None), at);
    }
    uses
}

/// The index of `name` in the mapping at `section`. Reports at `at` that there is none, unless it was left out.
fn find<T>(declared: &IndexMap<String, T>, section: &Cursor, name: &str, what: &str, at: &Cursor) -> Option<usize> {
    let index = declared.get_index_of(name);
    if index.is_none() && !section.key(name).has_problem() {
        at.report(at.problem(format!("there is no {what} `{name}`")).choices(name, &Vec::from_iter(declared.keys())));
    }
    index
}
