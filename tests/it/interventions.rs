//! Steering's modes, parts and sources. `gpu-kit/families.py` compares them with Transformers' hooks.

use serde_json::json;

use crate::support::tiny::Tiny;
use crate::support::*;

const PAIRS: &str = "
model: {source: tiny.gguf}
prompts:
  items:
    - {text: abcd, other: axcd, alpha: 2}
    - {text: abcd, other: aycd, alpha: -0.5}
    - {text: abcd, other: axcd, alpha: 0}
    - {text: abce, other: axcd, alpha: 2}
capture: {x: {layers: all, tokens: all}}
";

fn with_vector() -> Work {
    let work = Work::with_tiny_model();
    work.numpy("np.save('v.npy', np.cos(np.arange(32.0)))");
    work
}

#[test]
fn each_mode_does_its_arithmetic_with_each_prompts_scale() {
    let work = with_vector();
    let plain = work.run(PAIRS, &[]);
    let other = work.run(PAIRS, &["prompts.template={{ other }}"]);
    let (vector, from) = ("vector: v.npy, scale: '{{ alpha }}'", "from: {template: '{{ other }}'}");
    for (keys, expected) in [
        (vector.to_owned(), "x + a * v"),
        (format!("{vector}, mode: set"), "a * v"),
        (format!("{vector}, mode: ablate"), "x - a * dot(x, u) * u"),
        (format!("{vector}, mode: clamp"), "x + (a - dot(x, u)) * u"),
        (format!("{vector}, mode: cap"), "x + np.minimum(a - dot(x, u), 0) * u"),
        (format!("{vector}, preserve_norm: true"), "unit(x + a * v) * dot(x, x) ** 0.5"),
        ("mode: zero".into(), "0 * x"),
        ("value: 3, units: [4, -1]".into(), "np.where(np.isin(np.arange(32), [4, 31]), 3, x)"),
        (from.into(), "y"),
        (format!("{from}, mode: add, scale: -1"), "x - y"),
        (format!("{from}, mode: ablate"), "x - dot(x, unit(y)) * unit(y)"),
        (
            "tokens: last, from: {template: '{{ other }}', tokens: {positions: 2}}".into(),
            "np.where(np.arange(5)[:, None] == 4, y[:, 2:3], x)",
        ),
    ] {
        let run = work.run(PAIRS, &[&format!("steer.s={{layers: 1, {keys}}}")]);
        work.numpy(&format!(
            "x, y, found = (np.load(run + '/x.npy')[:, 1].reshape(4, 5, 32) for run in [{:?}, {:?}, {:?}])
dot = lambda a, b: (a * b).sum(-1, keepdims=True)
unit = lambda a: a / dot(a, a) ** 0.5
a, v = np.array([2, -0.5, 0, 2])[:, None, None], np.load('v.npy')
u = unit(v)
np.testing.assert_allclose(found, np.broadcast_to({expected}, x.shape), atol=0.02, err_msg={keys:?})",
            plain.dir, other.dir, run.dir
        ));
    }
}

#[test]
fn a_change_to_keys_or_values_is_what_later_tokens_read_and_only_its_heads_change() {
    for architecture in ["llama", "phi3"] {
        let work = Work::new();
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        let sets = [
            "generate.max_tokens=3",
            "capture.x={point: attn_z, layers: 1, tokens: all}",
            "capture.k={point: attn_k, layers: 1, tokens: all}",
            "steer.v={point: attn_v, layers: 1, heads: 1, value: 0.25}",
            "steer.k={point: attn_k, layers: 1, units: [1, 9], value: 7, tokens: first}",
        ];
        let run = work.run(PAIRS, &sets);
        let (z, k) = (run.array("x"), run.array("k"));
        assert!(z.indexed_iter().all(|((_, _, at), value)| ((value - 0.25).abs() < 1e-3) == (at >= 16)), "{z}");
        assert_eq!(Vec::from_iter((0..32).filter(|&at| k[[0, 0, at]] == 7.0)), [1, 9]);
    }
}

