//! Reading prompt files.

use serde_json::{Value as Json, json};

use crate::support::*;

const PIPELINE: &str = "model: {source: tiny.gguf}\ncapture: {x: {layers: 0}}";

fn texts(run: &Run) -> Json {
    let text =
        |tokens: &Json| tokens.as_array().unwrap()[1..].iter().map(|it| it.as_str().unwrap()).collect::<String>();
    run.results("prompt_tokens").as_array().unwrap().iter().map(text).collect()
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn files_as_people_save_them_give_the_text_that_was_typed() {
    let (work, expected) = (Work::with_tiny_model(), json!(["007", " né, \"x\"\n€ "]));
    let clean = "n,text\n1,007\n2,\" né, \"\"x\"\"\n€ \"\n";
    let parted = |delimiter: &str| {
        clean
            .replace("n,t", &format!("n{delimiter}t"))
            .replace("1,", &format!("1{delimiter}"))
            .replace("2,", &format!("2{delimiter}"))
    };
    let second = &expected[1];
    let files: Vec<(&str, Vec<u8>)> = vec![
        ("clean.csv", clean.into()),
        ("mark.CSV", format!("\u{FEFF}{clean}").into()),
        ("crlf.csv", clean.replace('\n', "\r\n").into()),
        ("cr.csv", clean.replace('\n', "\r").into()),
        ("excel.csv", clean.replace("t\n", "t\r\n").replace("7\n", "7\r\n").into()),
        ("western.csv", encoding_rs::WINDOWS_1252.encode(clean).0.into()),
        ("little.csv", utf16(&format!("\u{FEFF}{clean}"), u16::to_le_bytes)),
        ("big.csv", utf16(clean, u16::to_be_bytes)),
        ("unicode.txt", utf16(&format!("\u{FEFF}{}", parted("\t")), u16::to_le_bytes)),
        ("semicolons.csv", parted(";").into()),
        ("tabs.csv", parted("\t").into()),
        ("named.csv", format!("sep=|\n{}", parted("|")).into()),
        ("blank.csv", format!("\n,\n{}\n\n , \n", clean.replace("7\n", "7\n\n")).into()),
        ("title.csv", format!("My prompts,\n{clean}").into()),
        ("titles.csv", format!("Prompts, May 2024\nBy me\n\n{}", parted(";")).into()),
        ("header.csv", clean.replace("n,text", " N , Text ").into()),
        ("joined.csv", clean.replace("7\n", "7\nn,text\n").into()),
        ("marks.csv", format!("\u{FEFF}{}", clean.replace("7\n", "7\n\u{FEFF}n,text\n")).into()),
        ("namesake.csv", format!("Text,\n,\n{clean}").into()),
        ("padded.csv", clean.replace("text\n", "text,,\n").replace("7\n", "7,,,\n").into()),
        ("one.csv", clean.replace("n,t", "Prompts\nt").replace("1,", "").replace("2,", "").into()),
        ("lines.jsonl", format!("{{\"Prompt\": \"007\"}}\r\n\n{second}\n").into()),
        ("array.JSON", format!("\u{FEFF}{:#}", json!([{"text": "007"}, second])).into()),
        ("array.jsonl", utf16(&expected.to_string(), u16::to_le_bytes)),
    ];
    for (name, content) in files {
        work.write(name, content);
        assert_eq!(texts(&work.run(PIPELINE, &[&format!("prompts.file={name}")])), expected, "{name}");
    }
    for (name, content) in [
        ("a.txt", "\u{FEFF}007\r\n\r\n \"x, y "),
        ("b.txt", "007\r \"x, y \r"),
        ("c.tsv", "text\tn\n007\t\"1\n \"x, y \t2\n"),
    ] {
        work.write(name, content);
        assert_eq!(
            texts(&work.run(PIPELINE, &[&format!("prompts.file={name}")])),
            json!(["007", " \"x, y "]),
            "{name}"
        );
    }
    assert_eq!(
        texts(&work.run(PIPELINE, &["prompts.items=[007, no, 1.50, {text: 1e3}]"])),
        json!(["007", "no", "1.50", "1e3"])
    );

    work.write("totals.csv", "n,city\n1,Oslo\nTotal,\n");
    let totals = work.try_run(PIPELINE, &["prompts={file: totals.csv, template: 'In {{ city }}'}"]);
    assert_mentions(&totals.stderr, &["totals.csv, line 3: every column in use is empty"]);
    work.write("quoted.txt", encoding_rs::WINDOWS_1252.encode("„Spaß“ «\u{A0}café\u{A0}»").0);
    assert_eq!(texts(&work.run(PIPELINE, &["prompts.file=quoted.txt"])), json!(["„Spaß“ «\u{A0}café\u{A0}»"]));
    assert_eq!(texts(&work.run(PIPELINE, &["prompts={file: mark.CSV, encoding: windows-1252}"])), expected);
    work.write("cyrillic.dat", encoding_rs::WINDOWS_1251.encode("First Name;x\nПривет;1\n").0);
    let sets = [
        "prompts={file: cyrillic.dat, format: csv, encoding: windows-1251}",
        "prompts.template={{ first_name }}{{ row['first name'] }}",
    ];
    assert_eq!(texts(&work.run(PIPELINE, &sets)), json!(["ПриветПривет"]));
}

#[test]
fn parquet_is_read_as_pyarrow_writes_it_and_any_format_can_be_piped_in() {
    let work = Work::with_tiny_model();
    let script = "import pyarrow as a, pyarrow.parquet as p
t = a.table({'text': ['007', ' é '], 'n': [1, None], 'f': a.array([0.1, 2], a.float32()), 'm': [[{'role': 'user'}], []]})
for kind in ['snappy', 'zstd', 'gzip', 'lz4']: p.write_table(t, f'{kind}.parquet', compression=kind, row_group_size=1)";
    work.python(&["-c", script]);
    let run = work.run(PIPELINE, &["prompts.file=*.parquet"]);
    let rows = [
        json!({"text": "007", "n": 1, "f": 0.1, "m": [{"role": "user"}]}),
        json!({"text": " é ", "n": null, "f": 2.0, "m": []}),
    ];
    assert_eq!(run.results("columns"), Json::from_iter(rows.iter().cycle().take(8).cloned()));

    work.write("p.yaml", format!("{PIPELINE}\nprompts: {{file: '-'}}"));
    let parquet = std::fs::read(work.path("zstd.parquet")).unwrap();
    for piped in
        [&parquet[..], "007\n é \n".as_bytes(), "n,text\n1,007\n2, é ".as_bytes(), "[\"007\", \" é \"]".as_bytes()]
    {
        let output = work
            .command(&["run", "p.yaml"])
            .stdin(std::fs::File::open(work.write("piped", piped)).unwrap())
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(texts(&work.open(String::from_utf8_lossy(&output.stdout).trim())), json!(["007", " é "]));
    }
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
    let files: [(&str, &[u8], &str); 21] = [
        ("p.csv", b"text,l\r\na,1\r\n\r\n\"b\r\n\",2\r\nc\r\n", "p.csv, line 6: the row has 1 cells"),
        ("q.csv", b"text,l\ra,1\rc\r", "q.csv, line 3: the row has 1 cells"),
        ("r.csv", b"text\nDear John,\n", "r.csv, line 2: the row has 2 cells"),
        ("s.csv", b"text,l\na,1\nl,text\n2,b\n", "s.csv, line 3: this repeats the header in another order"),
        ("t.txt", b"My prompts\n\ntext\tl\na\t1\n", "t.txt, line 3: this may be a table's header"),
        ("u.txt", b"text\nhello\n", "u.txt, line 1: this may be a table's header"),
        ("a.csv", b"text\nfine\none, two\n", "a.csv, line 3: the row has 2 cells, but the header has 1"),
        ("b.csv", b"text\nfine\n\"open\nswallowed\n", "b.csv, line 3: a cell opens a quote"),
        ("c.csv", b"Title\n\ntext\n\"Hi\" she said\n", "c.csv, line 4: a cell opens a quote"),
        ("d.csv", b"text,text\na,b\n", "d.csv, line 1: two columns are named `text`"),
        (
            "e.csv",
            b"text\ncaf\xC3\xA9\ncaf\xE9\n",
            "e.csv, line 3: the text is not UTF-8, nor is all of it Windows-1252",
        ),
        ("f.txt", b"\xCF\xF0\xE8\xE2\xE5\xF2", "name its encoding as `prompts.encoding`"),
        ("g.jsonl", b"\"fine\"\n\n{\"text\": }\n", "g.jsonl, line 3: the row that starts here is not valid JSON"),
        ("h.json", b"[\"one\",\n\"two\"", "h.json, line 2: expected `,` or `]`"),
        ("i.json", b"[\"one\", 2]", "i.json, line 1: expected an object"),
        ("j.txt", b"\xFF\xFEa\0b", "j.txt, line 1: the text is not UTF-16LE"),
        ("k.txt", b"PK\x03\x04\0\0", "k.txt: it is not text"),
        ("l.xlsx", b"PK", "does not end in .csv"),
        ("m.csv", b"text\n", "there are no prompts"),
        ("n.parquet", b"PAR1 cut short", "n.parquet: it cannot be read as Parquet"),
        ("o.csv", b"text,n\na,1\nExported by me\n", "o.csv, line 3: the row has 1 cells, but the header has 2"),
    ];
    for (name, content, message) in files {
        work.write(name, content);
        assert_mentions(&work.refused(2, PIPELINE, &[&format!("prompts.file={name}")]), &[message]);
    }
}

#[test]
fn text_is_decoded_across_buffers_and_a_bad_byte_names_its_line() {
    use std::io::Write;

    let work = Work::new();
    let read = |name: &str, bytes: &[u8]| {
        let input = tapline::internal::Input::of_file(&work.write(name, bytes), &["text".into()])?;
        input.records().map(|record| record.map(|record| record.columns["text"].clone())).collect::<Result<Vec<_>, _>>()
    };
    let gzip = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let encode = |text: &str| [text.into(), utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)];

    // A gzip member for each byte, so that every character and the byte order mark arrive in pieces.
    for bytes in encode("\u{FEFF}🌊é\n歪") {
        assert_eq!(read("a.txt.gz", &Vec::from_iter(bytes.chunks(1).flat_map(gzip))).unwrap(), ["🌊é", "歪"]);
    }
    let line = "🌊é歪".repeat(100);
    for mut bytes in encode(&format!("\u{FEFF}{}🌊", format!("{line}\n").repeat(2000))) {
        assert_eq!(read("a.txt", &bytes).unwrap()[..2000], vec![line.as_str(); 2000]);
        bytes.pop();
        assert_mentions(&read("a.txt", &bytes).unwrap_err().to_string(), &["a.txt, line 2001: the text is not UTF-"]);
    }
}

