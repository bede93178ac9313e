//! `check`, `schema`, `init` and `completions`.

use std::fs;

use regex::Regex;
use serde_json::Value as Json;

use crate::support::*;

fn check(work: &Work, yaml: &str) -> String {
    work.write("p.yaml", yaml.trim_start());
    let Exit { status, stdout, stderr } = work.tapline(&["check", "p.yaml"]);
    assert!(!work.path("runs").exists());
    // The amounts on this line depend on the machine.
    let stdout = Regex::new(r"[\d.]+ .iB( planned.* cap of )[\d.]+ .iB").unwrap().replace(&stdout, "[bytes]$1[bytes]");
    format!("{stderr}{stdout}exit status {status}\n")
}

fn work() -> Work {
    let work = Work::with_tiny_model();
    work.write("towns.csv", "City,Country\nLodz,Poland\nSão Paulo,Brazil\nOslo,Norway\nLima,Peru\n");
    work
}

#[test]
fn every_problem_comes_at_once_and_nothing_that_merely_follows() {
    insta::assert_snapshot!(check(
        &work(),
        "
model:
  sorce: tiny.gguf
sesion: {threads: two}
prompts:
  file: towns.csv
  template: '{{ citty }} is in {{ country }}'
  id: name
capture:
  a: {layer: [0, 7]}
  b: {layers: 0, point: resid_pst, tokens: [last, {text: '{{ contry }}'}]}
  c: {layers: 0, tensor: 'ffn_uo-{layer}'}
  d: {layers: 0, tokens: {plugin: pik}}
  e: {layers: 1, tokens: generated}
plugins:
  pick: {source: builtin:top-nrom}
  stats: {source: builtin:stats, config: {layers: 1}}
output: {dtype: float16, sinks: [{plugin: stats, captures: [c]}]}
"
    ));
}

#[test]
fn a_wrong_model_or_file_does_not_hide_the_rest() {
    let work = work();
    work.write("cut.gguf", &fs::read(work.path("tiny.gguf")).unwrap()[..20_000]);
    work.write("ragged.csv", "text\na,b\n");
    let rest = "capture: {x: {layers: 0, pool: average}}";
    insta::assert_snapshot!(
        [
            format!("model: {{source: absent.gguf}}\nprompts: {{file: ragged.csv}}\n{rest}"),
            format!("model: {{source: cut.gguf}}\nprompts: {{file: absent.csv}}\n{rest}"),
            format!("model: {{source: towns.csv}}\n{rest}"),
            format!("prompts: {{items: [a]}}\n{rest}"),
            "model: {source: tiny.gguf}\nprompts: {items: [a, b, '']}\ncapture: {x: {layers: 0, tokens: {text: a}}}"
                .into(),
        ]
        .map(|yaml| check(&work, &yaml))
        .join("\n")
    );
}

#[test]
fn each_wrong_key_and_item_is_reported_once_at_its_own_place() {
    let work = work();
    // What each problem points at, in the order written.
    for (tail, marked) in [
        ("capture: {x: {layers: [a, 7, 0, 8], tokens: [lats, {regex: '('}], pool: 3}}", "a 7 8 lats '(' 3"),
        ("capture: {x: &x {layers: [7], pol: mean}, y: *x}", "7 pol"),
        ("capture: {x: 3, y: {layers: 0}}\noutput: {sinks: [{plugin: p, captures: [x, z]}]}\nplugins: {p: 4}", "3 z 4"),
        ("capture: {x: {layers: 0, tokens: generated}}\ngenerate: 5", "5"),
        ("capture: {x: {layers: 0}}\nsession: {sequences: 300, threads: 0, ubatch: 0, batch: a}", "300 0 0 a"),
        ("generate: {max_tokens: 1, sampler: [hot, {top_p: 95}, {min_p: 2}], stop: [[a], '']}", "hot { { [ ''"),
        ("generate: {max_tokens: 1, sampler: [{top_p: {share: 1}}]}", "share"),
        ("capture: {x: {layers: 0}}\nsweep: {capture.x.layers: [0, 7, 8], output.dir: [a]}", "7 8 output.dir"),
        ("capture: {x: {layers: 0}}\nsteer: {a: {path: a.npy}, b: {vector: b.npy, tokens: media}}", "path b.npy media"),
        (
            "capture: {x: {layers: 9}, y: {layers: 0}}\noutput: {sinks: [{plugin: a}, {plugin: b}, {plugin: c}]}
plugins: {a: {source: a.wasm}, b: {source: 'builtin:stats', config: {k: 1}}, c: {source: 'builtin:top-norm'}}",
            "9 a.wasm config 'builtin:top-norm'",
        ),
    ] {
        let report = check(&work, &format!("model: {{source: tiny.gguf}}\nprompts: {{items: [a]}}\n{tail}"));
        let lines = Vec::from_iter(report.lines());
        let found = lines.windows(2).filter(|pair| pair[1].trim_start().starts_with(':'));
        let found = found.filter_map(|pair| pair[0].get(pair[1].find('^')?..=pair[1].rfind('^')?));
        assert_eq!(Vec::from_iter(found).join(" "), marked, "{report}");
        assert!(report.ends_with("exit status 2\n"), "{report}");
    }
}

