//! Where generation ends, what it captures, and the streaming iterator.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::FromRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use ndarray::{Axis, s};
use serde_json::{Value as Json, json};
use tapline::Pipeline;
use tapline::engine::{Collector, Engine, Finish, Generation, Hooks, Job, Plan, Step};
use tapline::llama::{Chain, Grammar, Model, Stage};
use tapline::models::Weights;
use tapline::prompt::Record;

use crate::support::tiny::Tiny;
use crate::support::*;

const TINY: &str = "model: {source: tiny.gguf}\ngenerate: {sampler: [{logit_bias: {</s>: -.inf}}, greedy]}";

fn smol() -> String {
    format!("model: {{source: '{SMOL}'}}\nprompts: {{items: [Say]}}")
}

/// The steps of forcing `text`.
fn stream(model: &Model, text: &str, adjust: impl FnOnce(&mut Generation)) -> Vec<Step> {
    let stages = [Stage::Grammar(Grammar::new(format!("root ::= {}", json!(text)))), Stage::Greedy];
    let mut generation = Generation::new(Chain::new(model, &stages).unwrap());
    adjust(&mut generation);
    let plan = Plan { generate: Some(generation.into()), ..Plan::default() };
    Engine::new(model, Default::default())
        .unwrap()
        .generate(plan, &Record::from_text(0, "Say"))
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn stop_strings_match_across_tokens_and_never_leak() {
    let (work, model) = (Work::new(), load(SMOL, Weights::F16));
    for (stop, text, finish) in
        [("ta gam", "alpha be", "stop"), ("gamma!", "alpha beta gamma", "eos"), ("al", "", "stop")]
    {
        let run = work.run(&smol(), &[&forcing("alpha beta gamma"), &format!("generate.stop=[never, '{stop}']")]);
        assert_eq!((run.results("text"), run.results("finish")), (json!([text]), json!([finish])));

        let steps =
            stream(&model, "alpha beta gamma", |generation| generation.stop = vec!["never".into(), stop.into()]);
        assert_eq!(steps.iter().map(|step| step.text.as_str()).collect::<String>(), text);
        assert_eq!(Json::from_iter(steps.iter().filter_map(|step| step.token)), run.results("token_ids")[0]);
        assert_eq!(json!(steps.iter().filter_map(|step| step.finish).collect::<Vec<_>>()), json!([finish]));
    }
}

#[test]
fn text_is_valid_utf8_even_when_the_limit_lands_inside_a_character() {
    let run = Work::new().run(&smol(), &[&forcing("🦙歪")]);
    assert_eq!(run.results("text"), json!(["🦙歪"]));
    let (model, tokens) = (load(SMOL, Weights::F16), run.results("usage")[0]["generated"].as_u64().unwrap() as usize);
    for (limit, text) in [(1, ""), (tokens - 1, "🦙")] {
        let steps = stream(&model, "🦙歪", |generation| generation.max_tokens = Some(limit));
        assert_eq!(steps.iter().map(|step| step.text.as_str()).collect::<String>(), text);
        assert_eq!(steps.last().unwrap().finish, Some(Finish::Length));
    }
    let stray =
        Work::with_flat_model().run(FLAT, &["generate={max_tokens: 2, sampler: [{logit_bias: {255: 9}}, greedy]}"]);
    assert_eq!(stray.results("text"), json!(["\u{FFFD}\u{FFFD}"]));
}

#[test]
fn max_tokens_and_a_full_context_are_both_length() {
    let work = Work::with_tiny_model();
    let generated = |sets: &[&str]| {
        let run = work
            .run(TINY, &[&["prompts.items=[abc, abcdefg]", "capture.x={layers: 0, tokens: generated}"], sets].concat());
        assert_eq!(run.results("finish"), json!(["length", "length"]));
        let counts = [0, 1].map(|prompt| run.results("usage")[prompt]["generated"].as_u64().unwrap());
        assert_eq!(run.array("x").dim().0 as u64, counts[0] + counts[1]);
        counts
    };
    assert_eq!(generated(&["generate.max_tokens=5"]), [5, 5]);
    assert_eq!(generated(&["generate.max_tokens=0"]), [0, 0]);
    assert_eq!(generated(&["session.context=8"]), [4, 0]);
    assert_eq!(generated(&["session.context=8", "generate.max_tokens=3", "prompts.truncate=left"]), [3, 3]);
    // Past what the cache is first sized for.
    assert_eq!(generated(&["session.sequences=1"]), [2044, 2040]);
}

#[test]
fn a_tool_call_ends_the_turn_once_its_section_closes() {
    let work = Work::with_flat_model();
    let sets = [&forcing("</c> so <c>f(1)</c> more"), "generate.tool_calls={open: <c>, close: </c>}"];
    let run = work.run(FLAT, &sets);
    assert_eq!((run.results("text"), run.results("finish")), (json!(["</c> so <c>f(1)</c>"]), json!(["tool_call"])));
    assert_eq!(work.run(FLAT, &sets[..1]).results("finish"), json!(["eos"]));
}

#[test]
fn the_soft_landing_ends_where_text_can_end() {
    let work = Work::with_flat_model();
    // The text may end anywhere, and does so as soon as anything favours that.
    let land = |text: &str, sets: &[&str]| {
        let gbnf = text.chars().rev().fold(String::new(), |rest, c| format!("({} {rest})?", json!(c)));
        let sampler =
            format!("generate.sampler={}", json!([{"grammar": {"gbnf": format!("root ::= {gbnf}")}}, "greedy"]));
        let run = work.run(
            FLAT,
            &[&[sampler.as_str(), "generate.max_tokens=20", "generate.eog_ramp={start: 0.5}"], sets].concat(),
        );
        format!("{}|{}", run.results("text")[0].as_str().unwrap(), run.results("finish")[0].as_str().unwrap())
    };
    assert_eq!(land("One. Two two. Three three", &[]), "One. Two two.|length");
    assert_eq!(land("One one one\nTwo two two two", &[]), "One one one\n|length");
    assert_eq!(land("One one one, two; three", &[]), "One one one, two;|length");
    assert_eq!(land("One one one one one one", &[]), "One one one one one|length");
    assert_eq!(land("One. Two", &[]), "One. Two|eos");
    assert_eq!(land("One. Two two. Three three", &["generate.max_tokens=null"]), "One. Two two. Three three|eos");
    assert_eq!(land("One. Two two. Three three", &["generate.eog_ramp=null"]), "One. Two two. Three |length");

    // The bias comes ahead of the chain, and the cap holds when the chain undoes it.
    let ramped = |stages: &str| {
        let generate = format!("generate={{max_tokens: 8, eog_ramp: {{start: 0.5}}, sampler: [{stages}]}}");
        work.run(FLAT, &[&generate]).results("text")[0].clone()
    };
    assert_eq!(ramped("{logit_bias: {.: 20}}, {top_k: 1}"), ".....");
    assert_eq!(ramped("{logit_bias: {.: 20, </s>: -.inf}}"), "........");
}

#[test]
fn before_the_ramp_a_sampled_run_is_identical_to_one_without_it() {
    let work = Work::new();
    let [ramped, plain] = ["generate.max_tokens=40", "generate.eog_ramp=null"]
        .map(|set| work.run_example("chat", &["generate.max_tokens=40", set]));
    let [landed, cut] = [&ramped, &plain].map(|run| run.results("token_ids")[0].as_array().unwrap().clone());
    assert!((20..40).contains(&landed.len()) && cut.len() == 40 && cut[..20] == landed[..20], "{landed:?} {cut:?}");
    assert_eq!(ramped.results("finish"), json!(["length"]));
    assert!(ramped.results("text")[0].as_str().unwrap().ends_with(['.', ',', ')', '\n']));
}

#[test]
fn generated_frames_equal_a_replay_of_the_same_ids() {
    let work = Work::new();
    let captures =
        "capture={x: {layers: [0, 14, -1], tokens: generated}, both: {layers: [0, 14, -1], tokens: [last, generated]}}";
    let run = work.run(&smol(), &[captures, "generate.max_tokens=5", "prompts.items=[The three primary colours are]"]);
    let ids: Vec<i32> = ["prompt_token_ids", "token_ids"]
        .iter()
        .flat_map(|key| {
            Vec::from_iter(run.results(key)[0].as_array().unwrap().iter().map(|id| id.as_i64().unwrap() as i32))
        })
        .collect();
    let replay =
        work.run(&smol(), &["capture.x={layers: [0, 14, -1], tokens: {positions: {from: -6}}}", &id_prompts(&[ids])]);
    assert_equal(run.array("x").view(), replay.array("x").slice(s![1.., .., ..]));
    assert_equal(run.array("both").view(), replay.array("x").view());
    assert_different(run.array("x").view(), replay.array("x").slice(s![..5, .., ..]));
    for field in ["position", "token_id", "text"] {
        assert_eq!(run.index("both", field), replay.index("x", field));
    }
    assert_eq!(
        run.index("both", "phase"),
        json!(["prompt", "generated", "generated", "generated", "generated", "generated"])
    );
}

#[test]
fn the_per_token_example_gives_a_frame_for_each_token_and_their_mean() {
    let run = Work::new().run_example("per-token", &[]);
    for (prompt, result) in run.lines("results.jsonl").iter().enumerate() {
        let [start, count] = [0, 1].map(|index| result["frames"]["answer"][index].as_u64().unwrap() as usize);
        assert_eq!([&result["token_ids"], &result["logprobs"]].map(|list| list.as_array().unwrap().len()), [count; 2]);
        let mean = run
            .array("answer")
            .slice(s![start..start + count, .., ..])
            .mean_axis(Axis(0))
            .unwrap()
            .insert_axis(Axis(0));
        assert_equal(run.array("answer_mean").slice(s![prompt..=prompt, .., ..]), mean.view());
    }
    assert!(run.manifest()["timings"]["first_token"].as_f64().unwrap() > 0.0);
}

#[test]
fn an_empty_answer_has_no_frames_and_is_no_error() {
    let captures = "capture={x: {layers: 0, tokens: generated}, mean: {layers: 0, tokens: generated, pool: mean}, all: {layers: 0, tokens: all}}";
    let run = Work::with_flat_model().run(FLAT, &[captures, "generate.sampler=[{logit_bias: {</s>: 50}}]"]);
    assert_eq!(
        (run.results("frames"), run.results("finish")),
        (json!([{"x": [0, 0], "mean": [0, 0], "all": [0, 2]}]), json!(["eos"]))
    );
    assert_eq!(run.array("x").dim(), (0, 1, 32));
}

#[test]
fn batched_answers_equal_lone_ones_in_every_family_and_in_a_cache_too_small_for_all() {
    let prompts = id_prompts(&Vec::from_iter((0..9).map(|seed| [ids(0, 20), ids(seed, 2 + seed)].concat())));
    // Past its window, Gemma shares only among the four that start together.
    for (architecture, sharers) in [("llama", 8), ("gemma3", 6), ("mamba", 0)] {
        let work = Work::new();
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        let run = |session: &str| {
            let sets = [
                &prompts,
                "capture.x={layers: all, tokens: [last, generated]}",
                "generate.max_tokens=70",
                &format!("session={session}"),
            ];
            work.run(TINY, &sets)
        };
        let decoded = |run: &Run| run.manifest()["counts"]["decoded_tokens"].as_u64().unwrap();
        let [alone, batched, cramped] = ["{fast: false}", "{sequences: 4}", "{cache: 110}"].map(run);
        for other in [&batched, &cramped] {
            assert_eq!(other.results("token_ids"), alone.results("token_ids"), "{architecture}");
            assert_equal(other.array("x").view(), alone.array("x").view());
        }
        assert!(batched.manifest()["counts"]["steps"].as_u64().unwrap() <= 3 * 71);
        // Shared, the prefix is computed once. Cramped, some sequences are computed twice.
        assert_eq!(decoded(&alone) - decoded(&batched), 20 * sharers);
        assert!(decoded(&cramped) > decoded(&batched), "{architecture}");
    }
}

#[test]
fn a_dropped_stream_frees_its_sequence() {
    let model = load(SMOL, Weights::F16);
    let mut generation = Generation::new(Chain::greedy(&model).unwrap());
    generation.logprobs = Some(2);
    let plan = Plan { generate: Some(generation.into()), ..Plan::default() };
    let mut engine =
        Engine::new(&model, tapline::engine::EngineOptions { sequences: Some(1), ..Default::default() }).unwrap();
    for _ in 0..2 {
        let mut stream = engine.generate(plan.clone(), &Record::from_text(0, "The capital of France is")).unwrap();
        let step = stream.next().unwrap().unwrap();
        let logprob = step.logprob.unwrap();
        assert_eq!((step.text.as_str(), step.token, logprob.top.len()), (" Paris", Some(logprob.top[0].token_id), 2));
        drop(stream);
        assert!(engine.is_idle());
    }
    assert_eq!(engine.stats().tokens, 5 + 1, "the second prompt starts from the first one's cache");
}

#[test]
fn a_shallow_job_can_join_a_generating_one_that_shares_its_prefix() {
    let work = Work::with_tiny_model();
    let model = Model::load(work.path("tiny.gguf"), &Default::default()).unwrap();
    let yamls = [
        format!("{}\ncapture: {{x: {{layers: all}}}}", TINY.replace("{sampler", "{max_tokens: 9, sampler")),
        "model: {source: tiny.gguf}\ncapture: {x: {layers: 0}}".into(),
    ];
    let record = Record::from_text(0, "one prefix for both");

    for order in [[0, 1], [1, 0]] {
        let mut engine = Engine::new(&model, Default::default()).unwrap();
        let mut jobs = Vec::new();
        for index in order {
            let plan: Arc<Plan> = Pipeline::parse(&work.path("p.yaml"), &yamls[index], &[])
                .unwrap()
                .resolve(&model, &Default::default())
                .unwrap()
                .plan;
            let (sink, finished) = Collector::new();
            let mut job =
                Job::new(plan, &model, engine.context(), Hooks { sinks: vec![Box::new(sink)], ..Hooks::default() });
            engine.submit(Vec::from_iter(job.add(&record).unwrap())).unwrap();
            jobs.push((job, finished, index));
            // The second job arrives after the first one's first step.
            while !engine.is_idle() {
                for event in engine.step().unwrap() {
                    jobs.iter_mut().find(|(job, ..)| job.id() == event.task.job).unwrap().0.handle(event).unwrap();
                }
                if jobs.len() == 1 {
                    break;
                }
            }
        }
        for (_, finished, index) in jobs {
            let alone = work.run(&yamls[index], &["prompts.items=[one prefix for both]"]);
            let (outcome, frames) = finished.try_recv().unwrap();
            let expected = alone.array("x");
            assert_equal(ndarray::ArrayView3::from_shape(expected.dim(), &frames[0].values).unwrap(), expected.view());
            assert_eq!(json!(outcome)["token_ids"], alone.results("token_ids")[0]);
        }
    }
}

#[test]
fn one_prompt_streams_to_a_terminal_and_not_to_a_pipe() {
    let work = Work::with_flat_model();
    let sets = ["--set", &forcing("Hello\u{7}")];
    work.write("p.yaml", FLAT);
    assert_eq!(work.tapline(&[&["run", "p.yaml", "--out", "piped"], &sets[..]].concat()).stdout, "piped\n");

    let (screen, terminal) = open_terminal();
    let mut command = work.command(&["run", "p.yaml", "--out", "shown"]);
    assert!(command.args(sets).stdout(terminal).output().unwrap().status.success());
    let lines = BufReader::new(screen).lines().take(2).map(Result::unwrap);
    assert_eq!(lines.collect::<Vec<_>>(), ["Hello\u{FFFD}", "shown"]);
}

/// The two ends of a pseudo-terminal.
#[allow(unsafe_code)]
fn open_terminal() -> (File, File) {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: on success both descriptors are open, and nothing else owns them.
    unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut terminal, null_mut(), null_mut(), null_mut()), 0);
        (File::from_raw_fd(screen), File::from_raw_fd(terminal))
    }
}
