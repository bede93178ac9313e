//! Changing the residual stream of chosen tokens.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Pick, Site};

/// Steered values are held to this, so that their squares stay finite. A NaN in the cache would
/// reach other sequences, through attention's masked sums.
const LARGEST: f32 = 1e15;

/// What steering does with its vector.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SteerMode {
    /// Adds scale × the vector.
    #[default]
    Add,
    /// Removes scale × the row's projection on the vector.
    Ablate,
}

/// A change to the rows of chosen tokens at some sites.
#[derive(Debug, Clone)]
pub struct Steering {
    pub(super) name: String,
    pub(super) picks: Vec<Pick>,
    pub(super) nudges: Arc<[Nudge]>,
    /// Equal for steerings that do the same to a row.
    mark: u64,
}

/// What steering does at one site.
#[derive(Debug)]
pub(super) struct Nudge {
    pub site: Site,
    mode: SteerMode,
    scale: f32,
    vector: Vec<f32>,
}

/// The tokens of one task that a steering changes.
#[derive(Debug, Clone)]
pub(super) struct Steered {
    pub nudges: Arc<[Nudge]>,
    mark: u64,
    /// In order.
    positions: Vec<usize>,
    generated: bool,
}

impl Steering {
    /// Changes each site by its vector, at the union of the tokens that are picked and those of any
    /// selectors among the job's parts. The error says what is wrong with a vector or the scale.
    pub fn new(
        name: &str,
        mode: SteerMode,
        scale: f32,
        vectors: Vec<(Site, Vec<f32>)>,
        picks: Vec<Pick>,
    ) -> Result<Self, String> {
        let mut hasher = Sha256::new_with_prefix([mode as u8]).chain_update(scale.to_le_bytes());
        let mut nudges = Vec::new();
        for (site, mut vector) in vectors {
            let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            if vector.len() != site.width() {
                return Err(format!(
                    "the vector has {} values, but {} has width {}",
                    vector.len(),
                    site.label,
                    site.width()
                ));
            } else if !norm.is_finite() || !scale.is_finite() {
                return Err(format!("the scale or the vector for {} is not finite", site.label));
            } else if mode == SteerMode::Ablate {
                if norm == 0.0 {
                    return Err(format!("the vector for {} is zero, so it has no direction to remove", site.label));
                }
                vector.iter_mut().for_each(|value| *value = (f64::from(*value) / norm) as f32);
            }
            hasher.update(site.depth.0.to_le_bytes());
            hasher.update(site.label.to_string());
            hasher.update(bytemuck::cast_slice(&vector));
            nudges.extend((scale != 0.0).then_some(Nudge { site, mode, scale, vector }));
        }
        let mark = bytemuck::pod_read_unaligned(&hasher.finalize()[..8]);
        Ok(Self { name: name.to_owned(), picks, nudges: nudges.into(), mark })
    }

    /// Whether it can make a difference to a site.
    pub(crate) fn reaches(&self, site: &Site) -> bool {
        self.nudges.is_empty() || self.nudges.iter().any(|nudge| nudge.site.depth <= site.depth)
    }

    /// Its name, and what it does in a few words.
    pub(crate) fn describe(&self) -> (&str, String) {
        let Some(Nudge { mode, scale, .. }) = self.nudges.first() else {
            return (&self.name, "does nothing at scale 0".into());
        };
        let layers = Vec::from_iter(self.nudges.iter().filter_map(|nudge| nudge.site.label.layer));
        let norms = self.nudges.iter().map(|nudge| nudge.vector.iter().map(|value| value * value).sum::<f32>().sqrt());
        let what = match mode {
            SteerMode::Add => format!("adds {scale} times a vector of norm up to {:.3}", norms.fold(0.0, f32::max)),
            SteerMode::Ablate => format!("removes {scale} times the projection on a vector"),
        };
        (&self.name, format!("{what} at the layers {layers:?}"))
    }

    /// What it does to a task, unless that is nothing. `positions` are in order.
    pub(super) fn at(&self, positions: Vec<usize>, generated: bool) -> Option<Steered> {
        (!self.nudges.is_empty()).then(|| Steered {
            nudges: self.nudges.clone(),
            mark: self.mark,
            positions,
            generated,
        })
    }
}

impl Nudge {
    pub fn apply(&self, row: &mut [f32]) {
        let dot = |row: &[f32]| row.iter().zip(&self.vector).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        let factor = f64::from(self.scale) * if self.mode == SteerMode::Add { 1.0 } else { -dot(row) };
        for (value, &step) in row.iter_mut().zip(&self.vector) {
            *value = ((f64::from(*value) + factor * f64::from(step)) as f32).clamp(-LARGEST, LARGEST);
        }
    }
}

impl Steered {
    /// Its positions in the prompt, if it is what that steering does.
    pub fn by(&self, steering: &Steering) -> Option<&[usize]> {
        Arc::ptr_eq(&self.nudges, &steering.nudges).then_some(&self.positions)
    }

    /// Whether it changes a position of a sequence whose prompt has `prompt` tokens.
    pub fn covers(&self, position: usize, prompt: usize) -> bool {
        if position < prompt { self.positions.binary_search(&position).is_ok() } else { self.generated }
    }

    /// The mark of a row that had `mark` before this changed it.
    pub fn after(&self, mark: u64) -> u64 {
        mix(mark, self.mark)
    }
}

/// Folds a hash into another, so that their order counts.
pub(super) fn mix(mark: u64, next: u64) -> u64 {
    (mark.rotate_left(23) ^ next).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}
