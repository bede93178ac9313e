//! What a run leaves on disk, when it works and when it does not.

use std::fs;

use ndarray::s;
use serde_json::json;
use tapline::output::{Reader, SweepSummary};

use crate::support::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
prompts: {items: [{text: one, name: a, label: 1}, {text: two, name: b, label: 007}], id: name}
capture: {x: {layers: [-1, 0]}}
";

#[test]
fn results_and_manifest_say_what_ran() {
    let work = Work::with_tiny_model();
    let run = work.run(PIPELINE, &["capture.y={layers: 1, index: false}", "output.dtype=f16"]);
    let second = json!({
        "prompt": 1, "id": "b", "columns": {"text": "two", "name": "b", "label": "007"},
        "prompt_token_ids": [256, 116, 119, 111], "prompt_tokens": ["<s>", "t", "w", "o"],
        "frames": {"x": [1, 1], "y": [1, 1]}, "usage": {"prompt": 4, "generated": 0, "thinking": 0}, "plugins": {},
    });
    assert_eq!(run.lines("results.jsonl")[1], second);
    let mut files: Vec<_> = fs::read_dir(&run.dir).unwrap().map(|file| file.unwrap().file_name()).collect();
    files.sort();
    assert_eq!(files, ["manifest.json", "results.jsonl", "x.index.jsonl", "x.npy", "y.npy"]);
    assert_equal(read_f16(&run.dir.join("x.npy")).view(), work.run(PIPELINE, &[]).array("x").view());

    let manifest = run.manifest();
    let rows = [2, 0].map(|layer| json!({"point": "resid_post", "layer": layer, "tensor": format!("l_out-{layer}")}));
    let capture = json!({"file": "x.npy", "index": "x.index.jsonl", "shape": [2, 2, 32], "dtype": "f16", "rows": rows, "has_generated": false});
    assert_eq!(
        (&manifest["format"], &manifest["captures"]["x"], &manifest["device"]),
        (&json!(1), &capture, &json!("CPU"))
    );
    let digest = <sha2::Sha256 as sha2::Digest>::digest(fs::read(work.path("tiny.gguf")).unwrap());
    assert_eq!(manifest["model"]["sha256"], digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    let pin = format!("llama-cpp-sys-2 = \"={}\"", manifest["versions"]["llama_cpp_sys"].as_str().unwrap());
    assert_mentions(&fs::read_to_string(repo("Cargo.toml")).unwrap(), &[&pin]);
}

#[test]
fn the_reader_gives_a_released_run_as_numpy_does() {
    let dir = repo("tests/fixtures/format-1/run");
    let expected: ndarray::Array3<f32> = ndarray_npy::read_npy(dir.join("x.npy")).unwrap();
    let reader = Reader::open(&dir).unwrap();
    assert_eq!((reader.manifest().counts.prompts, expected.dim()), (8, (24, 2, 32)));
    assert_eq!(reader.array("x").unwrap(), expected);
    let frames = reader.flat_map(|prompt| prompt.unwrap().1).filter(|frame| frame.capture == 0);
    assert!(frames.flat_map(|frame| frame.values.to_vec()).eq(expected));

    assert!(SweepSummary::read(&dir).unwrap().is_none());
    let sweep = SweepSummary::read(repo("tests/fixtures/format-1/sweep")).unwrap().unwrap();
    assert_eq!(sweep.points[1].dir, "1-layers=1");
}

#[test]
fn the_reader_widens_f16_and_refuses_arrays_that_are_absent_or_damaged() {
    let run = Work::with_tiny_model().run(PIPELINE, &["output.dtype=f16", "capture.y.layers=1"]);
    let (reader, path) = (Reader::of_results(&run.dir).unwrap(), run.dir.join("x.npy"));
    let refusal = |name| reader.array(name).unwrap_err().to_string();
    assert_eq!(reader.array("x").unwrap(), read_f16(&path));
    assert_mentions(&refusal("z"), &["saved no capture `z`; it has `x`, `y`"]);

    let bytes = run.bytes("x.npy");
    fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert_mentions(&refusal("x"), &["x.npy: it is cut short"]);
    let prompts = Reader::open(&run.dir).unwrap().take(3).map(|prompt| prompt.is_ok());
    assert_eq!(Vec::from_iter(prompts), [true, false]);
    fs::copy(repo("tests/fixtures/format-1/run/x.npy"), &path).unwrap();
    assert_mentions(&refusal("x"), &["its shape or type is not the manifest's"]);

    let mut manifest = run.manifest();
    manifest["captures"]["x"]["file"] = "../x.npy".into();
    manifest["captures"]["y"]["file"] = json!(null);
    fs::write(run.dir.join("manifest.json"), manifest.to_string()).unwrap();
    let edited = Reader::of_results(&run.dir).unwrap();
    assert_mentions(&edited.array("x").unwrap_err().to_string(), &["outside it"]);
    assert_mentions(&edited.array("y").unwrap_err().to_string(), &["saved no capture `y`"]);
}

#[test]
fn the_recorded_pipeline_reruns_elsewhere_to_the_same_bytes() {
    let first = Work::new().run_example("tour", &["prompts.limit=6"]);
    let second = Work::new().run(&first.manifest()["pipeline"].to_string(), &[]);
    for file in ["city.npy", "attention.npy", "attention.index.jsonl", "mixed.npy", "results.jsonl"] {
        assert_eq!(first.bytes(file), second.bytes(file), "{file}");
    }
}

#[test]
fn paths_are_relative_to_the_pipeline_and_nothing_is_overwritten() {
    let work = Work::with_tiny_model();
    work.write("sub/p.yaml", PIPELINE.replace("tiny.gguf", "../tiny.gguf") + "output: {dir: kept}");
    let run = |more: &[&str]| work.tapline(&[&["run", "sub/p.yaml"], more].concat());
    assert_eq!(run(&[]).stdout, "sub/kept\n");
    assert_eq!(run(&["--out", "other/"]).stdout, "other\n");
    work.write("half.partial/note", "mine");
    for (again, taken) in
        [(run(&[]), "sub/kept already exists"), (run(&["--out", "half"]), "half.partial already exists")]
    {
        assert_eq!(again.status, 2);
        assert_mentions(&again.stderr, &[taken]);
    }
    assert_eq!(fs::read(work.path("half.partial/note")).unwrap(), b"mine");
    assert_ne!(work.run(PIPELINE, &[]).dir, work.run(PIPELINE, &[]).dir);
}

#[test]
fn skipped_prompts_keep_their_number_and_give_no_frames() {
    let work = Work::with_tiny_model();
    let sets =
        ["prompts={items: [a1, none, '', {other: x}, b2]}", "capture.x.tokens={regex: '\\d'}", "capture.y.layers=0"];
    let message = work.refused(1, PIPELINE, &sets);
    assert_mentions(&message, &["prompt 1 (item 1 of `prompts.items`): capture `x`: no token matches the regex"]);

    let run = work.run(PIPELINE, &[&sets[..], &["on_error=skip"]].concat());
    assert_eq!((run.index("x", "prompt"), run.index("y", "prompt")), (json!([0, 4]), json!([0, 4])));
    assert_eq!(run.results("frames")[2], json!({"x": [1, 0], "y": [1, 0]}));
    let errors = run.results("error");
    assert_eq!(
        (&errors[0], &errors[2], &run.manifest()["counts"]["failed"]),
        (&json!(null), &json!("the prompt is empty"), &json!(3))
    );
    assert_mentions(errors[3].as_str().unwrap(), &["no column `text`", "the row has `other`"]);
}

#[test]
fn a_prompt_that_fails_after_some_frames_gives_none() {
    let (work, mut model) = (Work::new(), tiny::Tiny::new("llama"));
    model.embedding(b'!')[0] = 70_000.0;
    model.write(&work.path("tiny.gguf"));
    let sets = [
        "prompts={items: [ab, ab!c, cd]}",
        "capture.x.tokens=prompt",
        "output.dtype=f16",
        "on_error=skip",
        "session.batch=2",
    ];
    let run = work.run(PIPELINE, &sets);
    assert_eq!(run.index("x", "prompt"), json!([0, 0, 0, 2, 2, 2]));
    assert_eq!(read_f16(&run.dir.join("x.npy")).dim().0, 6);
}

#[test]
fn a_failed_run_keeps_its_finished_prompts_in_a_partial_folder() {
    let work = Work::with_tiny_model();
    work.write("rows.txt", (0..2100).map(|row| format!("row {row}\n")).collect::<String>() + "no digit\n");
    let exit =
        work.try_run(PIPELINE, &["prompts={file: rows.txt}", "capture.x.tokens={regex: '\\d$'}", "output.dir=out"]);
    assert_eq!((exit.status, work.path("out").exists()), (1, false));
    assert_mentions(&exit.stderr, &["prompt 2100 (rows.txt, line 2101)", "is in out.partial: 2048 of the prompts"]);
    let partial = work.open("out.partial");
    assert_eq!((partial.array("x").dim().0, partial.lines("results.jsonl").len()), (2048, 2048));
    assert_mentions(partial.manifest()["error"].as_str().unwrap(), &["prompt 2100"]);
}

#[test]
fn frames_keep_their_order_across_chunks_and_through_the_spill() {
    // Sorting puts the first prompt last, so a whole chunk of 115 MB waits for it.
    let work = Work::with_tiny_model();
    work.write("rows.txt", (0..2200).rev().map(|row| format!("{row:04} padding\n")).collect::<String>());
    let layers = format!("capture.x={{layers: {:?}, tokens: prompt}}", [[0, 1]; 17].concat());
    let [fast, plain] = ["session.fast=true", "session.fast=false"]
        .map(|path| work.run(PIPELINE, &["prompts={file: rows.txt}", &layers, path]));
    assert_eq!(fast.bytes("x.index.jsonl"), plain.bytes("x.index.jsonl"));
    assert_equal(fast.array("x").slice(s![.., ..;11, ..]), plain.array("x").slice(s![.., ..;11, ..]));
}
