//! A tapline sink: writes the norm of each frame's rows. wit/plugin.wit explains each call.

use std::sync::OnceLock;

use exports::tapline::plugin::sink::Guest;
use tapline::plugin::host::{self, Frame, Prompt};

wit_bindgen::generate!("sink-plugin");

/// The plugin's `config` in the pipeline.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    file: Option<String>,
}

static FILE: OnceLock<String> = OnceLock::new();

struct Plugin;

export!(Plugin);

impl Guest for Plugin {
    fn open(config: String) -> Result<(), String> {
        // Without this, a panic would reach tapline as a trap with no message.
        std::panic::set_hook(Box::new(|panic| host::log(host::Level::Error, &panic.to_string())));
        let config: Config = serde_json::from_str(&config).map_err(|error| error.to_string())?;
        FILE.get_or_init(|| config.file.unwrap_or("norms.jsonl".into()));
        Ok(())
    }

    fn write(prompt: &Prompt, frame: &Frame) -> Result<(), String> {
        let name = frame.capture();
        let capture = host::captures().into_iter().find(|capture| capture.name == name).unwrap();
        let norm = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>().sqrt();
        let norms: Vec<f32> = frame.values().chunks(capture.width as usize).map(norm).collect();
        let line =
            serde_json::json!({ "prompt": prompt.number(), "capture": name, "text": frame.text(), "norms": norms });
        host::append_output(FILE.get().unwrap(), format!("{line}\n").as_bytes())
    }

    fn finish(_prompt: &Prompt) -> Result<(), String> {
        Ok(())
    }

    fn close() -> Result<(), String> {
        Ok(())
    }
}
