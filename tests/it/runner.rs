//! The library's `Runner`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ndarray::Array3;
use serde_json::{Value as Json, json};
use tapline::engine::{Collector, Fault, Frame, Outcome, Sink};
use tapline::prompt::{Prompt, Record};
use tapline::runner::{CancelToken, Event, Report, RunOptions, StreamOptions, Summary};
use tapline::{Pipeline, Runner};

use crate::support::tiny::Tiny;
use crate::support::*;

/// A pipeline that captures every token of some prompts, with more keys.
fn keys(work: &Work, prompts: &[&str], more: Json) -> Json {
    let capture = json!({"x": {"layers": [0, 1], "tokens": "all"}});
    let mut keys =
        json!({"model": {"source": work.path("tiny.gguf")}, "prompts": {"items": prompts}, "capture": capture});
    keys.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    keys
}

fn pipeline(work: &Work, prompts: &[&str], more: Json) -> Pipeline {
    Pipeline::from_value(keys(work, prompts, more)).unwrap()
}

fn run(runner: &mut Runner, work: &Work, pipeline: &Pipeline, out: &str) -> Report {
    runner.run(pipeline, RunOptions { out: Some(work.path(out)), ..Default::default() }, |_| {}).unwrap()
}

fn stream(runner: &mut Runner, pipeline: &Pipeline, options: StreamOptions) -> (Summary, Array3<f32>) {
    let mut values = Vec::<f32>::new();
    let summary = runner.stream(pipeline, options, |event| {
        if let Event::Finished(_, frames) = event {
            values.extend(frames.iter().flat_map(|frame| frame.values.iter()));
        }
    });
    (summary.unwrap(), Array3::from_shape_vec((values.len() / 64, 2, 32), values).unwrap())
}

fn endless() -> Json {
    json!({"generate": {"sampler": [{"logit_bias": {"a": 99}}, "greedy"], "seed": 1}})
}

#[test]
fn a_second_run_creates_no_session_and_has_the_bytes_of_a_new_process() {
    let sampling = |draft: Json| json!({"generate": {"max_tokens": 12, "sampler": [{"temperature": 1}], "seed": 1, "draft": draft}});
    for architecture in ["llama", "gemma3", "qwen35", "mamba"] {
        let work = Work::new();
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        let mut kinds = vec![json!({}), sampling(Json::Null)];
        kinds.extend(
            (architecture == "llama").then(|| sampling(json!({"kind": "model", "source": work.path("tiny.gguf")}))),
        );
        for (index, more) in kinds.into_iter().enumerate() {
            let (mut runner, prompts) = (Runner::new(), ["abab abab abab abab abba", "abab", "c"]);
            let earlier = pipeline(&work, &["an earlier job's long prompt", "and", "more"], more.clone());
            assert_eq!(run(&mut runner, &work, &earlier, &format!("first{index}")).stats.sessions_created, 1);

            let second = run(&mut runner, &work, &pipeline(&work, &prompts, more.clone()), &format!("second{index}"));
            assert_eq!(second.stats.sessions_created, 0, "{architecture}, {more}");
            let alone = work.run(&keys(&work, &prompts, more.clone()).to_string(), &[]);
            assert!(work.open(&format!("second{index}")).files() == alone.files(), "{architecture}, {more}");
            assert_eq!(json!(second.manifest.counts), alone.manifest()["counts"]);
        }
    }
}

#[test]
fn a_stream_keeps_any_session_that_is_large_enough_and_a_run_only_one_of_its_own_size() {
    let (work, mut runner) = (Work::with_tiny_model(), Runner::new());
    let long = "ab".repeat(200);
    let (large, small) = (pipeline(&work, &[&long, "b", "c"], json!({})), pipeline(&work, &["abba"], json!({})));
    let created =
        [&small, &large, &small, &large].map(|it| stream(&mut runner, it, Default::default()).0.stats.sessions_created);
    assert_eq!(created, [1, 1, 0, 0]);
    let (_, streamed) = stream(&mut runner, &small, Default::default());

    assert_eq!(run(&mut runner, &work, &small, "out").stats.sessions_created, 1);
    assert_equal(streamed.view(), work.open("out").array("x").view());
}

#[test]
fn a_job_that_computed_nan_leaves_nothing_in_the_cache() {
    let (work, mut model, mut runner) = (Work::new(), Tiny::new("llama"), Runner::new());
    model.embedding(b'!').fill(f32::NAN);
    model.write(&work.path("tiny.gguf"));
    let stock = || json!({"session": {"kernels": "stock"}});
    let sound = pipeline(&work, &["ab"], stock());
    let (_, expected) = stream(&mut runner, &sound, Default::default());

    let error = runner.collect(&pipeline(&work, &["abab!!!!"], stock())).unwrap_err();
    assert_mentions(&error.to_string(), &["NaN"]);
    let (summary, found) = stream(&mut runner, &sound, Default::default());
    assert_eq!((summary.stats.sessions_created, found), (0, expected));
}

