//! The Python package against the command, and the cost of a small call.

use std::process::Command;

use ndarray::Array3;
use serde_json::{Value as Json, json};

use crate::capture;
use crate::harness::{Bench, SMOL, TOLERANCE, worst_error};
use crate::table::median;

pub fn against_the_command(bench: &Bench) {
    let site = install(bench);
    let statements = std::fs::read_to_string(capture::synthetic(bench, 600)).unwrap();
    let statements = Vec::from_iter(statements.lines().skip(1));
    let windows = Vec::from_iter(
        (0..8).map(|window| json!({"token_ids": Vec::from_iter((0..256).map(|it| 1000 + window + it * 9))})),
    );
    let no_end = json!([{"logit_bias": {"<|im_end|>": "-.inf", "<|endoftext|>": "-.inf"}}, "greedy"]);
    let generating = json!({"generate": {"max_tokens": 48, "sampler": no_end}});
    for (title, prompts, layers, tokens, mut keys) in [
        ("600 statements", json!(statements), json!(14), "last", json!({})),
        ("every token and layer of 8 windows", json!(windows), json!("all"), "prompt", json!({})),
        ("16 answers", json!(statements[..16]), json!("all"), "generated", generating),
    ] {
        keys["capture"] = json!({"x": {"layers": layers, "tokens": tokens}});
        let mut pipeline = keys.clone();
        (pipeline["model"], pipeline["prompts"]) = (json!({"source": SMOL}), json!({"items": prompts}));
        bench.compare(&format!("{title}: Python's time against the command's"), "s", || {
            let (run, out) = (bench.run(&pipeline, &[]), bench.write("python.npy", ""));
            let seconds = ask(bench, &site, json!({"prompts": prompts, "keys": keys, "out": out}));
            let values = ndarray_npy::read_npy::<_, Array3<f32>>(out).unwrap();
            assert!(worst_error(values.as_slice().unwrap(), &run.values(), values.dim().2) < TOLERANCE);
            [seconds["once"].as_f64().unwrap(), run.seconds()]
        });
    }
    println!("a warm call on one token through one block, decoding included");
    for (name, seconds) in ask(bench, &site, json!({})).as_object().unwrap() {
        println!("  {name:22}{:8.2} ms", 1e3 * median(&serde_json::from_value::<Vec<f64>>(seconds.clone()).unwrap()));
    }
}

/// Installs the wheel that `make bench` has built, and returns its folder.
fn install(bench: &Bench) -> std::path::PathBuf {
    let mut wheels = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/dist/tapline-*.whl")).unwrap();
    let (wheel, site) =
        (wheels.next().expect("`make wheel` has been run").unwrap(), bench.write("a", "").with_file_name("site"));
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "--disable-pip-version-check", "install", "--quiet", "--no-deps", "--target"]);
    assert!(pip.arg(&site).arg(wheel).status().unwrap().success());
    site
}

/// Runs package.py in a new process, since the command starts in one too.
fn ask(bench: &Bench, site: &std::path::Path, mut request: Json) -> Json {
    (request["source"], request["threads"]) = (SMOL.into(), bench.threads.into());
    let mut python = Command::new("python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/package.py"));
    let output =
        python.arg(bench.write("request.json", &request.to_string())).env("PYTHONPATH", site).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
