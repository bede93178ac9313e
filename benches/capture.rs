//! Capture from prompts: against the peers, and from a cold start.

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::{Value as Json, json};
use tapline::models::Weights;

use crate::harness::{Bench, SMOL, TOLERANCE, gguf, worst_error};
use crate::peers::{Captured, Python, Reading, bare};
use crate::table::{Table, median};

const LAYER: usize = 14;
/// 55 of SmolLM2's tokens.
const INSTRUCTION: &str = "You will be shown one statement about the world. Read it, think about \
    whether it agrees with what you know of history, science and geography, and then decide if it is true or false. \
    Do not guess, and do not explain your answer.\n\nStatement:\n";

/// Rows, and the text that is made of each.
pub struct Statements<'a> {
    pub file: Option<&'a Path>,
    pub template: &'a str,
}

impl Statements<'_> {
    fn behind(&self, bench: &Bench, instruction: &str) -> Json {
        let file = self.file.map_or_else(|| synthetic(bench, 1500), |path| path.canonicalize().unwrap());
        json!({"file": file, "template": format!("{instruction}{}", self.template)})
    }
}

pub fn statements(bench: &Bench, statements: &Statements) {
    race(bench, "last token of layer 14", statements.behind(bench, ""), false, bench.every);
}

pub fn instruction(bench: &Bench, statements: &Statements) {
    let title = "last token of layer 14, behind a shared instruction of 55 tokens";
    race(bench, title, statements.behind(bench, INSTRUCTION), false, bench.every.pow(2));
}

pub fn windows(bench: &Bench, statements: &Statements) {
    let run = bench.run(&pipeline(&statements.behind(bench, ""), false), &["capture.x.layers=0"]);
    let tokens = run.results::<Vec<i32>>("prompt_token_ids").concat();
    let tokens = Vec::from_iter(tokens.iter().copied().cycle().take(32 * 255));
    // No two begin alike, so nothing is shared.
    let windows = tokens.chunks(255).zip(1000..).map(|(rest, first)| [&[first], rest].concat());
    race(bench, "every token of layer 14, in 32 windows of 256", items(windows), true, 1);
}

/// The whole command on one prompt, against loading the model and decoding that prompt with llama.cpp alone.
pub fn start(bench: &Bench) {
    let work =
        Reading { prompts: vec![vec![504, 2240, 282]], layer: LAYER, whole: false, every: 1, exits_early: false };
    let (pipeline, model) = (pipeline(&items(work.prompts.clone()), false), gguf(Weights::F32));
    bench.compare("from starting to the first frame: the whole command against a bare loop", "s", || {
        let (ours, clock) = (bench.run(&pipeline, &[]).wall, Instant::now());
        bare::capture(&model, bench.threads, &work);
        [ours, clock.elapsed().as_secs_f64()]
    });
}

fn race(bench: &Bench, title: &str, prompts: Json, whole: bool, every: usize) {
    let (ours, model, mut python) = (pipeline(&prompts, whole), gguf(Weights::F32), Python::start(bench.threads));
    let (mut table, mut shares, mut peak) = (Table::default(), Vec::new(), 0.0f64);
    for _ in 0..bench.rounds {
        let [best, block] = python.peak();
        let run = bench.run(&ours, &[]);
        let work = Reading { prompts: run.results("prompt_token_ids"), layer: LAYER, whole, every, exits_early: false };
        table.add("tapline", run.rate("/counts/prompts"));
        shares.push(run.rate("/counts/decoded_tokens") * block * (LAYER + 1) as f64);
        peak = peak.max(best);

        let (values, frames) = (run.values(), run.results::<Json>("frames"));
        let width = run.manifest["model"]["width"].as_u64().unwrap() as usize;
        let mut enter = |name, Captured { seconds, numbers, values: theirs }| {
            let rows = |&number: &usize| {
                let [start, count]: [usize; 2] = serde_json::from_value(frames[number]["x"].clone()).unwrap();
                &values[start * width..][..count * width]
            };
            let error = worst_error(&Vec::from_iter(numbers.iter().map(rows)).concat(), &theirs, width);
            // llama.cpp's default cache is f16, which is less exact; see docs/benchmarks.md.
            assert!(error < if name == "bare loop" { 10.0 * TOLERANCE } else { TOLERANCE }, "{name}: {error}");
            table.add(name, numbers.len() as f64 / seconds).note(name, format!("rows within {error:.1e}"));
        };
        enter("Transformers, tuned", python.capture("tuned", &work));
        enter("nnsight", python.capture("nnsight", &work));
        enter("Transformers, usual", python.capture("usual", &work));
        enter("plain path", plain(bench, &work));
        enter("bare loop", bare::capture(&model, bench.threads, &work));
    }
    table.print(title, "prompts/s");
    println!("  the plain path against the bare loop: {}", table.ratio("plain path", "bare loop"));
    let rate = median(&shares);
    println!("  {:.0} GFLOP/s, {:.0}% of this machine's peak of {:.0}", rate / 1e9, 100.0 * rate / peak, peak / 1e9);
}

fn plain(bench: &Bench, work: &Reading) -> Captured {
    let numbers = work.singles();
    let prompts = items(numbers.iter().map(|&number| work.prompts[number].clone()));
    let run = bench.run(&pipeline(&prompts, work.whole), &["session.fast=false"]);
    Captured { seconds: run.seconds(), numbers, values: run.values() }
}

fn pipeline(prompts: &Json, whole: bool) -> Json {
    let capture = json!({"layers": LAYER, "tokens": if whole { "prompt" } else { "last" }});
    json!({"model": {"source": SMOL, "weights": "f32"}, "prompts": prompts, "capture": {"x": capture}})
}

pub fn items(prompts: impl IntoIterator<Item = Vec<i32>>) -> Json {
    json!({"items": Vec::from_iter(prompts.into_iter().map(|ids| json!({"token_ids": ids})))})
}

/// Statements in pairs about made-up places, shaped like a true-and-false data set.
pub fn synthetic(bench: &Bench, count: usize) -> PathBuf {
    let syllables = ["ba", "del", "ki", "lor", "mu", "nes", "pra", "sto", "ul", "ver", "wen", "zo", "tha"];
    let countries = ["Chile", "France", "India", "Kenya", "New Zealand", "Norway", "the Philippines"];
    let statement = |row: usize| {
        let name: String = [1, 13, 169].iter().map(|place| syllables[row / 2 / place % syllables.len()]).collect();
        format!(
            "The town of {}{} lies in {}.\n",
            name[..1].to_uppercase(),
            &name[1..],
            countries[row % countries.len()]
        )
    };
    bench.write("statements.csv", &format!("statement\n{}", (0..count).map(statement).collect::<String>()))
}
