//! Speed and memory as ratios within one run, through the real command. See docs/benchmarks.md.

mod capture;
#[allow(dead_code)] // The tests use the rest.
#[path = "../tests/it/support/host.rs"]
mod client;
mod generation;
mod harness;
mod host;
mod import;
mod memory;
mod patching;
mod peak;
mod peers;
mod plugins;
mod python;
mod readouts;
mod real_size;
mod scale;
mod table;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    /// The benchmarks to run [default: those against the peers, up to `start`]
    names: Vec<Name>,
    /// A prompt file, in place of the made-up statements
    #[arg(long)]
    prompts: Option<PathBuf>,
    /// Makes a prompt of each of its rows
    #[arg(long, default_value = "{{ statement }}")]
    template: String,
    /// For every contender
    #[arg(long, default_value_t = std::thread::available_parallelism().map_or(1, usize::from).min(16))]
    threads: usize,
    /// Peers run one in so many of their batches, or behind the instruction one in the square of that
    #[arg(long, default_value_t = 4)]
    every: usize,
    /// How often each side of a ratio is measured, in turn
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How long the soak lasts
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    RealSize,
    LongPrompt,
    Experts,
    RealStreams,
    Statements,
    Instruction,
    Windows,
    Streams,
    OneStream,
    Neighbours,
    Reuse,
    Choices,
    Lens,
    Patching,
    Python,
    Start,
    Scale,
    Dump,
    Memory,
    Idle,
    Import,
    Draft,
    PluginCall,
    PluginStart,
    HostStreams,
    Reload,
    Soak,
}

fn main() {
    let arguments = Arguments::parse();
    let usual = &Name::value_variants()[..=Name::Start as usize];
    let statements = capture::Statements { file: arguments.prompts.as_deref(), template: &arguments.template };
    for name in if arguments.names.is_empty() { usual } else { &arguments.names } {
        let bench = harness::Bench::new(arguments.rounds, arguments.threads, arguments.every);
        match name {
            Name::RealSize => real_size::windows(&bench),
            Name::LongPrompt => real_size::long_prompt(&bench),
            Name::Experts => real_size::experts(&bench),
            Name::RealStreams => generation::real_streams(&bench),
            Name::Statements => capture::statements(&bench, &statements),
            Name::Instruction => capture::instruction(&bench, &statements),
            Name::Windows => capture::windows(&bench, &statements),
            Name::Streams => generation::streams(&bench),
            Name::OneStream => generation::one_stream(&bench),
            Name::Choices => readouts::choices(&bench),
            Name::Lens => readouts::lens(&bench),
            Name::Patching => patching::grids(&bench),
            Name::Python => python::against_the_command(&bench),
            Name::Start => capture::start(&bench),
            Name::Scale => scale::scale(&bench),
            Name::Dump => scale::dump(&bench),
            Name::Memory => memory::capped(&bench),
            Name::Idle => memory::idle(&bench),
            Name::Import => import::memory_by_size(&bench),
            Name::Draft => generation::draft(&bench),
            Name::PluginCall => plugins::call(&bench),
            Name::PluginStart => plugins::start(&bench),
            Name::HostStreams => host::streams(&bench),
            Name::Neighbours => host::neighbours(&bench),
            Name::Reuse => host::reuse(&bench),
            Name::Reload => host::reload(&bench),
            Name::Soak => host::soak(&bench, arguments.minutes.max(1)),
        }
    }
}
