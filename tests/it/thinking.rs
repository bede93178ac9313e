//! Thought blocks and their budget. A token is a byte here, so every marker spans several.

use serde_json::{Value as Json, json};
use tapline::llama::gguf::Value;

use crate::support::tiny::Tiny;
use crate::support::*;

fn run(work: &Work, prompt: &str, budget: &str, sets: &[&str]) -> Json {
    let thinking = format!("generate.thinking={{open: <think>, close: </think>, budget: {budget}}}");
    let prompt = format!("prompts.items={}", json!([prompt]));
    let common = [&thinking, &prompt, "generate.max_tokens=12", "generate.sampler=[{logit_bias: {x: 9}}, greedy]"];
    work.run(FLAT, &[&common[..], sets].concat()).lines("results.jsonl").remove(0)
}

fn parts(result: &Json) -> (&str, &str, u64) {
    (
        result["thoughts"].as_str().unwrap(),
        result["text"].as_str().unwrap(),
        result["usage"]["thinking"].as_u64().unwrap(),
    )
}

#[test]
fn a_block_that_the_prompt_opens_closes_at_the_budget() {
    let (work, answer) = (Work::with_flat_model(), "x".repeat(12));
    for prompt in ["q<think>", "<think>old</think>q<think>\n"] {
        assert_eq!(parts(&run(&work, prompt, "0", &[])), ("", &*answer, 0));
        let result = run(&work, prompt, "8", &[]);
        assert_eq!((parts(&result), &result["usage"]["generated"]), (("xxxxxxxx", &*answer, 8), &json!(20)));
        assert_eq!(result["injected"], json!([{"position": prompt.len() + 9, "token_ids": b"</think>"}]));
    }
    for closed in ["<think>old</think>", "<think>typed<|turn|>"] {
        assert_eq!(parts(&run(&work, closed, "8", &[])), ("", &*answer, 0));
    }
}

#[test]
fn a_block_that_the_model_opens_is_kept_apart_and_its_tokens_are_not_the_answers() {
    let work = Work::with_flat_model();
    let forced = forcing("<think>hmm, so</think>\n\nIt is four.");
    let result = run(&work, "q", "null", &[&forced, "generate.max_tokens=14", "generate.stop=[\"\\n\\n\", hmm]"]);
    assert_eq!((parts(&result), &result["finish"]), (("hmm, so", "It is four.", 15), &json!("eos")));
    assert_eq!(result["injected"], json!(null));
    // The budget runs out inside the model's own marker, so only the rest of it is fed.
    let result = run(&work, "q", "5", &[&forcing("<think>hmm</so")]);
    assert_eq!((parts(&result), &result["injected"][0]["token_ids"]), (("hmm", "so", 5), &json!(b"think>")));
    // What only began like a marker is text, and a stop string can end in it.
    assert_eq!(parts(&run(&work, "q", "5", &[&forcing("a<thi")])), ("", "a<thi", 0));
    assert_eq!(parts(&run(&work, "q", "5", &[&forcing("a<thi"), "generate.stop=th"])), ("", "a<", 0));
}

#[test]
fn a_model_that_reopens_the_block_stays_within_the_budget_and_the_cap() {
    let work = Work::with_flat_model();
    let twice = forcing("<think>abc</think>1<think>defghijk");
    assert_eq!(parts(&run(&work, "q", "14", &[&twice])), ("abcdef", "1ghijk", 14));
    let forever = r#"generate.sampler=[{grammar: {gbnf: 'root ::= "<think>" root'}}]"#;
    let result = run(&work, "q", "0", &[forever, "generate.max_tokens=21"]);
    assert_eq!(
        (parts(&result), &result["finish"], &result["usage"]["generated"]),
        (("", "", 0), &json!("length"), &json!(28))
    );
}

#[test]
fn injected_tokens_reach_the_model_and_give_no_frames() {
    let work = Work::with_flat_model();
    let thinking = "generate={max_tokens: 2, thinking: {open: <t>, close: </t>, budget: 2}, sampler: [{logit_bias: {x: 9}}, greedy]}";
    let run = work.run(FLAT, &[thinking, "prompts.items=[<t>]", "capture.x={layers: all, tokens: generated}"]);
    assert_eq!(run.index("x", "position"), json!([4, 5, 10, 11]));
    let replay = work.run(FLAT, &["prompts.items=[<t>xx</t>xx]", "capture.x={layers: all, tokens: {regex: x}}"]);
    assert_equal(run.array("x").view(), replay.array("x").view());
}

#[test]
fn a_grammar_waits_for_the_end_of_a_block_that_the_prompt_opened() {
    let stages = r#"generate.sampler=[{grammar: {gbnf: 'root ::= "yes"'}}, {logit_bias: {x: 9}}, greedy]"#;
    assert_eq!(parts(&run(&Work::with_flat_model(), "<think>", "3", &[stages])), ("xxx", "yes", 3));
}

#[test]
fn a_thought_does_not_trigger_a_lazy_grammar() {
    let lazy = r#"{grammar: {gbnf: 'root ::= "{}"', trigger_patterns: ['\{']}}"#;
    let stages =
        format!(r#"generate.sampler=[{{grammar: {{gbnf: 'root ::= "<think>{{x</think>{{" [x}}]'}}}}, {lazy}, greedy]"#);
    assert_eq!(parts(&run(&Work::with_flat_model(), "q", "99", &[&stages])), ("{x", "{}", 10));
}

#[test]
fn markers_are_found_in_the_chat_template() {
    for (open, close) in [("<think>", "</think>"), ("<|channel>thought", "<channel|>")] {
        let (work, mut model) = (Work::new(), Tiny::flat());
        let template = format!("{{{{ messages[0].content.split('{close}')[-1] }}}}");
        model.set("tokenizer.chat_template", Value::Text(template)).write(&work.path("tiny.gguf"));
        let forced = forcing(&format!("{open}abcd{close}ef"));
        let result = |sets: &[&str]| {
            work.run(FLAT, &[&["prompts.chat=true", &forced], sets].concat()).lines("results.jsonl").remove(0)
        };
        assert_eq!(parts(&result(&[])), ("abcd", "ef", 4 + close.len() as u64));
        assert_eq!(parts(&result(&["generate.thinking.budget=2"])), ("ab", &*format!("cd{close}ef"), 2));
    }
}

#[test]
fn the_thinking_example_thinks_for_its_budget_and_then_answers() {
    let result = Work::new().run_example("thinking", &[]).lines("results.jsonl").remove(0);
    let (thoughts, text, tokens) = parts(&result);
    assert!(tokens == 24 && thoughts.len() > 24 && !text.is_empty() && !text.contains("think>"), "{result}");
}
