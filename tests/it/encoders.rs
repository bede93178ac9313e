//! Bidirectional models, on random weights.

use ndarray::{Array1, Array3, Axis, s};
use serde_json::{Value as Json, json};
use tapline::llama::gguf::Value;

use crate::support::tiny::{LAYERS, Tiny, WIDTH};
use crate::support::*;

const PIPELINE: &str = "model: {source: tiny.gguf}\ncapture: {x: {layers: [0, 1], tokens: prompt}}";

fn work_with(model: &Tiny) -> Work {
    let work = Work::new();
    model.write(&work.path("tiny.gguf"));
    work
}

/// Short prompts that begin alike, and among them one that is longer than a pass would be.
fn prompts() -> String {
    let length = |seed| if seed == 17 { 600 } else { 1 + seed * 5 % 23 };
    id_prompts(&Vec::from_iter((0..40).map(|seed| [ids(1, 3), ids(seed, length(seed))].concat())))
}

#[test]
fn whole_prompts_share_a_pass_that_ends_early_and_none_sees_another() {
    let prompts = prompts();
    for architecture in ["bert", "jina-bert-v2", "t5encoder"] {
        let work = work_with(&Tiny::new(architecture));
        let plain = work.run(PIPELINE, &[&prompts, "session={fast: false, kernels: stock}"]);
        assert_eq!(
            plain.manifest()["fast_paths"],
            json!({"early_exit": false, "packing": false, "prefix_tree": false})
        );
        for session in ["", "ubatch: 16", "batch: 100, sequences: 3", "kernels: stock"] {
            let run = work.run(PIPELINE, &[&prompts, &format!("session={{{session}}}")]);
            let (manifest, errors) = (run.manifest(), row_errors(run.array("x").view(), plain.array("x").view()));
            let (paths, is_cpu) = (&manifest["fast_paths"], manifest["device"] == "CPU");
            assert_eq!((&paths["packing"], &paths["prefix_tree"]), (&json!(true), &json!(false)));
            assert!(paths["early_exit"] == true || !is_cpu);
            // Keys and values in f16 would put rows 1e-4 off.
            let worst = errors.into_iter().fold(0.0, f32::max);
            assert!(worst < if is_cpu { 5e-6 } else { TOLERANCE }, "{architecture}, {session}: {worst}");
        }
    }
}

#[test]
fn a_bidirectional_model_sees_each_prompt_whole_and_cannot_generate() {
    let mut with_cache = Tiny::new("llama");
    with_cache.set("llama.attention.causal", Value::Bool(false));
    for (model, packs) in [(Tiny::new("bert"), true), (Tiny::new("t5encoder"), true), (with_cache, false)] {
        let work = work_with(&model);
        let sets = ["capture.x={layers: 1, tokens: first}", "prompts.items=[same start, same end]", "session.batch=4"];
        let first = work.run(PIPELINE, &sets).array("x");
        assert_different(first.slice(s![..1, .., ..]), first.slice(s![1.., .., ..]));
        let together = work.run(PIPELINE, &sets[..2]);
        assert_equal(together.array("x").view(), first.view());
        assert_eq!(together.manifest()["fast_paths"]["packing"], packs);
        assert_mentions(
            &work.ok("inspect tiny.gguf"),
            &[if packs { "whole prompts are packed" } else { "one at a time" }],
        );
        assert_mentions(&work.refused(2, PIPELINE, &[sets[0], sets[1], "generate={}"]), &["cannot generate"]);
    }
}

#[test]
fn passes_shrink_to_fit_the_memory() {
    let (work, prompts) = (work_with(&Tiny::new("bert")), id_prompts(&Vec::from_iter((0..150).map(|it| ids(it, 30)))));
    let run = |memory: &str| {
        work.run(PIPELINE, &[&prompts, "model.gpu_layers=0", &format!("session={{ubatch: 4096, memory: {memory}}}")])
    };
    let (roomy, tight) = (run("4GiB"), run("24MiB"));
    assert_equal(tight.array("x").view(), roomy.array("x").view());
    let [roomy, tight] = [roomy, tight].map(|run| run.manifest());
    assert!(tight["session"]["ubatch"].as_u64() < roomy["session"]["ubatch"].as_u64());
    for memory in [&roomy["memory"], &tight["memory"]] {
        assert!(memory["allocated"].as_u64().unwrap() <= memory["planned"].as_u64().unwrap(), "{memory}");
    }
    assert!(tight["memory"]["planned"].as_u64().unwrap() <= 24 << 20 && tight["fast_paths"]["packing"] == true);
}

