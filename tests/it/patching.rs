//! `patch`. The plain path is the oracle here, and `gpu-kit/families.py` compares both with Transformers' hooks.

use ndarray::s;
use serde_json::{Value as Json, json};

use crate::support::tiny::Tiny;
use crate::support::*;

pub const PATCH: &str = "
model: {source: tiny.gguf}
prompts:
  items:
    - {text: 'ab, ab; ab!', clean: 'ab, xb; ab!', right: x}
    - {text: 'ab, ab; ab!', clean: 'ab, yb; ay!', right: y}
    - {text: 'ab, c', clean: 'zb, c', right: x}
patch:
  from: {template: '{{ clean }}'}
  metric: {logit_diff: ['{{ right }}', a]}
";

#[track_caller]
fn assert_same_grid(found: &Run, expected: &Run) {
    let (ours, theirs) = (found.array("patch"), expected.array("patch"));
    assert_eq!(found.lines("patch.index.jsonl"), expected.lines("patch.index.jsonl"));
    let largest = theirs.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
    assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < TOLERANCE * largest), "{ours}\n{theirs}");
}

fn unpatched(run: &Run, prompt: usize, which: &str) -> f32 {
    run.results("patch")[prompt][which].as_f64().unwrap() as f32
}

fn decoded(run: &Run) -> u64 {
    run.manifest()["counts"]["decoded_tokens"].as_u64().unwrap()
}

#[test]
fn the_fast_grid_is_the_plain_one_on_each_family_and_says_where_it_cannot_enter_late() {
    let work = Work::new();
    for (model, fallback) in [
        (Tiny::new("llama"), None),
        (Tiny::new("gemma3"), None),
        (Tiny::new("gptneox"), None),
        (Tiny::mixtral(), None),
        (Tiny::gemma4_with_extras(), Some("not every layer has keys and values of its own")),
        (Tiny::new("qwen35"), Some("the model has a recurrent state")),
    ] {
        model.write(&work.path("tiny.gguf"));
        for sets in [
            &[][..],
            &["patch.each=head", "patch.metric=kl", "patch.from=mean"],
            &["patch.point=mlp_out", "patch.each=layer", "patch.from=zero", "patch.metric={logprob: b}"],
        ] {
            eprintln!("{:?}, {sets:?}", model.metadata[0]);
            let plain = work.run(PATCH, &[sets, &["session.fast=false"]].concat());
            assert_same_grid(
                &work.run(PATCH, &[sets, &["session={batch: 5, sequences: 3, cache: 16}"]].concat()),
                &plain,
            );
            let fast = work.run(PATCH, sets);
            assert_same_grid(&fast, &plain);
            if split().is_none() {
                assert_eq!(fast.manifest()["captures"]["patch"]["patch"]["fallback"], json!(fallback));
                assert_eq!(fast.manifest()["fast_paths"]["late_entry"] == true, fallback.is_none());
            }
        }
    }
}

#[test]
fn a_cell_is_the_metric_of_that_one_steering() {
    let work = Work::with_tiny_model();
    let lens = "capture.x={layers: -1, readout: {logits: {of: ['{{ right }}', a]}}}";
    for (sets, steer, cell) in [
        (["patch.point=attn_v", "patch.each=token"], "point: attn_v, layers: 1, tokens: {positions: 5}", [5, 1, 0]),
        (["patch.point=attn_k", "patch.each=head"], "point: attn_k, layers: 2, heads: 1", [0, 2, 1]),
        (["patch.point=mlp_act", "patch.each=layer"], "point: mlp_act, layers: 1", [0, 1, 0]),
    ] {
        let (run, steer) = (
            work.run(PATCH, &[sets[0], sets[1], lens]),
            format!("steer.s={{from: {{template: '{{{{ clean }}}}'}}, {steer}}}"),
        );
        let [steered, base] = [work.run(PATCH, &["patch=null", lens, &steer]).array("x"), run.array("x")]
            .map(|x| x[[0, 0, 0]] - x[[0, 0, 1]]);
        assert!((run.array("patch")[cell] - steered).abs() < 0.01 && (unpatched(&run, 0, "base") - base).abs() < 0.01);
        assert!((steered - base).abs() > 0.03, "{steer} does next to nothing");
    }
    let steer = "steer.s={point: attn_z, layers: 1, heads: 0, mode: zero}";
    assert_same_grid(&work.run(PATCH, &[steer]), &work.run(PATCH, &[steer, "session.fast=false"]));
}

