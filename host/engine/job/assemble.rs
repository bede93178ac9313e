//! Turns one prompt's readings into one capture's frames, with pooling and the checks on values. A reading holds
//! the rows of a group of sites at one token.

use std::sync::Arc;

use crate::engine::derive::first_not_finite;
use crate::engine::{CapturePlan, Dtype, Fault, FramePhase, Keys, Label, Origin, Pool, Site, Tokens};
use crate::llama::MEDIA_TOKEN;
use crate::prompt::Prompt;

pub enum Assembler {
    /// Each reading is a frame.
    Each,
    /// Accumulates as rows arrive, in `f64` so that a long mean loses nothing.
    Pooling { pool: Pool, values: Vec<f64>, count: usize },
    /// Each reading is one row of the only frame.
    Rows { positions: Vec<usize>, values: Vec<f32> },
}

impl Assembler {
    /// `positions` are those of each row of a `rows` capture.
    pub fn new(capture: &CapturePlan, positions: &[usize]) -> Self {
        match capture.tokens {
            Tokens::Selected { pool: None, .. } => Self::Each,
            Tokens::Selected { pool: Some(pool), .. } => Self::Pooling { pool, values: Vec::new(), count: 0 },
            Tokens::PerRow => Self::Rows { positions: positions.to_vec(), values: Vec::new() },
        }
    }

    /// Takes a reading that starts at row `row` of the frame. Returns whether it is a frame by itself.
    pub fn add(&mut self, row: usize, reading: &[f32]) -> bool {
        match self {
            Self::Each => return true,
            Self::Pooling { values, count: count @ 0, .. } => {
                values.extend(reading.iter().map(|&value| f64::from(value)));
                *count = 1;
            }
            Self::Pooling { pool, values, count } => {
                for (pooled, value) in values.iter_mut().zip(reading.iter().map(|&value| f64::from(value))) {
                    *pooled = match pool {
                        Pool::Mean => *pooled + value,
                        Pool::Max => pooled.max(value),
                        Pool::First => *pooled,
                        Pool::Last => value,
                    };
                }
                *count += 1;
            }
            Self::Rows { positions, values } => {
                values.resize(positions.len() * reading.len(), 0.0);
                values[row * reading.len()..][..reading.len()].copy_from_slice(reading);
            }
        }
        false
    }

    /// Returns the pooled frame, or that of a `rows` capture. Returns None if each reading was a frame.
    pub fn finish(self, prompt: &Prompt) -> Option<(Origin, Arc<[f32]>)> {
        match self {
            Self::Each | Self::Pooling { count: 0, .. } => None,
            Self::Pooling { pool, values, count } => {
                let divisor = if pool == Pool::Mean { count as f64 } else { 1.0 };
                Some((
                    Origin::pooled(prompt.record.number, count),
                    values.iter().map(|sum| (sum / divisor) as f32).collect(),
                ))
            }
            Self::Rows { positions, values } => {
                let latest = origin_in(prompt, *positions.iter().max()?);
                Some((Origin { positions, ..latest }, values.into()))
            }
        }
    }
}

pub fn origin_in(prompt: &Prompt, position: usize) -> Origin {
    let origin = Origin::token(
        prompt.record.number,
        position,
        prompt.tokens[position],
        &prompt.pieces[position],
        FramePhase::Prompt,
    );
    match prompt.tokens[position] {
        MEDIA_TOKEN => Origin { token_id: None, text: None, phase: FramePhase::Media, ..origin },
        _ => origin,
    }
}

/// Fails unless every value that was read of these sites is finite, and a pattern has a key for the token.
pub fn check(capture: &CapturePlan, sites: &[Site], origin: &Origin, values: &[f32]) -> Result<(), Fault> {
    if let Some(index) = first_not_finite(values) {
        let site = &sites[(index / sites[0].width()).min(sites.len() - 1)];
        return Err(fault(capture, &site.label, 0, origin, format!("the model computed {}", values[index])));
    }
    let last_key = origin.position.unwrap_or_default();
    check_keys(&sites[0], last_key).map_err(|problem| fault(capture, &sites[0].label, 0, origin, problem))
}

/// Fails if the site is a pattern that has no key for this position.
pub fn check_keys(site: &Site, position: usize) -> Result<(), String> {
    match site.keys() {
        Some(&Keys::Positions(count)) if position >= count => {
            Err(format!("it attends to position {position}, and `keys` is {count}; raise that"))
        }
        _ => Ok(()),
    }
}

/// Rounds a frame's values to `dtype`. Fails if one is too large for it.
pub fn round(capture: &CapturePlan, dtype: Dtype, origin: &Origin, values: Arc<[f32]>) -> Result<Arc<[f32]>, Fault> {
    if dtype == Dtype::F32 {
        return Ok(values);
    }
    let rounded: Arc<[f32]> = {
        let (values, ids) = capture.split(&values);
        values.iter().map(|&value| dtype.round(value)).chain(ids.iter().copied()).collect()
    };
    match first_not_finite(&rounded) {
        Some(index) => {
            let wider = if dtype == Dtype::F16 { "bf16 or f32" } else { "f32" };
            let problem = format!("the value {} does not fit {dtype}; set `output.dtype` to {wider}", values[index]);
            let row = index / capture.width();
            Err(fault(capture, &capture.sites[row].label, row, origin, problem))
        }
        None => Ok(rounded),
    }
}

fn fault(capture: &CapturePlan, label: &Label, row: usize, origin: &Origin, problem: String) -> Fault {
    let token = match (origin.positions.get(row), origin.position.zip(origin.text.as_ref())) {
        (Some(position), _) => format!("token {position}"),
        (None, Some((position, text))) => format!("token {position} ({text:?})"),
        (None, None) => origin.position.map_or("pooled".to_owned(), |position| format!("token {position} (media)")),
    };
    Fault::Prompt(format!("capture `{}`, {label}, {token}: {problem}", capture.name))
}
