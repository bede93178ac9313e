//! `--shard` and `merge`.

use std::fs;
use std::process::Stdio;

use serde_json::{Value as Json, json};

use crate::support::*;

/// It samples, a plugin selects, a prompt fails, and the sink reads what is not saved.
pub const PIPELINE: &str = "
model: {source: tiny.gguf}
session: {threads: 1, context: 32}
prompts: {file: rows.txt, template: 'It is {{ text }}.'}
generate: {max_tokens: 2, seed: 7, sampler: [{top_k: 3}]}
capture:
  x: {layers: 1, tokens: [last, generated]}
  bare: {layers: 0, index: false}
  unsaved: {layers: 2, save: false, tokens: {plugin: ends}}
  unread: {layers: 2, index: false}
plugins: {stats: {source: builtin:stats}, ends: {source: builtin:sentence-ends}}
output: {sinks: [{plugin: stats, captures: [x, bare, unsaved]}]}
on_error: skip
";

pub fn work(prompts: u64) -> Work {
    let work = Work::with_tiny_model();
    let row = |number: u64| if number == 5 { "long".repeat(9) } else { (number * 7919 % 10_007).to_string() };
    work.write("rows.txt", (0..prompts).map(|number| row(number) + "\n").collect::<String>());
    work.write("p.yaml", PIPELINE);
    work
}

fn run_shards(work: &Work, count: u32, flags: &str) {
    for index in 0..count {
        let folder = work.ok(&format!("run p.yaml --shard {index}/{count} --out shards{flags}"));
        assert_eq!(folder.trim(), format!("shards/shard-{index}-of-{count}"));
    }
}

/// Without what depends on the clock or on the batches.
fn essence(run: &Run) -> Json {
    let mut manifest = run.manifest();
    for pointer in ["/started", "/timings", "/session", "/counts/steps", "/counts/decoded_tokens"] {
        manifest.pointer_mut(pointer).unwrap().take();
    }
    manifest
}

#[test]
fn large_shards_merge_into_the_very_bytes_of_a_single_run_with_no_model_at_hand() {
    let work = work(17_000);
    run_shards(&work, 2, "");
    let whole = work.run(PIPELINE, &[]);
    ["tiny.gguf", "rows.txt", "p.yaml"].iter().for_each(|file| fs::remove_file(work.path(file)).unwrap());
    work.ok("merge shards --out merged");

    let (merged, second) = (work.open("merged"), work.open("shards/shard-1-of-2"));
    assert!(
        merged.files() == whole.files() && merged.files().iter().any(|(name, _)| name.starts_with("plugins/stats"))
    );
    assert_eq!((essence(&merged), &merged.manifest()["counts"]), (essence(&whole), &whole.manifest()["counts"]));
    assert_eq!(second.manifest()["shard"]["prompts"], json!({"start": 8192, "end": 17_000}));
    assert_eq!([&second.results("prompt")[0], &second.index("x", "prompt")[0]], [8192, 8192]);
    assert!(!second.dir.join("plugins").exists());
}

#[test]
fn small_and_empty_shards_merge_into_the_same_rows_and_answers() {
    for count in [3, 9] {
        let work = work(7);
        run_shards(&work, count, " --verify 1");
        let shards = Vec::from_iter((0..count).rev().map(|index| format!("shards/shard-{index}-of-{count}")));
        work.ok(&format!("merge {} --out merged", shards.join(" ")));

        let (merged, whole) = (work.open("merged"), work.run(PIPELINE, &[]));
        ["x", "bare", "unread"].iter().for_each(|it| assert_equal(merged.array(it).view(), whole.array(it).view()));
        ["results.jsonl", "x.index.jsonl"].iter().for_each(|file| assert_eq!(merged.lines(file), whole.lines(file)));
        assert!(merged.manifest()["verified"]["rows"].as_u64() > Some(0) && merged.manifest()["counts"]["failed"] == 1);
        if count == 3 {
            assert_eq!(work.open(&shards[0]).manifest()["fast_paths"]["prefix_tree"], true);
        }
    }
}

#[test]
fn windows_and_sweeps_are_sharded_too_and_a_greedy_run_needs_no_seed() {
    let work = work(40);
    let yaml = "
model: {source: tiny.gguf}
prompts: {file: rows.txt, window: {size: 8, pack: true}}
generate: {max_tokens: 1}
capture: {x: {layers: 0, tokens: prompt}}
sweep: {capture.x.layers: [0, 2]}";
    work.write("p.yaml", yaml);
    run_shards(&work, 2, "");
    work.ok("run p.yaml --out whole");
    work.ok("merge shards --out merged");
    for point in ["0-layers=0", "1-layers=2"] {
        let [merged, whole] = ["merged", "whole"].map(|run| work.open(&format!("{run}/{point}")));
        assert_equal(merged.array("x").view(), whole.array("x").view());
        assert_eq!(merged.lines("results.jsonl"), whole.lines("results.jsonl"));
        assert_eq!(merged.manifest()["counts"]["dropped_tokens"], whole.manifest()["counts"]["dropped_tokens"]);
    }
    let [merged, whole] = ["merged", "whole"].map(|run| read_json(work.path(run).join("sweep.json")));
    assert_eq!(merged["points"][1]["prompts"], whole["points"][1]["prompts"]);
    work.wrong("merge shards/shard-0-of-2 --out half", "1 of the 2 shards is missing: 1/2");
    let exit = work.tapline(&["export", "shards/shard-0-of-2/0-layers=0", "--format", "saelens", "--out", "half"]);
    assert!(exit.status == 0 && exit.stderr.contains("is shard 0/2 of a run"), "{}", exit.stderr);
}

