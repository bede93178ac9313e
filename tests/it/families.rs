//! Architectures other than Llama and GPT-2, on random weights.

use ndarray::{Array3, s};
use serde_json::{Value as Json, json};

use crate::support::tiny::Tiny;
use crate::support::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
session: {sequences: 4, batch: 48, ubatch: 16}
capture: {x: {layers: [0, 1], tokens: {positions: [-4, -1]}}}
";

/// Holds the default path to the plain one, and returns its manifest.
fn fast_equals_plain(work: &Work, capture: &str) -> Json {
    let prompts =
        id_prompts(&Vec::from_iter((0..24).map(|seed| [ids(seed % 2, 20), ids(seed, 4 + seed % 3)].concat())));
    let [fast, plain] =
        ["session.fast=true", "session.fast=false"].map(|path| work.run(PIPELINE, &[&prompts, capture, path]));
    assert_equal(fast.array("x").view(), plain.array("x").view());
    assert_different(fast.array("x").slice(s![1.., .., ..]), plain.array("x").slice(s![..-1, .., ..]));
    fast.manifest()
}

/// The number of parts into which llama.cpp says that it cuts the graph between devices.
fn graph_splits(work: &mut Work) -> usize {
    work.set_env("TAPLINE_LOG", "llama_cpp=debug");
    let log = work.try_run(PIPELINE, &["prompts.items=[a prompt]"]).stderr;
    log.rsplit_once("splits = ").unwrap().1.split([',', ' ']).next().unwrap().parse().unwrap()
}

fn work_with(architecture: &'static str) -> Work {
    let work = Work::new();
    let model = match architecture {
        "gemma4-extras" => Tiny::gemma4_with_extras(),
        "mixtral" => Tiny::mixtral(),
        _ => Tiny::new(architecture),
    };
    model.write(&work.path("tiny.gguf"));
    work
}

fn points(work: &Work) -> Json {
    let listing: Json = serde_json::from_str(&work.tapline(&["inspect", "tiny.gguf", "--json"]).stdout).unwrap();
    listing["points"].as_array().unwrap().iter().map(|point| point["name"].clone()).collect()
}

#[test]
fn each_family_takes_the_fast_paths_that_are_safe_for_it() {
    for (architecture, prefix_tree) in [
        ("qwen3", true),
        ("qwen3moe", true),
        ("command-r", true),
        ("gptneox", true),
        ("gpt-oss", true),
        ("olmo2", true),
        ("gemma3", true),
        ("gemma4", true),
        ("gemma4-extras", true),
        ("qwen35", false),
        ("mamba", false),
    ] {
        let mut work = work_with(architecture);
        let manifest = fast_equals_plain(&work, "capture.x.layers=[0, 1]");
        let paths = &manifest["fast_paths"];
        // A GPU adds one split, for the embedding. If it leaves other operations to the CPU, a pass cannot end early.
        let early_exit =
            split().is_none() && graph_splits(&mut work) == if manifest["device"] == "CPU" { 1 } else { 2 };
        assert_eq!(
            *paths,
            json!({"early_exit": early_exit, "packing": true, "prefix_tree": prefix_tree}),
            "{architecture}"
        );
        fast_equals_plain(&work, "capture.x.layers=all");
    }
}

/// These points at every layer and token of two prompts.
fn capture_points<const N: usize>(work: &Work, points: [&str; N]) -> [Array3<f32>; N] {
    let captures = points.map(|point| format!("{point}: {{point: {point}, layers: all, tokens: prompt}}"));
    let prompts = "prompts.items=[a prompt longer than the window, another]";
    let run = work.run(PIPELINE, &[&format!("capture={{{}}}", captures.join(", ")), prompts]);
    points.map(|point| run.array(point))
}

