//! `sweep`.

use std::fs;

use crate::support::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
prompts: {items: [{text: ab, x: b}, {text: cb, x: z}]}
generate: {max_tokens: 6, sampler: [{temperature: 1}]}
capture: {x: {layers: 0, tokens: all}}
sweep:
  capture.x.layers: [1, [0, 2]]
  prompts.template: ['{{ text }}', 007]
";

#[test]
fn further_points_create_no_further_context() {
    let mut work = Work::with_tiny_model();
    work.set_env("TAPLINE_LOG", "llama_cpp=debug");
    let contexts = |seeds: &str| {
        let draft = "generate.draft={kind: model, source: tiny.gguf}";
        let exit = work.try_run(PIPELINE, &[draft, &format!("sweep={{generate.seed: {seeds}}}")]);
        assert_eq!(exit.status, 0, "{}", exit.stderr);
        exit.stderr.matches("constructing llama_context").count()
    };
    assert!(contexts("[1]") > 0);
    assert_eq!(contexts("[1, 2, 3]"), contexts("[1]"));
}

#[test]
fn each_point_equals_its_own_run_and_all_share_a_seed_and_a_model() {
    let mut work = Work::with_tiny_model();
    work.write("p.yaml", PIPELINE);
    assert_mentions(&work.ok("check p.yaml"), &["4 runs"]);
    work.set_env("TAPLINE_LOG", "info");
    let exit = work.tapline(&["run", "p.yaml", "--out", "sweep"]);
    assert_eq!((exit.stdout.as_str(), exit.stderr.matches("loaded meta data").count()), ("sweep\n", 1));

    let summary = read_json(work.path("sweep/sweep.json"));
    let points = [("1", "{{ text }}"), ("1", "007"), ("[0, 2]", "{{ text }}"), ("[0, 2]", "007")];
    for (index, (layers, template)) in points.into_iter().enumerate() {
        let sets = [
            "sweep=null".into(),
            format!("capture.x.layers={layers}"),
            format!("prompts.template={template}"),
            format!("generate.seed={}", summary["seed"]),
        ];
        let alone = work.run(PIPELINE, &sets.each_ref().map(String::as_str));
        let point = work.open(&format!("sweep/{}", summary["points"][index]["dir"].as_str().unwrap()));
        ["x.npy", "results.jsonl"].iter().for_each(|file| assert_eq!(point.bytes(file), alone.bytes(file)));
    }
    let table = fs::read_to_string(work.path("sweep/summary.csv")).unwrap();
    assert!(
        table.starts_with("dir,capture.x.layers,prompts.template,prompts,failed,generated,seconds\n0-layers=1-"),
        "{table}"
    );
    assert_eq!(table.lines().count(), 5);
    work.wrong("probe sweep --label x", "it is a sweep");
}

#[test]
fn a_failed_sweep_is_carried_on_without_running_its_finished_points_again() {
    let work = Work::with_tiny_model();
    let sweep = "sweep: {capture.x.tokens: [last, {text: '{{ x }}'}, first]}";
    work.write("p.yaml", PIPELINE.split("sweep:").next().unwrap().to_owned() + sweep);
    let exit = work.tapline(&["run", "p.yaml", "--out", "sweep"]);
    assert_eq!(exit.status, 1);
    assert_mentions(&exit.stderr, &["no token matches", "--out sweep --resume --set on_error=skip"]);
    let first = fs::read(work.path("sweep.partial/0-tokens=last/manifest.json")).unwrap();

    work.wrong("run p.yaml --out sweep", "unfinished");
    work.wrong("run p.yaml --out sweep --resume --set sweep={capture.x.tokens:\t[first]}", "`sweep`");
    work.wrong("run p.yaml --out sweep --resume --set sweep=null", "`sweep`");
    work.wrong("run p.yaml --out sweep --resume --set generate.max_tokens=7", "`generate.max_tokens`");
    for _ in 0..2 {
        work.ok("run p.yaml --out sweep --resume --set on_error=skip");
    }
    assert_eq!(fs::read(work.path("sweep/0-tokens=last/manifest.json")).unwrap(), first);
    assert_eq!(read_json(work.path("sweep/sweep.json"))["points"][1]["failed"], 1);
    assert_eq!(
        work.open("sweep/2-tokens=first").results("token_ids"),
        work.open("sweep/0-tokens=last").results("token_ids")
    );
}

#[test]
fn a_mistake_at_any_point_is_found_before_the_first_runs() {
    let work = Work::with_tiny_model();
    let many = format!("sweep={{generate.seed: {0:?}, generate.max_tokens: {0:?}}}", Vec::from_iter(1..40));
    for (set, why) in [
        ("sweep={capture.x.layers: [0, 1, 9]}", "there is no layer 9"),
        ("sweep={capture.x.layer: [0]}", "did you mean `layers`"),
        ("sweep={capture.x.layers: []}", "the list is empty"),
        ("sweep={capture.x.layers: 3}", "expected a list"),
        ("sweep={output.dir: [a, b]}", "cannot be swept"),
        ("sweep={capture.x.layers: [1, 2], capture.x: [{layers: 0}]}", "would undo"),
        ("sweep={prompts.template: [a, '{{ txet }}']}", "did you mean `text`"),
        ("capture.x.layers=2", "is swept"),
        (&many, "1521 combinations, and the limit is 1000"),
    ] {
        assert_mentions(&work.refused(2, PIPELINE, &[set]), &[why]);
    }
    work.wrong("check pipeline.yaml --set sweep={capture.x.layers:\t[0,9]}", "there is no layer 9");
    work.write("served/p.yaml", PIPELINE.replace("tiny.gguf", "../tiny.gguf"));
    assert_mentions(work.serve().listed("p")["error"].as_str().unwrap(), &["a sweep cannot be served"]);
}