/// Each layer's rows after the model's LayerNorm of this name.
fn normed(model: &Tiny, norm: &str, mut rows: Array3<f32>) -> Array3<f32> {
    for (layer, mut rows) in rows.axis_iter_mut(Axis(1)).enumerate() {
        let [weight, bias] = ["weight", "bias"].map(|part| {
            let name = format!("blk.{layer}.{norm}.{part}");
            Array1::from(model.tensors.iter().find(|(info, _)| info.name == name).unwrap().1.clone())
        });
        for mut row in rows.rows_mut() {
            let standard = (&row - row.mean().unwrap()) / (row.var(0.0) + 1e-5).sqrt();
            row.assign(&(standard * &weight + &bias));
        }
    }
    rows
}

#[test]
fn the_residual_of_a_post_norm_block_is_taken_after_each_norm() {
    let model = Tiny::new("bert");
    let work = work_with(&model);
    let points = ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"];
    let mut capture = Json::from_iter(points.map(|it| (it, json!({"point": it, "layers": "all", "tokens": "prompt"}))));
    capture["embed"] = json!({"point": "embed", "tokens": "prompt"});
    capture["first"] = json!({"tensor": "inp_norm-0", "tokens": "prompt"});
    capture["last"] = json!({"tensor": "result_embd", "tokens": "prompt"});
    let run = work.run(PIPELINE, &[&format!("capture={capture}"), "prompts.items=[some text, more]"]);
    let [pre, attention, mid, mlp, post] = points.map(|point| run.array(point));
    assert_eq!(run.array("embed"), run.array("first"));
    assert_eq!(run.array("embed"), pre.slice(s![.., ..1, ..]));
    assert_eq!(pre.slice(s![.., 1.., ..]), post.slice(s![.., ..-1, ..]));
    assert_eq!(run.array("last"), post.slice(s![.., LAYERS - 1.., ..]));
    assert_equal(normed(&model, "attn_output_norm", pre + attention).view(), mid.view());
    assert_equal(normed(&model, "layer_output_norm", mid + mlp).view(), post.view());
}

#[test]
fn steering_one_token_reaches_the_earlier_ones_of_its_prompt() {
    let work = work_with(&Tiny::new("bert"));
    let vector = Array1::from_iter((0..WIDTH).map(|index| 4.0 * (index as f32).sin()));
    ndarray_npy::write_npy(work.path("v.npy"), &vector).unwrap();
    let prompts = id_prompts(&[ids(1, 4), ids(2, 4)]);
    let sets = [&prompts, "capture.y={point: resid_pre, layers: [0, 1, 2], tokens: prompt}"];
    let before = work.run(PIPELINE, &sets).array("y");
    for (place, layer) in [("point: embed", 0), ("point: resid_pre, layers: 1", 1), ("layers: 0", 1)] {
        let steer = format!("steer.v={{vector: v.npy, {place}, tokens: last}}");
        let [fast, plain] = ["session.fast=true", "session.fast=false"]
            .map(|path| work.run(PIPELINE, &[sets[0], sets[1], &steer, path]).array("y"));
        assert_equal(fast.view(), plain.view());
        let mut expected = before.slice(s![.., layer..=layer, ..]).to_owned();
        expected.slice_mut(s![3..;4, .., ..]).zip_mut_with(&vector, |value, added| *value += added);
        assert_equal(fast.slice(s![.., layer..=layer, ..]), expected.view());
        assert_different(fast.slice(s![.., layer + 1.., ..]), before.slice(s![.., layer + 1.., ..]));
    }
}