#[test]
fn a_shard_that_starts_far_into_a_corpus_cuts_the_windows_of_the_whole_run() {
    let work = Work::with_tiny_model();
    work.write(
        "rows.txt",
        String::from_iter((0..150_u64).map(|row| "tide ".repeat(row as usize % 9) + &format!("{row}\n"))),
    );
    for pack in [true, false] {
        let prompts = format!("prompts: {{file: rows.txt, window: {{size: 7, pack: {pack}}}}}");
        work.write("p.yaml", format!("model: {{source: tiny.gguf}}\n{prompts}\ncapture: {{x: {{layers: 0}}}}"));
        run_shards(&work, 5, "");
        work.ok(&format!("run p.yaml --out whole-{pack}"));
        work.ok(&format!("merge shards --out merged-{pack}"));
        let [merged, whole] = ["merged", "whole"].map(|run| work.open(&format!("{run}-{pack}")));
        assert!(whole.lines("results.jsonl").len() > 320);
        assert_equal(merged.array("x").view(), whole.array("x").view());
        assert_eq!(merged.lines("results.jsonl"), whole.lines("results.jsonl"));
        assert_eq!(merged.manifest()["counts"]["dropped_tokens"], whole.manifest()["counts"]["dropped_tokens"]);
        fs::remove_dir_all(work.path("shards")).unwrap();
    }
}

#[test]
fn a_shard_that_is_killed_inside_a_window_resumes_and_cannot_be_merged_until_then() {
    let work = work(3000);
    work.ok("run p.yaml --shard 0/2 --out shards");
    let resume = "run p.yaml --shard 1/2 --out shards --resume --set output.checkpoint=1ms";
    let mut child = work.command(&Vec::from_iter(resume.split(' '))).stderr(Stdio::null()).spawn().unwrap();
    work.checkpoint("shards/shard-1-of-2", |checkpoint| checkpoint["journal"].as_u64() > Some(20_000));
    child.kill().and(child.wait()).unwrap();
    work.wrong("merge shards --out merged", "shard-1-of-2.partial is unfinished");
    work.wrong("run p.yaml --out shards/shard-1-of-2 --resume", "`--shard`");

    work.ok(resume);
    work.ok("merge shards --out merged");
    let (merged, whole) = (work.open("merged"), work.run(PIPELINE, &[]));
    assert_equal(merged.array("bare").view(), whole.array("bare").view());
    assert_eq!(merged.results("frames"), whole.results("frames"));
}

