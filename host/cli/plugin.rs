//! `tapline plugin`.

use std::path::{Path, PathBuf};

use crate::output::{Manifest, Provenance};
use crate::pipeline::Sources;
use crate::plugin::project::{self, Language};
use crate::plugin::{BUILTINS, Declaration, Plugin, PluginLimits, Role, Source};
use crate::runner::Recording;
use clap::{Subcommand, ValueEnum};

use super::report::{self, Failure, Stderr};
use crate::analysis::Notes;

#[derive(Subcommand)]
pub enum Command {
    /// Write a small working project
    New {
        /// A folder that is empty or new
        dir: PathBuf,
        /// What the plugin is
        #[arg(long)]
        kind: Kind,
        /// What it is written in
        #[arg(long, default_value = "rust")]
        lang: Lang,
    },
    /// Build a project into DIR/plugin.wasm
    Build {
        /// The project's folder
        dir: PathBuf,
    },
    /// Run a plugin in the sandbox on a stored run or on made-up frames, with no model
    Test(Box<Test>),
    /// List the bundled plugins
    List,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    Selector,
    Stop,
    Sink,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Lang {
    Rust,
    Python,
}

#[derive(clap::Args)]
pub struct Test {
    /// A built project's folder, a .wasm file, or builtin:NAME
    #[arg(value_name = "DIR")]
    plugin: String,
    /// A run folder to replay [default: made-up frames]
    #[arg(long, value_name = "RUN")]
    run: Option<PathBuf>,
    /// Give it only this capture; can be repeated
    #[arg(long, value_name = "NAME")]
    capture: Vec<String>,
    /// Its configuration
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = json::<serde_json::Map<String, serde_json::Value>>)]
    config: serde_json::Map<String, serde_json::Value>,
    /// Its limits, as in '{"call": "10s"}'
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = json::<PluginLimits>)]
    limits: PluginLimits,
    /// Grant it a file; can be repeated
    #[arg(long, value_name = "NAME=PATH", value_parser = parse_file_grant)]
    file: Vec<(String, PathBuf)>,
    /// A new folder for what a sink writes [default: list the files, and discard them]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

fn parse_file_grant(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("expected NAME=PATH")
}

pub fn main(command: Command) -> Result<(), Failure> {
    let failure = |error: project::Error| Failure::new(&error, matches!(error, project::Error::Folder(_)));
    match command {
        Command::New { dir, kind, lang } => {
            let (role, usage) = match kind {
                Kind::Selector => (Role::Selector, "a capture's `tokens`"),
                Kind::Stop => (Role::Stop, "`generate.stop`"),
                Kind::Sink => (Role::Sink, "`output.sinks`"),
            };
            let language = if matches!(lang, Lang::Rust) { Language::Rust } else { Language::Python };
            project::create(&dir, role, language).map_err(failure)?;
            let dir = dir.display();
            report::note(&format!("Next:\n    tapline plugin build {dir}\n    tapline plugin test {dir}"));
            report::note(&format!(
                "Then declare `plugins: {{mine: {{source: {dir}}}}}`, and put `{{plugin: mine}}` in {usage}."
            ));
            report::result(&dir.to_string())
        }
        Command::Build { dir } => report::result(&project::build(&dir).map_err(failure)?.to_string_lossy()),
        Command::Test(arguments) => test(*arguments),
        Command::List => BUILTINS
            .iter()
            .try_for_each(|it| report::result(&format!("builtin:{:17}{:10}{}", it.name, it.role, it.about))),
    }
}

fn test(Test { plugin, run, capture, config, limits, file, out }: Test) -> Result<(), Failure> {
    let unknown = || Failure::new(format!("there is no {plugin}; see `tapline plugin list`"), true);
    let source = Source::parse(&plugin, Path::new("")).ok_or_else(unknown)?;
    let plugin = Plugin::load(Declaration {
        name: plugin,
        source,
        config: config.into(),
        files: file.into_iter().collect(),
        limits,
    })?;
    let recording = run.as_deref().map_or_else(|| Ok(Recording::synthetic()), Recording::open)?;
    if let Some(run) = &run {
        warn_of_mismatches(&plugin, &Manifest::read(run)?, &capture);
    }
    if let Some(out) = &out {
        plugin.require(Role::Sink)?;
        crate::output::RunFolder::check(out)?;
    }
    let scratch =
        tempfile::tempdir().map_err(|error| Failure::new(format!("cannot make a temporary folder: {error}"), false))?;
    let folder = out.as_deref().unwrap_or(scratch.path());

    let mut printed = Ok(());
    let print = |replayed| {
        printed = std::mem::replace(&mut printed, Ok(()))
            .and_then(|()| report::result(&serde_json::json!(replayed).to_string()))
    };
    recording.replay(&plugin, &capture, folder, print)?;
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        report::note(&format!(
            "wrote {:?}, {} bytes",
            entry.file_name(),
            entry.metadata().map_or(0, |metadata| metadata.len())
        ));
    }
    printed
}

/// Warns if a granted file, such as a probe, was fitted on other hidden states than the run captured.
fn warn_of_mismatches(plugin: &Plugin, manifest: &Manifest, captures: &[String]) {
    for path in plugin.declaration().files.values() {
        let Some(fitted) = Sources::default().read(path).ok().and_then(|bytes| Provenance::read(&bytes)) else {
            continue;
        };
        let given = manifest.captures.iter().filter(|(name, _)| captures.is_empty() || captures.contains(name));
        let rows = given.flat_map(|(name, info)| {
            info.rows.iter().map(move |row| Provenance::of(&manifest.model, &manifest.pipeline["capture"][name], row))
        });
        Stderr.mismatches(&path.to_string_lossy(), &fitted.least_mismatches(rows));
    }
}
