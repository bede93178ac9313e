//! What a plugin is shown, and in which order.

use ndarray::s;
use serde_json::{Value as Json, json};

use super::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
prompts: {items: [same start z, same start a, same, {text: same start m, refuse: not this one}, same start a]}
capture:
  x: {layers: [2, 0], tokens: {plugin: w}}
  every: {layers: [2, 0], tokens: all}
  mean: {layers: [2, 0], tokens: [{plugin: w}, {positions: 3}], pool: mean}
generate: {max_tokens: 5, stop: [{plugin: w}], sampler: [{grammar: {gbnf: 'root ::= [a-z]{9}'}}, greedy]}
plugins:
  w: {source: none, config: {n: 007}, files: {note: note.txt}}
output: {sinks: [{plugin: w, captures: [mean, x]}]}
on_error: skip
";

fn witnessed(source: &str, sets: &[&str]) -> (Work, Run) {
    let work = Work::with_tiny_model();
    work.write("note.txt", "hi");
    let run = work.run(PIPELINE, &[&[format!("plugins.w.source={source}").as_str()], sets].concat());
    (work, run)
}

fn check(source: &str, sets: &[&str]) {
    let (_, run) = witnessed(source, sets);
    let (results, x, every) = (run.lines("results.jsonl"), run.array("x"), run.array("every"));
    assert_eq!(results[3]["error"], "capture `x`: plugin `w`: not this one");
    assert_eq!(results[3]["plugins"], json!({"w": {"selector": ["select"]}}));
    assert_eq!(run.results("finish"), json!(["plugin", "plugin", "plugin", null, "length"]));

    let mut calls = vec![json!({
        "config": {"n": "007"}, "model": ["llama", 3, 32, 259, 2048],
        "captures": [["x", 32, [2, 0]], ["mean", 32, [2, 0]]], "note": b"hi",
    })];
    for (number, result) in results.iter().enumerate() {
        let span = |name: &str| {
            let [start, count] = [0, 1].map(|index| result["frames"][name][index].as_u64().unwrap() as usize);
            start..start + count
        };
        for name in ["x", "mean"] {
            for frame in span(name) {
                let mut origin = run.lines(&format!("{name}.index.jsonl")).remove(frame);
                origin.as_object_mut().unwrap().remove("count");
                let values = run.array(name).slice(s![frame, .., ..]).iter().copied().collect::<Vec<_>>();
                calls.push(json!({"capture": name, "origin": origin, "values": values}));
            }
        }
        let mut outcome = result.clone();
        outcome.as_object_mut().unwrap().remove("plugins");
        calls.push(json!({"tokens": result["prompt_tokens"], "ids": result["prompt_token_ids"], "outcome": outcome}));
        if number == 3 {
            continue;
        }

        // The selector is asked about each of its picks in order, and what it drops is gone.
        let (length, generated) = (result["usage"]["prompt"].as_u64().unwrap() as usize, (number + 2).min(5));
        let asked: Vec<_> = (1..length).step_by(2).chain(length..length + generated).collect();
        let notes =
            [json!("select")].into_iter().chain(asked.iter().map(|position| json!(position))).chain([json!("retain")]);
        assert_eq!(result["plugins"]["w"]["selector"], Json::from_iter(notes));
        let kept: Vec<_> = asked.into_iter().filter(|position| ![3, 5].contains(position)).collect();
        let rows = |positions: &[usize]| every.slice(s![span("every"), .., ..]).select(ndarray::Axis(0), positions);
        assert_eq!(x.slice(s![span("x"), .., ..]), rows(&kept));
        let mean = rows(&[&kept[..], &[3]].concat()).mean_axis(ndarray::Axis(0)).unwrap().insert_axis(ndarray::Axis(0));
        assert_equal(run.array("mean").slice(s![span("mean"), .., ..]), mean.view());

        // The stop condition sees each token with its frame. The last keeps both, and its text is withheld.
        let mut answer = String::new();
        let checks = (0..generated).map(|index| {
            answer += result["tokens"][index].as_str().unwrap();
            json!([
                length + index,
                result["token_ids"][index],
                result["tokens"][index],
                false,
                answer,
                rows(&[length + index])[[0, 0, 0]]
            ])
        });
        assert_eq!(result["plugins"]["w"]["stop"], Json::from_iter(checks));
        let halted = result["finish"] == "plugin";
        assert_eq!(result["text"], answer[..generated - usize::from(halted)]);
        assert_eq!(result["stopped_by"], if halted { json!({"plugin": "w", "reason": "enough"}) } else { json!(null) });
    }
    calls.push(json!("close"));
    assert_eq!(run.lines("plugins/w/calls.jsonl"), calls);
}

#[test]
fn calls_are_right_and_in_order_however_the_work_is_batched() {
    for session in ["session={}", "session={batch: 3, cache: 24}", "session={fast: false}"] {
        check(&built("plugins/test-guests/witness"), &[session]);
    }
}

/// The fixtures are never rebuilt: they stand for users' compiled plugins.
#[test]
fn plugins_built_against_version_1_0_still_run() {
    for fixture in ["witness-component.wasm", "witness-module.wasm"] {
        check(repo("tests/fixtures/plugins-1.0").join(fixture).to_str().unwrap(), &[]);
    }
}

