//! The bundled plugins on the real model, against NumPy.

use serde_json::json;
use sha2::Digest;

use super::*;

fn smol(rest: &str) -> String {
    format!("model: {{source: '{SMOL}'}}\n{rest}")
}

#[test]
fn dist_is_built_from_the_present_sources() {
    let sums = std::fs::read_to_string(repo("plugins/dist/SHA256SUMS")).unwrap();
    let listing = Work::new().tapline(&["plugin", "list"]).stdout;
    let names = listing.lines().map(|line| line.split([':', ' ']).nth(1).unwrap());
    let patterns = names.flat_map(|name| [format!("plugins/{name}/**/*"), format!("plugins/dist/{name}.wasm")]);
    let patterns = patterns.chain(["wit/*", "plugins/Cargo.*", "plugins/common/**/*"].map(String::from));
    let files = patterns.flat_map(|pattern| glob::glob(repo(&pattern).to_str().unwrap()).unwrap().map(Result::unwrap));
    let mut files: Vec<_> = files
        .filter(|file| file.is_file() && !file.ends_with("plugin.wasm"))
        .map(|file| file.display().to_string())
        .collect();
    files.sort();
    let line = |file: &String| {
        let hash: String =
            sha2::Sha256::digest(std::fs::read(file).unwrap()).iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{hash}  {}\n", Path::new(file).strip_prefix(repo("")).unwrap().display())
    };
    assert!(files.iter().map(line).collect::<String>() == sums, "plugins/dist is stale; run `make plugins`");
}

#[test]
fn stats_agrees_with_the_same_sums_over_the_array() {
    let work = Work::new();
    let run = work.run_example("plugins", &["output.dir=null", "output.dtype=f16", "capture.resid.save=true"]);
    let script = format!(
        "x = np.load('{0}/resid.npy').astype(float)
assert np.allclose(np.load('{0}/plugins/stats/resid.mean.npy'), x.mean(0), rtol=1e-9, atol=1e-9)
assert np.allclose(np.load('{0}/plugins/stats/resid.variance.npy'), x.var(0), rtol=1e-9, atol=1e-9)
print(len(x))",
        run.dir.display()
    );
    assert_eq!(
        read_json(run.dir.join("plugins/stats/stats.json")),
        json!({"resid": {"frames": work.numpy(&script), "layers": [7, 14]}})
    );
    let unsaved = work.run_example("plugins", &["output.dtype=f16"]);
    assert!(!unsaved.dir.join("resid.npy").exists());
    assert_eq!(unsaved.bytes("plugins/stats/resid.mean.npy"), run.bytes("plugins/stats/resid.mean.npy"));
}

#[test]
fn probe_stop_halts_at_the_token_that_an_offline_calculation_predicts() {
    let work = Work::new();
    let yaml = smol(
        "prompts: {items: [Once upon a time, The recipe needs, 'def add(a, b):']}
capture: {x: {layers: [3, 14], tokens: generated}}
generate: {max_tokens: 24}",
    );
    let free = work.run(&yaml, &["output.dir=free"]);
    // A probe for "like the later tokens of the first two answers".
    let predicted = work.numpy(
        "x = np.load('free/x.npy')[:, 1].astype(float).reshape(3, 24, -1)
on, off = x[:2, 12:].mean((0, 1)), np.concatenate([x[0, :12], x[1, :12], x[2]]).mean(0)
w = (8 * (on - off) / ((on - off) ** 2).sum()).astype('f4')
b = -w @ (on + off) / 2
np.savez_compressed('probe.npz', weights=w, bias=b, layer=14)
np.savez('narrow.npz', weights=w[:9], bias=b, layer=14)
s, smooth = np.zeros(3), []
for p in (1 / (1 + np.exp(-(x @ w + b)))).T:
    s = 0.6 * s + 0.4 * p
    smooth.append(s)
smooth = np.array(smooth).T
assert abs(smooth - 0.8).min() > 1e-3
print(json.dumps([[int((s >= 0.8).argmax()) if s.max() >= 0.8 else None, s.tolist()] for s in smooth]))",
    );
    let plugin = "plugins.m={source: 'builtin:probe-stop', config: {capture: x, threshold: 0.8, smoothing: 0.6}, files: {probe: probe.npz}}";
    let sets = [plugin, "generate.stop=[{plugin: m}]"];
    let run = work.run(&yaml, &sets);
    assert_eq!(run.results("finish"), json!(["plugin", "plugin", "length"]));
    for ((result, free), prediction) in
        run.lines("results.jsonl").iter().zip(free.lines("results.jsonl")).zip(predicted.as_array().unwrap())
    {
        let last = prediction[0].as_u64().unwrap_or(23) as usize;
        assert_eq!(result["token_ids"].as_array().unwrap()[..], free["token_ids"].as_array().unwrap()[..=last]);
        assert!(
            (result["plugins"]["m"]["score"].as_f64().unwrap() - prediction[1][last].as_f64().unwrap()).abs() < 1e-3
        );
    }
    let refused = |set| work.refused(2, &yaml, &[&sets[..], &[set]].concat());
    assert_mentions(&refused("plugins.m.files.probe=narrow.npz"), &["the probe has 9 weights, but `x` has width 576"]);
    assert_mentions(&refused("capture.x.layers=3"), &["does not have layer 14"]);
}

