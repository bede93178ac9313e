//! `tapline run`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::output::{Manifest, RunFolder, Shard, Verified};
use crate::pipeline::{Pipeline, Sources};
use crate::runner::{Error, LoadedModel, ModelCache, Report, Run, Sweep, Watcher};

use super::progress::{self, Live};
use super::report::{self, Failure};

#[derive(clap::Args)]
pub struct Arguments {
    /// The pipeline's YAML file
    pipeline: PathBuf,
    /// The run folder, which must not exist [default: `output.dir`, or a new one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Override a key of the pipeline, as in --set capture.resid.layers=[3,7]
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Carry on the unfinished run in the folder, or start it if there is none
    #[arg(long, conflicts_with = "watch")]
    resume: bool,
    /// Run share I, from 0, of N shares of the prompts, into DIR/shard-I-of-N. `auto` asks a Slurm job array
    #[arg(long, value_name = "I/N|auto", value_parser = super::shard::parse, conflicts_with = "watch")]
    shard: Option<Shard>,
    /// Run again whenever the pipeline or a file that it names is saved, with the model kept loaded
    #[arg(long)]
    watch: bool,
    /// Then run N of the prompts again on the plain path, and fail if their rows differ by more than rounding
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    verify: Option<u64>,
}

pub fn main(arguments: &Arguments) -> Result<(), Failure> {
    if arguments.watch {
        watch(arguments)
    }
    let pipeline = Pipeline::load(&arguments.pipeline, &arguments.set)?;
    let mut out = arguments.out.clone().or_else(|| pipeline.output_dir());
    if let Some(shard) = arguments.shard {
        let dir =
            out.ok_or_else(|| Failure::new("shards need a folder in common; give `--out` or `output.dir`", true))?;
        out = Some(shard.folder_in(&dir)?);
    }
    if pipeline.is_sweep() {
        return sweep(arguments, &pipeline, out.as_deref(), &ModelCache::mapping());
    }
    let run = if arguments.resume { Run::resume } else { Run::new }(&pipeline, out.as_deref())?;
    let loaded = LoadedModel::new(pipeline.model(), &progress::model())?;
    execute(arguments, run.interrupted_by(interruption()), &loaded)
}

/// A flag that the first Ctrl-C or SIGTERM sets. The second ends the process at once.
fn interruption() -> Arc<AtomicBool> {
    let flag = Arc::<AtomicBool>::default();
    // Without a handler the signal ends the process, which a run survives too.
    for signal in [SIGINT, SIGTERM] {
        let _ =
            flag::register_conditional_default(signal, flag.clone()).and_then(|_| flag::register(signal, flag.clone()));
    }
    flag
}

/// Each run gets a folder of its own, and a mistake only waits for the next save.
fn watch(arguments: &Arguments) -> ! {
    let (shelf, mut kept) = (ModelCache::default(), None);
    loop {
        let sources = Sources::default();
        let mut once = || {
            let pipeline = Pipeline::load_noting(&arguments.pipeline, &arguments.set, &sources)?;
            let out = arguments.out.clone().or_else(|| pipeline.output_dir()).map(|out| RunFolder::next_free(&out));
            if pipeline.is_sweep() {
                kept = Some(shelf.get(pipeline.model(), &progress::model())?);
                return sweep(arguments, &pipeline, out.as_deref(), &shelf);
            }
            let run = Run::new(&pipeline, out.as_deref())?;
            execute(arguments, run, kept.insert(shelf.get(pipeline.model(), &progress::model())?))
        };
        if let Err(failure) = once() {
            failure.report();
        }
        report::note("Waiting for a change. Ctrl-C ends.");
        Watcher::wait(&sources);
    }
}

fn execute(arguments: &Arguments, run: Run, loaded: &LoadedModel) -> Result<(), Failure> {
    let finished = show(arguments, run, loaded)?;
    conclude(&finished.dir, objection(&finished))
}

