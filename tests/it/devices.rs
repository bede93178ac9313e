//! Choosing a device. The tests that need a GPU are run by `make test-gpu`.

use serde_json::Value as Json;

use crate::support::*;

const TINY: &str = "
model: {source: tiny.gguf}
prompts: {items: [abab, abab abba, b]}
capture: {x: {layers: [0, 1], tokens: prompt}}
";

fn inspect(work: &Work, flags: &str) -> Json {
    serde_json::from_str(&work.ok(&format!("inspect tiny.gguf --json{flags}"))).unwrap()
}

#[test]
fn the_cpu_can_be_chosen_and_a_device_that_is_not_there_is_an_error() {
    let work = Work::with_tiny_model();
    assert_eq!(work.run(TINY, &["model={source: tiny.gguf, device: CPU}"]).manifest()["device"], "CPU");
    assert_eq!(inspect(&work, " --device cpu")["device"], "CPU");
    work.wrong("inspect tiny.gguf --device CUDA99", "the device `CUDA99` was asked for");
    for (keys, why) in [
        ("device: CUDA99", "the device `CUDA99` was asked for"),
        ("device: []", "the list is empty"),
        ("device: [cpu, CUDA0]", "`cpu` stands alone"),
        ("device: cpu, gpu_layers: 2", "`gpu_layers` asks for a GPU"),
        ("device: CUDA0, gpu_layers: 0", "`gpu_layers` is 0"),
    ] {
        assert_mentions(&work.refused(2, TINY, &[&format!("model={{source: tiny.gguf, {keys}}}")]), &[why]);
    }
}

#[test]
#[cfg(not(any(feature = "cuda", feature = "vulkan", target_os = "macos")))]
fn a_build_for_the_cpu_refuses_gpu_layers() {
    let work = Work::with_tiny_model();
    assert_mentions(&work.refused(2, TINY, &["model.gpu_layers=1"]), &["a GPU was asked for", "feature `cuda`"]);
    assert_eq!(inspect(&work, "")["gpus"], serde_json::json!([]));
}

/// Metal aborts at exit otherwise. A session holds its model, so it has gone too.
#[test]
fn every_command_frees_its_models_before_it_ends() {
    let mut work = Work::with_tiny_model();
    work.set_env("TAPLINE_LOG", "tapline=debug");
    let draft = "generate: {max_tokens: 2, draft: {kind: model, source: tiny.gguf, gpu_layers: 0}}";
    work.write("served/a.yaml", format!("{TINY}{draft}").replace("tiny.gguf", "../tiny.gguf"));
    let lines = ["inspect tiny.gguf", "check served/a.yaml", "run served/a.yaml --verify 1"];
    let failing = "run served/a.yaml --set capture.x.tokens.text=z";
    let logs = lines.into_iter().chain([failing]).map(|line| work.tapline(&Vec::from_iter(line.split(' '))).stderr);

    let mut host = work.serve();
    host.run("a", serde_json::json!({"prompts": ["ab"]})).json(200);
    host.terminate();
    assert!(host.wait().success());
    host.wait_for("the log", || host.log().contains("freed a model"));
    for log in logs.chain([host.log()]) {
        let [loaded, freed] = ["loaded a model", "freed a model"].map(|line| log.matches(line).count());
        assert!(loaded > 0 && freed == loaded, "{log}");
    }
}

#[test]
#[ignore = "needs a GPU; run by `make test-gpu`"]
fn a_gpu_gives_the_cpus_rows_and_exits_early_only_when_it_has_every_layer() {
    let work = Work::with_tiny_model();
    let gpu = inspect(&work, "")["gpus"][0].take();
    let [name, description] = ["name", "description"].map(|key| gpu[key].as_str().expect("there is a GPU"));
    let device = format!("{name} ({description})");
    assert_eq!(inspect(&work, &format!(" --device {}", name.to_lowercase()))["device"], device);

    let expected = work.run(TINY, &["model.gpu_layers=0"]).array("x");
    // The model has three blocks, and its head is a fourth layer.
    for layers in 1..=4 {
        let run = work.run(TINY, &[&format!("model.device={name}"), &format!("model.gpu_layers={layers}")]);
        assert_equal(run.array("x").view(), expected.view());
        let (manifest, is_whole) = (run.manifest(), layers == 4);
        assert_eq!(manifest["device"], format!("{device}{}", if is_whole { "" } else { ", CPU" }));
        assert_eq!(manifest["model"]["gpu_layers"], layers);
        // The manifest says so only if ggml computed no node after the exit.
        assert_eq!(manifest["fast_paths"]["early_exit"], is_whole);
    }
}

#[test]
#[ignore = "needs a GPU; run by `make test-gpu`"]
fn deep_into_a_long_prompt_a_gpus_rows_are_still_the_cpus() {
    let (work, text) = (Work::new(), String::from_iter((0..70).map(|day| format!("On day {day} it rained. "))));
    let capture = serde_json::json!({"x": {"layers": [0, 3], "tokens": {"positions": {"from": -100}}}});
    let yaml = serde_json::json!({"model": {"source": SMOL}, "prompts": {"items": [text]}, "capture": capture});
    let [gpu, cpu] = ["session.ubatch=24", "model.gpu_layers=0"].map(|set| work.run(&yaml.to_string(), &[set]));
    assert_equal(gpu.array("x").view(), cpu.array("x").view());
}
