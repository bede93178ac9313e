//! Seeded property tests of the parsers that we wrote.
//!
//! With `TAPLINE_FUZZ_SECONDS=600`, each goes on with fresh seeds for that long.

use std::path::Path;
use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value as Json, json};
use tapline::Pipeline;
use tapline::internal::Input;
use tapline::llama::Model;
use tapline::output::Reader;

use crate::support::*;

fn hold<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let (clock, seconds) = (Instant::now(), std::env::var("TAPLINE_FUZZ_SECONDS").map_or(0, |it| it.parse().unwrap()));
    for round in (0..).take_while(|&round| round == 0 || clock.elapsed().as_secs() < seconds) {
        let seed = if round == 0 { 7 } else { getrandom::u64().unwrap() };
        let config =
            ProptestConfig { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Default::default() };
        let outcome = TestRunner::new(config).run(&strategy, |value| {
            property(value);
            Ok(())
        });
        outcome.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

/// One of the samples, with some stretches replaced by words, by bytes or by other stretches.
fn damaged(samples: Vec<Vec<u8>>, words: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    let filling = prop_oneof![4 => select(words).prop_map(|word| Some(word.as_bytes().to_vec())), 1 => vec(any::<u8>(), 0..3).prop_map(Some), 1 => Just(None)];
    (select(samples), vec((any::<Index>(), 0..8usize, filling, any::<Index>()), 1..5)).prop_map(|(mut bytes, edits)| {
        for (at, length, filling, from) in edits {
            let stretch = |start: Index, length: usize| {
                start.index(bytes.len() + 1)..(start.index(bytes.len() + 1) + length).min(bytes.len())
            };
            let (filling, replaced) =
                (filling.unwrap_or_else(|| bytes[stretch(from, 40)].to_vec()), stretch(at, length));
            bytes.splice(replaced, filling);
        }
        bytes
    })
}

fn rows(path: &Path) -> Result<Vec<Json>, String> {
    let input = Input::of_file(path, &["text".into()]).map_err(|problem| problem.to_string())?;
    input.records().map(|record| Ok(record.map_err(|problem| problem.to_string())?.columns.into())).collect()
}

#[test]
fn check_and_the_loader_agree_on_a_damaged_pipeline_and_point_into_its_text() {
    const WORDS: &[&str] = &[
        "",
        " ",
        "\n",
        "\r\n",
        "\t",
        ":",
        ": ",
        "- ",
        ",",
        "[",
        "]",
        "{",
        "}",
        "{{",
        "}}",
        "{% set a = ",
        "%}",
        "'",
        "\"",
        "#",
        "&a ",
        "*a",
        "<<: ",
        "!",
        "|",
        "?",
        "~",
        "---",
        "0",
        "-1",
        "1e99",
        ".nan",
        "99999999999999999999",
        "all",
        "é",
        "🦙",
        "\u{FEFF}",
        "(",
        "\\",
        "hf:",
        "@",
        "1GiB",
        "null",
    ];
    let work = Work::with_tiny_model();
    let model = Model::load(work.path("tiny.gguf"), &Default::default()).unwrap();
    let full = "model: {source: 'hf:a/b@c', image_tokens: null}\nsession: &s {context: 64}\nprompts: {items: [a], template: '{{ text }}', window: {size: 8}}
capture:\n  a: &a {layers: {from: 0, to: -1}, tokens: [last, {regex: a+}, {positions: [0]}, {plugin: p}]}\n  b: {<<: *a, layers: 1}\n  c: {rows: [{tensor: l_out-0}]}
generate: {stop: [no], sampler: [{logit_bias: {a: -.inf}}, {grammar: {gbnf: 'root ::= [a]{1,3} | \"b\"'}}], thinking: {open: a, close: b}}
plugins: {p: {source: p.wasm, limits: {memory: 1GiB, call: 2s}}}\noutput: {checkpoint: 5s}";
    let mut samples = Vec::from_iter(
        glob::glob(repo("pipelines/*.yaml").to_str().unwrap())
            .unwrap()
            .map(|path| std::fs::read(path.unwrap()).unwrap()),
    );
    samples.extend(vec![full.as_bytes().to_vec(); 8]);
    let sets = vec(damaged(vec![b"capture.a.layers=[0, 1]".into(), b"prompts.items.0={text: b}".into()], WORDS), 0..2);

    // How many pipelines had no problem, one, and several.
    let outcomes = [0; 3].map(std::cell::Cell::new);
    hold(1500, (damaged(samples, WORDS), sets), |(yaml, sets)| {
        let sets = Vec::from_iter(sets.iter().map(|set| String::from_utf8_lossy(set).into_owned()));
        let path = work.write("p.yaml", yaml);
        let all = Pipeline::review(&path, &sets).map_or_else(
            |problems| problems,
            |mut review| {
                review.resolve(&model, &Default::default());
                review.finish()
            },
        );
        let first = Pipeline::load(&path, &sets).and_then(|it| it.resolve(&model, &Default::default())).err();
        assert_eq!(all.first(), first.as_ref());
        // Taking an excerpt panics if the place is outside its text, or cuts a character.
        all.iter().flat_map(|problem| &problem.place).for_each(|place| _ = place.excerpt());
        outcomes[all.len().min(2)].update(|count| count + 1);
    });
    assert!(outcomes.iter().all(|count| count.get() >= 10), "{outcomes:?}");
}

#[test]
fn a_table_gives_its_cells_however_it_was_saved() {
    let cell = || "[ a0é€,;\t\"\n|]{0,6}";
    let saving =
        (select(&b",;\t"[..]), any::<bool>(), 0..4usize, select(&["", "Title\n", "A, b; c\n\n"][..]), any::<bool>());
    let work = Work::new();
    hold(1500, (vec((cell(), cell()), 1..6), saving), |(cells, (delimiter, is_crlf, encoding, title, quotes_all))| {
        let style = if quotes_all { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary };
        let mut writer =
            csv::WriterBuilder::new().delimiter(delimiter).quote_style(style).from_writer(title.as_bytes().to_vec());
        writer.write_record(["text", "other"]).unwrap();
        cells.iter().for_each(|(text, other)| writer.write_record([text, other]).unwrap());
        let text =
            String::from_utf8(writer.into_inner().unwrap()).unwrap().replace('\n', if is_crlf { "\r\n" } else { "\n" });
        let bytes: Vec<u8> = match encoding {
            0 => text.into(),
            1 => format!("\u{FEFF}{text}").into(),
            2 => format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
        };
        // `é€€` in Windows-1252 is also one character of UTF-8, and nothing could tell the two apart.
        if encoding == 3 && !bytes.is_ascii() && str::from_utf8(&bytes).is_ok() {
            return;
        }
        let filled = cells.iter().filter(|(text, other)| !(text.trim().is_empty() && other.trim().is_empty()));
        match rows(&work.write("a.csv", bytes)) {
            // Long runs of accents are not taken for Western text.
            Err(message) if encoding == 3 => assert_mentions(&message, &["prompts.encoding"]),
            found => assert_eq!(
                found.unwrap(),
                Vec::from_iter(filled.map(|(text, other)| json!({"text": text, "other": other})))
            ),
        }
    });
}

#[test]
fn a_damaged_prompt_file_is_refused_by_name_or_read_as_serde_reads_it() {
    const WORDS: &[&str] = &[
        "", "\n", "\r", "\0", ",", ";", "\t", "\"", "[", "]", "{", "}", ":", "\\", "text", "sep=;\n", "é", "\u{FEFF}",
        "1e999",
    ];
    let samples = [
        "Title\n\ntext,n\n\"a\n\"\"b\",1\nc,2\n",
        "[{\"text\": \"a\", \"n\": [1, {}]},\n \"b\"]\n",
        "{\"text\": \"a\\u00e9\"}\n\"b\"\n",
    ];
    let wide = samples.map(|text| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect());
    let (work, names) = (Work::new(), select(&["a.csv", "a.tsv", "a.json", "a.json", "a.txt", "a"][..]));
    hold(3000, (damaged([samples.map(Vec::from), wide].concat(), WORDS), names), |(bytes, name)| {
        let found = rows(&work.write(name, &bytes));
        if let Err(message) = &found {
            assert!(message.starts_with(work.path(name).to_str().unwrap()), "{message}");
        }
        let as_row =
            |row: Json| if row.is_string() { Some(json!({"text": row})) } else { row.is_object().then_some(row) };
        if let (Ok(array), "a.json") = (serde_json::from_slice::<Vec<Json>>(&bytes), name) {
            assert_eq!(found.ok(), array.into_iter().map(as_row).collect());
        }
    });
}

#[test]
fn a_damaged_run_folder_is_refused_or_gives_whole_frames() {
    const WORDS: &[&str] = &["", "0", "1", "9", "-1", "99999999999999999999", "null", "\"", "\n", ",", "../", "f16"];
    let work = Work::with_tiny_model();
    let run = work
        .run("model: {source: tiny.gguf}\nprompts: {items: [a, b]}\ncapture: {x: {layers: 0, tokens: prompt}}", &[]);
    let files = ["manifest.json", "results.jsonl", "x.index.jsonl", "x.npy"].map(|name| (name, run.bytes(name)));
    let damage = (0..files.len()).prop_flat_map(|index| (Just(index), damaged(vec![files[index].1.clone()], WORDS)));
    hold(1000, damage, |(index, bytes)| {
        let (name, whole) = &files[index];
        std::fs::write(run.dir.join(name), bytes).unwrap();
        let read = Reader::open(&run.dir)
            .and_then(|reader| Ok((reader.manifest().clone(), reader.collect::<Result<Vec<_>, _>>()?)));
        std::fs::write(run.dir.join(name), whole).unwrap();
        if let Ok((manifest, prompts)) = read {
            assert!(prompts.iter().flat_map(|(_, frames)| frames).all(|frame| frame.values.len() == 32));
            assert_eq!(prompts.len() as u64, manifest.counts.prompts);
        }
    });
}
