//! A guest that misbehaves is contained, with a message that says how.

use serde_json::json;
use tapline::runner::RunOptions;
use tapline::{Pipeline, Runner};

use super::*;

const SINK: &str = "output.sinks=[{plugin: rogue}]";
const SELECTOR: &str = "capture.x.tokens={plugin: rogue}";
const STOP: &str = "generate={max_tokens: 3, stop: {plugin: rogue}, sampler: [{logit_bias: {x: 99}}]}";

fn pipeline() -> String {
    let limits = "{memory: 32MiB, call: 20s, output: 256KiB, log: 16KiB}";
    let plugin =
        format!("{{source: '{}', files: {{mine: mine.txt}}, limits: {limits}}}", built("plugins/test-guests/rogue"));
    format!(
        "model: {{source: tiny.gguf}}\nprompts: {{items: [c, a, b]}}\ncapture: {{x: {{layers: 0}}}}\nplugins: {{rogue: {plugin}}}"
    )
}

fn work() -> Work {
    let work = Work::with_tiny_model();
    work.write("mine.txt", "granted");
    work.write("secret.txt", "not granted");
    work
}

/// The message with which a run fails.
fn failure(work: &Work, role: &str, config: Json, more: &[&str]) -> String {
    let exit = work.try_run(&pipeline(), &[&[role, &format!("plugins.rogue.config={config}")], more].concat());
    assert_eq!(exit.status, 1, "{config}: {}", exit.stderr);
    exit.stderr.split_once("error: ").unwrap().1.to_owned()
}

#[test]
fn time_is_bounded_whether_spinning_or_blocked() {
    let work = work();
    for (act, role, function) in [("spin", SELECTOR, "select"), ("spin", STOP, "check"), ("sleep", SINK, "write")] {
        let message = failure(&work, role, json!({"act": act}), &["plugins.rogue.limits.call=200ms"]);
        assert_mentions(
            &message,
            &[&format!("plugin `rogue` failed in `{function}`: it took longer than 200ms (`limits.call`)")],
        );
    }
    for function in ["open", "close"] {
        let message =
            failure(&work, SINK, json!({"act": format!("spin-in-{function}")}), &["plugins.rogue.limits.close=1s"]);
        assert_mentions(&message, &[&format!("in `{function}`: it took longer than 1s (`limits.close`)")]);
    }
}

#[test]
fn traps_and_overruns_name_the_plugin_and_the_cause() {
    let output = "it wrote more than 256KiB (`limits.output`)";
    let cases = [
        (SINK, "panic", "on purpose \u{FFFD}[31m"),
        (SINK, "exit", "it exited"),
        (SINK, "eat", "it needs more than 32MiB of memory"),
        (SINK, "recurse", "it overflowed its stack"),
        (SINK, "flood-output", output),
        (SINK, "flood-stream", output),
        (SINK, "flood-write", output),
        (SINK, "flood-files", output),
        (SINK, "flood-folders", output),
        (SINK, "hole", output),
        (SINK, "resize", output),
        (SINK, "flood-log", "it logged more than 16KiB"),
        (SINK, "flood-stderr", "it logged more than 16KiB"),
        (SINK, "flood-handles", "more than 128 files, streams and frames open"),
        (SINK, "attach", "it attached more than 1 MiB"),
        (SELECTOR, "select-beyond", "it selected position 2 of a prompt of 2 tokens"),
        (SELECTOR, "retain-beyond", "it retained position 99"),
        (SELECTOR, "row-beyond", "row 9 of a frame that has 1"),
        (STOP, "unwatched", "without calling `watch`"),
    ];
    for (role, act, cause) in cases {
        let work = work();
        // Even `skip` does not carry on with a broken plugin.
        assert_mentions(
            &failure(&work, role, json!({"act": act}), &["on_error=skip"]),
            &["plugin `rogue` failed in", cause],
        );
        let written = glob::glob(work.path("runs/*/plugins/rogue/*").to_str().unwrap()).unwrap();
        assert!(written.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() <= 256 << 10, "{act}");
    }
}

