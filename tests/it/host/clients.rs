//! The field's own clients, with their default settings.

use std::path::Path;
use std::process::Command;

use super::*;
use crate::support::*;

fn serving_smol() -> (Work, Host) {
    let (work, smol) = (Work::new(), format!("model: {{source: '{SMOL}', weights: f32}}\n"));
    work.write("served/smol.yaml", format!("{smol}generate: {{max_tokens: 24}}"));
    work.write("served/embed.yaml", format!("{smol}capture: {{x: {{layers: 2, tokens: prompt, pool: mean}}}}"));
    let host = work.serve();
    (work, host)
}

#[test]
fn lm_evaluation_harness_gets_what_its_transformers_backend_gives() {
    let ((work, host), reference) = (serving_smol(), repo("tests/reference/harness.json"));
    check_with(&work, &host, "harness.py", &[reference.to_str().unwrap()]);
}

#[test]
#[ignore = "needs PyTorch; `make test-peers` runs it"]
fn peers_the_same_holds_against_a_fresh_run_of_that_backend() {
    let ((work, host), python) = (serving_smol(), Path::new(&std::env::var("PEERS").unwrap()).join("bin/python"));
    let reference = work.path("harness.json");
    let mut command = Command::new(python);
    assert!(
        command.arg("-B").arg(repo("tests/reference/harness_requests.py")).arg(&reference).status().unwrap().success()
    );
    check_with(&work, &host, "harness.py", &[reference.to_str().unwrap()]);
}

#[test]
fn inspect_runs_an_agent_with_a_tool_over_both_protocols() {
    let (work, host) = serving_smol();
    check_with(&work, &host, "inspect_agent.py", &[]);
}

#[test]
fn langchains_token_ids_are_refused_and_its_texts_are_embedded() {
    let (work, host) = serving_smol();
    // tiktoken would download OpenAI's vocabulary, which the crate that we check ids with has too.
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["metadata", "--format-version", "1", "--locked", "--filter-platform", "host-tuple"])
        .current_dir(repo(""));
    let metadata: Json = serde_json::from_slice(&cargo.output().unwrap().stdout).unwrap();
    let package = metadata["packages"].as_array().unwrap().iter().find(|it| it["name"] == "tiktoken-rs").unwrap();
    let vocabulary =
        Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("assets/cl100k_base.tiktoken");
    check_with(&work, &host, "langchain_embeddings.py", &[vocabulary.to_str().unwrap()]);
}