fn sweep(arguments: &Arguments, pipeline: &Pipeline, out: Option<&Path>, shelf: &ModelCache) -> Result<(), Failure> {
    let (mut flag, mut objected) = (None, None);
    let sweep = Sweep { pipeline, out, resumes: arguments.resume, shelf, progress: &progress::model() };
    let (dir, summary) = sweep.execute(|name, run, loaded| {
        report::note(name);
        let flag = flag.get_or_insert_with(if arguments.watch { Arc::default } else { interruption });
        show(arguments, run.interrupted_by(flag.clone()), loaded)
            .inspect(|finished| objected = objected.or(objection(finished)))
    })?;
    report::note(&format!("\n{}", report::table(&summary.table())));
    conclude(&dir, objected)
}

fn show(arguments: &Arguments, run: Run, loaded: &LoadedModel) -> Result<Report, Error> {
    let mut live = Live::default();
    let finished = run
        .shard(arguments.shard)
        .verify(arguments.verify.unwrap_or(0))
        .execute(loaded, move |progress| live.update(progress))?;
    if arguments.verify.is_some() && (finished.was_whole || finished.manifest.verified.is_none()) {
        report::note("warning: --verify checks only prompts that are run now and succeed, and there were none");
    }
    report::note(&if finished.was_whole { "The run is whole already.".into() } else { summary(&finished.manifest) });
    Ok(finished)
}

/// Why a run did not pass `--verify`, if it did not.
fn objection(finished: &Report) -> Option<&'static str> {
    let verified = finished.manifest.verified.as_ref().filter(|verified| !verified.passed)?;
    Some(match verified.worst <= verified.bound {
        true => "--verify found nothing to compare: the prompts have no frames, or their answers part before the first",
        false => {
            "the run does not agree with the plain path. If `session.precision` or `session.cache_type` is set, \
             remove it; else use `session: {fast: false, kernels: stock}` for this model and device"
        }
    })
}

fn conclude(dir: &Path, objection: Option<&str>) -> Result<(), Failure> {
    report::result(&dir.to_string_lossy())?;
    objection.map_or(Ok(()), |message| Err(Failure::new(message, false)))
}

fn summary(manifest: &Manifest) -> String {
    let Manifest { counts, timings, fast_paths: paths, device, .. } = manifest;
    let mut lines = vec![format!(
        "{} prompt{} in {:.2} s ({:.1} a second) on {device}, with {paths}",
        counts.prompts,
        if counts.prompts == 1 { "" } else { "s" },
        timings.run,
        counts.prompts as f64 / timings.run,
    )];
    if let Some(first_token) = timings.first_token {
        let (tokens, rate) = (counts.usage.generated, counts.usage.generated as f64 / timings.run);
        lines.push(format!(
            "  {tokens} tokens generated ({rate:.1} a second, the first after {first_token:.2} s); see results.jsonl"
        ));
    }
    lines.extend(
        counts
            .draft
            .map(|it| format!("  {} of {} drafted tokens accepted ({:.0}%)", it.accepted, it.drafted, 100.0 * it.rate)),
    );
    for capture in manifest.captures.values() {
        let [frames, rows, width] = capture.shape;
        lines
            .extend(capture.file.iter().map(|file| format!("  {file}  ({frames}, {rows}, {width}) {}", capture.dtype)));
    }
    lines.extend(counts.dropped_tokens.map(|count| format!("  {count} tokens were left over, and are in no window")));
    if counts.failed > 0 {
        lines.push(format!("  {} failed and gave no frames; see `error` in results.jsonl", counts.failed));
    }
    if let Some(Verified { prompts, diverged, rows, worst, worst_at, bound, .. }) = &manifest.verified {
        let place = worst_at.as_ref().map(|place| format!(" ({place})")).unwrap_or_default();
        lines.push(format!("  verified {rows} rows of {prompts} prompts: the worst error is {worst:.1e}{place}, against a bound of {bound:.1e}"));
        lines.extend(
            (*diverged > 0).then(|| format!("  {diverged} of their answers differ, and were compared up to there")),
        );
    }
    lines.join("\n")
}