#[test]
fn the_branches_add_up_to_the_residual() {
    let dense =
        ["llama", "qwen2", "qwen3", "qwen35", "gemma2", "gemma3", "gemma4", "olmo2", "granite", "phi3", "smollm3"];
    for architecture in dense.into_iter().chain(["qwen3moe", "mixtral", "gpt-oss"]) {
        let work = work_with(architecture);
        let listed = points(&work);
        let is_listed = |point: &&str| listed.as_array().unwrap().contains(&json!(point));
        assert!(["embed", "resid_mid", "final_norm"].iter().all(is_listed), "{architecture}: {listed}");
        let [pre, attention, mid, mlp, post] =
            capture_points(&work, ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"]);
        assert_eq!(pre.slice(s![.., 1.., ..]), post.slice(s![.., ..-1, ..]), "{architecture}");
        assert_eq!((&pre + &attention, &mid + &mlp), (mid, post), "{architecture}");
    }
}

#[test]
fn parallel_branches_add_up_too_and_have_no_residual_between_them() {
    for architecture in ["gptneox", "command-r", "phi2", "falcon"] {
        let work = work_with(architecture);
        let [pre, attention, mlp, post] = capture_points(&work, ["resid_pre", "attn_out", "mlp_out", "resid_post"]);
        let sum = &pre + &attention + &mlp;
        assert!(row_errors(sum.view(), post.view()).iter().all(|&error| error < 1e-6), "{architecture}");

        // The first MLP sees only its own token, and the first attention the earlier ones too.
        let sets = |point| ["prompts.items=[ac, bc]".into(), format!("capture.x={{point: {point}, layers: 0}}")];
        let [attention, mlp] = ["attn_out", "mlp_out"]
            .map(|point| work.run(PIPELINE, &sets(point).each_ref().map(String::as_str)).array("x"));
        assert_equal(mlp.slice(s![..1, .., ..]), mlp.slice(s![1.., .., ..]));
        assert_different(attention.slice(s![..1, .., ..]), attention.slice(s![1.., .., ..]));

        let message = work.refused(2, PIPELINE, &["prompts.items=[text]", "capture.x.point=resid_mid"]);
        assert_mentions(&message, &["has no resid_mid at layer 0", "parallel", "`attn_out`"]);
    }
}

#[test]
fn points_are_the_tensors_that_each_family_has_for_them() {
    let points = ["embed", "attn_out", "resid_mid", "mlp_out", "final_norm"];
    for (architecture, tensors) in [
        ("gemma3", ["inp_scaled", "attn_post_norm-1", "sa_out-1", "ffn_post_norm-1", "result_norm"]),
        ("gemma4", ["inp_scaled", "attn_post_norm-1", "attn_out-1", "ffn_post_norm-1", "result_norm"]),
        ("gemma4-extras", ["inp_scaled", "attn_post_norm-1", "attn_out-1", "ffn_post_norm-1", "result_norm"]),
        ("qwen35", ["model.input_embed", "attn_output-1", "attn_residual-1", "ffn_out-1", "result_norm"]),
    ] {
        let rows = points.map(|point| {
            if point.ends_with("_out") || point == "resid_mid" {
                json!({"point": point, "layer": 1})
            } else {
                json!({"point": point})
            }
        });
        let capture =
            json!({"ours": {"rows": rows}, "named": {"rows": tensors.map(|tensor| json!({"tensor": tensor}))}});
        let run = work_with(architecture).run(PIPELINE, &[&format!("capture={capture}"), "prompts.items=[some text]"]);
        assert_eq!(run.array("ours"), run.array("named"), "{architecture}");
    }
}

#[test]
fn a_sliding_window_shares_no_prefix_whose_cells_may_have_been_reused() {
    // Each prompt shares 150 tokens with the one before, in a cache that is overwritten all the time.
    let prompts = id_prompts(&Vec::from_iter((0..12).map(|seed| [ids(seed / 4, 150), ids(seed, 60 + seed)].concat())));
    for architecture in ["gemma3", "gemma4-extras"] {
        let (work, sets) = (
            work_with(architecture),
            [&prompts, "capture.x.layers=all", "session={cache: 256, batch: 64, sequences: 3}"],
        );
        let run = work.tapline(&[
            "run",
            work.write("p.yaml", PIPELINE).to_str().unwrap(),
            "--verify",
            "12",
            "--set",
            sets[0],
            "--set",
            sets[1],
            "--set",
            sets[2],
        ]);
        assert_eq!(work.finished(run).manifest()["verified"]["rows"], 72);
    }
}

#[test]
fn a_block_with_one_branch_has_no_inner_points() {
    let work = work_with("mamba");
    assert_eq!(points(&work), json!(["embed", "resid_pre", "resid_post", "final_norm"]));
    let message = work.refused(2, PIPELINE, &["prompts.items=[text]", "capture.x.point=resid_mid"]);
    assert_mentions(&message, &["has no resid_mid at layer 0", "`resid_post`"]);
    assert!(!message.contains("parallel"), "{message}");
}

#[test]
fn sentence_pieces_added_spaces_upset_neither_selectors_nor_chat_nor_markers() {
    let work = Work::new();
    Tiny::flat().with_sentence_piece().write(&work.path("tiny.gguf"));
    let raw = work.run(PIPELINE, &["prompts.items=['a b<|turn|>é a']", "capture.x.tokens={regex: '[aé]'}"]);
    assert_eq!(raw.results("prompt_tokens"), json!([["<s>", " a", " b", "<|turn|>", " ", "", "é", " a"]]));
    assert_eq!(raw.index("x", "position"), json!([1, 5, 6, 7]));

    work.write("t.jinja", "{{ bos_token }}a b<|turn|>{{ messages[0].content }}");
    let chat =
        work.run(PIPELINE, &["prompts={items: [é a], chat: {template: t.jinja}}", "capture.x.tokens={role: user}"]);
    assert_eq!(
        (chat.results("prompt_token_ids"), chat.index("x", "position")),
        (raw.results("prompt_token_ids"), json!([5, 6, 7]))
    );

    let thinking = "generate={max_tokens: 1, thinking: {open: '[', close: ab, budget: 0}}";
    let closed = work.run(PIPELINE, &["prompts.items=['b b [']", thinking]);
    assert_eq!(closed.results("injected")[0][0]["token_ids"], json!([252, 253]));
}
