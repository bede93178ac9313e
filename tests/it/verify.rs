//! `--verify`.

use serde_json::json;

use crate::support::*;

fn verify(work: &Work, yaml: &str, sets: &[&str]) -> Exit {
    work.try_run_file(&work.write("p.yaml", yaml), &["--verify", "3"], sets)
}

#[test]
fn the_bound_follows_the_weights_and_a_sound_run_is_within_it() {
    let (work, file) = (Work::new(), repo("pipelines/data/statements.csv"));
    let prompts = json!({"file": file, "template": "{{ statement }}"});
    let yaml =
        json!({"model": {"source": SMOL}, "prompts": prompts, "capture": {"x": {"layers": [7, 14, -1], "save": true}}})
            .to_string();
    for (weights, bound) in [("f16", 5e-3), ("q8_0", 0.15)] {
        let exit = verify(&work, &yaml, &[&format!("model.weights={weights}")]);
        assert_mentions(&exit.stderr, &["verified 9 rows of 3 prompts: the worst error is"]);
        let verified = &work.finished(exit).manifest()["verified"];
        eprintln!("{weights}: {verified}");
        assert_eq!((&verified["bound"], &verified["passed"]), (&json!(bound), &json!(true)));
        assert!((0.0..bound).contains(&verified["worst"].as_f64().unwrap()));
    }
}

#[test]
fn generated_frames_are_compared_too() {
    let yaml = "model: {source: tiny.gguf}\nprompts: {items: [a, bc, def, ghij]}\noutput: {dtype: bf16}
generate: {max_tokens: 5, sampler: [{temperature: 1}], seed: 1, draft: {kind: ngram}}\ncapture: {x: {layers: 0, tokens: generated}}";
    let work = Work::with_tiny_model();
    let verified = &work.finished(verify(&work, yaml, &[])).manifest()["verified"];
    assert_eq!([&verified["prompts"], &verified["diverged"], &verified["rows"]], [3, 0, 15]);
    // The reference is not rounded, so the error is that of the stored type, which the bound allows for.
    for (dtype, rounding) in [("bf16", 2f64.powi(-8)), ("f16", 2f64.powi(-11))] {
        let verified = &work.finished(verify(&work, yaml, &[&format!("output.dtype={dtype}")])).manifest()["verified"];
        assert!((verified["bound"].as_f64().unwrap() - 5e-3 - rounding).abs() < 1e-7, "{verified}");
        assert!(verified["worst"].as_f64().unwrap() > rounding / 10.0, "{verified}");
    }
    let without_frames = work.finished(verify(&work, yaml, &["capture=null"])).manifest();
    assert_eq!(without_frames["verified"]["passed"], true);
}

#[test]
fn the_reference_takes_no_shortcut_and_none_of_our_kernels() {
    let mut work = Work::with_tiny_model();
    work.set_env("TAPLINE_LOG", "tapline=trace,llama_cpp=debug");
    let yaml = "model: {source: tiny.gguf, device: cpu}\nprompts: {items: [ab, abc, abcd]}\ncapture: {x: {layers: 0}}";
    let log = verify(&work, yaml, &["session.cache_type=f16"]).stderr;
    let (run, reference) = log.split_once("left early").unwrap();
    assert_mentions(run, &["tapline's attention kernel", "K (f16)"]);
    assert_mentions(reference, &["K (f32)"]);
    assert!(!reference.contains(" kernel computes"), "{reference}");
    assert_eq!([reference.matches("ran to the end").count(), reference.matches("left early").count()], [3, 0]);
}

#[test]
fn a_run_that_is_off_fails_and_says_where() {
    // With an f16 cache, ggml's short passes sum attention in f16. The plain path has an f32 cache.
    let prompts = json!({"items": [{"token_ids": ids(1, 1000)}]});
    let session = json!({"cache_type": "f16", "kernels": "stock", "batch": 16, "ubatch": 512});
    let yaml = json!({"model": {"source": GPT2, "weights": "f32"}, "session": session, "prompts": prompts, "capture": {"x": {"layers": 9, "tokens": "prompt"}}});
    let work = Work::new();
    let exit = verify(&work, &yaml.to_string(), &["model.gpu_layers=0"]);
    assert_eq!(exit.status, 1, "{}", exit.stderr);
    assert_mentions(&exit.stderr, &["`x`, resid_post at layer 9", "does not agree with the plain path"]);
    assert_eq!(work.open(exit.stdout.trim()).manifest()["verified"]["passed"], false);
}

#[test]
fn prompts_without_frames_are_passed_over_and_nothing_to_compare_does_not_pass() {
    let yaml = "model: {source: tiny.gguf}\ncapture: {x: {layers: 0, tokens: {plugin: ends}}}
plugins: {ends: {source: builtin:sentence-ends}}\nprompts: {items: [no end here, Yes it ends., And so does this.]}";
    let work = Work::with_tiny_model();
    let verify = |limit| work.try_run_file(&work.write("p.yaml", yaml), &["--verify", "1"], &[limit]);
    assert_mentions(&verify("prompts.limit=3").stderr, &["verified 1 rows of 1 prompts"]);
    let exit = verify("prompts.limit=1");
    assert_eq!(exit.status, 1);
    assert_mentions(&exit.stderr, &["--verify found nothing to compare"]);
}

#[test]
fn an_exact_run_of_quantised_weights_is_checked_against_states_that_are_not_rounded_either() {
    let yaml = json!({
        "model": {"source": SMOL, "weights": "q4_k_m", "device": "cpu"},
        "prompts": {"items": ["The town of Badelki lies in Chile."]},
        "capture": {"x": {"layers": "all", "tokens": "prompt"}},
    });
    let work = Work::new();
    let worst = |precision: &str| {
        let exit = verify(&work, &yaml.to_string(), &[&format!("session.precision={precision}")]);
        work.finished(exit).manifest()["verified"]["worst"].as_f64().unwrap()
    };
    let [exact, fast] = ["exact", "fast"].map(worst);
    assert!(exact < 1e-4 && fast > 5e-3, "{exact} and {fast}");
}
