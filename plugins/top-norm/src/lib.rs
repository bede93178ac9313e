//! Keeps each prompt's k tokens with the largest L2 norm.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use common::host::{Frame, Prompt};
use exports::tapline::plugin::selector::{Guest, Options};

common::bindings!("selector-plugin");

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Config {
    k: usize,
    layer: Option<i64>,
    min: f64,
    skip: u32,
    generated: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { k: 1, layer: None, min: 0.0, skip: 0, generated: false }
    }
}

/// The configuration, and the row that is measured.
static SETUP: OnceLock<(Config, u32)> = OnceLock::new();
/// For each prompt, the best norms so far with their positions, largest first.
static BEST: Mutex<BTreeMap<u64, Vec<(f64, u32)>>> = Mutex::new(BTreeMap::new());

struct TopNorm;

export!(TopNorm);

impl Guest for TopNorm {
    fn open(config: String) -> Result<Options, String> {
        let config: Config = common::start(&config)?;
        if config.k == 0 {
            return Err("`k` must be at least 1".into());
        }
        let row = common::row_of(&common::capture(None)?, config.layer)?;
        Ok(Options { generated: SETUP.get_or_init(|| (config, row)).0.generated, reads_frames: true })
    }

    fn select(prompt: &Prompt) -> Result<Vec<u32>, String> {
        Ok((SETUP.get().unwrap().0.skip..prompt.token_ids().len() as u32).collect())
    }

    fn keep(prompt: &Prompt, frame: &Frame) -> Result<bool, String> {
        let (config, row) = SETUP.get().unwrap();
        let values = frame.row(*row);
        let norm = common::dot(&values, &values).sqrt();
        let mut prompts = BEST.lock().unwrap();
        let best = prompts.entry(prompt.number()).or_default();
        let rank = best.partition_point(|&(earlier, _)| earlier >= norm);
        let is_kept = rank < config.k && norm >= config.min;
        if is_kept {
            best.insert(rank, (norm, frame.position().unwrap_or_default()));
            best.truncate(config.k);
        }
        Ok(is_kept)
    }

    fn retain(prompt: &Prompt) -> Result<Option<Vec<u32>>, String> {
        Ok(BEST.lock().unwrap().get(&prompt.number()).map(|best| best.iter().map(|&(_, position)| position).collect()))
    }

    fn finish(prompt: &Prompt) {
        BEST.lock().unwrap().remove(&prompt.number());
    }
}
