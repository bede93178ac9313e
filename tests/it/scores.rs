//! `score` and `generate.samples`.

use serde_json::{Value as Json, json};

use crate::support::tiny::Tiny;
use crate::support::*;

const CHOICES: &str = "
model: {source: tiny.gguf}
prompts:
  items:
    - {text: 'one: a or b', all: [' a', ' b', ' a bit longer'], label: 0}
    - {text: 'one: a or c ', all: [a, ccc], label: 1}
    - {text: two, all: [' x', ' xy', ' x'], label: 1}
score: {prompt: true, choices: {column: all}, correct: '{{ label }}'}
";

/// Checks a run's scores against the logits of each prompt with each choice, taken as a prompt of its own.
fn check(work: &Work, run: &Run, sets: &[&str]) {
    let whole = |result: &Json| {
        let choices = result["score"]["choices"].as_array().unwrap().clone();
        let text = result["columns"]["text"].as_str().unwrap().to_owned();
        choices.into_iter().map(move |choice| format!("{text}{}", choice["text"].as_str().unwrap()))
    };
    let yaml = json!({"model": {"source": "tiny.gguf"}, "session": {"fast": false},
        "prompts": {"items": Vec::from_iter(run.lines("results.jsonl").iter().flat_map(whole))},
        "capture": {"x": {"tensor": "result_output", "tokens": "prompt"}}});
    let plain = work.run(&yaml.to_string(), sets);
    work.numpy(&format!(
        "run, plain = {:?}, {:?}
logits, wholes = np.load(f'{{plain}}/x.npy')[:, 0].astype(float), map(json.loads, open(f'{{plain}}/results.jsonl'))
logprobs, tokens, right = logits - np.logaddexp.reduce(logits, 1, keepdims=True), [], []
for result in map(json.loads, open(f'{{run}}/results.jsonl')):
    score, text = result['score'], result['columns']['text']
    for choice, whole in zip(score['choices'], wholes):
        ids, start, own = whole['prompt_token_ids'][1:], whole['frames']['x'][0], len(text.rstrip())
        each = logprobs[start + np.arange(len(ids)), ids]
        assert choice['token_ids'] == ids[own:] and abs(choice['logprob'] - each[own:].sum()) < 5e-3 * len(ids), (choice, each)
        assert choice['greedy'] == (logits[start + own : start + len(ids)].argmax(1) == ids[own:]).all()
    assert score['prompt_logprobs'][0] is None and np.allclose(score['prompt_logprobs'][1:], each[: len(text)], atol=0.02)
    sums = np.array([it['logprob'] for it in score['choices']])
    by_length, label = sums / [len(it['text'].removeprefix(' ')) for it in score['choices']], result['columns']['label']
    assert (score['best'], score['correct']) == (sums.argmax(), label)
    tokens += score['prompt_logprobs'][1:]
    right.append([sums.argmax() == label, by_length.argmax() == label, np.exp(sums[label]) / np.exp(sums).sum()])
metrics = json.load(open(f'{{run}}/manifest.json'))['metrics']
assert list(metrics) == ['perplexity', 'accuracy', 'accuracy_norm', 'mean_correct_probability']
assert np.allclose(list(metrics.values()), [np.exp(-np.mean(tokens)), *np.mean(right, 0)])",
        run.dir, plain.dir
    ));
}

#[test]
fn scores_are_those_of_the_whole_texts_in_any_session_and_family() {
    let work = Work::new();
    for architecture in ["llama", "gemma3", "qwen35", "mamba"] {
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        for set in
            ["session={}", "session={batch: 3, sequences: 1}", "session={fast: false}", "generate={max_tokens: 3}"]
        {
            eprintln!("{architecture}, {set}");
            check(&work, &work.run(CHOICES, &[set]), &[]);
        }
    }
    work.ok("run pipeline.yaml --verify 3");
}

#[test]
fn a_prompt_is_computed_once_for_all_its_choices() {
    let (work, prompt) = (Work::with_tiny_model(), format!("prompts.items=[{}]", "ab".repeat(100)));
    let run = work.run(CHOICES, &[&prompt, "score={choices: [cd, ce, fgh, i]}"]);
    assert!((201..=206).contains(&run.manifest()["counts"]["decoded_tokens"].as_u64().unwrap()), "{}", run.manifest());
}

