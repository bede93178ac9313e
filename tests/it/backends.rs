//! Finding GPU backends, placing layers, and what tapline does around a GPU. These run on mock GPUs.

use std::fs;
use std::process::Command;

use serde_json::{Value as Json, json};
use tapline::llama::gguf::Value;

use crate::support::mock_gpu::{GIB, library};
use crate::support::tiny::Tiny;
use crate::support::*;

const TINY: &str = "
model: {source: tiny.gguf}
prompts: {items: [abab, abab abba, b]}
capture: {x: {layers: [0, 1], tokens: prompt}}
";

fn on_cpu(work: &Work, yaml: &str, sets: &[&str]) -> Run {
    work.run(yaml, &[sets, &["model.gpu_layers=0"]].concat())
}

/// A run, and the lines that the mock GPUs logged.
fn logged(work: &mut Work, yaml: &str, sets: &[&str]) -> (Run, Vec<String>) {
    work.set_env("TAPLINE_LOG", "llama_cpp=debug");
    let exit = work.try_run(yaml, sets);
    let lines = Vec::from_iter(exit.stderr.lines().filter_map(|line| Some(line.split_once("mock: ")?.1.to_owned())));
    (work.finished(exit), lines)
}

#[test]
fn a_backend_is_found_beside_the_program_and_never_in_the_working_folder() {
    let work = Work::with_tiny_model();
    fs::create_dir_all(work.path("prefix/bin")).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_tapline"), work.path("prefix/bin/tapline")).unwrap();
    let device = |backends: &str| {
        let mut command = Command::new(work.path("prefix/bin/tapline"));
        command.args(["inspect", "tiny.gguf", "--json"]).current_dir(work.path(""));
        let output = command.env("MOCK_GPUS", GIB.to_string()).env("TAPLINE_BACKENDS", backends).output().unwrap();
        serde_json::from_slice::<Json>(&output.stdout).unwrap()["device"].take()
    };
    let mock = fs::read(library("mock")).unwrap();
    for name in ["libtapline-cuda.so", "libggml-cuda.so", "here/libtapline-cuda.so"] {
        work.write(name, &mock);
    }
    for backends in ["", ".", ":", "here"] {
        assert_eq!(device(backends), "CPU");
    }
    assert_eq!(device(work.path("here").to_str().unwrap()), "CUDA0 (mock)");
    for place in ["prefix/bin/libtapline-cuda.so", "prefix/lib/tapline/libtapline-vulkan.so"] {
        let path = work.write(place, &mock);
        assert_eq!(device(""), "CUDA0 (mock)");
        fs::remove_file(path).unwrap();
    }
}

#[test]
fn a_backend_that_cannot_be_used_leaves_the_cpu_and_says_why() {
    let work = Work::with_tiny_model().with_mock_gpus(&[]);
    for (bytes, why) in [
        (fs::read(library("mock")).unwrap(), "the cuda backend found no GPU"),
        (fs::read(library("foreign")).unwrap(), "was built for another version of tapline"),
        (b"not a library".to_vec(), "the cuda backend cannot be loaded"),
    ] {
        work.write("backends/libtapline-cuda.so", bytes);
        assert_eq!(work.run(TINY, &[]).manifest()["device"], "CPU");
        assert_mentions(&work.ok("inspect tiny.gguf"), &[why]);
        assert_mentions(&work.refused(2, TINY, &["model.gpu_layers=1"]), &["a GPU was asked for", why]);
    }
}

#[test]
fn layers_go_to_one_gpu_if_they_fit_and_else_as_far_as_there_is_room() {
    // In f16 each of the 30 blocks has 6.8 MiB, and the head 54 MiB.
    let yaml = format!(
        "model: {{source: '{SMOL}'}}\nprompts: {{items: [Oslo is a city.]}}\ncapture: {{x: {{layers: [1, 28]}}}}"
    );
    let expected = on_cpu(&Work::new(), &yaml, &[]).array("x");
    for (mebibytes, device, layers) in [
        (&[1000, 1000][..], "CUDA0 (mock)", 31),
        (&[500, 1000], "CUDA1 (mock)", 31),
        (&[250, 250], "CUDA0 (mock), CUDA1 (mock)", 31),
        (&[200], "CUDA0 (mock), CPU", 18),
        (&[40], "CPU", 0),
    ] {
        let work = Work::new().with_mock_gpus(&Vec::from_iter(mebibytes.iter().map(|size| size << 20)));
        let exit = work.try_run(&yaml, &[]);
        assert_eq!(exit.stderr.contains("layers fit the free GPU memory"), layers < 31, "{}", exit.stderr);
        let run = work.finished(exit);
        let manifest = run.manifest();
        assert_eq!((&manifest["device"], &manifest["model"]["gpu_layers"]), (&json!(device), &json!(layers)));
        assert_eq!(manifest["fast_paths"]["early_exit"], !device.contains(','));
        assert_equal(run.array("x").view(), expected.view());
    }

    let work = Work::new().with_mock_gpus(&[GIB, GIB]);
    Tiny::new("llama").write_split(&work.path(""), "tiny");
    let both = work.run(TINY, &["model={source: tiny-00001-of-00002.gguf, device: [CUDA0, CUDA1]}"]);
    assert_eq!(both.manifest()["device"], "CUDA0 (mock), CUDA1 (mock)");
}

