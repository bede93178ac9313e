//! `tapline merge`.

use std::path::PathBuf;

use super::report::{self, Failure, Stderr};
use crate::analysis::Notes;

#[derive(clap::Args)]
pub struct Arguments {
    /// All the shards of a run, or the folder that holds them
    #[arg(required = true, value_name = "RUN")]
    shards: Vec<PathBuf>,
    /// The run folder, which must not exist
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Change a sink's source, files, config or limits, as in --set plugins.stats.limits.output=8GiB
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

pub fn main(Arguments { shards, out, set }: &Arguments) -> Result<(), Failure> {
    let dir = crate::runner::merge(shards, set, out)?;
    if let Ok(manifest) = crate::output::Manifest::read(&dir) {
        report::note(&format!("{} prompts", manifest.counts.prompts));
        Stderr.caveats(&dir, &manifest);
    }
    report::result(&dir.to_string_lossy())
}