#[test]
fn a_sound_pipeline_shows_its_prompts_shapes_and_shortcuts() {
    let work = work();
    work.write(
        "many.txt",
        (0..1000).map(|number| format!("{}\n", "word ".repeat(30 + number % 3))).collect::<String>(),
    );
    insta::assert_snapshot!(
        [
            "model: {source: tiny.gguf}\nprompts: {file: towns.csv, template: \"{{ city }}\\n{{ country }}\"}
capture: {city: {layers: all, tokens: {text: '{{ city }}'}}, last: {layers: 1}}\noutput: {dtype: f16}",
            "model: {source: tiny.gguf}\nprompts: {file: many.txt, window: {size: 100, pack: true}, limit: 999}
generate: {max_tokens: 8, stop: [no]}\ncapture: {x: {layers: 0, tokens: [last, generated]}}\nsession: {fast: false}",
        ]
        .map(|yaml| check(&work, yaml))
        .join("\n")
    );
}

#[test]
fn what_is_legal_but_unmeant_gets_a_warning() {
    insta::assert_snapshot!(check(
        &work(),
        r"
model: {source: tiny.gguf}
prompts: {file: towns.csv, template: '<s>{city}\n is in '}
capture:
  a: {layers: [2, -1], pool: mean}
  b: {layers: 0, tokens: first}
generate: {stop: '\n', eog_ramp: {}, sampler: [{temperature: 0.7}, greedy]}
"
    ));
}

#[test]
fn the_starter_runs_as_it_is_and_overwrites_nothing() {
    let work = Work::new();
    let pipeline = work.tapline(&["init", "new/folder"]).stdout;
    let checked = work.tapline(&["check", pipeline.trim()]);
    assert!(checked.status == 0 && !checked.stderr.contains("warning"), "{}", checked.stderr);
    assert_mentions(
        &checked.stdout,
        &["The| soup| was| wonderful|[.]", "resid.npy  (6, 3, 576) f32", "early exit, packing, prefix tree"],
    );
    assert_eq!(work.finished(work.tapline(&["run", pipeline.trim()])).array("resid").dim(), (6, 3, 576));

    fs::remove_file(work.path(pipeline.trim())).unwrap();
    assert_eq!((work.tapline(&["init", "new/folder"]).status, work.path(pipeline.trim()).exists()), (2, false));
}

#[test]
fn the_schema_describes_every_key_and_agrees_with_the_parser() {
    let work = Work::new();
    let schema = work.tapline(&["schema"]).stdout;
    fn undescribed(schema: &Json) -> Vec<String> {
        let inner =
            schema.as_object().into_iter().flat_map(|it| it.values()).chain(schema.as_array().into_iter().flatten());
        let keys = schema["properties"]
            .as_object()
            .filter(|keys| keys.len() > 1 || schema["description"].is_null())
            .into_iter()
            .flatten();
        keys.filter(|(_, key)| key["description"].is_null())
            .map(|(name, _)| name.clone())
            .chain(inner.flat_map(undescribed))
            .collect()
    }
    assert_eq!(undescribed(&serde_json::from_str(&schema).unwrap()), [""; 0]);

    work.write("schema.json", schema);
    let script = "import glob, json, sys, jsonschema, yaml
schema = json.load(open('schema.json'))
jsonschema.Draft7Validator.check_schema(schema)
valid = jsonschema.Draft7Validator(schema).is_valid
print([path for path in glob.glob(sys.argv[1]) if not valid(yaml.safe_load(open(path)))])
print([valid(yaml.safe_load('model: {source: m}\\n' + tail)) for tail in sys.argv[2:]])";
    let good = [
        "prompts: {items: [007, {a: 1}]}",
        "generate: {stop: [no, {plugin: p}], sampler: [greedy, {top_p: {p: 0.9}}]}",
        "output: {checkpoint: false}",
    ];
    let bad = [
        "capture: {x: {layer: 1}}",
        "capture: {x: {layers: some}}",
        "capture: {x: {tokens: lats}}",
        "generate: {sampler: [{top_k: many}]}",
    ];
    let pipelines = repo("pipelines/*.yaml");
    let printed = work.python(&[&["-c", script, pipelines.to_str().unwrap()][..], &good, &bad].concat());
    assert_eq!(printed, "[]\n[True, True, True, False, False, False, False]\n");
}

#[test]
fn bash_completes_commands_and_flags() {
    let work = Work::new();
    let script = work.write("complete.sh", work.tapline(&["completions", "bash"]).stdout);
    let call =
        "source \"$0\"; COMP_WORDS=(tapline run --res); COMP_CWORD=2; _tapline tapline --res run; echo ${COMPREPLY[*]}";
    assert_eq!(
        std::process::Command::new("bash").args(["-c", call]).arg(script).output().unwrap().stdout,
        b"--resume\n"
    );
}
