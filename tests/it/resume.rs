//! Never losing a run.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use serde_json::Value as Json;

use crate::support::*;

/// Three windows, a seed that is drawn, and a sink that reads what is not saved.
const PIPELINE: &str = "
model: {source: tiny.gguf}
session: {threads: 1}
prompts: {file: rows.txt}
generate: {max_tokens: 2, sampler: [{top_k: 3}]}
capture: {x: {layers: 1, tokens: [last, generated]}, bare: {layers: 0, index: false}, unsaved: {layers: 2, save: false}}
plugins: {stats: {source: builtin:stats}}
output: {sinks: [{plugin: stats}]}
";
const RESUME: [&str; 5] = ["run", "p.yaml", "--out", "out", "--resume"];
const PROMPTS: u64 = 4500;

fn work() -> Work {
    let work = Work::with_tiny_model();
    work.write("rows.txt", (0..PROMPTS).map(|number| format!("{}\n", number * 7919 % 10_007)).collect::<String>());
    work.write("p.yaml", PIPELINE);
    work
}

fn start(work: &Work, sets: &[&str]) -> Child {
    let sets = sets.iter().flat_map(|set| ["--set", set]);
    work.command(&RESUME).args(sets).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

fn has_a_window(checkpoint: &Json) -> bool {
    checkpoint["manifest"]["counts"]["prompts"].as_u64() >= Some(2048)
}

fn kill(mut child: Child) {
    child.kill().and(child.wait()).unwrap();
}

fn unbroken(work: &Work, seed: &Json) -> Run {
    work.run(PIPELINE, &[&format!("generate.seed={seed}")])
}

#[test]
fn killed_at_any_moment_a_run_resumes_to_the_same_bytes_and_then_does_nothing() {
    let work = work();
    let (child, clock) = (start(&work, &[]), Instant::now());
    let seed = work.checkpoint("out", |_| true)["manifest"]["pipeline"]["generate"]["seed"].clone();
    work.checkpoint("out", has_a_window);
    let window = clock.elapsed();
    kill(child);
    for share in [0.02, 0.31, 0.77, 1.24] {
        let child = start(&work, &[]);
        std::thread::sleep(window.mul_f64(share));
        kill(child);
    }

    let (resumed, expected) = (work.finished(work.tapline(&RESUME)), unbroken(&work, &seed));
    assert!(resumed.files() == expected.files() && resumed.files().len() > 4 && !work.path("out.partial").exists());
    assert_eq!(resumed.manifest()["counts"], expected.manifest()["counts"]);

    let before = resumed.bytes("manifest.json");
    let again = work.tapline(&RESUME);
    assert_mentions(&again.stderr, &["whole already"]);
    assert_eq!(work.finished(again).bytes("manifest.json"), before);
}

#[test]
fn rows_that_change_under_a_run_fail_it() {
    let work = work();
    let child = start(&work, &[]);
    work.checkpoint("out", |_| true);
    std::io::Write::write_all(
        &mut fs::File::options().append(true).open(work.path("rows.txt")).unwrap(),
        b"one more\n",
    )
    .unwrap();
    assert_mentions(&String::from_utf8_lossy(&child.wait_with_output().unwrap().stderr), &["the rows changed"]);
    assert!(!work.path("out").exists());
}

#[test]
fn inside_a_slow_window_finished_prompts_are_not_run_again() {
    let work = work();
    let sets = ["output.checkpoint=0s", "generate.seed=1", "prompts.limit=2100"];
    for least in [100_000, 500_000] {
        let child = start(&work, &sets);
        work.checkpoint("out", |checkpoint| checkpoint["journal"].as_u64() > Some(least));
        kill(child);
    }
    let resumed = work.finished(work.tapline(&[&RESUME[..], &["--set", sets[1], "--set", sets[2]]].concat()));
    let expected = work.run(PIPELINE, &sets[1..]);

    assert_eq!(resumed.lines("results.jsonl"), expected.lines("results.jsonl"));
    assert_equal(resumed.array("x").view(), expected.array("x").view());
    // The second window is the unbroken run's own.
    assert_eq!(
        resumed.array("bare").slice(ndarray::s![2048.., .., ..]),
        expected.array("bare").slice(ndarray::s![2048.., .., ..])
    );
    let decoded = |run: &Run| run.manifest()["counts"]["decoded_tokens"].as_f64().unwrap();
    assert!(decoded(&resumed) < 1.05 * decoded(&expected));
}

#[test]
fn ctrl_c_leaves_a_partial_run_that_can_be_read_and_says_how_to_go_on() {
    let work = work();
    let child = start(&work, &["generate.seed=1"]);
    work.checkpoint("out", has_a_window);
    let second = work.tapline(&RESUME);
    assert_eq!(second.status, 2);
    assert_mentions(&second.stderr, &["another run is writing out.partial"]);

    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["interrupted", "--out out --resume"]);
    assert!(work.open("out.partial").array("bare").dim().0 >= 2048);
    assert_mentions(&work.tapline(&RESUME[..4]).stderr, &["unfinished run; carry it on with --resume"]);
}

