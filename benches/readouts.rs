//! Scores and read-outs on GPT-2, against lm-evaluation-harness and TransformerLens.

use serde_json::{Value as Json, json};

use crate::harness::{Bench, GPT2, TOLERANCE, worst_error};
use crate::peers::Python;
use crate::table::Table;

const QUESTIONS: usize = 12;
const WORDS: [&str; 4] = ["red apples", "small boats on a lake", "old books", "pieces of chalk"];

/// A sum in words, with four answers of several tokens.
fn question(number: usize) -> (String, [String; 4]) {
    let (a, b, things) = (3 + number * 7 % 40, 2 + number * 11 % 30, WORDS[number % 4]);
    let text =
        format!("Question: A girl counts {a} {things}, and then finds {b} more. How many are there in all?\nAnswer:");
    (text, [0, 1, 2, 10].map(|off| format!(" {} {things}", a + b + off)))
}

/// A task of four choices, in which every question follows the same five shots, as in MMLU.
pub fn choices(bench: &Bench) {
    let shots = String::from_iter((100..105).map(question).map(|(text, choices)| format!("{text}{}\n\n", choices[0])));
    let rows = Vec::from_iter((0..QUESTIONS).map(question).map(|(text, all)| (format!("{shots}{text}"), all)));
    let pairs = Vec::from_iter(rows.iter().flat_map(|(text, all)| all.iter().map(move |choice| [text, choice])));
    let items = Vec::from_iter(rows.iter().map(|(text, all)| json!({"text": text, "all": all})));
    let ours = on_gpt2(json!({"prompts": {"items": items}, "score": {"choices": {"column": "all"}}}));
    let (mut table, mut python) = (Table::default(), Python::start(bench.threads));
    for _ in 0..bench.rounds {
        let run = bench.run(&ours, &[]);
        let logprobs = |score: Json| [0, 1, 2, 3].map(|at| score["choices"][at]["logprob"].as_f64().unwrap() as f32);
        let values = Vec::from_iter(run.results("score").into_iter().flat_map(logprobs));
        table.add("tapline", run.rate("/counts/prompts"));
        let (seconds, theirs) = python.matrix("choices", json!({"pairs": pairs, "batch_size": 8}));
        enter(&mut table, "lm-evaluation-harness", QUESTIONS as f64 / seconds, worst_error(&values, &theirs, 1));
    }
    table.print("four choices after five shots", "questions/s");
}

/// The lens at every layer and token of 16 prompts of 32 tokens that share nothing.
pub fn lens(bench: &Bench) {
    let prompts = Vec::from_iter((0..16).map(|prompt| Vec::from_iter((0..32).map(|at| 1000 + prompt * 37 + at * 9))));
    let items = Vec::from_iter(prompts.iter().map(|ids| json!({"token_ids": ids})));
    let with = |readout: Json| {
        let capture = json!({"layers": "all", "tokens": "prompt", "readout": readout, "index": false});
        on_gpt2(json!({"prompts": {"items": items}, "capture": {"x": capture}}))
    };
    let (named, mut python) = (json!({"of": [262, 290, 1757, 5335]}), Python::start(bench.threads));
    for (title, keys, width) in [("the top 5 tokens", json!({"top": 5}), 5), ("4 named tokens", named.clone(), 4)] {
        let mut table = Table::default();
        for _ in 0..bench.rounds {
            let run = bench.run(&with(json!({"logits": keys})), &[]);
            table.add("tapline", run.rate("/counts/usage/prompt"));
            let (seconds, theirs) =
                python.matrix("lens", json!({"prompts": prompts, "top": keys["top"], "of": keys["of"]}));
            enter(&mut table, "TransformerLens", 512.0 / seconds, worst_error(&run.values(), &theirs, width));
        }
        table.print(&format!("a lens over all layers: {title}"), "tokens/s");
    }
    let (lens, rows) = (with(json!({"logits": named})), with(Json::Null));
    bench.compare("a lens of named tokens, against one value of each row", "s", || {
        [bench.run(&lens, &[]).seconds(), bench.run(&rows, &["capture.x.units=0"]).seconds()]
    });
}

pub fn on_gpt2(mut keys: Json) -> Json {
    keys["model"] = json!({"source": GPT2, "weights": "f32"});
    keys
}

/// Adds a peer's rate, if its outputs agree with ours.
pub fn enter(table: &mut Table, peer: &str, rate: f64, error: f32) {
    assert!(error < TOLERANCE, "{peer}: {error}");
    table.add(peer, rate).note(peer, format!("values within {error:.1e}"));
}