#[test]
fn the_same_prompt_changes_nothing_and_all_of_the_embeddings_give_the_other_prompt() {
    let work = Work::with_tiny_model();
    let same = ["patch.from.template={{ text }}", "prompts.limit=1"];
    let (fast, plain) = (work.run(PATCH, &same), work.run(PATCH, &[same[0], same[1], "session.fast=false"]));
    assert!(fast.array("patch").iter().all(|&value| value == unpatched(&fast, 0, "base")));
    assert_same_grid(&plain, &fast);
    assert_eq!((fast.array("patch").dim(), decoded(&fast), decoded(&plain)), ((12, 3, 1), 12, 12 * (2 + 36)));

    for metric in ["patch.metric={logprob: x}", "patch.metric=kl"] {
        let run = work.run(PATCH, &["patch.each=layer", metric]);
        for (prompt, &value) in run.array("patch").slice(s![.., 0, 0]).iter().enumerate() {
            assert!(
                (value - unpatched(&run, prompt, "source")).abs() < 5e-3
                    && (value - unpatched(&run, prompt, "base")).abs() > 0.01
            );
        }
    }
}

#[test]
fn a_cell_decodes_only_the_tokens_from_its_patch_on() {
    let work = Work::with_tiny_model();
    let prompts =
        json!([{"text": format!("{}abc", "q".repeat(100)), "clean": format!("{}xbc", "q".repeat(100)), "right": "x"}]);
    // The two prompts, the changed token at layer 0, and each of the last three at the two later layers.
    assert_eq!(decoded(&work.run(PATCH, &[&format!("prompts.items={prompts}")])), 107 + 3 + 2 * (3 + 2 + 1));
}

#[test]
fn the_mean_is_of_the_whole_input_in_shards_and_after_a_kill() {
    let work = Work::with_tiny_model();
    work.write("rows.txt", (0..5000).map(|number| format!("{}\n", number * 7919 % 10_007)).collect::<String>());
    let keys = "model: {source: tiny.gguf}\nsession: {threads: 1}\nprompts: {file: rows.txt}";
    work.write("p.yaml", format!("{keys}\npatch: {{from: mean, layers: 1, tokens: {{positions: [1, -1]}}, each: layer, metric: {{logprob: a}}}}"));
    work.ok("run p.yaml --out run");
    for reached in ["/mean/prompts", "/manifest/counts/prompts"] {
        work.kill_when("p.yaml", "killed", |it| it.pointer(reached).and_then(Json::as_u64) >= Some(2048));
    }
    work.ok("run p.yaml --out killed --resume");
    assert!(work.open("killed").files() == work.open("run").files());
    (0..2).for_each(|index| drop(work.ok(&format!("run p.yaml --out shards --shard {index}/2"))));
    work.ok("merge shards --out merged");
    assert_same_grid(&work.open("merged"), &work.open("run"));

    let rows = work.run(keys, &["capture.x={layers: 0, tokens: {positions: [1, -1]}}"]);
    work.numpy(&format!("np.save('mean.npy', np.load({:?} + '/x.npy')[:, 0].mean(0, float))", rows.dir));
    let sets = [
        "steer.s={vector: mean.npy, mode: set, layers: 0, tokens: {positions: [1, -1]}}",
        "capture.x={layers: -1, readout: {logits: {of: a, log_softmax: true}}}",
    ];
    assert_equal(work.open("run").array("patch").view(), work.run(keys, &sets).array("x").view());
}

#[test]
fn a_long_prompt_is_patched_a_few_layers_at_a_time() {
    // Its rows at 13 layers are more than are held at once.
    let (work, text) = (Work::new(), " one".repeat(400));
    let yaml = json!({"model": {"source": SMOL}, "prompts": {"items": [format!("{text} two")]},
        "patch": {"from": "zero", "point": "mlp_act", "each": "layer", "tokens": {"positions": {"from": 1}}, "layers": {"from": 17}, "metric": "kl"}});
    let (all, last) = (work.run(&yaml.to_string(), &[]), work.run(&yaml.to_string(), &["patch.layers=[17, -1]"]));
    assert_equal(all.array("patch").slice(s![.., ..;12, ..]), last.array("patch").view());
    assert!(decoded(&all) > 12 * 400 + 401 + 300);
}

