//! Generation: many streams against the peers, what capture costs one stream, and drafts.

use ndarray::{Array4, s};
use serde_json::{Value as Json, json};
use tapline::models::Weights;

use crate::capture::items;
use crate::harness::{Bench, Run, SMOL, TOLERANCE, gguf, gguf_of, worst_error};
use crate::peers::{Generated, LlamaServer, Python, Writing, bare};
use crate::real_size::{LARGE, Q4_K_M};
use crate::table::Table;

pub fn stories(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("Tell story number {number} about a lighthouse.")).collect()
}

pub fn story_pipeline() -> Json {
    // No answer may end early, or the batch would thin out.
    let sampler = json!([{"logit_bias": {"<|im_end|>": "-.inf", "<|endoftext|>": "-.inf"}}, "greedy"]);
    json!({"model": {"source": SMOL}, "prompts": {"chat": true}, "generate": {"max_tokens": 128, "sampler": sampler}})
}

const ALL_LAYERS: &str = "capture.x={layers: all, tokens: generated}";

fn run(bench: &Bench, streams: usize, sets: &[&str]) -> (Run, Writing) {
    let run = bench.run(&story_pipeline(), &[&[&*format!("prompts.items={}", json!(stories(streams)))], sets].concat());
    let tokens = run.results::<Vec<i32>>("token_ids")[0].len();
    let work = Writing { prompts: run.results("prompt_token_ids"), tokens, banned: vec![0, 2] };
    (run, work)
}

/// Enters a peer's rate, and returns for how many tokens each of its answers is ours.
fn enter(table: &mut Table, name: &str, Generated { seconds, answers }: Generated, ours: &Run) -> Vec<usize> {
    let common = |(ours, theirs): (&Vec<i32>, &Vec<i32>)| ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let agreed = Vec::from_iter(ours.results("token_ids").iter().zip(&answers).map(common));
    let (same, all) = (agreed.iter().sum::<usize>(), answers.concat().len());
    // Two answers part for good at the first near-tie. With another model or prompt they part at once.
    assert!(same >= 8 * answers.len(), "{name}: {agreed:?}");
    table.add(name, all as f64 / seconds).note(name, format!("{same} of {all} tokens come before any difference"));
    agreed
}

pub fn streams(bench: &Bench) {
    let (model, mut table) = (gguf(Weights::F16), Table::default());
    let (mut python, server) = (Python::start(bench.threads), LlamaServer::start(&model, 16, bench.threads));
    let mut worst = 0.0f32;
    for _ in 0..bench.rounds {
        let (ours, work) = run(bench, 16, &[ALL_LAYERS, "generate.max_tokens=64"]);
        table.add("tapline", ours.rate("/counts/usage/generated"));
        enter(&mut table, "llama-server", server.generate(&work), &ours);
        enter(&mut table, "bare loop", bare::generate(&model, bench.threads, &work), &ours);
        enter(&mut table, "Transformers, f16", python.generate("float16", &work).0, &ours);

        let (generated, states) = python.generate("float32", &work);
        let (_, steps, layers, width) = states.dim();
        let values = Array4::from_shape_vec((16, work.tokens, layers, width), ours.values()).unwrap();
        for (stream, agreed) in enter(&mut table, "Transformers, f32", generated, &ours).into_iter().enumerate() {
            // Transformers' last entry is the final norm.
            let part = s![stream, ..agreed.min(steps), ..layers - 1, ..];
            let [found, expected] = [&values, &states].map(|it| Vec::from_iter(it.slice(part).iter().copied()));
            let error = worst_error(&found, &expected, width);
            assert!(error < TOLERANCE, "{error}");
            worst = worst.max(error);
        }
        let (alone, _) = run(bench, 1, &[ALL_LAYERS, "generate.max_tokens=64"]);
        table.add("tapline, one stream", alone.rate("/counts/usage/generated"));
    }
    table.print("16 streams of 64 tokens, f16; tapline and Transformers capture all layers", "tokens/s");
    println!("  our rows are within {worst:.1e} of Transformers' in f32");
}