#[test]
fn another_model_or_a_replaced_file_is_loaded() {
    let (work, mut runner) = (Work::with_tiny_model(), Runner::new());
    let read = pipeline(&work, &["ab"], json!({}));
    let (_, llama) = stream(&mut runner, &read, Default::default());
    Tiny::new("qwen3").write(&work.path("qwen.gguf"));
    let other = pipeline(&work, &["ab"], json!({"model": {"source": work.path("qwen.gguf")}}));
    assert_eq!(runner.load(&other).unwrap().architecture(), "qwen3");
    assert_eq!(stream(&mut runner, &read, Default::default()).1, llama);

    std::fs::rename(work.path("qwen.gguf"), work.path("tiny.gguf")).unwrap();
    assert_eq!(runner.load(&read).unwrap().architecture(), "qwen3");
}

#[test]
fn a_runner_on_another_thread_is_cancelled_and_then_works() {
    let (work, cancel) = (Work::with_tiny_model(), CancelToken::new());
    let (long, short) = (pipeline(&work, &["q"; 500], endless()), pipeline(&work, &["ab"], json!({})));
    let (options, (started, has_started)) =
        (StreamOptions { cancel: cancel.clone(), ..Default::default() }, mpsc::channel());
    let mut runner = Runner::new();
    let thread = std::thread::spawn(move || {
        let on_event = |event| _ = matches!(event, Event::Step(_)).then(|| started.send(()));
        (runner.stream(&long, options, on_event).unwrap_err(), runner)
    });
    has_started.recv().unwrap();
    cancel.cancel();
    let (error, mut runner) = thread.join().unwrap();
    assert!(error.is_cancelled(), "{error}");

    let (summary, found) = stream(&mut runner, &short, Default::default());
    assert_eq!((summary.stats.steps, summary.stats.tokens), (1, 3));
    assert_equal(found.view(), stream(&mut Runner::new(), &short, Default::default()).1.view());
}

#[test]
fn a_cancelled_run_is_resumed_by_the_same_runner() {
    let (work, mut runner, cancel) = (Work::with_tiny_model(), Runner::new(), CancelToken::new());
    let texts = Vec::from_iter((0..40).map(|number| format!("prompt {number}")));
    let read = pipeline(&work, &Vec::from_iter(texts.iter().map(String::as_str)), json!({"session": {"sequences": 2}}));
    let options = RunOptions { out: Some(work.path("out")), resume: true, ..Default::default() };
    let stop_half_way = |event| _ = matches!(event, Event::Progress { done: 20.. }).then(|| cancel.cancel());
    let error = runner.run(&read, RunOptions { cancel: cancel.clone(), ..options.clone() }, stop_half_way).unwrap_err();
    assert!(error.is_cancelled() && work.path("out.partial").exists(), "{error}");

    let (resumed, whole) = (runner.run(&read, options, |_| {}).unwrap(), run(&mut runner, &work, &read, "whole"));
    assert!(resumed.stats.tokens < whole.stats.tokens * 2 / 3);
    assert_equal(work.open("out").array("x").view(), work.open("whole").array("x").view());
}

#[test]
fn records_and_sinks_of_the_caller_are_used_and_only_a_chunk_is_held() {
    let (work, taken) = (Work::with_tiny_model(), Arc::new(AtomicU64::new(0)));
    let counter = taken.clone();
    let record = move |number: u64| Record::from_text(counter.fetch_add(1, Ordering::Relaxed) + 7, number.to_string());
    let (sink, sunk) = Collector::new();
    let (records, sinks) = (Some(Box::new((0..10_000).map(record)) as _), vec![Box::new(sink) as _]);
    let (mut next, mut held) = (0, 0);
    let on_event = |event| {
        if let Event::Finished(outcome, frames) = event {
            assert_eq!((outcome.prompt, outcome.prompt_tokens.concat()), (next, format!("<s>{next}")));
            assert_eq!(sunk.try_recv().unwrap(), (*outcome, frames));
            (held, next) = (held.max(taken.load(Ordering::Relaxed) - next), next + 1);
        }
    };
    let options = StreamOptions { records, sinks, ..Default::default() };
    let summary = Runner::new().stream(&pipeline(&work, &["unused"], json!({})), options, on_event).unwrap();
    assert_eq!((summary.totals.prompts, next, held), (10_000, 10_000, 2048));
}

