//! A tapline stop condition: halts after a number of words. wit/plugin.wit explains each call.
//!
//! To judge by hidden states, call `host::watch` in `open` and `token.frame` in `check`.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use exports::tapline::plugin::stop::Guest;
use tapline::plugin::host::{self, Prompt, Token};

wit_bindgen::generate!("stop-plugin");

/// The plugin's `config` in the pipeline.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    words: Option<usize>,
}

static WORDS: OnceLock<usize> = OnceLock::new();
/// Several prompts generate at once, so state is kept by the prompt's number.
static CHECKED: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

struct Plugin;

export!(Plugin);

impl Guest for Plugin {
    fn open(config: String) -> Result<(), String> {
        // Without this, a panic would reach tapline as a trap with no message.
        std::panic::set_hook(Box::new(|panic| host::log(host::Level::Error, &panic.to_string())));
        let config: Config = serde_json::from_str(&config).map_err(|error| error.to_string())?;
        WORDS.get_or_init(|| config.words.unwrap_or(3));
        Ok(())
    }

    fn check(prompt: &Prompt, token: &Token) -> Result<Option<String>, String> {
        *CHECKED.lock().unwrap().entry(prompt.number()).or_default() += 1;
        let most = *WORDS.get().unwrap();
        Ok((token.answer().split_whitespace().count() > most).then(|| format!("more than {most} words")))
    }

    fn finish(prompt: &Prompt) {
        let checked = CHECKED.lock().unwrap().remove(&prompt.number());
        prompt.attach(&serde_json::json!({ "checked": checked }).to_string());
    }
}
