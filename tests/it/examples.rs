//! The library's examples, which `cargo test` builds.

use std::path::Path;
use std::process::Command;

use ndarray::Array3;
use serde_json::{Value as Json, json};

use crate::support::*;

fn example(work: &Work, name: &str, arguments: &[&str]) -> String {
    let program = Path::new(env!("CARGO_BIN_EXE_tapline")).with_file_name("examples").join(name);
    let output = Command::new(program).args(arguments).current_dir(work.path("")).output();
    let output = output.expect("`cargo build --release --examples` builds it");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn one_prompt_and_many_prompts_save_what_a_pipeline_does() {
    let work = Work::with_tiny_model();
    work.write("p.txt", "shared start, one\nshared start, two");
    let run =
        work.run("model: {source: tiny.gguf}\nprompts: {file: p.txt}\ncapture: {x: {layers: [2, 0]}}", &[]).array("x");
    let saved = |name| ndarray_npy::read_npy::<_, Array3<f32>>(work.path(name)).unwrap();

    example(&work, "last_token", &["tiny.gguf", "shared start, one", "one.npy", "2", "0"]);
    assert_equal(saved("one.npy").view(), run.slice(ndarray::s![..1, .., ..]));
    assert_mentions(
        &example(&work, "many_prompts", &["tiny.gguf", "p.txt", "many.npy", "0"]),
        &["decoded 21 of 36 tokens"],
    );
    assert_equal(saved("many.npy").view(), run.slice(ndarray::s![.., 1.., ..]));
}

#[test]
fn a_pipeline_runs_in_five_lines() {
    let (work, path) = (Work::new(), repo("pipelines/quickstart.yaml"));
    let printed = example(&work, "run_pipeline", &[path.to_str().unwrap()]);
    let (dir, shape) = printed.trim().split_once(": ").unwrap();
    assert_eq!(shape, "(24, 3, 576)");
    assert_eq!(work.open(dir).files(), work.run_example("quickstart", &[]).files());
}

#[test]
fn generation_prints_a_line_for_each_token() {
    let printed = example(&Work::new(), "generate", &[SMOL, "What is the capital of France?", "14"]);
    let tokens = printed.lines().map(|line| serde_json::from_str::<String>(&line[9..]).unwrap());
    assert_eq!(Vec::from_iter(tokens), ["The", " capital", " of", " France", " is", " Paris", "."]);
}

#[test]
fn a_bare_graph_gives_its_last_two_rows() {
    assert_eq!(example(&Work::new(), "bare_graph", &[]), "[25.0, 36.0, 9.0, 16.0]\n");
}

#[cfg(feature = "media")]
fn with_an_image(name: &str) -> Vec<Json> {
    let printed = example(&Work::new(), name, &[VLM, repo("pipelines/data/circle.png").to_str().unwrap()]);
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[cfg(feature = "media")]
fn one_process_writes_and_reads_text_and_images() {
    let [thought, seen, read @ ..] = &with_an_image("multimodal")[..] else { panic!() };
    assert_eq!((&thought["usage"]["thinking"], &thought["frames"]), (&json!(4), &thought["usage"]["generated"]));
    assert!(thought["answer"]["draft"]["accepted"].as_u64() > Some(0), "{thought}");
    assert_mentions(&seen["answer"]["text"].as_str().unwrap().to_lowercase(), &["red"]);
    assert_eq!([&read[0]["frames"], &read[1]["frames"]], [&thought["usage"]["prompt"], &seen["usage"]["prompt"]]);
}

#[test]
#[cfg(feature = "media")]
fn a_queue_runs_three_kinds_of_job_over_two_workers() {
    let mut lines = with_an_image("job_queue");
    lines.sort_by_key(|line| (line["kind"].as_str().map(str::to_owned), line["usage"]["prompt"].as_u64()));
    let [of_text, of_image, text, with_states] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!([&of_text["frames"], &of_image["frames"], &text["frames"]], [1, 1, 0]);
    assert!(of_image["usage"]["prompt"].as_u64() > Some(128));
    assert_mentions(text["text"].as_str().unwrap(), &["Paris"]);
    assert_eq!((&with_states["text"], &with_states["frames"]), (&text["text"], &text["usage"]["generated"]));
}
