//! What is said of a wrong pipeline. Each exits with status 2 and writes nothing.

use crate::support::*;

const HEAD: &str = "model:\n  source: tiny.gguf\nprompts:\n  items: [hello]\n";

/// The messages for pipelines that end in each of `tails`, one after another.
pub fn messages(work: &Work, tails: &[&str]) -> String {
    tails.iter().map(|tail| work.refused(2, &format!("{HEAD}{tail}\n"), &[])).collect::<Vec<_>>().join("\n")
}

#[test]
fn keys_and_values() {
    insta::assert_snapshot!(messages(
        &Work::with_tiny_model(),
        &[
            "",
            "capture:\n  x:\n    layer: 1",
            "captures: {}",
            "version: 2",
            "capture:\n  x: {layers: 0}\n  x: {layers: 1}",
            "capture:\n  ../x: {layers: 0}",
            "capture:\n  x: {layers: 0, point: resid}",
            "capture:\n  x: {layers: 0, tokens: {text: {{ city }}}}",
            "capture:\n  x: {layers: 0, tokens: [last, lats]}",
            "capture:\n  x: {layers: 0, tokens: positions}",
            "capture:\n  x: {layers: 0, tokens: {regex: '('}}",
            "capture:\n  x: {layers: 0, index: no}",
            "capture:\n  x: [0, 1]",
            "capture:\n  x: {layers: [0, 1}",
            "  template: '{{ text'\ncapture: {x: {layers: 0}}",
            "  file: more.csv\ncapture: {x: {layers: 0}}",
            "session: {sequences: 300}\ncapture: {x: {layers: 0}}",
            "session: {ubatch: -1}\ncapture: {x: {layers: 0}}",
            "session: {context: 512, cache: 256}\ncapture: {x: {layers: 0}}",
        ]
    ));
}

#[test]
fn layers_points_and_tensors() {
    insta::assert_snapshot!(messages(
        &Work::with_tiny_model(),
        &[
            "capture:\n  x:\n    layers:\n      - 0\n      - 3",
            "capture:\n  x: {layers: {from: 2, to: 1}}",
            "capture:\n  x: {layers: 0-2}",
            "capture:\n  x:\n    tokens: last",
            "capture:\n  x: {point: embed, layers: [0]}",
            "capture:\n  x: {tensor: 'ffn_nrom-{layer}', layers: [0]}",
            "capture:\n  x: {tensor: 'norm-{layer}', layers: [0]}",
            "capture:\n  x: {tensor: cache_k_l0 (view)#1}",
            "capture:\n  x: {rows: [{layer: 0}, {tensor: ffn_up-0}]}",
            "capture:\n  x: {rows: [{layer: 0}], pool: mean}",
        ]
    ));
}

#[test]
fn generation() {
    let tails = [
        "capture: {x: {layers: 0, tokens: generated}}",
        "generate: {sampler: [{top-k: 4}]}",
        "generate: {sampler: [{top_k: 4, top_p: 0.9}]}",
        "generate: {sampler: [{top_p: 95}]}",
        "generate: {sampler: [{penalties: {window: 8}}]}",
        "generate: {sampler: [greedy, {top_k: 4}]}",
        "generate: {sampler: [{logit_bias: {ab: 1}}]}",
        "generate: {sampler: [{grammar: {gbnf: 'root ::= ('}}]}",
        "generate: {sampler: [{grammar: {gbnf: 'root ::= word'}}]}",
        "generate: {sampler: [{grammar: {gbnf: 'start ::= [a]'}}]}",
        "generate: {sampler: [{grammar: {gbnf: 'root ::= root [a]'}}]}",
        "generate: {sampler: [{grammar: {json_schema: {type: text}}}]}",
        "generate: {sampler: [{grammar: {json_schema: {type: string, pattern: '^(?=a)a$'}}}]}",
        r#"generate: {sampler: [{grammar: {gbnf: "root ::= e root [a] | [b]\ne ::= f\nf ::= [c]?"}}]}"#,
        "generate: {sampler: [{grammar: {gbnf: 'root ::= [a]{3,2}'}}]}",
        "generate: {sampler: [{grammar: {json_schema: {type: string, maxLength: 3000}}}]}",
        "generate: {sampler: [{grammar: {json_schema: {type: integer, minimum: 9, maximum: 5}}}]}",
        "generate: {stop: [a, '']}",
        "generate: {eog_ramp: {start: 75}}",
        "generate: {thinking: {budget: 8}}",
    ];
    insta::assert_snapshot!(messages(&Work::with_tiny_model(), &tails));
    let deep = format!("generate.sampler=[{{grammar: {{gbnf: 'root ::= {}'}}}}]", "(".repeat(100_000));
    assert_mentions(&Work::with_tiny_model().refused(2, HEAD, &[&deep]), &["nested over"]);
}

#[test]
fn overrides() {
    let (work, yaml) = (Work::with_tiny_model(), format!("{HEAD}capture: {{x: {{layers: [0]}}}}"));
    let sets = [
        "model.weights",
        "model.weights=f32",
        "model.architecture=gpt2",
        "model.source=some-org/some-model",
        "model.source=hf:some-org/../model",
        "model.gpu_layers=many",
        "capture.x.layers.4=1",
        "session.contxt=9",
    ];
    insta::assert_snapshot!(sets.map(|set| work.refused(2, &yaml, &[set])).join("\n"));
}

#[test]
fn anchors_work_and_bombs_do_not() {
    let work = Work::with_tiny_model();
    let run = work
        .run(&format!("{HEAD}capture:\n  a: &a {{layers: [0, 1], tokens: first}}\n  b: {{<<: *a, layers: 2}}"), &[]);
    assert_eq!((run.array("b").dim().1, run.index("b", "position")), (1, serde_json::json!([0])));

    let level = |level: usize| format!("l{}: &l{0} [{}]\n", level + 1, vec![format!("*l{level}"); 9].join(", "));
    let bomb = format!("l0: &l0 x\n{}", (0..12).map(level).collect::<String>());
    assert_mentions(&work.refused(2, &bomb, &[]), &["aliases expand to more than"]);
    assert_mentions(&work.refused(2, &"- ".repeat(100_000), &[]), &["levels deep"]);
}
