//! Halts when hidden states start repeating with a steady period.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, OnceLock};

use common::host::{self, Prompt, Token};
use exports::tapline::plugin::stop::Guest;

common::bindings!("stop-plugin");

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Config {
    capture: Option<String>,
    layer: Option<i64>,
    similarity: f64,
    window: usize,
    patience: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { capture: None, layer: None, similarity: 0.95, window: 64, patience: 12 }
    }
}

#[derive(Default)]
struct History {
    /// Rows scaled to unit length, latest first.
    rows: VecDeque<Vec<f32>>,
    /// For each period from 1, how many tokens in a row have matched the one that far back.
    streaks: Vec<usize>,
}

/// The configuration, the capture and its row.
static SETUP: OnceLock<(Config, String, u32)> = OnceLock::new();
static HISTORIES: Mutex<BTreeMap<u64, History>> = Mutex::new(BTreeMap::new());

struct LoopStop;

export!(LoopStop);

impl Guest for LoopStop {
    fn open(config: String) -> Result<(), String> {
        let config: Config = common::start(&config)?;
        if !(0.0..=1.0).contains(&config.similarity) || config.window == 0 || config.patience == 0 {
            return Err("`similarity` must be from 0 to 1, and `window` and `patience` at least 1".into());
        }
        let capture = host::watch(&common::capture(config.capture.as_deref())?.name);
        let row = common::row_of(&capture, config.layer)?;
        SETUP.get_or_init(|| (config, capture.name, row));
        Ok(())
    }

    fn check(prompt: &Prompt, token: &Token) -> Result<Option<String>, String> {
        let (config, capture, row) = SETUP.get().unwrap();
        let Some(mut values) = token.frame(capture).map(|frame| frame.row(*row)) else { return Ok(None) };
        let norm = (common::dot(&values, &values).sqrt() as f32).max(f32::MIN_POSITIVE);
        values.iter_mut().for_each(|value| *value /= norm);

        let mut histories = HISTORIES.lock().unwrap();
        let History { rows, streaks } = histories.entry(prompt.number()).or_default();
        streaks.resize(rows.len(), 0);
        for (earlier, streak) in rows.iter().zip(streaks.iter_mut()) {
            *streak = if common::dot(earlier, &values) >= config.similarity { *streak + 1 } else { 0 };
        }
        rows.push_front(values);
        rows.truncate(config.window);
        let period = streaks.iter().position(|&streak| streak >= config.patience);
        Ok(period.map(|index| format!("the hidden states repeat with a period of {}", index + 1)))
    }

    fn finish(prompt: &Prompt) {
        HISTORIES.lock().unwrap().remove(&prompt.number());
    }
}
