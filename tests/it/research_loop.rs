//! Using what was fitted: testing a probe, scoring a run, contrasting runs, and noticing a mismatch.

use serde_json::{Value as Json, json};

use crate::analysis::labelled_runs;
use crate::support::tiny::Tiny;
use crate::support::*;

/// What a command line that succeeds says on standard error.
fn notes(work: &Work, line: &str) -> String {
    let exit = work.tapline(&Vec::from_iter(line.split(' ')));
    assert_eq!(exit.status, 0, "{}", exit.stderr);
    exit.stderr
}

#[test]
fn a_probe_or_direction_on_other_rows_gets_a_warning_that_names_both() {
    let work = labelled_runs();
    Tiny::new("qwen3").write(&work.path("other.gguf"));
    let run =
        |name: &str, set: &str| work.ok(&format!("run p.yaml --out {name} --set prompts.file=test.csv --set {set}"));
    run("mlp", "capture.x.point=mlp_out");
    run("other", "model.source=other.gguf");
    run("first", "capture.x.tokens=first");
    ["train", "mlp"].iter().for_each(|it| drop(work.ok(&format!("probe {it} --label y --layer 1 --out {it}.npz"))));
    ["d.npz", "d.gguf"].iter().for_each(|it| drop(work.ok(&format!("direction train --label y --out {it}"))));
    work.ok("direction mlp --label y --out mlp-d.npz");
    let recorded = work.numpy("print(np.load('mlp.npz')['provenance.json'].decode())");
    assert_eq!([&recorded["model"], &recorded["point"], &recorded["tokens"]], ["tiny.gguf", "mlp_out", "last"]);

    let (point, model) =
        (["fitted on `mlp_out`", "used on `resid_post`"], ["on the model tiny.gguf", "on the model other.gguf"]);
    work.write(
        "watch.yaml",
        "model: {source: tiny.gguf}\nprompts: {items: [a]}\ncapture: {x: {layers: 1, tokens: generated}}
generate: {max_tokens: 1, stop: {plugin: p}}\nplugins: {p: {source: builtin:probe-stop, files: {probe: mlp.npz}}}",
    );
    let steer =
        |file: &str| format!("p.yaml --set prompts.items=[a] --set steer.s.vector={file} --set steer.s.layers=1");
    for (line, parts) in [
        ("predict train --probe mlp.npz".into(), point),
        ("report train --probe mlp.npz".into(), point),
        ("check watch.yaml".into(), point),
        ("run watch.yaml --out watched".into(), point),
        ("plugin test builtin:probe-stop --run watched --file probe=mlp.npz".into(), point),
        (format!("run {}", steer("mlp-d.npz")), point),
        ("predict other --probe train.npz".into(), model),
        ("probe train --label y --test other".into(), model),
        ("direction train other --out two.npz".into(), model),
        (format!("run {} --set model.source=other.gguf", steer("d.npz")), model),
        (format!("check {} --set model.source=other.gguf", steer("d.gguf")), model),
        ("predict first --probe train.npz".into(), ["the tokens `last`", "the tokens `first`"]),
        ("probe train --label y --test first".into(), ["the tokens `last`", "the tokens `first`"]),
    ] {
        assert_mentions(&notes(&work, &line), &parts);
    }
    for line in ["predict test --probe train.npz".into(), format!("run {}", steer("d.gguf"))] {
        assert!(!notes(&work, &line).contains("fitted on"));
    }
    let checked = work.ok(&format!("check {} --set steer.s.scale=2 --set steer.s.tokens=last", steer("d.npz")));
    assert_mentions(
        &checked,
        &["steer    s adds 2 times a vector of norm", "layers [1], for the tokens last", "steer.s  <s>|[a]"],
    );
}

#[test]
fn a_test_run_may_have_one_class_and_has_no_say_in_the_layer() {
    let work = labelled_runs();
    let probe = |arguments: &str| {
        serde_json::from_str::<Json>(&work.ok(&format!("probe train --label y {arguments} --json"))).unwrap()
    };
    work.numpy(
        "rows = open('test.csv').read().splitlines()
open('false.csv', 'w').write('\\n'.join(rows[:1] + rows[1::2]))
open('flipped.csv', 'w').write('\\n'.join(rows).replace('True', 'no').replace('FALSE', 'True').replace('no', 'FALSE'))",
    );
    ["false", "flipped"]
        .iter()
        .for_each(|it| drop(work.ok(&format!("run p.yaml --out {it} --set prompts.file={it}.csv"))));

    let one = probe("--test false");
    assert_eq!((&one["test"], &one["layers"][0]["auc"]), (&json!({"frames": 150, "positives": 0}), &Json::Null));
    assert!(one["layers"][0]["accuracy"].as_f64() > Some(0.7), "{one}");
    assert_mentions(
        &notes(&work, "probe train --label y --test false"),
        &["The test has 150 frames of `x`, 0 of them"],
    );
    assert_mentions(&notes(&work, "probe train --label y --test train"), &["prompts are in the training run too"]);

    // With the test's labels flipped, its best layer is the training run's worst.
    let (alone, flipped) = (probe("--group pair --l2 300"), probe("--group pair --l2 300 --test flipped --out p.npz"));
    assert_eq!([&flipped["best_layer"], &work.numpy("print(np.load('p.npz')['layer'])")], [&alone["best_layer"]; 2]);
    assert_eq!(flipped["layers"][1]["cross_validated"]["auc"], alone["layers"][1]["auc"]);
    let accuracy = |layer: &&Json| layer["accuracy"].as_f64().unwrap().to_bits();
    assert_ne!(
        flipped["layers"].as_array().unwrap().iter().max_by_key(accuracy).unwrap()["layer"],
        flipped["best_layer"]
    );
}