/// The prompts are three tokens long, so that nearly all of the time goes to generating.
pub fn real_streams(bench: &Bench) {
    let (model, source) = (gguf_of(LARGE, Q4_K_M.0), format!("model={{source: '{LARGE}', weights: {}}}", Q4_K_M.1));
    for (streams, tokens) in [(1, 48), (16, 16)] {
        let prompts = Vec::from_iter((0..streams).map(|stream| vec![1000 + stream, 2240, 282]));
        let mut pipeline = story_pipeline();
        (pipeline["prompts"], pipeline["generate"]["max_tokens"]) = (items(prompts.clone()), json!(tokens));
        let (work, mut table) = (Writing { prompts, tokens, banned: vec![0, 2] }, Table::default());
        for _ in 0..bench.rounds {
            let Generated { seconds, answers } = bare::generate(&model, bench.threads, &work);
            table.add("stock", answers.concat().len() as f64 / seconds);
            for precision in ["exact", "fast"] {
                let run =
                    bench.run(&pipeline, &[&source, "model.gpu_layers=0", &format!("session.precision={precision}")]);
                table.add(precision, run.rate("/counts/usage/generated"));
            }
        }
        table.print(&format!("SmolLM2-1.7B in q4_k_m, {streams} answers of {tokens} tokens at once"), "tokens/s");
        println!("  against stock: exact {}, fast {}", table.ratio("exact", "stock"), table.ratio("fast", "stock"));
    }
}

/// The differences are small, so there are more rounds, and each contender goes first in some.
pub fn one_stream(bench: &Bench) {
    for (weights, name) in [(Weights::F16, "f16"), (Weights::Q8_0, "q8_0")] {
        let (model, set, mut table) = (gguf(weights), format!("model.weights={name}"), Table::default());
        // llama.cpp rounds the states for q8_0, which can part its answer from an exact one at once.
        let (ours, work) = run(bench, 1, &[&set, "session={precision: fast, kernels: stock}"]);
        let mut turns = [("bare loop", None), ("nothing armed", Some("capture={}")), ("all layers", Some(ALL_LAYERS))];
        for _ in 0..5 * bench.rounds {
            for (name, capture) in turns {
                match capture {
                    Some(capture) => {
                        _ = table.add(name, run(bench, 1, &[&set, capture]).0.rate("/counts/usage/generated"))
                    }
                    None => drop(enter(&mut table, name, bare::generate(&model, bench.threads, &work), &ours)),
                }
            }
            turns.rotate_left(1);
        }
        table.print(&format!("one stream of 128 tokens, {name}"), "tokens/s");
    }
}

const PASSAGE: &str = "The lighthouse on the northern cape was built in 1884 from granite that was cut on the island. \
    Its checkpointer climbed one hundred and twelve steps each evening to light the lamp, and wrote the weather in a \
    green book. In the winter of 1921 a storm broke the glass, and for three nights the village kept a fire \
    burning on the cliff instead. The lamp has been electric since 1957, and nobody lives there now.";

pub fn draft(bench: &Bench) {
    let pipeline = json!({
        "model": {"source": SMOL},
        "prompts": {"items": [format!("Original:\n{PASSAGE}\n\nExact copy:\nThe lighthouse")]},
        "generate": {"max_tokens": 88},
        "capture": {"x": {"layers": "all", "tokens": "generated"}},
    });
    let mut fared = Json::Null;
    bench.compare("copying a passage with all layers captured, `ngram` against no draft", "tokens/s", || {
        let runs = ["generate.draft={kind: ngram}", "generate.draft=null"].map(|draft| bench.run(&pipeline, &[draft]));
        assert_eq!(runs[0].results::<String>("text"), runs[1].results::<String>("text"));
        fared = runs[0].manifest["counts"]["draft"].clone();
        runs.map(|run| run.rate("/counts/usage/generated"))
    });
    println!("  {fared}");
}