#[test]
fn after_a_failing_write_a_run_resumes_to_the_same_bytes() {
    let work = work();
    let child = start(&work, &["generate.seed=1"]);
    work.checkpoint("out", has_a_window);
    kill(child);

    let blocks = fs::metadata(work.path("out.partial/x.npy")).unwrap().len() / 512 + 300;
    let limited = format!("ulimit -f {blocks}; exec \"$0\" {}", RESUME.join(" "));
    let output = Command::new("sh")
        .args(["-c", &limited, env!("CARGO_BIN_EXE_tapline")])
        .current_dir(work.path(""))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["cannot write out.partial/", "--resume"]);

    assert!(work.finished(work.tapline(&RESUME)).files() == unbroken(&work, &1.into()).files());
}

#[test]
fn the_prompts_that_an_interrupted_run_says_it_has_kept_are_not_run_again() {
    for signal in ["INT", "TERM"] {
        let mut work = work();
        work.set_env("TAPLINE_LOG", "tapline::engine=trace");
        let sets = ["generate.seed=1", "prompts.limit=2000"];
        let mut child = start(&work, &sets);
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        lines.by_ref().filter(|line| line.contains("a step of")).nth(40);
        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap().success());
        let last = lines.last().unwrap();
        let kept: u64 = last.split_once("out.partial: ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        assert!(
            child.wait().unwrap().code() == Some(1) && (100..2000).contains(&kept) && !last.contains("again"),
            "{last}"
        );

        let exit = work.tapline(&[&RESUME[..], &["--set", sets[0], "--set", sets[1]]].concat());
        let rows = |line: &str| line.split_once("a step of ")?.1.split(' ').next()?.parse::<u64>().ok();
        let decoded_now: u64 = exit.stderr.lines().filter_map(rows).sum();
        let (resumed, expected) = (work.finished(exit), work.run(PIPELINE, &sets));
        assert_eq!(resumed.lines("results.jsonl"), expected.lines("results.jsonl"));
        assert_equal(resumed.array("x").view(), expected.array("x").view());
        // Each prompt that was kept saves at least its two generated tokens.
        assert!(decoded_now + 2 * kept <= expected.manifest()["counts"]["decoded_tokens"].as_u64().unwrap());
    }
}

#[test]
fn a_change_is_refused_by_name_and_the_run_stays_as_it_was() {
    let work = work();
    work.write("g.gbnf", "root ::= [a-z]+");
    work.write("p.yaml", PIPELINE.replace("{top_k: 3}", "{grammar: {file: g.gbnf}}"));
    let child = start(&work, &["prompts.limit=2100"]);
    work.checkpoint("out", has_a_window);
    kill(child);
    let resume = |set: &str| work.tapline(&[&RESUME[..], &["--set", "prompts.limit=2100", "--set", set]].concat());
    let refused = |set: &str, what: &str| {
        let exit = resume(set);
        assert_eq!(exit.status, 2, "{}", exit.stderr);
        assert_mentions(&exit.stderr, &["cannot be resumed", what]);
    };

    crate::support::tiny::Tiny::new("qwen3").write(&work.path("other.gguf"));
    refused("model.source=other.gguf", ": the model");
    refused("prompts.limit=2101", "the data (2100 rows then, 2101 now)");
    refused("capture.x.layers=2", "`capture.x.layers` (then 1, now 2)");
    refused("generate.seed=7", "`generate.seed`");
    work.write("g.gbnf", "root ::= [a-y]+");
    refused("version=1", "a template, vector or other file");

    // The same content under other names, saved in another way, is no change.
    work.write("g.gbnf", "root ::= [a-z]+");
    work.write("moved.txt", fs::read_to_string(work.path("rows.txt")).unwrap().replace('\n', "\r\n"));
    assert_eq!(work.finished(resume("prompts.file=moved.txt")).manifest()["counts"]["prompts"], 2100);
    refused("output.dtype=f16", "`output.dtype`");
}

#[test]
fn a_prompts_error_can_be_skipped_on_resuming() {
    let work = work();
    let rows = fs::read_to_string(work.path("rows.txt")).unwrap();
    work.write("rows.txt", format!("{rows}{}\nlast", "x".repeat(3000)));
    assert_mentions(
        &work.tapline(&RESUME).stderr,
        &["prompt 4500", "4096 of the prompts", "--resume --set on_error=skip"],
    );
    let counts =
        &work.finished(work.tapline(&[&RESUME[..], &["--set", "on_error=skip"]].concat())).manifest()["counts"];
    assert_eq!([&counts["prompts"], &counts["failed"]], [PROMPTS + 2, 1]);
}

#[test]
fn a_run_that_plainly_cannot_fit_the_disk_does_not_start() {
    let work = Work::with_tiny_model();
    // 2,001 tokens of 100,000 rows of 128 bytes, 40,000 times: a petabyte.
    work.write("rows.txt", "a\n".repeat(40_000));
    let yaml =
        format!("model: {{source: tiny.gguf}}\ncapture: {{x: {{layers: {:?}, tokens: prompt}}}}", vec![0; 100_000]);
    let message = work.refused(1, &yaml, &["prompts={file: rows.txt, template: '{{ text * 2000 }}'}"]);
    assert_mentions(&message, &["needs at least 931.", "free", "`output.dtype: f16`"]);
}