#[test]
fn a_row_that_gives_no_prompt_says_why() {
    let work = Work::with_tiny_model();
    let rows = [
        ("{items: [{city: a}], template: '{{ town }}'}", "there is no column `town`; the row has `city`"),
        ("{items: [{city: null}], template: '{{ city }}'}", "the column `city` is null"),
        ("{items: [{city: a}], template: '{{ row.citty }}'}", "there is no column `citty` (did you mean `city`?)"),
        ("{items: [{Text: a, TEXT: b}]}", "there is no column `text`"),
        (
            "{items: [a], template: '{% set n = namespace(s=text) %}{% for i in range(99) %}{% set n.s = n.s ~ n.s -%}{% endfor %}'}",
            "steps",
        ),
        ("{items: [a], template: '{% for i in range(9999) %}{{ text * 9999999 }}{% endfor %}'}", "steps"),
        ("{items: [a], template: '{% macro m(s) %}{{ m(s ~ s ~ s ~ s) }}{% endmacro %}{{ m(text) }}'}", "steps"),
        (
            "{items: [a], template: '{% set n = namespace() %}{% set n.a = [n] %}{{ n }}'}",
            "cannot be kept in a namespace",
        ),
        (
            "{items: [a], template: '{% set n = namespace(a=1) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}'}",
            "too large",
        ),
        (r#"{items: [a], template: '{{ "{:9000000000}".format(text) }}'}"#, "over 9999 wide"),
        ("{items: [a], template: '{{ [text, nope]|join }}'}", "there is no column `nope`"),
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
fn a_row_that_happens_to_name_a_column_is_not_taken_for_the_header() {
    let work = Work::with_tiny_model();
    work.write("a.csv", "kind,sentence\ntext,one\ntext,two\n");
    assert_mentions(
        &work.refused(1, PIPELINE, &["prompts.file=a.csv"]),
        &["a.csv, line 2", "the row has `kind`, `sentence`"],
    );
}

#[test]
fn extreme_templates_and_texts_neither_crash_nor_hang() {
    let work = Work::with_tiny_model();
    let nested = "{% set n = namespace(s=[]) %}{% for i in range(99) %}{% set n.s = [[n.s]] %}{% endfor %}{{ n.s }}
        {{ row|tojson(indent=9000000000) }}{{ nope|default('') }}{% if 'no' in row %}{{ row.no }}{% endif %}";
    for template in
        [nested.to_owned(), format!("{{{{ {}1 }}}}", "1+".repeat(130_000)), "{{ '\\n' * 400000 }}".to_owned()]
    {
        let prompts = json!({"items": ["a"], "template": template, "truncate": "left"});
        let run = work.run(&format!("{PIPELINE}\nsession: {{context: 8}}\nprompts: {prompts}"), &[]);
        assert_eq!(run.array("x").dim().0, 1);
    }
}

#[test]
fn json_is_read_as_python_and_pandas_write_it_packed_or_not() {
    let work = Work::with_tiny_model();
    work.numpy(
        r"import gzip, pandas, pyarrow
rows = [dict(id=123456789012345678901234, text='Ebb', loss=np.nan, low=-np.inf), dict(id=2**64 - 1, text='Flow \U0001F30A', note='\ud83c \\ud83c')]
lines = ''.join(json.dumps(row) + '\n' for row in rows).encode()
open('rows.jsonl', 'wb').write(lines)
open('rows.JSONL.gz', 'wb').write(gzip.compress(lines[:9]) + gzip.compress(lines[9:]))
open('rows.jsonl.zst', 'wb').write(pyarrow.compress(lines, 'zstd'))
open('cut.jsonl.gz', 'wb').write(gzip.compress(lines)[:-12])
frame = pandas.DataFrame(dict(text=[row['text'] for row in rows], n=[1, None]), index=[10, 2])
frame.to_json('columns.json')
frame.to_csv('rows.csv.gz')
json.dump(frame.to_dict('list'), open('lists.json', 'w'))",
    );
    for name in ["rows.jsonl", "rows.JSONL.gz", "rows.jsonl.zst", "rows.csv.gz", "columns.json", "lists.json"] {
        let run = work.run(PIPELINE, &[&format!("prompts.file={name}"), "prompts.template={{ text }}"]);
        assert_eq!(texts(&run), json!(["Ebb", "Flow 🌊"]), "{name}");
    }
    let run = work.run(PIPELINE, &["prompts.file=rows.jsonl"]);
    assert_eq!(run.results("id"), json!(["123456789012345678901234", u64::MAX]));
    assert_eq!(
        [&run.results("columns")[0]["loss"], &run.results("columns")[1]["note"]],
        [&Json::Null, &json!("\u{FFFD} \\ud83c")]
    );
    let half = work.refused(2, PIPELINE, &["prompts={file: rows.jsonl, template: '{{ note }}'}"]);
    assert_mentions(&half, &["rows.jsonl, line 2: `note` has \\ud83c, which is half of a character"]);
    assert_mentions(
        &work.refused(2, PIPELINE, &["prompts.file=cut.jsonl.gz"]),
        &["cut.jsonl.gz: it cannot be unpacked"],
    );

    // One row is no file of columns, and a row may be longer than what is read at once.
    work.write("one.json", "{\"token_ids\": [97, 98]}");
    assert_eq!(work.run(PIPELINE, &["prompts.file=one.json"]).results("prompt_token_ids"), json!([[97, 98]]));
    work.write("one.jsonl", r#"{"words": ["Low", "tide"], "tags": [1, 0]}"#);
    assert_eq!(
        texts(&work.run(PIPELINE, &["prompts={file: one.jsonl, template: '{{ words | join }}'}"])),
        json!(["Lowtide"])
    );
    let long = |length: usize| {
        format!("{{\"pad\": \"{}\\ud83c\\udf0a\", \"n\": -Infinity, \"text\": \"a\"}}\n", "x".repeat(length))
    };
    for length in (65_495..65_530).step_by(5) {
        work.write("long.jsonl", long(length) + &long(3 * length));
        let columns = work.run(PIPELINE, &["prompts.file=long.jsonl"]).results("columns");
        assert!([0, 1].iter().all(|&row| columns[row]["pad"].as_str().unwrap().ends_with("x🌊")));
    }
}