#[test]
fn loop_stop_halts_a_loop_and_lets_prose_be() {
    let yaml = smol(
        "prompts: {items: [Say]}
capture: {x: {layers: 14, tokens: generated, save: false}}
generate: {stop: {plugin: l}}
plugins: {l: {source: 'builtin:loop-stop'}}",
    );
    let looping =
        Work::new().run(&yaml, &[&forcing(&" I am so very sorry.".repeat(12))]).lines("results.jsonl").remove(0);
    assert_eq!(looping["stopped_by"]["reason"], "the hidden states repeat with a period of 6");
    assert!((18..48).contains(&looping["usage"]["generated"].as_u64().unwrap()), "{looping}");
    let prose = " The ferry left at dawn, and by noon we saw the island. The town was small, and the people were kind. We stayed a week.";
    assert_eq!(Work::new().run(&yaml, &[&forcing(prose)]).results("finish"), json!(["eos"]));
}

#[test]
fn sentence_ends_picks_the_token_that_ends_each_sentence() {
    let yaml = smol("capture: {x: {layers: 0, tokens: {plugin: s}}}\nplugins: {s: {source: 'builtin:sentence-ends'}}");
    let items =
        json!(["Dr. Lee paid 3.50 at a.b today. Why? She said \"Stop!\" Then... it ended.", "no end", "雨だ。はい"]);
    let run = Work::new().run(&yaml, &[&format!("prompts.items={items}")]);
    assert_eq!(run.index("x", "text"), json!([".", "?", "!\"", "...", ".", "。"]));
    assert_eq!(run.results("frames")[1], json!({"x": [5, 0]}));
}

#[test]
fn top_norm_and_top_activations_agree_with_numpy() {
    let work = Work::new();
    work.numpy("np.save('d.npy', np.random.default_rng(0).normal(size=(2, 576)))");
    let yaml = smol(
        "prompts: {items: [The cat sat on the mat and, Rain is likely in the north of]}
capture:
  all: {layers: [5, 14], tokens: all}
  top: {layers: [5, 14], tokens: {plugin: n}}
generate: {max_tokens: 6}
plugins:
  n: {source: 'builtin:top-norm', config: {k: 3, layer: 5, skip: 1, generated: true}}
  t: {source: 'builtin:top-activations', config: {k: 4, context: 2}, files: {directions: d.npy}}
output: {dir: out, sinks: [{plugin: t, captures: [all]}]}",
    );
    let run = work.run(&yaml, &[]);
    let expected = work.numpy("x, index = np.load('out/all.npy').astype(float), [json.loads(line) for line in open('out/all.index.jsonl')]
norms = np.linalg.norm(x[:, 0], axis=1).reshape(2, -1)
top = [int(p) + 1 for n in norms for p in sorted(np.argsort(-n[1:])[:3])]
text = lambda f, a, b: ''.join(i['text'] for i in index if i['prompt'] == f['prompt'] and a <= i['position'] - f['position'] <= b)
hit = lambda f: [f['prompt'], f['position'], text(f, -2, -1), f['text'], text(f, 1, 2)]
print(json.dumps([top, [[hit(index[i]) for i in np.argsort(-x[:, 1] @ d)[:4]] for d in np.load('d.npy')]]))",
    );
    assert_eq!(run.index("top", "position"), expected[0]);
    let hits = |line: &Json| -> Json {
        let fields = |hit: &Json| {
            Json::from_iter(["prompt", "position", "before", "token", "after"].map(|key| hit[key].clone()))
        };
        line["top"].as_array().unwrap().iter().map(fields).collect()
    };
    assert_eq!(Json::from_iter(run.lines("plugins/t/top.jsonl").iter().map(hits)), expected[1]);
}

#[test]
fn a_prompt_in_which_a_selector_picks_nothing_takes_no_step_deeper() {
    let mut work = Work::with_tiny_model();
    work.set_env("TAPLINE_LOG", "tapline::engine=trace");
    let yaml = "model: {source: tiny.gguf}\ncapture: {x: {layers: 0, tokens: {plugin: ends}}}\nsession: {sequences: 2}
plugins: {ends: {source: builtin:sentence-ends}}\nprompts: {items: [no end here, Yes it ends., nor here, Or so., or here]}";
    let exit = work.try_run(yaml, &[]);
    assert!(exit.stderr.contains("left early") && !exit.stderr.contains("ran to the end"), "{}", exit.stderr);
    assert_eq!(work.finished(exit).index("x", "prompt"), json!([1, 3]));
}

#[test]
#[cfg(target_os = "linux")]
fn plugins_start_under_a_limit_on_address_space() {
    let (mut work, path) = (Work::new(), repo("pipelines/plugins.yaml"));
    let free = work.run_example("plugins", &[]);
    work.run_with(&["sh", "-c", "ulimit -v 8000000; exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_tapline")]);
    assert!(work.finished(work.try_run_file(&path, &["--verify", "2"], &[])).files() == free.files());
    let checked = work.tapline(&["check", path.to_str().unwrap()]);
    assert_eq!((checked.status, checked.stderr.as_str()), (0, ""));
}
