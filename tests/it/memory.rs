//! `session.memory`, and how a session is sized, grown and given back.

use std::sync::Arc;

use serde_json::{Value as Json, json};
use tapline::engine::{
    CapturePlan, Collector, Engine, EngineOptions, Generation, Hooks, Job, Outcome, Pick, Plan, Point, Site,
};
use tapline::llama::{Chain, Draft, Drafter, Model, ModelOptions};
use tapline::prompt::Record;

use crate::support::tiny::Tiny;
use crate::support::*;

const TINY: &str = "model: {source: tiny.gguf}\ncapture: {x: {layers: all, tokens: all}}";
const MIB: u64 = 1 << 20;

/// The bytes planned and allocated.
fn memory(run: &Run) -> [u64; 2] {
    ["planned", "allocated"].map(|key| run.manifest()["memory"][key].as_u64().unwrap())
}

#[test]
fn a_cap_changes_the_sizes_and_not_the_rows() {
    let capture = "capture: {x: {layers: [3, -1], tokens: generated}}\ngenerate: {max_tokens: 4}";
    let (work, yaml) = (Work::new(), format!("model: {{source: '{SMOL}'}}\n{capture}"));
    let prompts = id_prompts(&[1, 2, 3, 4].map(|seed| ids(seed, 150)));
    let [free, capped] = ["session={}", "session.memory=48MiB"].map(|set| work.run(&yaml, &[&prompts, set]));
    let ([planned, allocated], session) = (memory(&capped), capped.manifest()["session"].take());
    assert!(allocated <= planned && planned <= 48 * MIB && memory(&free)[1] > 48 * MIB, "{planned}, {allocated}");
    assert_eq!([&session["memory"], &session["precision"], &session["cache_type"]], ["48MiB", "exact", "f32"]);
    assert!(session["cache"].as_u64() < free.manifest()["session"]["cache"].as_u64());
    assert_eq!(capped.results("token_ids"), free.results("token_ids"));
    assert_equal(capped.array("x").view(), free.array("x").view());
}

#[test]
fn the_plan_covers_what_is_allocated_for_every_kind_of_model() {
    let (work, prompts) = (Work::new(), id_prompts(&[ids(1, 1500), ids(2, 700), ids(3, 5)]));
    for architecture in ["llama", "qwen3moe", "gemma3", "gemma4", "qwen35", "mamba", "bert"] {
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        for session in ["", "kernels: stock", "precision: fast, ubatch: 2048"] {
            let tensor = if architecture == "bert" { "ffn_out-1" } else { "l_out-1" };
            let yaml = format!("model: {{source: tiny.gguf}}\ncapture: {{x: {{tensor: {tensor}}}}}");
            let run = work.run(&yaml, &[&prompts, &format!("session={{{session}}}")]);
            let [planned, allocated] = memory(&run);
            // Without the fixed allowance, which would hide any error on so small a model.
            assert!(
                0 < allocated && allocated <= planned - 8 * MIB,
                "{architecture}, {session}: {allocated} > {planned}"
            );
        }
    }
}

#[test]
fn a_prompt_that_cannot_fit_fails_alone_with_the_figures_and_the_key() {
    let work = Work::new();
    let yaml = format!("model: {{source: '{SMOL}'}}\nsession: {{memory: 32MiB}}\ncapture: {{x: {{layers: 0}}}}");
    let prompts = id_prompts(&[ids(1, 5), ids(2, 1000), ids(3, 200)]);
    let parts = ["1000 tokens need 5", "MiB of memory, but `session.memory` is 32MiB", "`session.cache_type`"];
    assert_mentions(&work.refused(1, &yaml, &[&prompts]), &[&["prompt 1"][..], &parts].concat());
    let exit = work.tapline(&["check", "pipeline.yaml", "--set", &prompts]);
    assert_eq!(exit.status, 2);
    assert_mentions(&exit.stderr, &["a prompt does not fit: 1000 tokens need"]);

    let run = work.run(&yaml, &[&prompts, "on_error=skip"]);
    assert_eq!(run.index("x", "prompt"), json!([0, 2]));
    assert_mentions(run.results("error")[1].as_str().unwrap(), &parts);
    assert_eq!(work.run(&yaml, &[&prompts, "session.cache_type=q8_0"]).index("x", "prompt"), json!([0, 1, 2]));

    // The reference has an f32 cache, which this cap would not hold.
    let flags = ["--verify", "3"];
    work.finished(work.try_run_file("pipeline.yaml".as_ref(), &flags, &[&prompts, "session.cache_type=q8_0"]));

    assert_mentions(&work.refused(1, &yaml, &["prompts.items=[a]", "session.memory=0B"]), &["1 tokens need"]);
    assert_mentions(&work.refused(2, &yaml, &["prompts.items=[a]", "session.memory=8"]), &["GiB"]);
}

