//! `--shard` and `tapline merge`.

use std::path::PathBuf;

use crate::output::Shard;

use super::report::{self, Failure};

#[derive(clap::Args)]
pub struct MergeArguments {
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

pub fn merge(MergeArguments { shards, out, set }: &MergeArguments) -> Result<(), Failure> {
    let dir = crate::runner::merge(shards, set, out)?;
    if let Ok(manifest) = crate::output::Manifest::read(&dir) {
        report::note(&format!("{} prompts", manifest.counts.prompts));
        report::caveats(&dir, &manifest);
    }
    report::result(&dir.to_string_lossy())
}

/// Parses `--shard`: `I/N`, or `auto` for this task's place in a Slurm job array.
pub fn parse(text: &str) -> Result<Shard, String> {
    if text != "auto" {
        return text.parse();
    }
    let read = |name: &str| {
        let name = format!("SLURM_ARRAY_TASK_{name}");
        let value = std::env::var(&name).map_err(|_| format!("{name} is not set, so this is no Slurm job array"))?;
        value.parse::<u32>().map_err(|_| format!("{name} is `{value}`, which is no number"))
    };
    let (id, count, min, max) = (read("ID")?, read("COUNT")?, read("MIN")?, read("MAX")?);
    let step = read("STEP").unwrap_or(1).max(1);
    let place = |id: u32| id.checked_sub(min).filter(|offset| offset % step == 0).map(|offset| offset / step);
    match place(id).filter(|_| place(max) == count.checked_sub(1)) {
        Some(index) => Shard::new(index, count),
        None => Err("the job array has gaps; submit it as a range, such as --array=0-7, or write I/N".into()),
    }
}
