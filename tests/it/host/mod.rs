//! `tapline serve`, over real HTTP.

mod api;
mod clients;
mod guards;
mod openai;
mod page;
mod parameters;
mod reload;
mod reuse;
mod tools;
mod workers;

use base64::prelude::{BASE64_STANDARD, Engine};
use ndarray::Array3;
use serde_json::{Value as Json, json};

use crate::support::host::Host;
use crate::support::{Work, repo};

const TINY: &str = "model: {source: ../tiny.gguf}\n";

/// A pipeline for the flat model that answers `text`.
fn saying(text: &str) -> String {
    format!("{TINY}generate: {{sampler: [{{grammar: {{gbnf: 'root ::= \"{text}\"'}}}}, greedy]}}\n")
}

/// Runs a script of `tests/clients` against a host.
fn check_with(work: &Work, host: &Host, script: &str, arguments: &[&str]) {
    let script = repo("tests/clients").join(script);
    let printed = work.python(&[&["-B", script.to_str().unwrap(), &host.url], arguments].concat());
    assert!(printed.trim().ends_with("all checks passed"), "{printed}");
}

fn said(host: &Host, name: &str) -> Json {
    host.run(name, json!({"prompts": ["q"]})).json(200)["results"][0]["text"].clone()
}

/// A pipeline whose stop plugin misbehaves from a request's second prompt on.
fn rogue(act: &str) -> String {
    let source = crate::plugins::built("plugins/test-guests/rogue");
    let plugin = json!({"source": source, "config": {"act": act, "from": 1}, "limits": {"call": "5m"}});
    format!("{TINY}generate: {{max_tokens: 500, stop: {{plugin: rogue}}}}\nplugins: {{rogue: {plugin}}}")
}

fn floats(data: &Json) -> Vec<f32> {
    tapline::engine::Dtype::F32.decode(&BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap())
}

pub fn array(capture: &Json) -> Array3<f32> {
    let shape: [usize; 3] = serde_json::from_value(capture["shape"].clone()).unwrap();
    Array3::from_shape_vec(shape, floats(&capture["data"])).unwrap()
}