#[test]
fn shards_that_are_missing_doubled_or_of_another_run_are_refused_and_leave_nothing() {
    let work = work(9);
    run_shards(&work, 3, "");
    work.ok("run p.yaml --out whole");
    work.ok("run p.yaml --shard 0/1 --out single");
    work.ok("run p.yaml --shard 2/3 --out seed --set generate.seed=8");
    work.ok("run p.yaml --shard 2/3 --out data --set prompts.limit=8");
    for (name, old, new) in
        [("edited", r#"{"prompt":7,"#, r#"{"prompt":6,"#), ("damaged", r#""finish":""#, r#""finish":"?"#)]
    {
        work.ok(&format!("run p.yaml --shard 2/3 --out {name}"));
        let results = work.path(&format!("{name}/shard-2-of-3/results.jsonl"));
        fs::write(&results, format!("\n{}", fs::read_to_string(&results).unwrap().replace(old, new))).unwrap();
    }
    let two = "shards/shard-0-of-3 shards/shard-1-of-3";
    for (shards, why) in [
        ("shards/shard-1-of-3".to_owned(), "2 of the 3 shards are missing: 0/3, 2/3"),
        ("shards shards/shard-1-of-3".into(), "shard 1/3 is given twice"),
        (format!("{two} seed"), "`generate.seed`"),
        (format!("{two} data"), "the data"),
        (format!("{two} edited"), "was it edited?"),
        (format!("{two} damaged"), "at line 2 "),
        ("shards single".into(), "the number of shards"),
        ("whole".into(), "whole is a run of its own"),
        ("shards whole".into(), "whole is a run of its own"),
        ("nowhere".into(), "no shard, and holds none"),
    ] {
        work.wrong(&format!("merge {shards} --out new/merged"), why);
        assert_eq!(fs::read_dir(work.path("new")).map_or(0, Iterator::count), 0);
    }
    work.wrong("merge shards --out whole", "never overwrites");
    work.wrong("merge shards --out shards", "holds shards");
    work.wrong("report shards", "tapline merge");

    // As a merge that was killed leaves it.
    work.write("merged.partial/.resume/merging", "");
    work.ok("merge shards --out merged");
}

#[test]
fn a_sink_that_has_changed_or_fails_is_refused_until_the_merge_is_told_what_to_use() {
    let work = work(3);
    fs::copy(repo("plugins/dist/stats.wasm"), work.path("mine.wasm")).unwrap();
    run_shards(&work, 1, " --set plugins.stats.source=mine.wasm --set plugins.stats.limits.output=100B");
    work.ok("run p.yaml --shard 0/1 --out shards --resume --set plugins.stats.source=mine.wasm");
    fs::rename(work.path("mine.wasm"), work.path("moved.wasm")).unwrap();
    fs::copy(repo("plugins/dist/top-activations.wasm"), work.path("mine.wasm")).unwrap();
    work.wrong("merge shards --out merged", "the sink `stats` or one of its files has changed");
    for other in ["output.dtype=f16", "plugins.ends.limits.call=1s"] {
        work.wrong(&format!("merge shards --out merged --set {other}"), "can only change a sink");
    }
    let moved = "merge shards --out merged --set plugins.stats.source=moved.wasm";
    assert_mentions(&work.tapline(&Vec::from_iter(moved.split(' '))).stderr, &["`limits.output`"]);

    work.ok(&format!("{moved} --set plugins.stats.limits.output=1MiB"));
    let merged = work.open("merged");
    assert!(merged.files() == work.run(PIPELINE, &[]).files());
    assert_eq!(merged.manifest()["pipeline"]["plugins"]["stats"]["limits"]["output"], "1MiB");
}

#[test]
fn a_failed_shard_says_how_to_carry_it_on() {
    let work = work(0);
    work.write("rows.txt", "a\n".repeat(2100) + &"long".repeat(9));
    let failing =
        "run p.yaml --shard 1/2 --out shards --set on_error=fail --set generate=null --set capture.x.tokens=last";
    let exit = work.tapline(&Vec::from_iter(failing.split(' ')));
    assert_mentions(&exit.stderr, &["prompt 2100", "add: --out shards --resume"]);
}

#[test]
fn a_shard_that_could_not_be_merged_is_refused_before_it_runs() {
    let work = work(3);
    work.ok("run p.yaml --out whole");
    run_shards(&work, 2, "");
    for (flags, why) in [
        ("2/2 --out new", "the last of 2 is 1/2"),
        ("0/0 --out new", "at least one"),
        ("half --out new", "expected I/N"),
        ("0/2", "give `--out` or `output.dir`"),
        ("0/2 --out new --set generate.seed=null", "need a `seed`"),
        ("0/2 --out new --set plugins.stats.config.typo=1", "typo"),
        ("0/2 --out whole", "never overwrites"),
        ("0/1 --out shards", "holds a run in 2 shards"),
        ("0/2 --out shards/shard-0-of-2 --resume", "name the one that holds it"),
    ] {
        work.wrong(&format!("run p.yaml --shard {flags}"), why);
        assert!(!work.path("new").exists());
    }
}

#[test]
fn only_auto_reads_the_job_arrays_environment() {
    let mut work = work(6);
    work.wrong("run p.yaml --shard auto --out shards", "no Slurm job array");
    let mut set = |values: [&str; 5]| {
        for (name, value) in ["ID", "COUNT", "MIN", "MAX", "STEP"].into_iter().zip(values) {
            work.set_env(&format!("SLURM_ARRAY_TASK_{name}"), value);
        }
        (work.tapline(&["run", "p.yaml", "--shard", "auto", "--out", "shards"]), work.run(PIPELINE, &[]).manifest())
    };
    let (exit, plain) = set(["3", "3", "1", "5", "2"]);
    assert_eq!((exit.stdout.trim(), &plain["counts"]["prompts"]), ("shards/shard-1-of-3", &json!(6)));
    assert_mentions(&set(["1", "3", "0", "7", "1"]).0.stderr, &["has gaps"]);
}

#[test]
fn shards_merge_whatever_the_order_of_their_manifests_keys() {
    let work = work(40);
    (0..3).for_each(|index| drop(work.ok(&format!("run p.yaml --out shards --shard {index}/3"))));
    work.ok("merge shards --out expected");
    for index in [1, 0] {
        let path = format!("shards/shard-{index}-of-3/manifest.json");
        let mut manifest = read_json(work.path(&path));
        manifest.sort_all_objects();
        work.write(&path, manifest.to_string());
        work.ok(&format!("merge shards --out sorted-{index}"));
        let (sorted, expected) = (work.open(&format!("sorted-{index}")), work.open("expected"));
        assert_eq!(sorted.lines("results.jsonl"), expected.lines("results.jsonl"));
        for file in ["x.npy", "bare.npy", "unread.npy", "plugins/stats/unsaved.mean.npy"] {
            assert_eq!(sorted.bytes(file), expected.bytes(file), "{file}");
        }
    }
}