#[test]
fn rows_from_another_prompt_are_the_same_in_any_session_and_family_and_in_the_host() {
    let work = Work::new();
    let items =
        Vec::from_iter((0..40).map(
            |at| json!({"text": format!("ab{}ba", at % 7), "other": format!("a{}{}b", at % 3, "x".repeat(at % 5))}),
        ));
    let prompts = format!("prompts.items={}", json!(items));
    let steer = "steer={
        a: {layers: [0, 1], tokens: {positions: [2, 3]}, from: {template: '{{ other }}', tokens: {positions: [-2, -1]}}},
        b: {point: mlp_out, layers: -1, tokens: last, mode: add, from: {template: 'q{{ other }}'}}}";
    let generate = "generate={max_tokens: 4, sampler: [{logit_bias: {a: 99}}, greedy]}";
    for architecture in ["gemma3", "qwen35", "llama"] {
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        let plain = work.run(PAIRS, &[&prompts, steer, generate, "session.fast=false"]);
        for session in ["session={}", "session={batch: 5, sequences: 3, cache: 24}"] {
            assert_equal(
                work.run(PAIRS, &[&prompts, steer, generate, session]).array("x").view(),
                plain.array("x").view(),
            );
        }
    }
    let run = work.run(PAIRS, &[&prompts, steer]);
    let served = format!(
        "model: {{source: ../tiny.gguf}}\ncapture: {{x: {{layers: all, tokens: all}}}}\n{}",
        steer.replacen('=', ": ", 1)
    );
    work.write("served/p.yaml", served);
    let answer = work.serve().run("p", json!({"prompts": items})).json(200);
    assert_equal(crate::host::array(&answer["captures"]["x"]).view(), run.array("x").view());
}

#[test]
fn an_saes_feature_is_its_row_of_the_decoder_at_its_own_layer() {
    let work = Work::with_tiny_model();
    work.numpy(&format!("{}save({{}})\nnp.save('row.npy', weights['W_dec'][7])", crate::saes::SAVE));
    let expected = work.run(PAIRS, &["steer.s={vector: row.npy, layers: 1, scale: 9}"]).array("x");
    assert_eq!(work.run(PAIRS, &["steer.s={vector: {sae: sae, feature: 7}, scale: 9}"]).array("x"), expected);
    assert_eq!(
        work.run(PAIRS, &["steer.s={vector: {sae: sae, feature: 7}, layers: 2, scale: 9}"]).array("x"),
        expected
    );
    assert_mentions(&work.refused(2, PAIRS, &["steer.s={vector: {sae: sae, feature: 96}}"]), &["no feature 96"]);
}

#[test]
fn keys_that_contradict_each_other_or_the_model_are_refused() {
    let work = with_vector();
    for (keys, why) in [
        ("mode: zero, vector: v.npy", "with `mode: zero`"),
        ("mode: clamp", "`vector` is missing"),
        ("value: 1, mode: add", "another mode than `set`"),
        ("value: 1, scale: 2", "with `value`"),
        ("value: .inf", "finite"),
        ("vector: v.npy, from: {template: a}", "choose one"),
        ("vector: v.npy, scale: large", "`large` is not a number"),
        ("vector: v.npy, point: attn_z, heads: 0", "has width 16"),
        ("mode: zero, point: attn_z, heads: [0, -2]", "listed twice"),
        ("mode: zero, point: head_out", "change the head's `attn_z`"),
        ("mode: zero, point: attn_pattern", "not changed"),
        ("from: {template: a}, tokens: all", "no rows for generated tokens"),
    ] {
        let steer = format!("steer.s={{layers: 1, {keys}}}");
        assert_mentions(&work.refused(2, PAIRS, &[&steer, "generate.max_tokens=1"]), &[why]);
    }
    for (keys, why) in [
        ("vector: v.npy, scale: '{{ text }}'", "`scale` is \"abcd\""),
        ("from: {template: 'x{{ other }}'}", r#"from:   "<s>" "x" "a" "x" "c" "d""#),
    ] {
        assert_mentions(&work.refused(1, PAIRS, &[&format!("steer.s={{layers: 1, {keys}}}")]), &[why]);
    }
}

#[test]
fn a_chat_needs_a_source_that_is_a_chat_too() {
    let (work, items) = (Work::new(), "prompts.items=[{messages: [{role: user, content: Hello}]}]");
    let sets = [&format!("model.source={SMOL}"), items, "steer.s={layers: 1, tokens: last, from: {template: Bye}}"];
    assert_mentions(&work.refused(1, PAIRS, &sets), &["Set `prompts.chat: true`"]);
    work.run(PAIRS, &[&sets[..], &["prompts.chat=true"]].concat());
}
