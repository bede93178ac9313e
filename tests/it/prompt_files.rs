//! Reading prompt files.

use serde_json::{Value as Json, json};

use crate::support::*;

const PIPELINE: &str = "model: {source: tiny.gguf}\ncapture: {x: {layers: 0}}";

fn texts(run: &Run) -> Json {
    let text =
        |tokens: &Json| tokens.as_array().unwrap()[1..].iter().map(|it| it.as_str().unwrap()).collect::<String>();
    run.results("prompt_tokens").as_array().unwrap().iter().map(text).collect()
}

#[test]
fn every_format_gives_the_text_that_was_typed() {
    let work = Work::with_tiny_model();
    let files = [
        ("a.csv", "n,text\n1,007\n\n2,\" né, \"\"x\"\" \"\n,\n"),
        ("b.CSV", "\u{FEFF}n; text\r\n1;007\r\n2;\" né, \"\"x\"\" \""),
        ("c.tsv", "text\tn\n007\t\"1\n né, \"x\" \t2\n"),
        ("d.jsonl", "{\"prompt\": \"007\"}\r\n\n\" né, \\\"x\\\" \"\n"),
        ("e.txt", "\u{FEFF}007\r\n\r\n né, \"x\" "),
        ("f.txt", "007\r né, \"x\" \r"),
    ];
    for (name, content) in files {
        work.write(name, content);
        assert_eq!(
            texts(&work.run(PIPELINE, &[&format!("prompts.file={name}")])),
            json!(["007", " né, \"x\" "]),
            "{name}"
        );
    }
    assert_eq!(
        texts(&work.run(PIPELINE, &["prompts.items=[007, no, 1.50, {text: 1e3}]"])),
        json!(["007", "no", "1.50", "1e3"])
    );
}

#[test]
fn globs_templates_limits_and_token_ids() {
    let work = Work::with_tiny_model();
    work.write("data/2.csv", "first name,token_ids\n<c>,[99]\nd,[100]\n");
    work.write("data/1.csv", "first name,token_ids\n\"a\nb\",\"[97, 98]\"\n");
    let run = work
        .run(PIPELINE, &["prompts.file=data/*.csv", "prompts.template={{ row['first name'] }}!\n", "prompts.limit=2"]);
    assert_eq!(texts(&run), json!(["a\nb!\n", "<c>!\n"]));
    let run = work.run(PIPELINE, &["prompts.file=[data/2.csv, data/1.csv]"]);
    assert_eq!(run.results("prompt_token_ids"), json!([[99], [100], [97, 98]]));
}

#[test]
fn a_broken_file_is_refused_by_line_before_anything_runs() {
    let work = Work::with_tiny_model();
    let files: [(&str, &[u8], &str); 9] = [
        ("a.csv", b"text\nfine\none, two\n", "a.csv, line 3: the row has 2 cells, but the header has 1"),
        ("b.csv", b"text\nfine\n\"open\nswallowed\n", "b.csv, line 3: a cell opens a quote"),
        ("c.csv", b"text\n\"Hi\" she said\n", "c.csv, line 2: a cell opens a quote"),
        ("d.csv", b"text,text\na,b\n", "d.csv, line 1: two columns are named `text`"),
        ("e.csv", b"text\ncaf\xE9\n", "e.csv, line 2: the text is not UTF-8"),
        ("f.jsonl", b"\"fine\"\n\n{\"text\": }\n", "f.jsonl, line 3: each line must be one JSON value"),
        ("g.txt", b"\xFF\xFEa\0", "it is UTF-16 or binary"),
        ("h.xlsx", b"PK", "does not end in .csv"),
        ("i.csv", b"text\n", "there are no prompts"),
    ];
    for (name, content, message) in files {
        work.write(name, content);
        assert_mentions(&work.refused(2, PIPELINE, &[&format!("prompts.file={name}")]), &[message]);
    }
}

#[test]
fn a_row_that_gives_no_prompt_says_why() {
    let work = Work::with_tiny_model();
    let rows = [
        ("{items: [{city: a}], template: '{{ town }}'}", "there is no column `town`; the row has `city`"),
        ("{items: [{city: null}], template: '{{ city }}'}", "the column `city` is null"),
        ("{items: [a], id: name}", "there is no column `name`"),
        ("{items: [{token_ids: [1, 259]}]}", "token id 259 is outside the vocabulary, 0 to 258"),
        ("{items: [{token_ids: [1.5]}]}", "must be a list of integers"),
        (
            "{items: [a], template: '{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}'}",
            "steps",
        ),
    ];
    for (prompts, message) in rows {
        assert_mentions(&work.refused(1, PIPELINE, &[&format!("prompts={prompts}")]), &["prompt 0", message]);
    }
}

#[test]
fn extreme_templates_and_texts_neither_crash_nor_hang() {
    let work = Work::with_tiny_model();
    let nested = "{% set n = namespace(s=[]) %}{% for i in range(99999) %}{% set n.s = [[n.s]] %}{% endfor %}{{ n.s }}";
    for template in
        [nested.to_owned(), format!("{{{{ {}1 }}}}", "1+".repeat(130_000)), "{{ '\\n' * 400000 }}".to_owned()]
    {
        let prompts = json!({"items": ["a"], "template": template, "truncate": "left"});
        let run = work.run(&format!("{PIPELINE}\nsession: {{context: 8}}\nprompts: {prompts}"), &[]);
        assert_eq!(run.array("x").dim().0, 1);
    }
}
