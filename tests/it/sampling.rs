//! Each sampler stage, on a model whose logits are all zero, so that `logit_bias` sets them exactly.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::*;

/// Probabilities 0.5, 0.25, 0.15 and 0.1. The other tokens are too unlikely to come up.
const ABCD: &str = "{logit_bias: {a: 39.307, b: 38.614, c: 38.103, d: 37.697}}";

fn text(work: &Work, stages: &str, tokens: usize) -> String {
    let generate = format!("generate={{seed: 1, max_tokens: {tokens}, sampler: [{stages}]}}");
    work.run(FLAT, &[&generate]).results("text")[0].as_str().unwrap().to_owned()
}

#[test]
fn each_truncating_stage_leaves_the_tokens_it_should() {
    let work = Work::with_flat_model();
    let cases = [
        ("", "abcd"),
        ("greedy", "a"),
        ("{temperature: 0}", "a"),
        ("{temperature: -1}", "a"),
        ("{top_k: 3}", "abc"),
        ("{top_p: 0.7}", "ab"),
        ("{top_p: {p: 0.1, min_keep: 3}}", "abc"),
        ("{min_p: 0.4}", "ab"),
        ("{min_p: {p: 0.9, min_keep: 3}}", "abc"),
        ("{typical: 0.2}", "b"),
        ("{xtc: {probability: 1, threshold: 0.2}}", "bcd"),
        ("{mirostat: {tau: 1.1, eta: 0}}", "ab"),
        ("{logit_bias: {a: -.inf, 99: -100}}", "bd"),
        ("{top_k: 3}, {logit_bias: {a: -9}}, {top_k: 1}", "b"),
        // The order counts: sharpened first, `a` alone is past 0.7.
        ("{top_p: 0.7}, {temperature: 0.4}", "ab"),
        ("{temperature: 0.4}, {top_p: 0.7}", "a"),
    ];
    for (stages, expected) in cases {
        let seen: BTreeSet<_> = text(&work, &format!("{ABCD}, {stages}"), 200).chars().collect();
        assert_eq!(String::from_iter(seen), expected, "{stages}");
    }
}

#[test]
fn draws_follow_the_distribution_that_temperature_shapes() {
    let work = Work::with_flat_model();
    for (temperature, expected) in [(1.0, 0.5), (0.5, 0.725), (2.0, 0.37)] {
        let share =
            text(&work, &format!("{ABCD}, {{temperature: {temperature}}}"), 1500).matches('a').count() as f32 / 1500.0;
        assert!((share - expected).abs() < 0.04, "{share} at {temperature}");
    }
}

#[test]
fn penalties_and_dry_lower_what_repeats() {
    let work = Work::with_flat_model();
    let cases = [
        ("", "aaaaaaaa"),
        ("{penalties: {repeat: 2}},", "abcdaaaa"),
        ("{penalties: {presence: 1}},", "abaaaaaa"),
        ("{penalties: {frequency: 1}},", "abacdbac"),
        ("{penalties: {presence: 9, last_n: 2}},", "abcabcab"),
        ("{dry: {multiplier: 5, allowed_length: 2}},", "aaabaaca"),
        ("{dry: {multiplier: 5, allowed_length: 2, breakers: [a]}},", "aaaaaaaa"),
    ];
    for (stage, expected) in cases {
        assert_eq!(text(&work, &format!("{ABCD}, {stage} greedy"), 8), expected, "{stage}");
    }
    let generate = format!("generate={{max_tokens: 2, sampler: [{ABCD}, {{penalties: {{presence: 9}}}}, greedy]}}");
    assert_eq!(work.run(FLAT, &[&generate, "prompts.items=[ab]"]).results("text"), json!(["cd"]), "the prompt counts");
}

