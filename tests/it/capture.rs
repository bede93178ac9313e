//! Which rows a pipeline captures, on the fast path and on the plain one.

use ndarray::{Axis, s};
use serde_json::json;
use tapline::llama::gguf::Value;

use crate::support::tiny::{BOS, Tiny};
use crate::support::*;

const TINY: &str = "model: {source: tiny.gguf}\ncapture: {x: {layers: all}}";

fn smol(capture: &str) -> String {
    format!("model: {{source: '{SMOL}'}}\ncapture: {capture}")
}

#[test]
fn a_prompt_gives_the_same_rows_alone_together_and_reversed() {
    let (work, yaml) = (Work::new(), smol("{x: {layers: [0, 14, -1]}}"));
    let long = "The river rose all night, and by morning the lower town had to be reached by boat. ".repeat(4);
    let run = |items: &[&str]| work.run(&yaml, &[&format!("prompts.items={}", json!(items))]).array("x");
    let together = run(&["Hi", &long]);
    assert_equal(run(&["Hi"]).view(), together.slice(s![..1, .., ..]));
    assert_equal(run(&[&long]).view(), together.slice(s![1.., .., ..]));
    assert_equal(run(&[&long, "Hi"]).slice(s![..;-1, .., ..]), together.view());
}

#[test]
fn the_last_three_tokens_survive_micro_batch_borders_at_the_last_layer_too() {
    let (work, yaml) = (Work::new(), smol("{x: {layers: [3, -1], tokens: {positions: [-3, -2, -1]}}}"));
    let prompts = id_prompts(&[31, 32, 33, 64, 65].map(|length| ids(length, length)));
    let whole = work.run(&yaml, &[&prompts, "session.fast=false"]);
    assert_eq!(whole.index("x", "position"), json!([28, 29, 30, 29, 30, 31, 30, 31, 32, 61, 62, 63, 62, 63, 64]));
    for setting in ["session.fast=false", "session.batch=32", "session.batch=200"] {
        let split = work.run(&yaml, &[&prompts, "session.ubatch=32", setting]);
        assert_eq!(split.bytes("x.index.jsonl"), whole.bytes("x.index.jsonl"));
        assert_equal(split.array("x").view(), whole.array("x").view());
    }
}

#[test]
fn small_passes_deep_into_a_long_prompt_are_as_exact_as_large_ones() {
    let (work, yaml) = (Work::new(), smol("{x: {layers: all, tokens: {positions: {from: -100}}}}"));
    let text = (0..110).map(|day| format!("On day {day} it rained. ")).collect::<String>();
    let items = format!("prompts.items=[{text}]");
    // It is about the CPU's kernel, whatever this build has.
    let run = |session| work.run(&yaml, &["model.weights=f32", "model.gpu_layers=0", &items, session]).array("x");
    let (large, small) = (run("session.ubatch=512"), run("session.ubatch=24"));
    assert!(row_errors(small.view(), large.view()).iter().all(|&error| error < 1e-4));
    // The control: what llama.cpp's attention with an f16 cache does to the same rows.
    let half = run("session={ubatch: 24, cache_type: f16, kernels: stock}");
    assert!(row_errors(half.view(), large.view()).iter().any(|&error| error > 1e-3));
}

#[test]
fn a_repeated_prompt_is_computed_once_and_gives_its_frames_twice() {
    let run = Work::new().run(&smol("{x: {layers: [5], tokens: prompt}}"), &[&id_prompts(&[ids(1, 40), ids(1, 40)])]);
    assert_eq!(run.results("frames"), json!([{"x": [0, 40]}, {"x": [40, 40]}]));
    assert_eq!(run.array("x").slice(s![..40, .., ..]), run.array("x").slice(s![40.., .., ..]));
    assert_eq!(run.manifest()["counts"]["decoded_tokens"], 40);
}

#[test]
fn the_last_block_and_the_final_norm_are_both_whole_and_differ() {
    let yaml = smol("{block: {layers: -1, tokens: prompt}, norm: {point: final_norm, tokens: prompt}}");
    let run = Work::new().run(&yaml, &[&id_prompts(&[ids(1, 9), ids(2, 5)])]);
    assert_eq!(run.array("block").dim(), (14, 1, 576));
    assert_different(run.array("block").view(), run.array("norm").view());
}

