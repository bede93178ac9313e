//! Halts when the smoothed score of a logistic probe reaches a threshold.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use common::host::{self, Prompt, Token};
use exports::tapline::plugin::stop::Guest;

common::bindings!("stop-plugin");

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Config {
    capture: Option<String>,
    threshold: f64,
    smoothing: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { capture: None, threshold: 0.9, smoothing: 0.5 }
    }
}

struct Probe {
    config: Config,
    capture: String,
    row: u32,
    weights: Vec<f64>,
    bias: f64,
}

#[derive(Default, serde::Serialize)]
struct Scores {
    score: f64,
    max_score: f64,
}

static PROBE: OnceLock<Probe> = OnceLock::new();
static SCORES: Mutex<BTreeMap<u64, Scores>> = Mutex::new(BTreeMap::new());

struct ProbeStop;

export!(ProbeStop);

impl Guest for ProbeStop {
    fn open(config: String) -> Result<(), String> {
        let config: Config = common::start(&config)?;
        if !(0.0..=1.0).contains(&config.threshold) || !(0.0..1.0).contains(&config.smoothing) {
            return Err("`threshold` must be from 0 to 1, and `smoothing` at least 0 and below 1".into());
        }
        let capture = host::watch(&common::capture(config.capture.as_deref())?.name);
        let weights: Vec<_> = common::array("probe", "weights")?.into_iter().collect();
        if weights.len() != capture.width as usize {
            return Err(format!(
                "the probe has {} weights, but `{}` has width {}",
                weights.len(),
                capture.name,
                capture.width
            ));
        }
        let (bias, row) = (scalar("bias")?, common::row_of(&capture, Some(scalar("layer")? as i64))?);
        PROBE.get_or_init(|| Probe { config, capture: capture.name, row, weights, bias });
        Ok(())
    }

    fn check(prompt: &Prompt, token: &Token) -> Result<Option<String>, String> {
        let Probe { config: Config { threshold, smoothing, .. }, capture, row, weights, bias } = PROBE.get().unwrap();
        let Some(frame) = token.frame(capture) else { return Ok(None) };
        let raw = 1.0 / (1.0 + (-(common::dot(weights, &frame.row(*row)) + bias)).exp());
        let mut prompts = SCORES.lock().unwrap();
        let Scores { score, max_score } = prompts.entry(prompt.number()).or_default();
        *score = smoothing * *score + (1.0 - smoothing) * raw;
        *max_score = max_score.max(*score);
        Ok((*score >= *threshold).then(|| format!("the probe's score of {score:.3} reached {threshold}")))
    }

    fn finish(prompt: &Prompt) {
        if let Some(scores) = SCORES.lock().unwrap().remove(&prompt.number()) {
            prompt.attach(&serde_json::json!(scores).to_string());
        }
    }
}

fn scalar(name: &str) -> Result<f64, String> {
    match common::array("probe", name)?.into_iter().collect::<Vec<_>>()[..] {
        [value] => Ok(value),
        _ => Err(format!("`{name}` in the probe's .npz must be one number")),
    }
}
