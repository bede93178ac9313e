//! For each of some directions, the k contexts whose frames have the largest dot product with it.

use std::sync::{Mutex, OnceLock};

use common::host::{self, Frame, Prompt};
use exports::tapline::plugin::sink::Guest;
use serde::{Deserialize, Serialize};

common::bindings!("sink-plugin");

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Config {
    capture: Option<String>,
    layer: Option<i64>,
    k: usize,
    context: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { capture: None, layer: None, k: 10, context: 8 }
    }
}

struct Setup {
    config: Config,
    capture: String,
    row: u32,
    directions: Vec<Vec<f64>>,
}

/// Its text is filled in when its prompt finishes, by when generated tokens are known too.
#[derive(Default, Serialize)]
struct Hit {
    activation: f64,
    prompt: u64,
    position: Option<u32>,
    before: String,
    token: String,
    after: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Outcome {
    prompt_tokens: Vec<String>,
    tokens: Vec<String>,
    injected: Vec<Injected>,
}

#[derive(Deserialize)]
struct Injected {
    position: usize,
    token_ids: Vec<u32>,
}

static SETUP: OnceLock<Setup> = OnceLock::new();
/// For each direction, largest first.
static HITS: Mutex<Vec<Vec<Hit>>> = Mutex::new(Vec::new());

struct TopActivations;

export!(TopActivations);

impl Guest for TopActivations {
    fn open(config: String) -> Result<(), String> {
        let config: Config = common::start(&config)?;
        if config.k == 0 {
            return Err("`k` must be at least 1".into());
        }
        let capture = common::capture(config.capture.as_deref())?;
        let vectors = common::array("directions", "vectors")?;
        if vectors.ndim() > 2 || vectors.shape().last() != Some(&(capture.width as usize)) {
            return Err(format!(
                "the directions have shape {:?}, but `{}` has width {}",
                vectors.shape(),
                capture.name,
                capture.width
            ));
        }
        let directions: Vec<_> = vectors.rows().into_iter().map(|row| row.to_vec()).collect();
        HITS.lock().unwrap().resize_with(directions.len(), Vec::new);
        let row = common::row_of(&capture, config.layer)?;
        SETUP.get_or_init(|| Setup { config, capture: capture.name, row, directions });
        Ok(())
    }

    fn write(prompt: &Prompt, frame: &Frame) -> Result<(), String> {
        let Some(setup) = SETUP.get().filter(|setup| setup.capture == frame.capture()) else { return Ok(()) };
        let values = frame.row(setup.row);
        for (direction, hits) in setup.directions.iter().zip(HITS.lock().unwrap().iter_mut()) {
            let activation = common::dot(direction, &values);
            let rank = hits.partition_point(|hit| hit.activation >= activation);
            if rank < setup.config.k {
                hits.insert(
                    rank,
                    Hit { activation, prompt: prompt.number(), position: frame.position(), ..Hit::default() },
                );
                hits.truncate(setup.config.k);
            }
        }
        Ok(())
    }

    fn finish(prompt: &Prompt) -> Result<(), String> {
        let (number, context, mut all) = (prompt.number(), SETUP.get().unwrap().config.context, HITS.lock().unwrap());
        let mut hits = all.iter_mut().flatten().filter(|hit| hit.prompt == number).peekable();
        let tokens = if hits.peek().is_some() { sequence(prompt)? } else { Vec::new() };
        for hit in hits {
            // A pooled frame stands for all of the text.
            let (start, end) =
                hit.position.map_or((0, tokens.len()), |position| (position as usize, position as usize + 1));
            hit.before = tokens[start.saturating_sub(context)..start].concat();
            hit.token = tokens[start..end].concat();
            hit.after = tokens[end..end.saturating_add(context).min(tokens.len())].concat();
        }
        Ok(())
    }

    fn close() -> Result<(), String> {
        let line = |(direction, hits)| format!("{}\n", serde_json::json!({"direction": direction, "top": hits}));
        host::append_output(
            "top.jsonl",
            HITS.lock().unwrap().iter().enumerate().map(line).collect::<String>().as_bytes(),
        )
    }
}

/// The text at each position of the prompt and its answer. Injected tokens have none.
fn sequence(prompt: &Prompt) -> Result<Vec<String>, String> {
    let outcome: Outcome =
        serde_json::from_str(&prompt.outcome().unwrap_or_default()).map_err(|error| error.to_string())?;
    let mut tokens = [outcome.prompt_tokens, outcome.tokens].concat();
    for Injected { position, token_ids } in outcome.injected {
        tokens.splice(position..position, token_ids.iter().map(|_| String::new()));
    }
    Ok(tokens)
}