#[test]
fn the_fast_path_equals_the_plain_path_on_templated_prompts() {
    let work = Work::new();
    let [fast, plain] =
        ["true", "false"].map(|fast| work.run_example("quickstart", &[&format!("session.fast={fast}")]));
    assert_eq!(fast.array("resid").dim(), (24, 3, 576));
    assert_equal(fast.array("resid").view(), plain.array("resid").view());
    assert_different(fast.array("resid").slice(s![1.., .., ..]), plain.array("resid").slice(s![..-1, .., ..]));
    assert_eq!(fast.bytes("results.jsonl"), plain.bytes("results.jsonl"));

    let (fast, plain) = (fast.manifest(), plain.manifest());
    assert_eq!(fast["fast_paths"], json!({"early_exit": split().is_none(), "packing": true, "prefix_tree": true}));
    assert_eq!(plain["fast_paths"], json!({"early_exit": false, "packing": false, "prefix_tree": false}));
    assert_eq!(plain["counts"]["decoded_tokens"], plain["counts"]["usage"]["prompt"]);
    assert!(
        fast["counts"]["decoded_tokens"].as_u64().unwrap() * 2 < plain["counts"]["decoded_tokens"].as_u64().unwrap()
    );
}

#[test]
fn cramped_sessions_give_the_same_rows() {
    let work = Work::with_tiny_model();
    let prompts: Vec<_> = (0..60)
        .map(|seed| [ids(seed % 2, 30), ids(seed % 7, 1 + seed % 9), ids(seed, 3 + seed % 5)].concat())
        .collect();
    let common = [
        &id_prompts(&prompts),
        "capture.x.tokens={positions: [-3, -1]}",
        "capture.y={layers: [0], tokens: {positions: 31}}",
    ];
    let plain = work.run(TINY, &[&common[..], &["session.fast=false"]].concat());
    for session in
        ["{batch: 7}", "{sequences: 1}", "{sequences: 3, batch: 40, ubatch: 16}", "{cache: 50}", "{sequences: 256}"]
    {
        let fast = work.run(TINY, &[&common[..], &[&format!("session={session}")]].concat());
        ["x", "y"].into_iter().for_each(|name| assert_equal(fast.array(name).view(), plain.array(name).view()));
    }
}

#[test]
fn the_positions_just_outside_a_prompt_are_errors() {
    let (work, yaml) = (Work::with_tiny_model(), "model: {source: tiny.gguf}\nprompts: {items: [ab]}");
    for position in [3, -4] {
        let message = work.refused(1, yaml, &[&format!("capture.x={{layers: 0, tokens: {{positions: {position}}}}}")]);
        assert_mentions(&message, &[&format!("there is no position {position} in a prompt of 3 tokens")]);
    }
}

#[test]
fn selectors_pick_the_tokens_they_name() {
    let yaml = r#"
model: {source: tiny.gguf}
prompts: {items: [{text: "a né 12 né", word: né}]}
capture:
  all: {layers: [1], tokens: all}
  first: {layers: [1], tokens: first}
  plain: {layers: [1], tokens: {positions: {to: 2}}, skip_special: true}
  range: {layers: [1], tokens: {positions: {from: 4, to: -1, step: 4}}}
  text: {layers: [1], tokens: {text: "{{ word }}"}}
  regex: {layers: [1], tokens: {regex: '\d+'}}
  union: {layers: [1], tokens: [last, {positions: [-1, 2]}, first]}
"#;
    let run = Work::with_tiny_model().run(yaml, &[]);
    let expected: [(_, &[usize]); 6] = [
        ("first", &[0]),
        ("plain", &[1, 2]),
        ("range", &[4, 8, 12]),
        ("text", &[3, 4, 5, 10, 11, 12]),
        ("regex", &[7, 8]),
        ("union", &[0, 2, 12]),
    ];
    for (name, positions) in expected {
        assert_eq!(run.index(name, "position"), json!(positions), "{name}");
        assert_eq!(run.array(name), run.array("all").select(Axis(0), positions), "{name}");
    }
    assert_eq!(run.index("text", "text"), json!(["n", "", "é", "n", "", "é"]));
    assert_eq!(
        run.lines("first.index.jsonl"),
        [json!({"prompt": 0, "position": 0, "token_id": BOS, "text": "<s>", "phase": "prompt"})]
    );
}

#[test]
fn pooling_and_rows_are_made_of_the_same_rows_as_frames() {
    let yaml = "
model: {source: tiny.gguf}
session: {batch: 4}
prompts: {items: [pool these tokens]}
capture:
  all: {layers: [2, 0], tokens: prompt}
  embed: {point: embed, tokens: prompt}
  pre: {point: resid_pre, layers: [0, 1], tokens: prompt}
  named: {tensor: 'l_out-{layer}', layers: [2, 0], tokens: prompt}
  mean: {layers: [2, 0], tokens: prompt, pool: mean}
  max: {layers: [2, 0], tokens: prompt, pool: max}
  first: {layers: [2, 0], tokens: prompt, pool: first, skip_special: true}
  last: {layers: [2, 0], tokens: prompt, pool: last}
  mixed: {rows: [{layer: 2, token: -2}, {point: embed}, {tensor: l_out-0, token: 3}]}
";
    let run = Work::with_tiny_model().run(yaml, &[]);
    let (all, embed) = (run.array("all"), run.array("embed"));
    assert_eq!(run.array("named"), all);
    assert_eq!(run.array("pre"), ndarray::concatenate![Axis(1), embed, all.slice(s![.., 1.., ..])]);
    assert_equal(run.array("mean").view(), all.mean_axis(Axis(0)).unwrap().insert_axis(Axis(0)).view());
    assert_eq!(run.array("max"), all.fold_axis(Axis(0), f32::MIN, |a, b| a.max(*b)).insert_axis(Axis(0)));
    assert_eq!(run.array("first"), all.slice(s![1..2, .., ..]));
    assert_eq!(run.array("last"), all.slice(s![-1.., .., ..]));
    let rows = ndarray::stack![Axis(0), all.slice(s![-2, 0, ..]), embed.slice(s![-1, 0, ..]), all.slice(s![3, 1, ..])];
    assert_eq!(run.array("mixed"), rows.insert_axis(Axis(0)));
    assert_eq!((run.index("mean", "phase"), run.index("mean", "count")), (json!(["pooled"]), json!([18])));
    assert_eq!(run.index("mixed", "positions"), json!([[16, 17, 3]]));
}

