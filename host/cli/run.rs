//! `tapline run`.

use std::path::PathBuf;
use std::sync::Arc;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use super::progress::{self, Live};
use super::report::{self, Failure};
use crate::llama::Precision;
use crate::output::{Manifest, RunFolder, Shard, Verified};
use crate::pipeline::{Pipeline, Sources};
use crate::runner::{CancelToken, Event, ModelCache, Report, RunOptions, Runner, Watcher};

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
    #[arg(long, value_name = "I/N|auto", value_parser = Shard::parse_flag, conflicts_with = "watch")]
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
    let mut runner = Runner::sharing(ModelCache::mapping().into(), Arc::default()).on_download(progress::model());
    execute(arguments, &mut runner, &pipeline, arguments.out.clone())
}

/// Runs the pipeline after each save, into a folder of its own. After a mistake it waits for the next save.
fn watch(arguments: &Arguments) -> ! {
    let mut runner = Runner::new();
    loop {
        let sources = Sources::default();
        runner = runner.on_download(progress::model());
        let ran = Pipeline::load_noting(&arguments.pipeline, &arguments.set, &sources).map_err(Failure::from);
        let ran = ran.and_then(|pipeline| {
            let out = arguments.out.clone().or_else(|| pipeline.output_dir()).map(|out| RunFolder::next_free(&out));
            execute(arguments, &mut runner, &pipeline, out)
        });
        if let Err(failure) = ran {
            failure.report();
        }
        report::note("Waiting for a change. Ctrl-C ends.");
        Watcher::wait(&sources);
    }
}

fn execute(
    arguments: &Arguments,
    runner: &mut Runner,
    pipeline: &Pipeline,
    out: Option<PathBuf>,
) -> Result<(), Failure> {
    let (resume, shard, verify) = (arguments.resume, arguments.shard, arguments.verify.unwrap_or(0));
    let options = RunOptions { out, resume, shard, verify, ..RunOptions::default() };
    // Until the first run starts there is nothing to save, so a signal ends the process as usual.
    let mut unregistered = (!arguments.watch).then(|| options.cancel.clone());
    let (mut live, mut objected) = (Live::default(), None);
    let show = |event: Event| match event {
        Event::SweepPoint(name) => report::note(&name),
        Event::Started { total } => {
            unregistered.take().inspect(cancel_on_signal);
            live = Live::new(total.unwrap_or(0));
        }
        Event::Step(step) => live.show_step(&step),
        Event::Progress { done } => live.show_progress(done),
        Event::Written(finished) => {
            live = Live::default();
            show_summary(arguments, &finished);
            objected = objected.or(finished.objection());
        }
        Event::Finished(..) => {}
    };
    let dir = if pipeline.is_sweep() {
        let sweep = runner.sweep(pipeline, options, show)?;
        report::note(&format!("\n{}", report::table(&sweep.summary.table())));
        sweep.dir
    } else {
        runner.run(pipeline, options, show)?.dir
    };
    report::result(&dir.to_string_lossy())?;
    objected.map_or(Ok(()), |message| Err(Failure::new(message, false)))
}

/// Makes the first Ctrl-C or SIGTERM cancel the run. The second ends the process at once.
fn cancel_on_signal(CancelToken { is_cancelled: flag, .. }: &CancelToken) {
    // If no handler can be installed, the signal ends the process, which a run survives too.
    for signal in [SIGINT, SIGTERM] {
        let _ =
            flag::register_conditional_default(signal, flag.clone()).and_then(|_| flag::register(signal, flag.clone()));
    }
}

fn show_summary(arguments: &Arguments, finished: &Report) {
    arguments.verify.and(finished.unverified()).inspect(|why| report::note(&format!("warning: {why}")));
    report::note(&if finished.was_complete { "The run is whole already.".into() } else { summary(&finished.manifest) });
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
        lines.extend(capture.ids_file().map(|file| format!("  {file}  ({frames}, {rows}, {width}) i32")));
    }
    let metrics = Vec::from_iter(manifest.metrics.iter().map(|(name, value)| format!("{name} {value:.4}")));
    lines.extend((!metrics.is_empty()).then(|| format!("  {}", metrics.join(", "))));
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
    let is_exact = manifest.session.as_ref().is_some_and(|session| session.precision == Some(Precision::Exact));
    if is_exact && device == "CPU" && timings.run > 60.0 {
        let advice = cost_of_fast(&manifest.model.description, &manifest.cpu);
        lines.extend(advice.map(|cost| format!("  `session.precision: fast` is much faster here, but {cost}")));
    }
    lines.join("\n")
}

/// What `fast` costs on a variant of the CPU, if it gains much there. llama.cpp's description ends in the weights' type.
fn cost_of_fast(description: &str, variant: &str) -> Option<&'static str> {
    if ["F32", "F16"].iter().any(|float| description.contains(float)) {
        crate::llama::has_fast_bf16(variant).then_some("rounds weights and activations to bf16")
    } else {
        Some("puts most rows some percent off, and a few far more")
    }
}

#[cfg(test)]
mod tests {
    use super::cost_of_fast;

    #[test]
    fn the_fast_precision_is_advised_for_quantised_weights_and_for_floats_with_bf16_instructions() {
        assert!(cost_of_fast("llama 1.7B Q4_K - Medium", "avx2").is_some_and(|cost| cost.contains("percent")));
        for description in ["llama 1.7B all F32", "llama 1.7B F16", "llama 1.7B BF16"] {
            assert_eq!(cost_of_fast(description, "avx512"), None);
            assert!(cost_of_fast(description, "avx512-bf16").is_some_and(|cost| cost.contains("bf16")));
        }
    }
}