#[test]
fn a_replay_gives_a_sink_what_the_live_run_did() {
    let source = built("plugins/test-guests/witness");
    let (work, run) = witnessed(&source, &["output.dtype=f16"]);
    let common = [
        "plugin",
        "test",
        &source,
        "--run",
        run.dir.to_str().unwrap(),
        "--file",
        "note=note.txt",
        "--config",
        r#"{"n": "007"}"#,
    ];
    let lines =
        json_lines(&work.tapline(&[&common[..], &["--capture", "x", "--capture", "mean", "--out", "again"]].concat()));
    assert_eq!(work.open("again").bytes("calls.jsonl"), run.bytes("plugins/w/calls.jsonl"));
    assert_eq!(lines[1]["halted"], json!([2, "enough"]));
    assert_mentions(lines[2]["error"].as_str().unwrap(), &["reads frames that the run does not have"]);
    let top = json_lines(&work.tapline(&[
        "plugin",
        "test",
        "builtin:top-norm",
        "--config",
        r#"{"k": 99}"#,
        "--run",
        common[4],
        "--capture",
        "every",
    ]));
    assert_eq!(top[2]["selected"], json!([0, 1, 2, 3, 4]));

    let manifest = run.manifest();
    assert_eq!(
        manifest["plugins"]["w"]["files"]["note"],
        "8f434346648f6b96df89dda901c5176b10a6d83961dd3c1ac88b59b2dc327aa4"
    );
    let results = String::from_utf8(run.bytes("results.jsonl")).unwrap();
    let damage: [(_, Vec<u8>, _); 4] = [
        ("x.npy", run.bytes("x.npy")[..300].into(), "fewer frames"),
        ("results.jsonl", results.split_once('\n').unwrap().1.into(), "disagrees"),
        ("results.jsonl", results.split_once('\n').unwrap().0.into(), "disagrees"),
        ("manifest.json", manifest.to_string().replace("x.index.jsonl", "../note.txt").into(), "outside it"),
    ];
    for (file, content, message) in damage {
        let whole = run.bytes(file);
        std::fs::write(run.dir.join(file), content).unwrap();
        assert_mentions(&work.tapline(&common).stderr, &[message]);
        std::fs::write(run.dir.join(file), whole).unwrap();
    }
}

#[test]
fn wrong_wiring_is_refused_before_anything_is_written() {
    let work = Work::with_tiny_model();
    let witness = std::fs::read(repo("tests/fixtures/plugins-1.0/witness-component.wasm")).unwrap();
    let versioned = |version: &str| {
        regex::bytes::Regex::new(r"(tapline:plugin/\w+@)1\.0\.0")
            .unwrap()
            .replace_all(&witness, format!("${{1}}{version}").as_bytes())
            .into_owned()
    };
    work.write("newer.wasm", versioned("1.7.0"));
    work.write("text.wasm", "not wasm");
    work.write("empty.wasm", b"\0asm\x0d\0\x01\0");
    work.write("module.wasm", b"\0asm\x01\0\0\0");
    work.write("cut.wasm", &witness[..witness.len() / 2]);
    let sink = |plugin: &str| {
        format!("capture: {{x: {{layers: 0}}}}\noutput: {{sinks: [{{plugin: p}}]}}\nplugins:\n  p: {plugin}")
    };
    let monitor = |capture| {
        format!(
            "capture: {{x: {capture}}}\ngenerate: {{stop: {{plugin: p}}}}\nplugins:\n  p: {{source: 'builtin:loop-stop'}}"
        )
    };
    let tails = [
        sink("{source: text.wasm}"),
        sink("{source: empty.wasm}"),
        sink("{source: module.wasm}"),
        sink("{source: newer.wasm}"),
        sink("{source: .}"),
        sink("{source: 'builtin:stat'}"),
        sink("{source: 'builtin:top-norm'}"),
        sink("{source: 'builtin:stats', config: {k: 1}}"),
        sink("{source: 'builtin:stats', files: {a: absent.npz}}"),
        sink("{source: 'builtin:stats', limits: {memory: 256}}"),
        sink("{source: 'builtin:top-activations'}"),
        sink("{source: 'builtin:stats'}\n  q: {source: 'builtin:stats'}"),
        monitor("{layers: 0}"),
        monitor("{layers: 0, tokens: generated, pool: mean}"),
        "capture: {x: {layers: 0, tokens: {plugin: p}}}".into(),
        "capture: {x: {layers: 0, save: false}}".into(),
    ];
    insta::assert_snapshot!(crate::mistakes::messages(&work, &tails.each_ref().map(String::as_str)));
    assert_mentions(&crate::mistakes::messages(&work, &[&sink("{source: cut.wasm}")]), &["cut.wasm is damaged"]);
}

#[test]
fn machine_code_is_compiled_once_into_the_disk_cache() {
    let work = Work::new().with_own_caches();
    let entries = || {
        json_lines(&work.tapline(&["plugin", "test", "builtin:sentence-ends"]));
        let files = glob::glob(work.path("cache/wasmtime/modules/*/*").to_str().unwrap()).unwrap().map(Result::unwrap);
        files
            .filter(|file| file.extension().is_none())
            .map(|file| (file.metadata().unwrap().modified().unwrap(), file))
            .collect::<Vec<_>>()
    };
    let first = entries();
    assert_eq!((first.len(), entries()), (1, first));
}