#[test]
fn the_next_batch_is_decoded_while_a_sink_is_busy() {
    /// Stays in its first call until the engine has logged a second step.
    struct Waiting(Option<mpsc::Receiver<()>>);
    impl Sink for Waiting {
        fn frame(&mut self, _: &Arc<Prompt>, _: &Frame) -> Result<(), Fault> {
            let wait = |steps: mpsc::Receiver<()>| (0..2).try_for_each(|_| steps.recv_timeout(Duration::from_secs(60)));
            self.0.take().map_or(Ok(()), wait).map_err(Fault::part)
        }
        fn finish_prompt(&mut self, _: &Arc<Prompt>, _: &mut Outcome) -> Result<(), Fault> {
            Ok(())
        }
        fn close(&mut self) -> Result<(), Fault> {
            Ok(())
        }
    }
    struct Steps(mpsc::Sender<()>);
    impl std::io::Write for Steps {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            _ = String::from_utf8_lossy(line).contains("a step of 777 rows").then(|| self.0.send(()));
            Ok(line.len())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let (work, (step, steps)) = (Work::with_tiny_model(), mpsc::channel());
    let log = tracing_subscriber::fmt().with_env_filter("tapline::engine=trace");
    log.with_writer(move || Steps(step.clone())).init();

    let texts = ["a", "b"].map(|letter| letter.repeat(776));
    let read = pipeline(&work, &[&texts[0], &texts[1]], json!({"session": {"sequences": 1, "batch": 777}}));
    let options = StreamOptions { sinks: vec![Box::new(Waiting(Some(steps)))], ..Default::default() };
    assert_eq!(stream(&mut Runner::new(), &read, options).0.totals.frames, [2 * 777]);
}

#[test]
fn a_stream_gives_steps_draws_a_seed_for_each_job_and_keeps_what_plugins_write() {
    let (work, mut runner) = (Work::with_tiny_model(), Runner::new());
    let output = json!({"dir": work.path("jobs"), "sinks": [{"plugin": "stats"}]});
    let generate = json!({"max_tokens": 9, "sampler": [{"temperature": 1}]});
    let more = json!({"generate": generate, "plugins": {"stats": {"source": "builtin:stats"}}, "output": output});
    let sampling = pipeline(&work, &["ab"], more);
    let seeds = [(); 2].map(|()| {
        let (mut shown, mut answer) = (String::new(), None);
        let summary = runner.stream(&sampling, Default::default(), |event| match event {
            Event::Step(step) => shown += &step.text,
            Event::Finished(outcome, _) => answer = outcome.answer,
            _ => {}
        });
        let Summary { seed, dir, .. } = summary.unwrap();
        assert_eq!(shown, answer.unwrap().text);
        assert!(
            dir.is_some_and(|dir| dir.starts_with(work.path("jobs")) && dir.join("plugins/stats/stats.json").exists())
        );
        seed.unwrap()
    });
    assert_ne!(seeds[0], seeds[1]);
}

#[test]
fn a_stream_says_what_filled_no_window() {
    let (work, mut runner) = (Work::with_tiny_model(), Runner::new());
    let cut = |size| pipeline(&work, &[], json!({"prompts": {"items": ["abcde"], "window": {"size": size}}}));
    let (summary, _) = stream(&mut runner, &cut(4), Default::default());
    assert_eq!((summary.totals.prompts, summary.dropped_tokens), (1, Some(2)));
    assert_mentions(&runner.collect(&cut(64)).unwrap_err().to_string(), &["no row fills a window"]);
}

#[test]
fn a_run_that_is_cancelled_keeps_the_batch_under_way_and_a_complete_one_is_verified() {
    let (work, mut runner) = (Work::with_tiny_model(), Runner::new());
    let read = pipeline(&work, &["a", "b", "c", "d"], json!({"session": {"sequences": 1}}));
    let mut cancel_at = |count: u64, out: &str| {
        let options = RunOptions { out: Some(work.path(out)), verify: 1, ..Default::default() };
        let cancel = options.cancel.clone();
        runner.run(&read, options, |event| {
            _ = matches!(event, Event::Progress { done } if done == count).then(|| cancel.cancel())
        })
    };
    // The second prompt is being decoded while the first is reported.
    assert_mentions(
        &cancel_at(1, "early").unwrap_err().to_string(),
        &["interrupted", ": 2 of the prompts. To carry on"],
    );
    assert!(cancel_at(3, "late").is_ok_and(|report| report.manifest.verified.is_some_and(|it| it.passed)));
}

#[test]
fn a_sweep_and_a_single_run_each_need_their_own_call() {
    let (work, mut runner) = (Work::with_tiny_model(), Runner::new());
    let swept = pipeline(&work, &["ab"], json!({"sweep": {"capture.x.layers": [0, 1]}}));
    let options = || RunOptions { out: Some(work.path("out")), ..Default::default() };
    assert_mentions(&runner.run(&swept, options(), |_| {}).unwrap_err().to_string(), &["`Runner::sweep`"]);
    assert_mentions(&runner.collect(&swept).unwrap_err().to_string(), &["`Runner::sweep`"]);
    let single = pipeline(&work, &["ab"], json!({}));
    assert_mentions(&runner.sweep(&single, options(), |_| {}).unwrap_err().to_string(), &["`Runner::run`"]);

    let mut created = Vec::new();
    let on_event = |event| {
        if let Event::Written(report) = event {
            created.push(report.stats.sessions_created);
        }
    };
    assert_eq!(runner.sweep(&swept, options(), on_event).unwrap().summary.points.len(), 2);
    assert_eq!(created, [1, 0]);
}