#[test]
fn predict_scores_each_prompt_of_a_run_or_a_sweep_as_numpy_does() {
    let work = labelled_runs();
    work.ok("probe train --label y --layer 1 --out probe.npz");
    let prompts = "prompts: {items: [{id: \"a,\\n\", text: bcadef}, '', bcbdef]}\non_error: skip";
    let sweep = "sweep: {prompts.template: ['{{ text }}', \"{{ text }}\\n\"]}";
    work.write(
        "s.yaml",
        format!("model: {{source: tiny.gguf}}\ncapture: {{x: {{layers: [0, 1], tokens: prompt}}}}\n{prompts}\n{sweep}"),
    );
    let table = notes(&work, "run s.yaml --out sweep");
    assert!(
        table.lines().any(|line| line.starts_with("1-template") && line.contains("{{ text }}\\n      3")),
        "{table}"
    );
    work.ok("predict sweep --probe probe.npz --out scores.csv");
    work.write("scores.jsonl", work.ok("predict sweep --probe probe.npz --json"));
    work.numpy(
        "import csv
probe, rows = np.load('probe.npz'), list(csv.DictReader(open('scores.csv', newline='')))
assert [(it['prompt'], it['id'], it['frames']) for it in rows[:3]] == [('0', 'a,\\n', '7'), ('1', '', '0'), ('2', '', '7')]
assert len(rows) == 6 and rows[1]['probability'] == ''
for row, line in zip(rows, map(json.loads, open('scores.jsonl'))):
    start, count = [json.loads(it) for it in open(f'sweep/{row[\"run\"]}/results.jsonl')][line['prompt']]['frames']['x']
    logits = np.load(f'sweep/{row[\"run\"]}/x.npy')[start:start + count, 1].astype(float) @ probe['weights'] + probe['bias']
    odds = 1 / (1 + np.exp(-logits))
    for key, value in dict(probability=odds.mean(), max_probability=odds.max(), last_probability=odds[-1], logit=logits.mean()).items() if count else []:
        assert np.isclose(float(row[key]), value, atol=1e-4, rtol=1e-3) and float(row[key]) == line[key], (key, row, value)",
    );
    work.ok("run p.yaml --out twice --set prompts.items=[a] --set capture.z.layers=1");
    work.wrong("predict twice --probe probe.npz", "choose one with --capture");
    work.ok("run p.yaml --out shallow --set prompts.items=[a] --set capture.x.layers=0");
    work.wrong("predict shallow --probe probe.npz", "the probe's layer and width, which are 1 and 32");
}

#[test]
fn variants_and_two_runs_give_the_direction_of_labelled_pairs() {
    let work = Work::with_tiny_model();
    work.write(
        "p.yaml",
        "model: {source: tiny.gguf}\nprompts: {items: [ab, cde, fg, hij]}\ncapture: {x: {layers: [1, 2]}}",
    );
    for (name, set) in [
        ("both", "prompts.variants={negative: {text: '{{ text }}-'}, positive: {text: '{{ text }}+'}}"),
        ("plus", "prompts.template={{ text }}+"),
        ("minus", "prompts.template={{ text }}-"),
    ] {
        work.finished(work.try_run_file("p.yaml".as_ref(), &["--out", name], &[set]));
    }
    for method in ["mean", "pca"] {
        work.ok(&format!("direction both --method {method} --out both-{method}.npz"));
        work.ok(&format!("direction plus minus --method {method} --out two-{method}.npz"));
    }
    work.numpy(
        "differences = np.load('plus/x.npy').astype(float) - np.load('minus/x.npy')
first = np.linalg.svd(differences[:, 0])[2][0]
for name in 'both', 'two':
    assert np.allclose(np.load(f'{name}-mean.npz')['vectors'], differences.mean(0), atol=1e-4)
    assert np.allclose(np.load(f'{name}-pca.npz')['vectors'][0], first * np.sign(first @ differences[:, 0].mean(0)), atol=1e-3)",
    );
    work.ok("run p.yaml --out other --set capture.x.layers=0");
    assert_mentions(&notes(&work, "direction plus plus --out zero.npz"), &["the direction is zero"]);
    work.wrong("direction plus other --out d.npz", "other layers, points or widths in other");
    work.wrong("direction plus --out d.npz", "give --label, or just two runs");
}

#[test]
fn a_vector_is_read_from_safetensors() {
    let work = Work::with_tiny_model();
    work.numpy(
        "from safetensors.numpy import save_file
vector = np.linspace(-1, 1, 32, dtype='f2')
np.save('v.npy', vector)
save_file({'any name': vector.astype('f4')[None]}, 'one.safetensors')
save_file({'vectors': vector[None], 'layers': np.array([1])}, 'named.safetensors')
save_file({'layers.1': vector, 'layers.2': vector}, 'two.safetensors')",
    );
    let yaml = "model: {source: tiny.gguf}\nprompts: {items: [ab]}\ncapture: {x: {layers: 2}}";
    let steered = |steer: &str| work.run(yaml, &[&format!("steer.s={{vector: {steer}}}")]).array("x");
    let expected = steered("v.npy, layers: 1");
    assert_eq!(
        [steered("one.safetensors, layers: 1"), steered("named.safetensors")],
        [expected.clone(), expected.clone()]
    );
    assert_different(expected.view(), work.run(yaml, &[]).array("x").view());
    assert_mentions(&work.refused(2, yaml, &["steer.s={vector: two.safetensors}"]), &["it has 2 tensors"]);
}