#[test]
fn a_sweep_frees_a_model_and_its_session_before_it_loads_the_next() {
    let mut work = Work::with_tiny_model().with_mock_gpus(&[GIB]);
    Tiny::new("qwen3").write(&work.path("other.gguf"));
    work.set_env("TAPLINE_LOG", "tapline=debug");
    let exit = work.try_run(TINY, &["sweep={model.source: [tiny.gguf, other.gguf]}"]);
    let events =
        Vec::from_iter(exit.stderr.lines().filter_map(|line| line.strip_suffix(" a model")?.rsplit(' ').next()));
    assert_eq!(events, ["loaded", "freed", "loaded", "freed"], "{}", exit.stderr);
}

#[test]
fn an_assistant_goes_to_the_gpus_of_the_model_whose_cache_it_reads() {
    let work = Work::new().with_mock_gpus(&[GIB, GIB]);
    ["gemma4", "gemma4-assistant"].iter().for_each(|name| Tiny::new(name).laconic().write(&work.path(name)));
    let yaml = "model: {source: gemma4}\nprompts: {items: [abab]}\ngenerate: {max_tokens: 8}";
    let draft = "generate.draft={kind: mtp, source: gemma4-assistant}";
    assert_eq!(work.run(yaml, &[draft]).results("token_ids"), on_cpu(&work, yaml, &[]).results("token_ids"));
    assert_mentions(&work.refused(2, yaml, &[draft, "generate.draft.gpu_layers=0"]), &["on the model's GPUs"]);
}

#[test]
fn a_pass_in_which_the_gpu_only_logs_a_failure_fails() {
    let prompts = id_prompts(&[ids(1, 8), ids(2, 8), ids(3, 8)]);
    // The first is read when ggml has waited for it, and the second through queued copies.
    for backend in ["MTL", "CUDA"] {
        for work_of in ["capture.x.layers=0", "generate.max_tokens=3"] {
            let mut work = Work::with_tiny_model().with_mock_gpus(&[GIB]);
            work.set_env("MOCK_BACKEND", backend);
            let yaml = "model: {source: tiny.gguf}\nsession: {sequences: 1}";
            assert_eq!(work.run(yaml, &[&prompts, work_of]).manifest()["counts"]["prompts"], 3);
            work.set_env("MOCK_FAIL_AT", "1");
            let exit = work.try_run(yaml, &[&prompts, work_of]);
            assert_eq!(exit.status, 1, "{}", exit.stderr);
            assert_mentions(&exit.stderr, &["cannot decode: the mock GPU's command buffer failed"]);
        }
    }
}

#[test]
fn when_a_worker_fails_its_jobs_end_with_the_cause_and_the_next_job_gets_right_rows() {
    let mut work = Work::with_tiny_model().with_mock_gpus(&[GIB]);
    work.set_env("MOCK_FAIL_IF", work.path("broken").to_str().unwrap());
    let yaml = "model: {source: ../tiny.gguf}\ncapture: {x: {layers: [0, 1], tokens: prompt}}\n";
    work.write("served/read.yaml", yaml);
    work.write("served/chat.yaml", format!("{yaml}generate: {{sampler: [{{logit_bias: {{a: 99}}}}, greedy]}}"));
    let (expected, host) = (on_cpu(&work, TINY, &[]).array("x"), work.serve());
    let read = || host.run("read", json!({"prompts": ["abab", "abab abba", "b"]}));

    let mut streams = [0, 1].map(|_| host.stream("chat", json!({"prompts": vec!["q"; 200]})));
    streams.iter_mut().for_each(|events| assert!(events.any(|(name, _)| name == "token")));
    work.write("broken", "");
    for events in streams {
        let (name, event) = events.last().unwrap();
        assert_eq!(name, "error");
        assert_mentions(event["error"]["message"].as_str().unwrap(), &["command buffer failed"]);
    }
    assert_mentions(&read().error(500), &["command buffer failed"]);

    fs::remove_file(work.path("broken")).unwrap();
    assert_equal(crate::host::array(&read().json(200)["captures"]["x"]).view(), expected.view());
    host.wait_for("the jobs' end", || (host.metric("jobs"), host.metric("sequences")) == (0, 0));
}