#[test]
fn the_host_patches_beside_other_jobs_and_a_sink_gets_the_grid() {
    let work = Work::with_tiny_model();
    let run =
        work.run(PATCH, &["plugins.stats.source=builtin:stats", "output.sinks=[{plugin: stats, captures: [patch]}]"]);
    assert!(run.dir.join("plugins/stats/patch.mean.npy").exists());
    let [model, patch] = ["model: {source: ../tiny.gguf}\n", &PATCH[PATCH.find("patch:").unwrap()..]];
    work.write("served/p.yaml", format!("{model}{patch}"));
    work.write("served/talk.yaml", format!("{model}generate: {{max_tokens: 300, sampler: [{{logit_bias: {{a: 99}}}}, greedy]}}\ncapture: {{x: {{layers: -1, tokens: generated}}}}"));
    work.write("served/mean.yaml", format!("{model}patch: {{from: mean, metric: kl}}"));
    let (host, talk) = (work.serve(), json!({"prompts": ["ab, ab; ab!"]}));
    let alone = crate::host::array(&host.run("talk", talk.clone()).json(200)["captures"]["x"]);
    std::thread::scope(|scope| {
        let beside = scope.spawn(|| host.run("talk", talk).json(200));
        for _ in 0..3 {
            let answer = host.run("p", json!({"prompts": run.results("columns")})).json(200);
            let found = crate::host::array(&answer["captures"]["patch"]);
            assert!(found.iter().zip(&run.array("patch")).all(|(a, b)| (a - b).abs() < 0.02));
        }
        assert_equal(crate::host::array(&beside.join().unwrap()["captures"]["x"]).view(), alone.view());
    });
    assert_mentions(&host.listed("mean").to_string(), &["needs the whole input"]);
}

#[test]
fn unequal_prompts_show_both_tokenisations_unless_a_selector_aligns_them() {
    let (work, longer) = (Work::with_tiny_model(), "patch.from.template=q{{ clean }}");
    let message = work.refused(1, PATCH, &[longer]);
    assert_mentions(
        &message,
        &["12 tokens of the prompt", "13 of `from`", r#"prompt: "<s>" "a" "b""#, r#"from:   "<s>" "q" "a""#],
    );
    let aligned = [longer, "patch.tokens={positions: {from: -4}}"];
    assert_same_grid(&work.run(PATCH, &aligned), &work.run(PATCH, &[aligned[0], aligned[1], "session.fast=false"]));
    work.write("p.yaml", PATCH);
    work.ok("run p.yaml --verify 3");
    assert_mentions(&work.ok("check p.yaml"), &["patch.npy  (30, 3, 1)"]);
    for (set, why) in [
        ("patch.metric=null", "`metric` is missing"),
        ("patch.metric={logit_diff: [a]}", "two tokens"),
        ("patch.from=median", "zero"),
        ("patch.point=router", "no mixture of experts"),
        ("patch={from: zero, metric: kl, point: mlp_out, each: head}", "needs a point with the same heads"),
        ("capture.patch={layers: 0}", "choose another name"),
        ("generate.max_tokens=1", "with `patch`"),
    ] {
        assert_mentions(&work.refused(2, PATCH, &[set]), &[why]);
    }
}

#[test]
#[cfg(feature = "media")]
fn an_images_tokens_are_patched_from_the_second_layer_on() {
    let (work, folder) = (Work::new(), repo("tests/fixtures/format-1"));
    let yaml = json!({
        "model": {"source": folder.join("tiny.gguf"), "projector": folder.join("mmproj.gguf")},
        "prompts": {"items": ["ab"], "media": folder.join("square.png")}, "patch": {"from": "zero", "metric": "kl"},
    });
    let run = work.run(&yaml.to_string(), &[]);
    assert_same_grid(&run, &work.run(&yaml.to_string(), &["session.fast=false"]));
    assert_eq!(run.array("patch").dim().1, 2);
    for set in ["patch.layers=0", "steer.s={point: embed, mode: zero}"] {
        assert_mentions(&work.refused(1, &yaml.to_string(), &[set]), &["the embedding of an image"]);
    }
}

#[test]
fn the_example_finds_the_indirect_object_circuit_of_gpt2() {
    let work = Work::new();
    let run = work.run_example("indirect-object", &[]);
    let heads = work.numpy(&format!(
        "credit, patched = (np.load({:?} + f'/{{name}}.npy').mean(0) for name in ['credit', 'patch'])
ranked = lambda grid: [f'{{at // 12}}.{{at % 12}}' for at in np.argsort(-grid.ravel())]
print(json.dumps([ranked(credit[:, ::2] - credit[:, 1::2]), ranked(patched)]))",
        run.dir
    ));
    let among = |which: usize, range: std::ops::Range<usize>, names: &[&str]| {
        assert!(
            names.iter().all(|name| heads[which].as_array().unwrap()[range.clone()].contains(&json!(name))),
            "{heads}"
        );
    };
    among(0, 0..3, &["9.9", "9.6", "10.0"]);
    among(0, 142..144, &["10.7", "11.10"]);
    among(1, 0..5, &["9.9", "8.6", "8.10"]);
}