#[test]
fn an_answer_that_outgrows_the_memory_fails_alone() {
    let work = Work::with_flat_model();
    let prompts = id_prompts(&[ids(1, 5), ids(2, 700)]);
    let run = work.run(FLAT, &[&prompts, "generate.max_tokens=600", "session.memory=9.3MiB", "on_error=skip"]);
    assert_eq!(run.results("finish")[0], "length");
    assert_mentions(run.results("error")[1].as_str().unwrap(), &["tokens need", "`session.memory`"]);
}

#[test]
fn sliding_layers_get_their_window_and_give_the_same_rows() {
    // The first two share more cells than a window's cache has, which llama.cpp would never reuse.
    let prompts = id_prompts(&[[ids(1, 1500), ids(2, 9)].concat(), [ids(1, 1500), ids(3, 30)].concat(), ids(4, 900)]);
    let work = Work::new();
    Tiny::new("llama").write(&work.path("tiny.gguf"));
    let sets = [&*prompts, "session.ubatch=32", "generate={max_tokens: 20, draft: {kind: ngram}}"];
    let [_, full] = memory(&work.run(TINY, &sets));
    for architecture in ["gemma3", "gemma4"] {
        Tiny::new(architecture).laconic().write(&work.path("tiny.gguf"));
        let (run, plain) =
            (work.run(TINY, &sets), work.run(TINY, &[&sets[..], &["session={fast: false, ubatch: 2048}"]].concat()));
        assert!(
            run.manifest()["fast_paths"]["prefix_tree"] == true && memory(&run)[1] < full * 3 / 4,
            "{:?}",
            memory(&run)
        );
        assert_equal(run.array("x").view(), plain.array("x").view());
    }
}

/// Generates for one prompt. After five steps a job with longer prompts joins, if `is_joined`.
/// Returns the first one's outcome and rows, the tokens decoded, and the sizes of the cache.
fn generate(model: &Model, draft: Option<Draft>, is_joined: bool) -> (Outcome, Vec<f32>, u64, Vec<usize>) {
    let mut generation = Generation::new(Chain::greedy(model).unwrap());
    generation.max_tokens = Some(40);
    let site = Site::point(model.graph().unwrap(), Point::ResidPost, 1).unwrap();
    let plan = |pick| Plan { captures: vec![CapturePlan::new("x", [site.clone()], pick)], ..Plan::default() };
    let (collector, collected) = Collector::new();
    let mut engine = Engine::drafting(model, EngineOptions::default(), draft).unwrap();
    let job = |plan, sinks| Job::new(Arc::new(plan), model, 2048, Hooks { sinks, ..Hooks::default() });
    let mut first = job(Plan { generate: Some(generation.into()), ..plan(Pick::Generated) }, vec![Box::new(collector)]);
    let mut second = job(plan(Pick::Positions(vec![-1])), Vec::new());

    engine.submit(Vec::from_iter(first.add(&Record::from_text(0, "abba abab")).unwrap())).unwrap();
    let mut caches = Vec::new();
    while !engine.is_idle() {
        if is_joined && engine.stats().steps == 5 {
            let tasks = [(0, "x"), (1, "y")].map(|(number, it)| second.add(&Record::from_text(number, it.repeat(899))));
            engine.submit(tasks.into_iter().flat_map(Result::unwrap).collect()).unwrap();
        }
        for event in engine.step().unwrap() {
            if event.task.job == first.id() { &mut first } else { &mut second }.handle(event).unwrap();
        }
        caches.extend(engine.stats().session.as_ref().unwrap().cache.filter(|cache| !caches.contains(cache)));
    }
    let (outcome, frames) = collected.recv().unwrap();
    (outcome, frames.iter().flat_map(|frame| frame.values.to_vec()).collect(), engine.stats().tokens, caches)
}

