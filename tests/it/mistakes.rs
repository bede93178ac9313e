//! The messages about wrong pipelines, from the library and from the command, which exits with 2 and writes nothing.

use serde_json::json;
use tapline::Pipeline;
use tapline::llama::Model;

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
        "model.source=some-org/some-model/q4.gguf",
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

#[test]
fn a_file_its_text_and_its_values_give_the_same_pipeline() {
    fn is_shareable(_: &(impl Clone + Send + Sync)) {}
    let work = Work::with_tiny_model();
    let source = work.path("tiny.gguf");
    let model = Model::load(&source, &Default::default()).unwrap();
    let values = json!({
        "model": {"source": source},
        "prompts": {"items": [{"text": "a", "label": 1.5, "flag": true, "none": null}], "file": null},
        "capture": {"x": {"layers": [0, -1], "pool": "mean", "tokens": "prompt"}},
        "generate": {"seed": u64::MAX, "sampler": [{"temperature": 0.8}]},
        "output": {"checkpoint": false},
    });
    let pipelines = [
        Pipeline::from_file(work.write("mine.yaml", values.to_string())),
        Pipeline::from_yaml(&format!("\u{FEFF}{values}")),
        Pipeline::from_value(values),
    ]
    .map(Result::unwrap);
    is_shareable(&pipelines[0]);
    assert_eq!(pipelines.each_ref().map(Pipeline::name), ["mine", "pipeline", "pipeline"]);
    let keys = |pipeline: &Pipeline| pipeline.resolve(&model, &Default::default()).unwrap().record;
    assert_eq!([keys(&pipelines[1]), keys(&pipelines[2])], [keys(&pipelines[0]), keys(&pipelines[0])]);

    let changed = pipelines[2].with_overrides(&["capture.x.layers=all", "generate=null"]).unwrap();
    assert_eq!((&keys(&changed)["capture"]["x"]["layers"], keys(&changed).get("generate")), (&json!("all"), None));
    assert_eq!(keys(&pipelines[2])["capture"]["x"]["layers"], json!([0, -1]));
}

#[test]
fn strings_among_values_stay_text_and_paths_start_at_the_working_folder() {
    let with_prompts =
        |prompts| json!({"model": {"source": "hf:a/b"}, "prompts": prompts, "capture": {"x": {"layers": 0}}});
    let texts =
        ["null", "~", "007", "true", "[a, b]", "{{ a }}", "*a", "!b", "a: #b", "", "\0\u{7F}\u{85}\u{FEFF}\r\n"];
    let items = texts.map(|text| json!({"text": text, "<<": text}));
    let input = Pipeline::from_value(with_prompts(json!({"items": items}))).unwrap().input().unwrap();
    assert_eq!(Vec::from_iter(input.records().map(|it| serde_json::Value::from(it.unwrap().columns))), items);

    // Cargo runs tests in the package's folder.
    let values = with_prompts(json!({"file": "pipelines/data/statements.csv"}));
    for pipeline in [Pipeline::from_yaml(&values.to_string()), Pipeline::from_value(values)] {
        assert!(pipeline.unwrap().input().unwrap().records().next().unwrap().is_ok());
    }
}

#[test]
fn a_constructor_says_where_the_problem_is() {
    let head = "model: {source: 'hf:a/b'}\n";
    let problem = Pipeline::from_yaml(&format!("{head}capture: {{x: {{layer: 0}}}}")).unwrap_err();
    let place = problem.place.as_ref().unwrap();
    assert_eq!((place.line(), place.excerpt()), (Some(2), "layer"));

    let with_layers = |layers| json!({"model": {"source": "hf:a/b"}, "capture": {"x": {"layers": layers}}});
    let sweep = Pipeline::from_yaml(&format!("{head}sweep: {{capture.x.layers: [0, 1]}}")).unwrap();
    for (result, start) in [
        (Err(problem), "pipeline:2: unknown key `layer` (did you mean `layers`?"),
        (Pipeline::from_value(with_layers(json!([0, "a"]))), "pipeline.capture.x.layers.1: expected a whole number"),
        (Pipeline::from_value(json!({"capture": {}})), "pipeline: the key `model` is missing"),
        (Pipeline::from_value(json!([])), "pipeline: expected a mapping"),
        (Pipeline::from_value((0..100).fold(json!(0), |inner, _| json!([inner]))), "pipeline.0.0.0"),
        (Pipeline::from_yaml(&format!("{head}generate: {{}}\n\0steer: 1")), "this is not valid YAML"),
        (Pipeline::from_file("absent.yaml"), "cannot read absent.yaml"),
        (sweep.with_overrides(&["capture.x.layers=2"]), "--set:1: `capture.x.layers` is swept"),
        (sweep.with_overrides(&["output.dtype".to_owned()]), "--set:1: expected KEY=VALUE"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}
