//! The `tapline` command: arguments, progress bars and rendered diagnostics.

mod check;
mod direction;
mod export;
mod html_report;
mod init;
mod inspect;
mod merge;
mod models;
mod plugin;
mod predict;
mod probe;
mod progress;
mod report;
mod run;
mod serve;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use self::report::Failure;

/// Exact hidden states from language models running on llama.cpp.
#[derive(Parser)]
#[command(name = "tapline", version, after_help = "Set TAPLINE_LOG=info to see llama.cpp's log.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a pipeline, and print the path of its run folder
    Run(run::Arguments),
    /// Join a run's shards into one run folder, and run its sinks
    Merge(merge::Arguments),
    /// Find a pipeline's mistakes and show what it would do, without running it
    Check(check::Arguments),
    /// Write a starter pipeline that runs as it is
    Init(init::Arguments),
    /// Print the JSON Schema of a pipeline, for editors
    Schema,
    /// Serve a folder of pipelines over HTTP, reloading them as they are edited
    Serve(serve::Arguments),
    /// Train a logistic probe on each layer of a run, and score it
    Probe(probe::Arguments),
    /// Score each prompt of a run with a saved probe
    Predict(predict::Arguments),
    /// Find the direction in which two classes or two runs differ, to steer with
    Direction(direction::Arguments),
    /// Write one HTML page about a run or a sweep
    Report(html_report::Arguments),
    /// Write a run as safetensors, Parquet or a SAELens data set
    Export(export::Arguments),
    /// List a model's sizes, and the points and tensors that can be captured
    Inspect(inspect::Arguments),
    /// List the models that are cached, with their sizes, or remove some
    Models(models::Arguments),
    /// Start, build and try WebAssembly plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Print the script that makes a shell complete these commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Parses the command line, runs the command, and returns its exit status.
pub fn main() -> ExitCode {
    execute(std::env::args_os()).into()
}

/// Like [`main`], for a command line whose first word is the program.
pub fn execute(line: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Arguments::parse_from(line);
    // llama.cpp's log is hidden by default, since our errors already include its messages.
    let filter = EnvFilter::try_from_env("TAPLINE_LOG").unwrap_or_else(|_| EnvFilter::new("tapline=info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).without_time().with_target(false).init();

    // With SIGXFSZ handled, writing past `ulimit -f` is an ordinary error and does not kill the process.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default());
    let result = match arguments.command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Merge(arguments) => merge::main(&arguments),
        Command::Check(arguments) => check::main(&arguments),
        Command::Init(arguments) => init::main(&arguments),
        Command::Schema => report::result(&format!("{:#}", crate::pipeline::schema())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "tapline", &mut script);
            report::result(&String::from_utf8_lossy(&script))
        }
        Command::Serve(arguments) => serve::main(arguments),
        Command::Probe(arguments) => probe::main(&arguments),
        Command::Predict(arguments) => predict::main(&arguments),
        Command::Direction(arguments) => direction::main(&arguments),
        Command::Report(arguments) => html_report::main(arguments),
        Command::Export(arguments) => export::main(&arguments),
        Command::Inspect(arguments) => inspect::main(&arguments),
        Command::Models(arguments) => models::main(&arguments),
        Command::Plugin(command) => plugin::main(command),
    };
    result.map_or_else(Failure::report, |()| 0)
}