#[test]
fn a_choices_tokens_are_steered_as_generated_ones_and_a_sweep_has_the_metrics() {
    let work = Work::with_tiny_model();
    work.numpy("np.save('v.npy', np.cos(np.arange(32.0)))");
    let steer = |tokens: &str| format!("steer.s={{vector: v.npy, layers: 1, tokens: {tokens}}}");
    check(&work, &work.run(CHOICES, &[&steer("all")]), &[&steer("all")]);
    let one = ["prompts.items=[{text: two, all: [' xyz', ' b'], label: 0}]", &steer("generated")];
    check(&work, &work.run(CHOICES, &one), &[&steer("{positions: {from: 4, to: -1}}")]);

    let sweep = work.run(CHOICES, &[&steer("all"), "sweep={steer.s.scale: [0, 2]}"]);
    let table = String::from_utf8(sweep.bytes("summary.csv")).unwrap();
    let lines = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.rsplit(',').take(4))));
    assert_eq!(lines[0], ["mean_correct_probability", "accuracy_norm", "accuracy", "perplexity"]);
    let plain = work.run(CHOICES, &[]).manifest()["metrics"]["perplexity"].as_f64().unwrap();
    let ratios = [1, 2].map(|line| lines[line][3].parse::<f64>().unwrap() / plain);
    assert!((ratios[0] - 1.0).abs() < 1e-4 && (ratios[1] - 1.0).abs() > 0.01, "{table}");
}

#[test]
fn a_truncated_prompt_leaves_room_for_its_longest_choice_and_equal_choices_tie() {
    let (work, score) = (Work::with_tiny_model(), "score={choices: [' b', ' a longer', ' b']}");
    let prompts = format!("prompts={{items: [{}], truncate: left}}", "abc".repeat(20));
    let run = work.run(CHOICES, &[&prompts, score, "session={context: 32, batch: 3}"]);
    let choices = &run.results("score")[0]["choices"];
    assert_eq!((&run.results("usage")[0]["prompt"], &choices[0]), (&json!(32 - 10), &choices[2]));
}

#[test]
fn a_row_that_cannot_be_scored_fails_alone_and_says_why() {
    let work = Work::with_tiny_model();
    work.write(
        "rows.csv",
        "text,all,label\na,\"[\"\"b\"\", 1]\",1.0\na,b,0\na,\"[\"\"\"\"]\",0\na,[1],B\na,[123456789],0\n",
    );
    let run = work.run(CHOICES, &["prompts={file: rows.csv}", "session.context=8", "on_error=skip"]);
    assert_eq!(run.results("score")[0]["correct"], 1);
    for (row, why) in
        (1..).zip(["must hold a list", "no token of its own", "must be from 0 to 0", "the context holds 8"])
    {
        assert_mentions(run.results("error")[row].as_str().unwrap(), &[why]);
    }
    for (score, why) in [("{}", "nothing is scored"), ("{prompt: true, correct: '0'}", "without `choices`")] {
        assert_mentions(&work.refused(2, CHOICES, &[&format!("score={score}")]), &[why]);
    }
}

#[test]
fn samples_are_prompts_of_their_own_that_share_one_prefill() {
    let (work, [a, b]) = (Work::with_tiny_model(), ["ab".repeat(50), "cd".repeat(50)]);
    let yaml = "model: {source: tiny.gguf}\ncapture: {x: {layers: 1, tokens: [last, generated]}}
generate: {max_tokens: 4, seed: 3, sampler: [{temperature: 1}]}";
    let run = work.run(yaml, &[&format!("prompts.items=[{a}, {b}]"), "generate.samples=3"]);
    assert_eq!(json!([run.results("row"), run.results("sample")]), json!([[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]));
    assert!(run.manifest()["counts"]["decoded_tokens"].as_u64().unwrap() < 2 * 101 + 6 * 6);
    let repeated = work.run(yaml, &[&format!("prompts.items=[{a}, {a}, {a}, {b}, {b}, {b}]"), "session.fast=false"]);
    assert_eq!(run.results("token_ids"), repeated.results("token_ids"));
    assert_ne!(run.results("token_ids")[0], run.results("token_ids")[1]);
    assert_equal(run.array("x").view(), repeated.array("x").view());
}

#[test]
#[ignore = "needs PyTorch; `make test-peers` runs it"]
fn peers_lm_evaluation_harness_gives_the_same_scores_and_metrics() {
    Work::new().check_with_peers("check_lm_eval.py");
}