#[test]
fn strided_heads_of_a_fused_projection_are_read_in_order() {
    let yaml = "
prompts: {items: [One fused matrix, and another]}
capture:
  fused: {tensor: wqkv_b-2, tokens: prompt}
  keys: {tensor: Kcur-2, tokens: prompt}
";
    let run = Work::new().run(yaml, &[&format!("model.source={GPT2}"), "model.weights=f32"]);
    assert_eq!(run.array("keys"), run.array("fused").slice(s![.., .., 768..1536]));
}

#[test]
fn a_value_that_does_not_fit_f16_is_an_error_and_never_an_infinity() {
    let (work, mut model) = (Work::new(), Tiny::new("llama"));
    model.embedding(b'!')[5] = 70_000.0;
    model.embedding(b'?')[5] = f32::NAN;
    model.write(&work.path("tiny.gguf"));
    let sets = |dtype| ["prompts.items=[ab!]", "capture.x={point: resid_pre, layers: [0], tokens: prompt}", dtype];
    let message = work.refused(1, TINY, &sets("output.dtype=f16"));
    assert_mentions(&message, &["layer 0", "token 3 (\"!\")", "70000 does not fit f16"]);

    let exact = work.run(TINY, &sets("output.dtype=f32")).array("x");
    let path = work.run(TINY, &sets("output.dtype=bf16")).dir.join("x.npy");
    let stored = read_half(&path, "<u2", |bits| half::bf16::from_bits(bits).to_f32());
    assert_eq!(stored, exact.mapv(|value| half::bf16::from_f32(value).to_f32()));

    assert_mentions(&work.refused(1, TINY, &["prompts.items=['a?']"]), &["layer 0", "token 2", "NaN"]);
}

#[test]
fn a_prompt_longer_than_the_context_is_an_error_with_both_counts() {
    let work = Work::with_tiny_model();
    let message = work.refused(1, TINY, &[&id_prompts(&[ids(0, 300)]), "session.context=256"]);
    assert_mentions(&message, &["300 tokens", "holds 256", "prompts.truncate"]);

    let gpt2 =
        [&format!("model.source={GPT2}"), "model.weights=f32", &id_prompts(&[ids(0, 1025)]), "capture.x.layers=0"];
    assert_mentions(&work.refused(1, TINY, &gpt2), &["1025 tokens", "holds 1024"]);
    assert_mentions(&work.refused(2, TINY, &[&gpt2[..], &["session.context=2048"]].concat()), &["2048", "1 to 1024"]);
    assert_eq!(
        work.run(TINY, &[&gpt2[..], &["prompts.truncate=right"]].concat()).index("x", "position"),
        json!([1023])
    );
}

#[test]
fn special_tokens_and_truncation_follow_their_keys() {
    let (work, mut model) = (Work::new(), Tiny::new("llama"));
    model.set("tokenizer.ggml.add_eos_token", Value::Bool(true)).write(&work.path("tiny.gguf"));
    let text = |sets: &[&str]| {
        let run = work.run(TINY, &[&["prompts.items=['ab<|turn|>cd']"], sets].concat());
        run.results("prompt_tokens")[0]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it.as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(text(&[]), "<s> a b <|turn|> c d </s>");
    assert_eq!(text(&["prompts.add_special=false", "prompts.parse_special=false"]), "a b < | t u r n | > c d");
    assert_eq!(text(&["session.context=4", "prompts.truncate=left"]), "<s> c d </s>");
    assert_eq!(text(&["session.context=4", "prompts.truncate=right"]), "<s> a b </s>");
}

#[test]
fn the_tour_runs() {
    let run = Work::new().run_example("tour", &["prompts.limit=4"]);
    assert_eq!(
        ["city", "neurons", "mixed"].map(|name| run.array(name).dim()),
        [(4, 15, 576), (4, 1, 1536), (4, 3, 576)]
    );
}
