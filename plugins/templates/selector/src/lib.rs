//! A tapline selector: picks the tokens that contain a text. wit/plugin.wit explains each call.

use std::sync::OnceLock;

use exports::tapline::plugin::selector::{Guest, Options};
use tapline::plugin::host::{self, Frame, Prompt};

wit_bindgen::generate!("selector-plugin");

/// The plugin's `config` in the pipeline.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    contains: Option<String>,
}

static CONTAINS: OnceLock<String> = OnceLock::new();

struct Plugin;

export!(Plugin);

impl Guest for Plugin {
    fn open(config: String) -> Result<Options, String> {
        // Without this, a panic would reach tapline as a trap with no message.
        std::panic::set_hook(Box::new(|panic| host::log(host::Level::Error, &panic.to_string())));
        let config: Config = serde_json::from_str(&config).map_err(|error| error.to_string())?;
        CONTAINS.get_or_init(|| config.contains.unwrap_or(".".into()));
        Ok(Options { generated: false, reads_frames: false })
    }

    fn select(prompt: &Prompt) -> Result<Vec<u32>, String> {
        let wanted = CONTAINS.get().unwrap();
        Ok((0..).zip(prompt.tokens()).filter(|(_, text)| text.contains(wanted)).map(|(position, _)| position).collect())
    }

    // With `reads_frames: true`, these two can drop frames by their values.
    fn keep(_prompt: &Prompt, _frame: &Frame) -> Result<bool, String> {
        Ok(true)
    }

    fn retain(_prompt: &Prompt) -> Result<Option<Vec<u32>>, String> {
        Ok(None)
    }

    fn finish(_prompt: &Prompt) {}
}
