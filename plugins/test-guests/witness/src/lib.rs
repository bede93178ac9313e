//! Plays all three roles, calls all of `host`, and reports what it was shown.
//!
//! As a selector it picks odd positions and generated tokens, keeps all but position 3, and retains
//! all but position 5. As a stop condition it halts prompt N at its token N + 2.

use std::collections::BTreeMap;
use std::sync::Mutex;

use exports::tapline::plugin::{selector, sink, stop};
use serde_json::{Value, json};
use tapline::plugin::host::{self, Frame, Prompt, Token};

wit_bindgen::generate!({ path: "../../../wit", world: "full-plugin" });

static SEEN: Mutex<BTreeMap<u64, Vec<Value>>> = Mutex::new(BTreeMap::new());

struct Witness;

export!(Witness);

/// Returns how many things have now been noted of the prompt.
fn note(prompt: &Prompt, what: Value) -> usize {
    let mut seen = SEEN.lock().unwrap();
    let notes = seen.entry(prompt.number()).or_default();
    notes.push(what);
    notes.len()
}

fn report(prompt: &Prompt, role: &str) {
    prompt.attach(&json!({ role: SEEN.lock().unwrap().remove(&prompt.number()) }).to_string());
}

fn record(line: Value) -> Result<(), String> {
    host::append_output("calls.jsonl", format!("{line}\n").as_bytes())
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

impl selector::Guest for Witness {
    fn open(_: String) -> Result<selector::Options, String> {
        Ok(selector::Options { generated: true, reads_frames: true })
    }

    fn select(prompt: &Prompt) -> Result<Vec<u32>, String> {
        note(prompt, "select".into());
        match parse(&prompt.columns())["refuse"].as_str() {
            Some(message) => Err(message.into()),
            None => Ok((1..prompt.token_ids().len() as u32).step_by(2).rev().collect()),
        }
    }

    fn keep(prompt: &Prompt, frame: &Frame) -> Result<bool, String> {
        note(prompt, json!(frame.position()));
        Ok(frame.position() != Some(3))
    }

    fn retain(prompt: &Prompt) -> Result<Option<Vec<u32>>, String> {
        note(prompt, "retain".into());
        let seen = SEEN.lock().unwrap();
        let positions = seen[&prompt.number()].iter().filter_map(|note| note.as_u64());
        Ok(Some(positions.map(|position| position as u32).filter(|position| ![3, 5].contains(position)).collect()))
    }

    fn finish(prompt: &Prompt) {
        report(prompt, "selector");
    }
}

impl stop::Guest for Witness {
    fn open(_: String) -> Result<(), String> {
        host::watch("x");
        Ok(())
    }

    fn check(prompt: &Prompt, token: &Token) -> Result<Option<String>, String> {
        let first = token.frame("x").map(|frame| frame.row(0)[0]);
        let count = note(
            prompt,
            json!([token.position(), token.id(), token.text(), token.is_thought(), token.answer(), first]),
        );
        Ok((count as u64 == prompt.number() + 2).then(|| "enough".into()))
    }

    fn finish(prompt: &Prompt) {
        report(prompt, "stop");
    }
}

impl sink::Guest for Witness {
    fn open(config: String) -> Result<(), String> {
        host::log(host::Level::Info, "the witness is open");
        let host::ModelInfo { architecture, layers, width, vocab, context } = host::model();
        let captures: Vec<_> = host::captures().into_iter().map(|it| json!([it.name, it.width, it.layers])).collect();
        let model = json!([architecture, layers, width, vocab, context]);
        record(
            json!({"config": parse(&config), "model": model, "captures": captures, "note": host::read_file("note")?}),
        )
    }

    fn write(prompt: &Prompt, frame: &Frame) -> Result<(), String> {
        let bytes = |values: Vec<f32>| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        assert_eq!((bytes(frame.values()), bytes(frame.row(1))), (frame.values_bytes(), frame.row_bytes(1)));
        let origin = json!({
            "prompt": prompt.number(), "position": frame.position(), "token_id": frame.token_id(),
            "text": frame.text(), "phase": frame.phase(),
        });
        let mut line = json!({"capture": frame.capture(), "origin": origin, "values": frame.values()});
        frame.ids().into_iter().for_each(|ids| line["ids"] = ids.into());
        record(line)
    }

    fn finish(prompt: &Prompt) -> Result<(), String> {
        record(
            json!({"tokens": prompt.tokens(), "ids": prompt.token_ids(), "outcome": prompt.outcome().as_deref().map(parse)}),
        )
    }

    fn close() -> Result<(), String> {
        record("close".into())
    }
}
