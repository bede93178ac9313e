//! The tokenizers of imported checkpoints.

use std::fs;

use serde_json::{Value as Json, json};
use tapline::llama::Special;
use tapline::models::Weights;

use crate::support::*;

const PIPELINE: &str = "model: {source: checkpoint}\nprompts: {items: [hello there]}\ncapture: {x: {layers: 0}}";

/// With a copy of the tiny Llama 3, whose tokenizer llama.cpp runs itself.
fn with_checkpoint() -> Work {
    let work = Work::new().with_own_caches();
    for file in fs::read_dir(repo("tests/reference/tiny-llama3")).unwrap().map(Result::unwrap) {
        work.write(&format!("checkpoint/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    work
}

/// The same with a normalizer, so that the `tokenizers` crate runs it.
fn with_normalizer() -> Work {
    let work = with_checkpoint();
    edit(&work, "tokenizer.json", |it| it["normalizer"] = json!({"type": "Lowercase"}));
    work
}

fn edit(work: &Work, file: &str, change: impl FnOnce(&mut Json)) {
    let name = format!("checkpoint/{file}");
    let mut content = read_json(work.path(&name));
    change(&mut content);
    work.write(&name, content.to_string());
}

#[test]
fn real_tokenizers_equal_transformers() {
    let (work, script) = (Work::new(), repo("tests/reference/check_tokenizers.py"));
    work.python(&[script.to_str().unwrap(), env!("CARGO_BIN_EXE_tapline")]);
}

#[test]
fn a_copy_of_the_gguf_has_the_tokenizer_in_the_library_too() {
    let work = with_normalizer();
    let expected = with_checkpoint().run(PIPELINE, &[]).results("prompt_token_ids")[0].clone();
    assert_eq!(work.run(PIPELINE, &["prompts.items=[HELLO There]"]).results("prompt_token_ids")[0], expected);
    let gguf = glob::glob(work.path("cache/models/*.gguf").to_str().unwrap()).unwrap().next().unwrap().unwrap();
    let copy = work.write("copy.gguf", fs::read(gguf).unwrap());
    let model = load(copy.to_str().unwrap(), Weights::F16);
    assert_eq!(json!(model.tokenize("HELLO There", Special::ALL).unwrap()), expected);
}

#[test]
fn generation_ends_at_the_checkpoints_tokens_and_no_others_with_a_grammar_too() {
    let work = with_normalizer();
    // llama.cpp takes a token with this text for an end.
    edit(&work, "tokenizer.json", |it| {
        let id = it["model"]["vocab"].as_object_mut().unwrap().shift_remove("~").unwrap();
        it["model"]["vocab"]["</s>"] = id;
    });
    let vocabulary = read_json(work.path("checkpoint/tokenizer.json"))["model"]["vocab"].take();
    let ends = ["!", "#", "$", "%", "z"].map(|text| &vocabulary[text]);
    edit(&work, "generation_config.json", |it| it["eos_token_id"] = json!(ends));
    let answer = |favoured: &[&str], grammar: Option<&str>| {
        let biases = favoured.iter().zip([200, 100]).map(|(text, bias)| (vocabulary[text].to_string(), bias));
        let grammar = grammar.map(|rule| json!({"grammar": {"gbnf": format!("root ::= {rule}")}}));
        let stages = [json!({"logit_bias": Json::from_iter(biases)}), json!("greedy")];
        let generate = json!({"max_tokens": 3, "sampler": Json::from_iter(grammar.into_iter().chain(stages))});
        let run = work.run(PIPELINE, &[&format!("generate={generate}")]);
        json!([run.results("text")[0], run.results("finish")[0]])
    };
    assert_eq!(answer(&["z"], None), json!(["", "eos"]));
    assert_eq!(answer(&["</s>"], None), json!(["</s></s></s>", "length"]));
    assert_eq!(answer(&["z", "a"], Some("[a-z]+")), json!(["a", "eos"]));
    assert_eq!(answer(&["</s>"], Some("\"a\"")), json!(["a", "eos"]));
    edit(&work, "generation_config.json", |it| it["suppress_tokens"] = json!([vocabulary["z"]]));
    assert_eq!(answer(&["z", "a"], None), json!(["aaa", "length"]));
}

#[test]
fn chat_templates_are_found_where_transformers_saves_them() {
    let template = |word: &str| format!("{word} {{{{ tools | length if tools }}}}{{{{ messages[0].content }}}}");
    for work in [with_checkpoint(), with_normalizer()] {
        let rendered = |chat: &str| {
            let tokens = work.run(PIPELINE, &[&format!("prompts.chat={chat}")]).results("prompt_tokens");
            String::from_iter(tokens[0].as_array().unwrap().iter().map(|it| it.as_str().unwrap()))
        };
        edit(&work, "config.json", |it| it["text_config"] = json!({}));
        for (file, word) in [("processor_config.json", "settings"), ("chat_template.json", "json")] {
            work.write(&format!("checkpoint/{file}"), json!({"chat_template": template(word)}).to_string());
            assert_mentions(&rendered("true"), &[&format!("{word} hello")]);
        }
        work.write("checkpoint/chat_template.jinja", template("plain"));
        work.write("checkpoint/additional_chat_templates/tool_use.jinja", template("tools"));
        assert_mentions(&rendered("true"), &["plain hello"]);
        assert_mentions(&rendered("{tools: [{name: f}]}"), &["tools 1hello"]);
    }
}

#[test]
fn a_broken_tokenizer_is_an_error_that_names_the_cause() {
    let cases = [
        ("/model", json!(7), 1, "it has no `model`"),
        ("/model/merges/0", json!(["long".repeat(9), "er"]), 2, "is not in the vocabulary"),
        ("/model/vocab/~", json!(9999), 2, "has id 9999"),
        ("/normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "?"}), 1, "tokenizer.json is damaged"),
        ("/pre_tokenizer/pretokenizers/0/pattern/Regex", json!("("), 2, "its tokenizer cannot be read"),
    ];
    for (place, value, status, cause) in cases {
        let work = with_normalizer();
        edit(&work, "tokenizer.json", |it| *it.pointer_mut(place).unwrap() = value);
        assert_mentions(&work.refused(status, PIPELINE, &[]), &[cause]);
    }
}
