//! tapline against Transformers; see tests/reference/make_reference.py.

use ndarray::{Axis, concatenate, s};
use serde_json::Value as Json;

use crate::support::*;

/// In the order of the reference's rows.
const PIPELINE: &str = "
model: {source: none}
capture:
  resid_post: {layers: all, tokens: prompt}
  embed: {point: embed, tokens: prompt}
  final_norm: {point: final_norm, tokens: prompt}
  attn_out: {point: attn_out, layers: [1, -1], tokens: prompt}
  resid_mid: {point: resid_mid, layers: [1, -1], tokens: prompt}
  mlp_out: {point: mlp_out, layers: [1, -1], tokens: prompt}
";

fn check(work: &Work, name: &str, source: &str, weights: &str) {
    let reference = read_json(repo(&format!("tests/reference/{name}.json")));
    let run = |key: &str, fast: bool| {
        let sets = [
            format!("model.source={source}"),
            format!("model.weights={weights}"),
            format!("prompts.items={}", reference[key]),
            format!("session.fast={fast}"),
        ];
        let run = work.run(PIPELINE, &sets.each_ref().map(String::as_str));
        let ids: Json = reference[key].as_array().unwrap().iter().map(|prompt| prompt["ids"].clone()).collect();
        assert_eq!(run.results("prompt_token_ids"), ids);
        run
    };
    run("texts", true);

    let expected = read_f16(&repo(&format!("tests/reference/{name}.npy")));
    for fast in [true, false] {
        let run = run("prompts", fast);
        let arrays =
            ["resid_post", "embed", "final_norm", "attn_out", "resid_mid", "mlp_out"].map(|name| run.array(name));
        let (resid, layers) = (&arrays[0], arrays[0].dim().1);
        assert_equal(resid.view(), expected.slice(s![.., ..layers, ..]));
        assert_equal(concatenate(Axis(1), &arrays.each_ref().map(|it| it.view())).unwrap().view(), expected.view());

        // The control: the tolerance tells a row from its neighbours. The first token is left out,
        // since one huge feature keeps its row nearly the same from layer to layer.
        let first = reference["prompts"][0]["ids"].as_array().unwrap().len();
        assert_different(resid.slice(s![1..first, .., ..]), expected.slice(s![..first - 1, ..layers, ..]));
        assert_different(resid.slice(s![1..first, 1.., ..]), expected.slice(s![1..first, ..layers - 1, ..]));
    }
}

#[test]
fn smollm2_in_f32_matches_transformers() {
    check(&Work::new(), "smollm2", SMOL, "f32");
}

#[test]
fn smollm2_in_f16_matches_transformers() {
    check(&Work::new(), "smollm2", SMOL, "f16");
}

#[test]
fn gpt2_matches_transformers() {
    check(&Work::new(), "gpt2", GPT2, "f32");
}

#[test]
fn a_sharded_llama3_checkpoint_matches_transformers() {
    let folder = repo("tests/reference/tiny-llama3");
    check(&Work::new().with_own_caches(), "tiny-llama3", folder.to_str().unwrap(), "f32");
}

#[test]
fn q8_0_weights_stay_within_a_few_percent() {
    let prompts = format!("prompts.items={}", read_json(repo("tests/reference/smollm2.json"))["prompts"]);
    let run = Work::new().run(PIPELINE, &[&format!("model.source={SMOL}"), "model.weights=q8_0", &prompts]);
    let expected = read_f16(&repo("tests/reference/smollm2.npy"));
    let mut errors = row_errors(run.array("resid_post").view(), expected.slice(s![.., ..30, ..]));
    errors.sort_by(f32::total_cmp);
    let median = errors[errors.len() / 2];
    assert!((TOLERANCE..0.04).contains(&median), "{median}");
    assert_mentions(run.manifest()["model"]["description"].as_str().unwrap(), &["Q8_0"]);
}
