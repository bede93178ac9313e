//! Steering: interventions on the residual stream of chosen tokens.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Pick, Site};

/// Steered values are clamped to this, so that their squares stay finite. A NaN in the cache would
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
    pub(super) interventions: Arc<[Intervention]>,
    /// The hash is equal for steerings that do the same to a row.
    hash: u64,
}

/// What steering does at one site.
#[derive(Debug)]
pub(super) struct Intervention {
    pub site: Site,
    mode: SteerMode,
    scale: f32,
    vector: Vec<f32>,
}

/// The tokens of one task that a steering changes.
#[derive(Debug, Clone)]
pub(super) struct Steered {
    pub interventions: Arc<[Intervention]>,
    hash: u64,
    /// The positions in the prompt, in order.
    positions: Vec<usize>,
    generated: bool,
}

impl Steering {
    /// Changes each site by its vector, at the union of the tokens that are picked and those of any
    /// selectors among the job's hooks. The error says what is wrong with a vector or the scale.
    pub fn new(
        name: &str,
        mode: SteerMode,
        scale: f32,
        vectors: Vec<(Site, Vec<f32>)>,
        picks: Vec<Pick>,
    ) -> Result<Self, String> {
        let mut hasher = Sha256::new_with_prefix([mode as u8]).chain_update(scale.to_le_bytes());
        let mut interventions = Vec::new();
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
            interventions.extend((scale != 0.0).then_some(Intervention { site, mode, scale, vector }));
        }
        let hash = bytemuck::pod_read_unaligned(&hasher.finalize()[..8]);
        Ok(Self { name: name.to_owned(), picks, interventions: interventions.into(), hash })
    }

    /// Whether it can make a difference to a site.
    pub(crate) fn reaches(&self, site: &Site) -> bool {
        self.interventions.is_empty()
            || self.interventions.iter().any(|intervention| intervention.site.depth <= site.depth)
    }

    /// Returns its name, and what it does in a few words.
    pub(crate) fn describe(&self) -> (&str, String) {
        let Some(Intervention { mode, scale, .. }) = self.interventions.first() else {
            return (&self.name, "does nothing at scale 0".into());
        };
        let layers = Vec::from_iter(self.interventions.iter().filter_map(|intervention| intervention.site.label.layer));
        let norms = self
            .interventions
            .iter()
            .map(|intervention| intervention.vector.iter().map(|value| value * value).sum::<f32>().sqrt());
        let what = match mode {
            SteerMode::Add => format!("adds {scale} times a vector of norm up to {:.3}", norms.fold(0.0, f32::max)),
            SteerMode::Ablate => format!("removes {scale} times the projection on a vector"),
        };
        (&self.name, format!("{what} at the layers {layers:?}"))
    }

    /// Applies it to a task's `positions`, which are in order. Returns None if its scale is 0.
    pub(super) fn at(&self, positions: Vec<usize>, generated: bool) -> Option<Steered> {
        (!self.interventions.is_empty()).then(|| Steered {
            interventions: self.interventions.clone(),
            hash: self.hash,
            positions,
            generated,
        })
    }
}

impl Intervention {
    pub fn apply(&self, row: &mut [f32]) {
        let dot = |row: &[f32]| row.iter().zip(&self.vector).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        let factor = f64::from(self.scale) * if self.mode == SteerMode::Add { 1.0 } else { -dot(row) };
        for (value, &step) in row.iter_mut().zip(&self.vector) {
            *value = ((f64::from(*value) + factor * f64::from(step)) as f32).clamp(-LARGEST, LARGEST);
        }
    }
}

impl Steered {
    /// Returns its positions in the prompt, or None if it comes from another steering.
    pub fn by(&self, steering: &Steering) -> Option<&[usize]> {
        Arc::ptr_eq(&self.interventions, &steering.interventions).then_some(&self.positions)
    }

    /// Whether it changes a position of a sequence whose prompt has `prompt` tokens.
    pub fn covers(&self, position: usize, prompt: usize) -> bool {
        if position < prompt { self.positions.binary_search(&position).is_ok() } else { self.generated }
    }

    /// Returns the hash of a row that had `hash` before this steering changed it.
    pub fn after(&self, hash: u64) -> u64 {
        mix(hash, self.hash)
    }
}

/// Folds a hash into another, so that their order counts.
pub(super) fn mix(hash: u64, next: u64) -> u64 {
    (hash.rotate_left(23) ^ next).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}
