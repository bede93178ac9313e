//! The points inside attention and the MLP. `gpu-kit/families.py` compares them with Transformers.

use serde_json::json;

use crate::support::tiny::Tiny;
use crate::support::*;

const EVERY: &str = "
model: {source: tiny.gguf}
prompts: {items: [abab, a longer one than the window, abba abba, b, abab, abba abab]}
generate: {max_tokens: 12, sampler: [{logit_bias: {a: 9, b: 9}}, {top_k: 2}, {temperature: 3}], seed: 1}
capture:
  q: {point: attn_q, layers: all, tokens: all}
  k: {point: attn_k, layers: all, tokens: all}
  v: {point: attn_v, layers: all, tokens: all}
  pattern: {point: attn_pattern, layers: all, tokens: all}
  z: {point: attn_z, layers: all, tokens: all}
  heads: {point: head_out, layers: all, tokens: all}
  out: {point: attn_out, layers: all, tokens: all}
  lens: {layers: all, tokens: all, readout: {logits: {log_softmax: true}}}
";
const NAMES: [&str; 7] = ["q", "k", "v", "pattern", "z", "heads", "lens"];

/// Defines `load(NAME)` as (frames, layers, heads, values), `spans` and `close`.
fn check(work: &Work, run: &Run, script: &str) {
    work.numpy(&format!(
        "run = {:?}
load = lambda name: np.load(f'{{run}}/{{name}}.npy').reshape(-1, 3, 2, np.load(f'{{run}}/{{name}}.npy').shape[2] // 2)
spans = [json.loads(line)['frames']['pattern'] for line in open(f'{{run}}/results.jsonl')]
close = lambda found, expected: np.testing.assert_allclose(found, expected, atol={TOLERANCE} * np.abs(expected).max())
{script}",
        run.dir
    ));
}

#[test]
fn a_pattern_follows_from_q_and_k_and_gives_z_and_the_heads_add_up() {
    let work = Work::with_tiny_model();
    check(
        &work,
        &work.run(EVERY, &[]),
        "
close(load('heads').sum(2), np.load(f'{run}/out.npy'))
assert load('pattern').shape[3] == 1 + len('a longer one than the window') + 12
for start, count in spans:
    q, k, v, pattern, z = (load(name)[start : start + count] for name in ['q', 'k', 'v', 'pattern', 'z'])
    scores = np.exp(np.einsum('qlhd,klhd->qlhk', q, k) / 4) * np.tri(count)[:, None, None]
    close(pattern[..., :count], scores / scores.sum(3, keepdims=True))
    close(np.einsum('qlhk,klhd->qlhd', pattern[..., :count], v), z)
    assert not pattern[..., count:].any() and not np.triu(pattern[:, 1, 1], 1).any()",
    );
}

#[test]
fn a_window_hides_old_keys_and_a_sink_takes_its_share() {
    let work = Work::new();
    Tiny::new("gemma3").write(&work.path("tiny.gguf"));
    let script = "start, count = spans[1]
pattern = load('pattern')[start : start + count, 0, 1, :count]
assert ((pattern > 0) == (np.tri(count) > np.tri(count, k=-8))).all()
close(load('pattern').sum(3), np.ones_like(load('pattern')[..., 0]))
close(load('heads').sum(2), np.load(f'{run}/out.npy'))";
    check(&work, &work.run(EVERY, &[]), script);
    Tiny::new("gpt-oss").write(&work.path("tiny.gguf"));
    check(
        &work,
        &work.run(EVERY, &[]),
        "sums = load('pattern').sum(3)\nassert 0 < sums.min() < 0.9 and sums.max() < 1",
    );
}

#[test]
fn packing_sharing_eviction_flash_attention_and_drafts_change_no_row() {
    let work = Work::new();
    for model in [Tiny::new("llama").laconic(), Tiny::new("gemma3").laconic(), Tiny::new("gpt-oss")] {
        model.write(&work.path("tiny.gguf"));
        let plain = work.run(EVERY, &["session={fast: false, kernels: stock, cache_type: f32}"]);
        for set in [
            "session={}",
            "session={batch: 7, ubatch: 3, sequences: 3}",
            "session={cache: 64, context: 48}",
            "session={cache_type: f32}",
            "session={kernels: stock}",
            "generate.draft={kind: ngram}",
        ] {
            eprintln!("{:?}, {set}", model.metadata[0]);
            let run = work.run(EVERY, &[set]);
            assert_eq!(run.results("token_ids"), plain.results("token_ids"));
            NAMES.iter().for_each(|name| assert_equal(run.array(name).view(), plain.array(name).view()));
        }
    }
    assert_mentions(&work.ok("run pipeline.yaml --verify 6 --out verified"), &["verified"]);
}

#[test]
fn a_quantised_model_and_cache_keep_the_identities() {
    let (work, source) = (Work::new(), format!("model={{source: '{SMOL}', weights: q4_k_m}}"));
    let capture = |point: &str| json!({"point": point, "layers": [3, 17], "tokens": "all"});
    let yaml = json!({"prompts": {"items": ["The cat sat on the mat", "The cat ate"]}, "generate": {"max_tokens": 3},
        "capture": {"pattern": capture("attn_pattern"), "heads": capture("head_out"), "out": capture("attn_out")}});
    for session in ["session={}", "session={precision: fast, cache_type: q8_0}"] {
        let run = work.run(&yaml.to_string(), &[&source, session]);
        let (pattern, heads, out) = (run.array("pattern"), run.array("heads"), run.array("out"));
        let sums = pattern.to_shape((pattern.dim().0 * 18, 9)).unwrap().sum_axis(ndarray::Axis(1));
        assert!(sums.iter().all(|sum| (sum - 1.0).abs() < 1e-4));
        assert_equal(heads.to_shape((out.dim().0, 2, 9, 576)).unwrap().sum_axis(ndarray::Axis(2)).view(), out.view());
    }
}

#[test]
fn heads_units_and_named_keys_are_parts_of_the_whole() {
    let work = Work::with_tiny_model();
    let keys = "{start: first, bs: {text: b}, answer: generated}";
    let sets = [
        "capture.one={point: head_out, layers: all, tokens: all, heads: 1}".to_owned(),
        "capture.turned={point: attn_k, layers: all, tokens: all, heads: [1, 0]}".into(),
        "capture.neurons={point: mlp_act, layers: all, tokens: all}".into(),
        "capture.some={point: mlp_act, layers: all, tokens: all, units: [-1, 5]}".into(),
        format!("capture.named={{point: attn_pattern, layers: all, tokens: all, keys: {keys}}}"),
        "prompts.items=[abab, abba abba, b]".into(),
    ];
    let run = work.run(EVERY, &Vec::from_iter(sets.iter().map(String::as_str)));
    let captures = &run.manifest()["captures"];
    assert_eq!(
        json!([captures["turned"]["heads"], captures["some"]["units"], captures["named"]["keys"]]),
        json!([[1, 0], [47, 5], ["start", "bs", "answer"]])
    );
    let script = "whole = lambda name: np.load(f'{run}/{name}.npy')
close(whole('one'), load('heads')[:, :, 1])
assert (load('turned') == load('k')[:, :, ::-1]).all() and (whole('some') == whole('neurons')[..., [47, 5]]).all()
for (start, count), text in zip(spans, ['abab', 'abba abba', 'b']):
    pattern, bs = load('pattern')[start : start + count], [at + 1 for at, it in enumerate(text) if it == 'b']
    sums = [pattern[..., 0], pattern[..., bs].sum(3), pattern[..., len(text) + 1 :].sum(3)]
    close(load('named')[start : start + count], np.stack(sums, 3))";
    check(&work, &run, script);
}

#[test]
fn the_router_weighs_the_experts_with_the_highest_logits() {
    let work = Work::new();
    Tiny::mixtral().write(&work.path("tiny.gguf"));
    let captures =
        "capture={w: {point: router, layers: all, tokens: all}, l: {point: router_logits, layers: all, tokens: all}}";
    let run = work.run(EVERY, &[captures]);
    work.numpy(&format!(
        "weights, logits = np.load({0:?} + '/w.npy'), np.load({0:?} + '/l.npy')
expected = np.exp(logits) * (logits >= np.sort(logits)[..., -2:-1])
np.testing.assert_allclose(weights, expected / expected.sum(2, keepdims=True), atol=1e-5)",
        run.dir
    ));
}

#[test]
fn a_token_beyond_the_keys_fails_its_prompt_alone_and_check_states_the_size() {
    let work = Work::with_tiny_model();
    let yaml = "model: {source: tiny.gguf}\nprompts: {items: [ab, abcdef]}
capture: {x: {point: attn_pattern, layers: all, tokens: prompt}}";
    let run = work.run(yaml, &["capture.x.keys=4", "on_error=skip"]);
    assert_eq!(run.array("x").dim(), (3, 3, 8));
    assert_mentions(run.results("error")[1].as_str().unwrap(), &["`keys`"]);
    assert_mentions(&work.ok("check pipeline.yaml"), &["(10, 3, 14)"]);

    work.write("long.txt", format!("{}\n", "a".repeat(2000)).repeat(20_000));
    assert_mentions(&work.refused(1, yaml, &["prompts={file: long.txt}"]), &["GiB", "free"]);
}

#[test]
fn what_a_model_or_a_point_lacks_is_refused_with_the_reason() {
    let work = Work::new();
    Tiny::mixtral().write(&work.path("experts.gguf"));
    ["llama", "mamba"].iter().for_each(|name| Tiny::new(name).write(&work.path(&format!("{name}.gguf"))));
    for (model, keys, why) in [
        ("llama", "point: router", "no mixture of experts"),
        ("experts", "point: mlp_act", "neurons of its own"),
        ("mamba", "point: attn_pattern", "no softmax attention"),
        ("llama", "point: attn_z, heads: 2", "has 2 heads"),
        ("llama", "heads: 0", "has no heads"),
        ("llama", "units: 32", "has 32 units"),
        ("llama", "point: attn_z, heads: 0, units: 0", "choose one"),
        ("llama", "keys: 4", "without the point `attn_pattern`"),
        ("llama", "point: attn_pattern, keys: 0", "at least one key"),
        ("llama", "point: attn_pattern, keys: 99999", "a sequence has at most"),
    ] {
        let yaml =
            format!("model: {{source: {model}.gguf}}\nprompts: {{items: [a]}}\ncapture: {{x: {{layers: 1, {keys}}}}}");
        assert_mentions(&work.refused(2, &yaml, &[]), &[why]);
    }
}
