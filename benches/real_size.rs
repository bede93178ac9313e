//! Billions of weights, quantised weights, experts and long prompts, in both precisions.

use serde_json::{Value as Json, json};
use tapline::models::Weights;

use crate::capture::{items, synthetic};
use crate::harness::{Bench, SMOL, TOLERANCE, gguf_of, worst_error};
use crate::peak;
use crate::peers::{Captured, Python, Reading, bare};
use crate::table::{Table, median};

pub const LARGE: &str = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct";
const F16: (Weights, &str) = (Weights::F16, "f16");
const Q8_0: (Weights, &str) = (Weights::Q8_0, "q8_0");
pub const Q4_K_M: (Weights, &str) = (Weights::Q4KM, "q4_k_m");

pub fn windows(bench: &Bench) {
    let work = reading(bench, 4, 256, 5);
    race(bench, "SmolLM2-1.7B, every token of layer 5 in 4 windows of 256", LARGE, &[F16, Q8_0, Q4_K_M], &work);
}

pub fn long_prompt(bench: &Bench) {
    let work = reading(bench, 1, 8000, 5);
    race(bench, "SmolLM2-135M, every token of layer 5 in a prompt of 8,000", SMOL, &[F16], &work);
}

pub fn experts(bench: &Bench) {
    let (work, folder) = (reading(bench, 4, 256, 1), tempfile::TempDir::new().unwrap());
    Python::start(bench.threads).save_experts(folder.path());
    let title = "Random Qwen3 with 32 experts, every token of layer 1 in 4 windows of 256";
    race(bench, title, folder.path().to_str().unwrap(), &[F16, Q4_K_M], &work);
}

/// Windows of text, of which no two begin alike.
fn reading(bench: &Bench, count: usize, length: usize, layer: usize) -> Reading {
    let prompts = json!({"file": synthetic(bench, 1000), "template": "{{ statement }}"});
    let run = bench.run(&json!({"model": {"source": SMOL}, "prompts": prompts, "capture": {"x": {"layers": 0}}}), &[]);
    let tokens = run.results::<Vec<i32>>("prompt_token_ids").concat();
    let windows = tokens.chunks_exact(length - 1).zip(1000..).map(|(rest, first)| [&[first], rest].concat());
    Reading { prompts: windows.take(count).collect(), layer, whole: true, every: 1, exits_early: true }
}

/// A row's error is its distance from that of Transformers in f32. With quantised weights it is from our exact row,
/// which the tests hold to Transformers on the same GGUF.
fn race(bench: &Bench, title: &str, source: &str, types: &[(Weights, &str)], work: &Reading) {
    let (mut python, mut table) = (Python::start(bench.threads), Table::default());
    let (repository, tokens) = (source.trim_start_matches("hf:"), work.prompts.concat().len() as f64);
    let capture = json!({"x": {"layers": work.layer, "tokens": "prompt"}});
    let pipeline: Json =
        json!({"model": {"source": source}, "prompts": items(work.prompts.clone()), "capture": capture});
    let files = Vec::from_iter(types.iter().map(|&(weights, _)| gguf_of(source, weights)));
    let (types_of_peer, operations) = python.describe(repository, work);

    for _ in 0..bench.rounds {
        for (kind, rate) in peak::rates(bench.threads) {
            let name = format!("peak, {kind}");
            table.add(&name, rate / operations).note(&name, format!("{:.0} Gop/s", rate / 1e9));
        }
        let mut enter = |name: &str, found: &Captured, expected: &Captured| {
            let width = found.values.len() / tokens as usize;
            let rows = found.values.chunks(width).zip(expected.values.chunks(width));
            let errors = Vec::from_iter(rows.map(|(found, expected)| f64::from(worst_error(found, expected, width))));
            let worst = worst_error(&found.values, &expected.values, width);
            let remark = format!("the median row is {:.1e} off, and the worst {worst:.1e}", median(&errors));
            table.add(name, tokens / found.seconds).note(name, remark);
            worst
        };
        let theirs = Vec::from_iter(types_of_peer.iter().map(|dtype| python.capture_with(repository, dtype, work)));
        for (dtype, found) in types_of_peer.iter().zip(&theirs) {
            enter(&format!("Transformers, {dtype}"), found, &theirs[0]);
        }
        for (&(weights, name), file) in types.iter().zip(&files) {
            let [exact, fast] = ["exact", "fast"].map(|precision| {
                let run = bench
                    .run(&pipeline, &[&format!("model.weights={name}"), &format!("session.precision={precision}")]);
                Captured { seconds: run.seconds(), numbers: work.singles(), values: run.values() }
            });
            let expected = if weights == Weights::F16 { &theirs[0] } else { &exact };
            assert!(enter(&format!("{name}, exact"), &exact, expected) < TOLERANCE);
            enter(&format!("{name}, fast"), &fast, expected);
            enter(&format!("{name}, stock"), &bare::capture(file, bench.threads, work), expected);
        }
    }
    table.print(&format!("{title}; a peak is the rate of the CPU's bare instructions"), "tokens/s");
    let peers = types_of_peer.iter().map(|dtype| format!("Transformers, {dtype}"));
    let best = peers.max_by(|a, b| table.median(a).total_cmp(&table.median(b))).unwrap();
    for ((_, name), precision) in types.iter().flat_map(|it| [(it, "exact"), (it, "fast")]) {
        let ours = format!("{name}, {precision}");
        let [peak, peer, stock] =
            ["peak, f32", &best, &format!("{name}, stock")].map(|other| table.ratio(&ours, other));
        println!("  {ours}: {peak} the f32 peak, {peer} {best}, {stock} stock");
    }
}