#[test]
fn a_random_stream_depends_only_on_the_seed_and_the_row_number() {
    let work = Work::with_flat_model();
    let generate = format!("generate={{max_tokens: 24, sampler: [{ABCD}, {{xtc: {{}}}}]}}");
    let run = |sets: &[&str]| work.run(FLAT, &[&[generate.as_str(), "prompts.items=[z, z, z]"], sets].concat());
    let texts = run(&["generate.seed=7"]).results("text");
    assert!(texts[0] != texts[1] && texts[1] != texts[2]);
    assert_eq!(run(&["generate.seed=7", "session.fast=false"]).results("text"), texts);
    assert_eq!(
        run(&["generate.seed=7", "prompts.items=[zzz, '', y]", "on_error=skip"]).results("text"),
        json!([texts[0], null, texts[2]])
    );
    assert_ne!(run(&["generate.seed=8"]).results("text")[0], texts[1]);

    let [first, second] = [run(&[]), run(&[])];
    let recorded = format!("generate.seed={}", first.manifest()["pipeline"]["generate"]["seed"]);
    assert_ne!(first.results("text"), second.results("text"));
    assert_eq!(run(&[&recorded]).bytes("results.jsonl"), first.bytes("results.jsonl"));
}

#[test]
fn a_grammar_constrains_first_wherever_it_stands() {
    let yaml = format!("model: {{source: '{SMOL}'}}\nprompts: {{items: [The capital of France is]}}");
    let run = Work::new()
        .run(&yaml, &[r#"generate.sampler=[{top_k: 1}, {grammar: {gbnf: 'word ::= " zeugma"', root: word}}]"#]);
    assert_eq!((run.results("text"), run.results("finish")), (json!([" zeugma"]), json!(["eos"])));
}

#[test]
fn a_lazy_grammar_applies_from_its_trigger() {
    let work = Work::with_flat_model();
    let cycle = format!("{ABCD}, {{penalties: {{presence: 9, last_n: 3}}}}, greedy");
    let cases = [
        (r#"gbnf: 'root ::= "cd!"', trigger_patterns: ['b(cd)']"#, "abcd!"),
        (r#"gbnf: 'root ::= "bcd?"', trigger_patterns: [never, bcd]"#, "abcd?"),
        (r#"gbnf: 'root ::= "xy"', trigger_patterns: ['da()']"#, "abcdaxy"),
        (r#"gbnf: 'root ::= "c#"', trigger_tokens: [c]"#, "abc#"),
        (r#"gbnf: 'root ::= "x"', trigger_patterns: [never]"#, "abcdabcdab"),
    ];
    for (grammar, expected) in cases {
        assert_eq!(text(&work, &format!("{cycle}, {{grammar: {{{grammar}}}}}"), 10), expected, "{grammar}");
    }
    let contradiction =
        format!(r#"generate={{sampler: [{cycle}, {{grammar: {{gbnf: 'root ::= "x"', trigger_patterns: [bc]}}}}]}}"#);
    assert_mentions(&work.refused(1, FLAT, &[&contradiction]), &["prompt 0", "does not allow \"bc\""]);

    // The group starts in the middle of the token " Paris".
    let yaml = format!("model: {{source: '{SMOL}'}}\nprompts: {{items: [The capital of France is]}}");
    let sampler =
        r#"generate.sampler=[{grammar: {gbnf: 'root ::= "ris, Texas"', trigger_patterns: ['Pa(ris)']}}, greedy]"#;
    assert_eq!(Work::new().run(&yaml, &[sampler]).results("text"), json!([" Paris, Texas"]));
}

#[test]
fn a_chain_that_leaves_no_token_fails_its_prompt_and_no_other() {
    let work = Work::with_flat_model();
    work.write("a.gbnf", "# One letter.\r\nroot ::= \"a\"\r\n");
    let generate = "generate.sampler=[{grammar: {file: a.gbnf}}, {logit_bias: {a: -.inf}}]";
    let run = work.run(FLAT, &[generate, "on_error=skip"]);
    assert_mentions(run.results("error")[0].as_str().unwrap(), &["rule out every token"]);
}

#[test]
fn the_json_example_gives_json_of_its_schema() {
    for text in Work::new().run_example("json", &[]).results("text").as_array().unwrap() {
        let answer: serde_json::Map<_, _> = serde_json::from_str(text.as_str().unwrap()).unwrap();
        assert!(answer.keys().eq(["country", "continent"]) && answer["country"].is_string(), "{text}");
        assert!(["Africa", "Asia", "Europe", "other"].contains(&answer["continent"].as_str().unwrap()), "{text}");
    }
}
