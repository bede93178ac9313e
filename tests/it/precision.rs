//! `session.precision`, `cache_type` and `kernels`.

use ndarray::s;
use serde_json::Value as Json;

use crate::support::*;

#[test]
fn each_setting_is_recorded_and_costs_no_more_accuracy_than_its_rounding() {
    let expected = read_f16(&repo("tests/reference/smollm2.npy"));
    let prompts = format!("prompts.items={}", read_json(repo("tests/reference/smollm2.json"))["prompts"]);
    let yaml = format!("model: {{source: '{SMOL}', device: cpu}}\ncapture: {{x: {{layers: all, tokens: prompt}}}}");
    let (work, mut seen) = (Work::new(), Vec::new());
    for (session, recorded, bound) in [
        ("", ["exact", "f32", "tapline"], TOLERANCE),
        ("kernels: stock", ["exact", "f32", "stock"], TOLERANCE),
        ("precision: fast", ["fast", "f16", "tapline"], 2e-2),
        ("precision: fast, cache_type: q8_0", ["fast", "q8_0", "tapline"], 0.15),
    ] {
        let run = work.run(&yaml, &[&prompts, &format!("session={{{session}}}"), "model.gpu_layers=0"]);
        assert_eq!(["precision", "cache_type", "kernels"].map(|key| run.manifest()["session"][key].take()), recorded);
        let worst = row_errors(run.array("x").view(), expected.slice(s![.., ..30, ..])).into_iter().fold(0.0, f32::max);
        eprintln!("{session}: {worst:.1e}");
        // A CPU that multiplies in bf16 has the bound that `--verify` gives that type.
        let is_bf16 = session.contains("fast") && run.manifest()["cpu"].as_str().unwrap().ends_with("bf16");
        let bound = if is_bf16 { bound.max(4e-2) } else { bound };
        assert!(worst < bound && !seen.contains(&run.bytes("x.npy")), "{session}: {worst}");
        seen.push(run.bytes("x.npy"));
    }
}

#[test]
fn a_quantised_cache_is_refused_for_heads_that_it_cannot_hold() {
    let yaml =
        "model: {source: tiny.gguf}\nprompts: {items: [a]}\ncapture: {x: {layers: 0}}\nsession: {cache_type: q8_0}";
    assert_mentions(&Work::with_tiny_model().refused(2, yaml, &[]), &["`cache_type` is q8_0", "does not divide"]);
}

#[test]
fn a_tensor_that_passes_check_is_the_same_tensor_in_the_run() {
    let work = Work::new();
    let listed: Json = serde_json::from_str(&work.ok(&format!("inspect {SMOL} --json"))).unwrap();
    let names =
        listed["tensors"].as_array().unwrap().iter().filter(|it| it["layers"].as_array().unwrap().contains(&1.into()));
    let names = Vec::from_iter(names.map(|it| it["name"].as_str().unwrap().replace("{layer}", "1")));
    let yaml = |numbers: &[usize]| {
        let captures = numbers.iter().map(|&it| format!("  t{it}: {{tensor: '{}', tokens: prompt}}\n", names[it]));
        format!(
            "model: {{source: '{SMOL}'}}\nprompts: {{items: [Oslo is a city.]}}\ncapture:\n{}",
            String::from_iter(captures)
        )
    };
    let all = Vec::from_iter(0..names.len());
    let expected = work.run(&yaml(&all), &[]);

    for session in ["session.cache_type=f16", "session.cache_type=q8_0", "session.kernels=stock"] {
        work.write("p.yaml", yaml(&all));
        let problems = work.tapline(&["check", "p.yaml", "--set", session]).stderr;
        let is_refused = |name: &str| problems.contains(&format!("`{name}` at layer 1 is"));
        let passed = Vec::from_iter(all.iter().copied().filter(|&it| !is_refused(&names[it])));
        assert!(passed.len() > 10 && is_refused("kqv_out-1") == session.ends_with("q8_0"), "{session}: {problems}");
        let run = work.run(&yaml(&passed), &[session]);
        for number in passed {
            let [found, expected] = [&run, &expected].map(|run| run.array(&format!("t{number}")));
            let worst = row_errors(found.view(), expected.view()).into_iter().fold(0.0, f32::max);
            assert!(worst < 0.15, "{session}, {}: {worst}", names[number]);
        }
    }
}

#[test]
fn logits_can_be_captured_beside_the_rows_that_need_none() {
    let capture = "capture: {x: {tensor: result_output, tokens: all}, y: {point: final_norm, tokens: all}}";
    let yaml = format!(
        "model: {{source: tiny.gguf}}\nprompts: {{items: [abab, abba ab]}}\ngenerate: {{max_tokens: 3}}\n{capture}"
    );
    let work = Work::with_tiny_model();
    let [fast, plain] = ["session.fast=true", "session.fast=false"].map(|set| work.run(&yaml, &[set]));
    ["x", "y"].iter().for_each(|name| assert_equal(fast.array(name).view(), plain.array(name).view()));
}