#[test]
fn attached_values_and_folders_are_bounded() {
    let (work, zeros) = (work(), format!("[{}0]", "0,".repeat(40_000)));
    let attach = |json: &str, limit: &str| {
        failure(&work, STOP, json!({"act": "attach", "path": json}), &[&format!("plugins.rogue.limits.{limit}")])
    };
    assert_mentions(&attach(&zeros, "output=100KiB"), &["it attached more than 100KiB in all"]);
    assert_mentions(&attach(&zeros, "memory=4MiB"), &["what it attached to recent prompts takes more than 4MiB"]);
    assert_mentions(&attach(&("[".repeat(99) + &"]".repeat(99)), "call=9s"), &["nested over 64 deep"]);
    assert_mentions(&attach("{", "call=9s"), &["not JSON"]);
    let folders = failure(&work, SINK, json!({"act": "flood-folders"}), &["plugins.rogue.limits.output=1GiB"]);
    assert_mentions(&folders, &["it made more than 200 folders"]);
}

#[test]
fn no_file_is_in_reach_but_those_granted() {
    let work = work();
    let (secret, escaped) = (work.path("secret.txt"), work.path("escaped"));
    let (secret, outside) = (secret.to_str().unwrap(), escaped.to_str().unwrap());
    let attempts = [
        (SINK, "append", outside),
        (SINK, "append", "../../../../escaped"),
        (SINK, "create", outside),
        (SINK, "create", "../../../../escaped"),
        (SINK, "symlink", "../../x.npy"),
        (SINK, "overwrite", "mine"),
        (SINK, "read", secret),
        (SINK, "read", "secret.txt"),
        (SINK, "open", secret),
        (SINK, "open", "../secret.txt"),
        (STOP, "append", "plain"),
        (STOP, "create", "plain"),
    ];
    for (role, act, path) in attempts {
        assert_mentions(&failure(&work, role, json!({"act": act, "path": path}), &[]), &["refused: "]);
    }
    assert!(!escaped.exists() && std::fs::read(work.path("mine.txt")).unwrap() == b"granted");
    // The controls: the same calls work on what is granted.
    for (act, path) in [("append", "plain"), ("create", "plain"), ("read", "mine"), ("open", "mine")] {
        work.run(&pipeline(), &[SINK, &format!("plugins.rogue.config={{act: {act}, path: {path}}}")]);
    }
}

#[test]
fn there_is_no_network_and_no_environment() {
    let (work, listener) = (work(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let message = failure(&work, SINK, json!({"act": "connect", "port": listener.local_addr().unwrap().port()}), &[]);
    assert_mentions(&message, &["refused: ", "access-denied"]);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    assert_mentions(&failure(&work, SINK, json!({"act": "environment"}), &[]), &["`write`: [] []"]);
}

#[test]
fn what_was_committed_before_a_failure_is_kept() {
    let work = work();
    let whole = work.run(&pipeline(), &[SINK]).array("x");
    failure(&work, SINK, json!({"act": "panic", "from": 1}), &["output.dir=sink"]);
    assert_eq!(work.open("sink.partial").array("x"), whole);

    // Sorted, prompt 1 is first and finishes. Prompt 2 then breaks the plugin before prompt 0 has begun.
    let message = failure(&work, STOP, json!({"act": "panic", "from": 2}), &["output.dir=stop", "session.sequences=1"]);
    assert_mentions(&message, &["failed in `check`: it panicked", "is in stop.partial: 1 of the prompts"]);
    let partial = work.open("stop.partial");
    assert_eq!((partial.results("text"), partial.index("x", "prompt")), (json!([null, "xxx"]), json!([1])));
    assert_eq!(partial.results("error")[0], "the run stopped before this prompt was finished");
}

#[test]
fn after_a_trap_the_next_job_in_the_process_works() {
    let (work, mut runner) = (work(), Runner::new());
    let outcomes = ["[a, b]", "[a]"].map(|items| {
        let sets = [
            SINK.to_owned(),
            "plugins.rogue.config={act: recurse, from: 1}".to_owned(),
            format!("prompts.items={items}"),
        ];
        let pipeline = Pipeline::parse(&work.path("p.yaml"), &pipeline(), &sets).unwrap();
        runner.run(&pipeline, RunOptions { out: Some(work.path(items)), ..Default::default() }, |_| {}).is_ok()
    });
    assert_eq!(outcomes, [false, true]);
}
