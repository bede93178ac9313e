//! `tapline models`.

use indicatif::HumanBytes;

use super::report::{self, Failure};
use crate::models::inventory::{self, Entry, Kind};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Delete what is listed under these names. Python shares the downloads, and loses them too
    #[command(visible_alias = "rm")]
    Remove {
        /// As `tapline models` lists it, or as a pipeline names it
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Delete only what was imported with these weights, such as f32, and keep the download
        #[arg(long, value_name = "TYPE")]
        weights: Option<String>,
    },
}

pub fn main(arguments: &Arguments) -> Result<(), Failure> {
    let entries = inventory::list()?;
    match &arguments.command {
        Some(Command::Remove { names, weights }) => remove(entries, names, weights.as_deref()),
        None if arguments.json => report::result(&format!("{:#}", serde_json::json!(entries))),
        None if entries.is_empty() => report::result("No models are cached."),
        None => {
            let row = |entry: &Entry| vec![format!("{:>10}", size(entry.bytes)), kind(entry), entry.name.clone()];
            let header = vec![format!("{:>10}", "size"), "kind".into(), "name".into()];
            report::result(&report::table(&Vec::from_iter([header].into_iter().chain(entries.iter().map(row)))))
        }
    }
}

/// Removes nothing unless every name is known.
fn remove(mut entries: Vec<Entry>, names: &[String], weights: Option<&str>) -> Result<(), Failure> {
    if let Some(weights) = weights {
        entries.retain(|entry| entry.weights.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(weights)));
    }
    if let Some(name) = names.iter().find(|name| !entries.iter().any(|entry| entry.is_named(name))) {
        let with = weights.map(|weights| format!(" with {weights} weights")).unwrap_or_default();
        let message =
            format!("nothing is cached as `{name}`{with}, so nothing was removed; `tapline models` lists the names");
        return Err(Failure::new(message, true));
    }
    let (mut freed, mut left_to_python) = (0, 0);
    for entry in entries.iter().filter(|entry| names.iter().any(|name| entry.is_named(name))) {
        let removed = entry.remove()?;
        report::result(&report::printable(&format!("Removed {} ({})", entry.name, kind(entry))))?;
        (freed, left_to_python) = (freed + removed.freed, left_to_python + removed.left_to_python);
    }
    report::result(&format!("Freed {}", size(freed)))?;
    if left_to_python > 0 {
        let size = size(left_to_python);
        report::note(&format!(
            "Python keeps another {size} for all repositories; `hf cache prune` frees what none uses."
        ));
    }
    Ok(())
}

fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

fn kind(entry: &Entry) -> String {
    let weights = entry.weights.as_deref().unwrap_or("GGUF");
    match entry.kind {
        Kind::Checkpoint => "downloaded checkpoint".into(),
        Kind::Gguf => "downloaded GGUF".into(),
        Kind::Unfinished => "unfinished download".into(),
        Kind::Imported => format!("imported {weights}"),
        Kind::ImportedProjector => format!("imported {weights} projector"),
    }
}
