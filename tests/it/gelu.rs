//! GELU against its definition, with Python's `math.erf` and `math.tanh` in f64.

use serde_json::{Value as Json, json};
use tapline::llama::gguf::Value;

use crate::support::tiny::Tiny;
use crate::support::*;

/// For each run, the worst error against each form, as a share of the input.
const ERRORS: &str = "
import math
erf, found = np.vectorize(math.erf), []
for folder in json.load(open('runs.json')):
    x, up, y = (np.load(f'{folder}/{name}.npy').astype(float) for name in ('x', 'up', 'y'))
    if x.shape != y.shape:
        x, up = np.split(x, 2, axis=-1)
    elif (x == up).all():
        up = 1
    assert x.min() < -10 and x.max() > 10
    forms = {'erf': erf(x / math.sqrt(2)), 'tanh': np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))}
    found.append({name: np.abs(y / (x * up) - (1 + form) / 2).max() for name, form in forms.items()})
print(json.dumps(found))";

/// Writes a model whose GELU gets inputs far from zero too. Returns a pipeline that captures those and its results.
fn prepare(work: &Work, architecture: &'static str, key: Option<&str>) -> String {
    let mut model = Tiny::new(architecture);
    for (_, values) in model.tensors.iter_mut().filter(|(info, _)| info.name.starts_with("blk.0.ffn_")) {
        values.iter_mut().for_each(|value| *value *= 5.0);
    }
    key.map(|form| model.set("tapline.gelu", Value::Text(form.into())));
    model.write(&work.path("tiny.gguf"));
    let [x, up, y] = match architecture {
        "gemma3" => ["ffn_gate-0", "ffn_up-0", "ffn_geglu-0"],
        "jina-bert-v2" => ["ffn_up-0", "ffn_up-0", "ffn_geglu-0"],
        "gptneox" | "phi2" => ["ffn_up_b-0", "ffn_up_b-0", "ffn_gelu-0"],
        _ => ["ffn_up-0", "ffn_up-0", "ffn_gelu-0"],
    }
    .map(|tensor| json!({"tensor": tensor, "tokens": "prompt"}));
    let prompts = json!({"items": [{"token_ids": ids(1, 101)}]});
    json!({"model": {"source": "tiny.gguf"}, "prompts": prompts, "capture": {"x": x, "up": up, "y": y}}).to_string()
}

/// Each run must have its form, and not the other.
fn assert_forms(work: &Work, runs: &[(Run, &str, String)]) {
    work.write("runs.json", Json::from_iter(runs.iter().map(|(run, ..)| json!(run.dir))).to_string());
    for ((run, form, case), errors) in runs.iter().zip(work.numpy(ERRORS).as_array().unwrap()) {
        let bound = if run.manifest()["device"] == "CPU" { 5e-7 } else { 2e-5 };
        let other = if *form == "erf" { "tanh" } else { "erf" };
        assert!(errors[form].as_f64().unwrap() < bound && errors[other].as_f64().unwrap() > 1e-4, "{case}: {errors}");
    }
}

#[test]
fn the_form_is_the_one_that_the_file_names_or_else_its_architectures() {
    let (work, mut runs) = (Work::new(), Vec::new());
    for (architecture, key, form) in [
        ("gptneox", None, "erf"),
        ("gptneox", Some("tanh"), "tanh"),
        ("falcon", None, "erf"),
        ("phi2", None, "tanh"),
        ("bert", None, "erf"),
        ("gemma3", None, "tanh"),
        ("gemma3", Some("erf"), "erf"),
        ("jina-bert-v2", None, "erf"),
    ] {
        let yaml = prepare(&work, architecture, key);
        // Passes of one size reuse the graph.
        for session in ["ubatch: 16, threads_batch: 3", "ubatch: 16, kernels: stock", "precision: fast"] {
            let run = work.run(&yaml, &[&format!("session={{{session}}}")]);
            runs.push((run, form, format!("{architecture}, {key:?}, {session}")));
        }
    }
    assert_forms(&work, &runs);
    assert_mentions(&work.refused(1, &prepare(&work, "bert", Some("relu")), &[]), &["`tapline.gelu` is `relu`"]);
}

#[test]
fn each_cpu_variant_has_both_forms() {
    let (mut work, mut runs) = (Work::new(), Vec::new());
    for form in ["erf", "tanh"] {
        let yaml = prepare(&work, "gptneox", Some(form));
        let listing: Json = serde_json::from_str(&work.ok("inspect tiny.gguf --json")).unwrap();
        for variant in listing["cpu_variants"].as_array().unwrap() {
            work.set_env("TAPLINE_CPU", variant.as_str().unwrap());
            runs.push((work.run(&yaml, &["model.gpu_layers=0"]), form, format!("{variant}, {form}")));
        }
    }
    assert_forms(&work, &runs);
}

#[test]
fn verification_has_the_same_form_and_no_table() {
    let work = Work::new();
    for form in ["erf", "tanh"] {
        let pipeline = work.write("p.yaml", prepare(&work, "gptneox", Some(form)));
        let sets = ["capture={x: {layers: all, tokens: prompt}}", "model.gpu_layers=0"];
        let verified = &work.finished(work.try_run_file(&pipeline, &["--verify", "1"], &sets)).manifest()["verified"];
        assert!(verified["worst"].as_f64().unwrap() < 5e-6, "{form}: {verified}");
    }
}
