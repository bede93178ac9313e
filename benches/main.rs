//! Speed and memory as ratios within one run, through the real command. See docs/benchmarks.md.

mod capture;
mod generation;
mod harness;
mod plugins;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    /// The benchmarks to run [default: all]
    names: Vec<Name>,
    /// A CSV file with a `statement` column, in place of the made-up statements
    #[arg(long)]
    statements: Option<PathBuf>,
    /// How often each side of a ratio is measured, in turn
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    Capture,
    Memory,
    Streams,
    PluginCall,
    PluginStart,
}

fn main() {
    let arguments = Arguments::parse();
    let bench = harness::Bench::new(arguments.rounds);
    for name in if arguments.names.is_empty() { Name::value_variants() } else { &arguments.names } {
        match name {
            Name::Capture => capture::speed(&bench, arguments.statements.as_deref()),
            Name::Memory => capture::memory(&bench),
            Name::Streams => generation::streams(&bench),
            Name::PluginCall => plugins::call(&bench),
            Name::PluginStart => plugins::start(&bench),
        }
    }
}
