//! Thinking, the soft landing and tools on a trained reasoning model. `make test-large` runs these.

use serde_json::{Value as Json, json};

use crate::support::*;

const PIPELINE: &str = "
model: {source: 'hf:HuggingFaceTB/SmolLM3-3B', weights: q8_0}
prompts: {items: [What is 12 times 12? Answer in a few words.], chat: true}
generate: {max_tokens: 24, sampler: [greedy]}
";

fn answer(sets: &[&str]) -> Json {
    let result = Work::new().run(PIPELINE, sets).lines("results.jsonl").remove(0);
    eprintln!("{} {} {}", result["thoughts"], result["text"], result["usage"]);
    result
}

fn text<'a>(result: &'a Json, field: &str) -> &'a str {
    result[field].as_str().unwrap_or_default()
}

#[test]
#[ignore = "needs a large model; run by `make test-large`"]
fn the_budget_ends_the_thoughts_and_the_model_then_answers() {
    let result = answer(&["generate.thinking.budget=40", "generate.max_tokens=60"]);
    assert_eq!(result["usage"]["thinking"], 40);
    assert_eq!(result["injected"].as_array().unwrap().len(), 1);
    assert!(text(&result, "thoughts").contains("12") && text(&result, "text").contains("144"));
    assert!(!text(&result, "text").contains("think>") && !text(&result, "thoughts").contains("think>"));
}

#[test]
#[ignore = "needs a large model; run by `make test-large`"]
fn no_think_and_the_thinking_key_each_turn_thoughts_off() {
    let results = ["{system: /no_think}", "{thinking: false}"].map(|chat| answer(&[&format!("prompts.chat={chat}")]));
    assert_eq!(results[0]["prompt_token_ids"], results[1]["prompt_token_ids"]);
    for result in &results {
        assert_eq!((text(result, "thoughts"), &result["finish"]), ("", &json!("eos")));
        assert!(text(result, "text").contains("144"));
    }
}

#[test]
#[ignore = "needs a large model; run by `make test-large`"]
fn the_soft_landing_ends_an_answer_with_a_whole_sentence() {
    let sets = ["prompts={items: [Describe the sea at length.], chat: {thinking: false}}", "generate.max_tokens=80"];
    // From halfway up the ramp a comma would do, so it starts early enough for a sentence to end first.
    let [cut, landed] =
        ["null", "{start: 0}"].map(|ramp| answer(&[sets[0], sets[1], &format!("generate.eog_ramp={ramp}")]));
    assert_eq!((&cut["finish"], &landed["finish"]), (&json!("length"), &json!("length")));
    assert!(cut["usage"]["generated"] == 80 && landed["usage"]["generated"].as_u64() < Some(80));
    assert!(text(&cut, "text").starts_with(text(&landed, "text")));
    assert!(text(&landed, "text").trim_end().ends_with(['.', '!', '?']));
}

#[test]
#[ignore = "needs a large model; run by `make test-large`"]
fn it_calls_a_tool_of_its_own_accord_and_answers_from_the_result() {
    let work = Work::new();
    work.write("served/p.yaml", PIPELINE);
    let host = work.serve();
    let port = json!({"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]});
    let tide = json!({"name": "tide", "description": "Today's time of high water at a port.", "parameters": port});
    let chat = |messages: &[Json]| {
        let body = json!({"model": "p", "messages": messages, "tools": [{"type": "function", "function": tide}],
            "reasoning_effort": "none", "max_tokens": 80});
        host.post("/v1/chat/completions", body).json(200)
    };
    let question = json!({"role": "user", "content": "When is high water at Leith today?"});
    let called = chat(std::slice::from_ref(&question))["choices"][0]["message"].take();
    let call = &called["tool_calls"][0];
    assert_eq!(call["function"], json!({"name": "tide", "arguments": r#"{"port":"Leith"}"#}), "{called}");
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "14:07"});
    let answered = chat(&[question, called.clone(), result]);
    assert!(text(&answered["choices"][0]["message"], "content").contains(":07"), "{answered}");
    assert!(answered["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(100), "{answered}");
}