#[test]
fn a_session_grows_without_computing_anything_again() {
    let work = Work::new();
    let load = |architecture| {
        Tiny::new(architecture).laconic().write(&work.path(architecture));
        Model::load(work.path(architecture), &ModelOptions { mtp: true, ..ModelOptions::default() }).unwrap()
    };
    let [llama, gemma, qwen, mamba, assistant] = ["llama", "gemma4", "qwen35", "mamba", "gemma4-assistant"].map(load);
    for (model, drafter) in [
        (&llama, None),
        (&gemma, None),
        (&qwen, None),
        (&mamba, None),
        (&qwen, Some(Drafter::Ngram)),
        (&llama, Some(Drafter::Model(gemma.clone()))),
        (&gemma, Some(Drafter::Mtp(assistant))),
        (&qwen, Some(Drafter::Mtp(qwen.clone()))),
    ] {
        let draft = drafter.map(|drafter| Draft { drafter, tokens: 3 });
        let [alone, joined] = [false, true].map(|is_joined| generate(model, draft.clone(), is_joined));
        assert!(alone.3 == [256] && joined.3.len() == 2, "{:?}", joined.3);
        let rejected = joined.0.answer.as_ref().unwrap().draft.map_or(0, |it| it.drafted - it.accepted);
        // Both jobs' tokens, of which the first of each prompt may be shared.
        assert!((1798..=1800).contains(&(joined.2 - rejected - 10 - 40)), "{model:?}, {draft:?}: {}", joined.2);
        assert_eq!(alone.0.answer.unwrap().token_ids, joined.0.answer.unwrap().token_ids);
        let [alone, joined] = [alone.1, joined.1].map(|it| ndarray::Array3::from_shape_vec((40, 1, 32), it).unwrap());
        assert_equal(joined.view(), alone.view());
    }
}

#[test]
fn the_host_refuses_a_request_over_the_cap_alone_and_frees_an_idle_session() {
    let mut work = Work::with_flat_model();
    work.set_env("TAPLINE_LOG", "tapline=debug");
    work.write("served/tapline.toml", "idle = \"200ms\"");
    let start = "model: {source: ../tiny.gguf}\nsession: {memory: 9.3MiB}";
    work.write("served/chat.yaml", format!("{start}\ngenerate: {{max_tokens: 500}}"));
    let host = work.serve();
    let mut events = host.stream("chat", json!({"prompts": ["q"]}));
    events.find(|(name, _)| name == "token");
    let refusal = host.run("chat", json!({"prompts": [{"token_ids": ids(1, 1500)}]})).error(400);
    assert_mentions(&refusal, &["1500 tokens need", "`session.memory`"]);
    assert_eq!(events.filter(|(name, _)| name == "token").count(), 500);

    host.wait_for("the session to be freed", || host.log().contains("freed an idle session"));
    host.run("chat", json!({"prompts": ["q"]})).json(200);
}

#[test]
fn a_resumed_run_keeps_its_fitted_sizes_unless_they_no_longer_fit() {
    let work = Work::with_tiny_model();
    let mut prompts = Vec::from_iter((0..2100).map(|seed| json!({"token_ids": ids(seed, 20 + seed % 30), "n": 1})));
    // It stops the run in its second window.
    prompts[2090] = json!({"token_ids": [9999]});
    let yaml =
        json!({"model": {"source": "tiny.gguf"}, "prompts": {"items": prompts}, "capture": {"x": {"layers": 1}}});
    let (path, skip) = (work.write("p.yaml", yaml.to_string()), "on_error=skip");
    let session = |run: &Run| -> Json { run.manifest()["session"].take() };
    let whole = work.finished(work.try_run_file(&path, &["--out", "whole"], &["session.memory=9MiB", skip]));
    for (out, memory) in
        [("more", "session.memory=1GiB"), ("default", "session.memory=null"), ("less", "session.memory=8.6MiB")]
    {
        assert_eq!(work.try_run_file(&path, &["--out", out], &["session.memory=9MiB"]).status, 1);
        let resumed = work.finished(work.try_run_file(&path, &["--out", out, "--resume"], &[memory, skip]));
        assert_eq!(session(&resumed) == session(&whole), out != "less", "{}", session(&resumed));
        assert!(out == "less" || resumed.files() == whole.files());
        assert_equal(resumed.array("x").view(), whole.array("x").view());
    }
}