#[test]
fn cuda_is_waited_for_once_a_pass_unless_rows_are_changed() {
    let capture = "capture: {x: {layers: all, tokens: all}, y: {point: mlp_out, layers: all, tokens: all}}";
    let yaml = format!("model: {{source: tiny.gguf}}\nprompts: {{items: [abab, b]}}\n{capture}");
    let steer = "steer.s={vector: v.npy, layers: 1}";
    for (backend, sets, waits) in
        [("CUDA", &[][..], 1), ("CUDA", &[steer], 2), ("CUDA", &["generate.max_tokens=4"], 5), ("Vulkan", &[], 6)]
    {
        let mut work = Work::with_tiny_model().with_mock_gpus(&[GIB]);
        work.numpy("np.save('v.npy', np.linspace(-1, 1, 32, dtype='f4'))");
        work.set_env("MOCK_BACKEND", backend);
        let (run, log) = logged(&mut work, &yaml, sets);
        assert_eq!(log.iter().filter(|line| *line == "waited").count(), waits, "{backend}, {sets:?}: {log:?}");
        let expected = on_cpu(&work, &yaml, sets);
        ["x", "y"].iter().for_each(|name| assert_equal(run.array(name).view(), expected.array(name).view()));
    }
}

#[test]
fn every_token_of_the_last_layer_takes_whole_passes_and_only_the_logits_that_are_sampled() {
    let yaml = format!("model: {{source: '{SMOL}'}}\ncapture: {{x: {{layers: -1, tokens: prompt}}}}");
    // Logits of 341 rows are 64 MiB with this vocabulary.
    let prompts = id_prompts(&[ids(1, 200), ids(2, 200)]);
    let mut work = Work::new().with_mock_gpus(&[4 * GIB]);
    let (read, log) = logged(&mut work, &yaml, &[&prompts]);
    assert_eq!(Vec::from_iter(log.iter().filter(|line| *line != "waited")), ["pass of 400 rows, summed in f32"]);

    let (answered, log) = logged(&mut work, &yaml, &[&prompts, "generate.max_tokens=1", "session.precision=fast"]);
    assert_eq!(Vec::from_iter(log.iter().filter(|line| *line != "waited")), ["pass of 400 rows", "logits of 2 rows"]);
    let plain = on_cpu(&work, &yaml, &[&prompts, "generate.max_tokens=1", "session.fast=false"]);
    assert_eq!(answered.results("token_ids"), plain.results("token_ids"));
    assert_equal(read.array("x").view(), plain.array("x").view());
}

#[test]
fn workers_on_different_gpus_compute_at_the_same_time() {
    let mut work = Work::with_tiny_model().with_mock_gpus(&[GIB, GIB]);
    work.set_env("MOCK_MEET", "1");
    for name in ["CUDA0", "CUDA1"] {
        let model = format!("model: {{source: ../tiny.gguf, device: {name}}}");
        work.write(
            &format!("served/{name}.yaml"),
            format!("{model}\nsession: {{threads: 64}}\ncapture: {{x: {{layers: 0}}}}"),
        );
    }
    let host = &work.serve();
    std::thread::scope(|scope| {
        for name in ["CUDA0", "CUDA1"] {
            scope.spawn(move || host.run(name, json!({"prompts": ["ab"]})).json(200));
        }
    });
}

#[test]
fn when_another_program_has_the_memory_a_long_request_fails_alone() {
    let mut work = Work::new().with_mock_gpus(&[GIB]);
    Tiny::flat().set("llama.context_length", Value::U32(16_384)).write(&work.path("tiny.gguf"));
    // A cell takes 768 bytes, so 10,000 tokens do not fit.
    work.set_env("MOCK_TAKEN", &(GIB - 5_000_000).to_string());
    let session = "session: {ubatch: 16}\ncapture: {x: {layers: 0}}";
    work.write(
        "served/chat.yaml",
        format!("model: {{source: ../tiny.gguf}}\n{session}\ngenerate: {{max_tokens: 400}}"),
    );
    work.write("served/read.yaml", format!("model: {{source: ../tiny.gguf}}\n{session}"));
    let host = work.serve();
    let mut events = host.stream("chat", json!({"prompts": ["q"]}));
    events.find(|(name, _)| name == "token");
    let refusal = host.run("read", json!({"prompts": [{"token_ids": ids(1, 10_000)}]})).error(400);
    assert_mentions(&refusal, &["10000 tokens need", "which is not free", "out of memory", "`model.gpu_layers`"]);
    assert_eq!(events.filter(|(name, _)| name == "token").count(), 400);
    assert_eq!(host.metric("decoded_tokens_total"), 2 + 399);
    host.run("read", json!({"prompts": ["ab"]})).json(200);
}
