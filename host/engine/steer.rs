//! Steering: interventions on the rows of chosen tokens.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Label, Pick, Point, Site};
use crate::llama::{TapError, Token};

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
    action: Action,
}

#[derive(Debug)]
enum Action {
    Vector { mode: SteerMode, scale: f32, vector: Vec<f32> },
    Call { steering: String, function: Arc<dyn RowFunction> },
}

/// The caller's own intervention. It runs on the decoding thread, in the middle of a pass.
pub(crate) trait RowFunction: std::fmt::Debug + Send + Sync {
    /// Changes one site's rows, which lie end to end. There is a row for each of `tokens`.
    fn call(&self, site: &Label, tokens: &[SteeredToken], rows: &mut [f32]) -> Result<(), TapError>;
}

/// The token that a steered row belongs to.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "python"), expect(dead_code))]
pub(crate) struct SteeredToken {
    pub prompt: u64,
    pub position: usize,
    pub token: Token,
    pub is_generated: bool,
}

/// The tokens of one task that a steering changes.
#[derive(Debug, Clone)]
pub(super) struct Steered {
    pub interventions: Arc<[Intervention]>,
    /// The steering's index in the plan. Steerings apply in that order.
    pub order: usize,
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
            Self::check_site(&site)?;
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
            let action = Action::Vector { mode, scale, vector };
            interventions.extend((scale != 0.0).then_some(Intervention { site, action }));
        }
        let hash = bytemuck::pod_read_unaligned(&hasher.finalize()[..8]);
        Ok(Self { name: name.to_owned(), picks, interventions: interventions.into(), hash })
    }

    /// Fails for a site whose rows cannot be changed.
    pub(crate) fn check_site(site: &Site) -> Result<(), String> {
        let is_inner = site.label.point.is_some_and(|point| Point::INNER.contains(&point));
        if is_inner || site.is_derived() {
            Err(format!("{} can be captured, but not steered", site.label))
        } else {
            Ok(())
        }
    }

    /// Lets a function change the picked tokens' rows at each site.
    pub(crate) fn calling(name: &str, function: &Arc<dyn RowFunction>, sites: Vec<Site>, picks: Vec<Pick>) -> Self {
        let action = || Action::Call { steering: name.to_owned(), function: function.clone() };
        let interventions = sites.into_iter().map(|site| Intervention { site, action: action() }).collect();
        Self {
            name: name.to_owned(),
            picks,
            interventions,
            hash: bytemuck::pod_read_unaligned(&Sha256::digest(name)[..8]),
        }
    }

    /// Whether it can make a difference to a site.
    pub(crate) fn reaches(&self, site: &Site) -> bool {
        self.interventions.is_empty()
            || self.interventions.iter().any(|intervention| intervention.site.depth <= site.depth)
    }

    /// Returns its name, and what it does in a few words.
    pub(crate) fn describe(&self) -> (&str, String) {
        let Some(first) = self.interventions.first() else { return (&self.name, "does nothing at scale 0".into()) };
        let norm = |intervention: &Intervention| match &intervention.action {
            Action::Vector { vector, .. } => vector.iter().map(|value| value * value).sum::<f32>().sqrt(),
            Action::Call { .. } => 0.0,
        };
        let what = match first.action {
            Action::Vector { mode: SteerMode::Add, scale, .. } => {
                let largest = self.interventions.iter().map(norm).fold(0.0, f32::max);
                format!("adds {scale} times a vector of norm up to {largest:.3}")
            }
            Action::Vector { scale, .. } => format!("removes {scale} times the projection on a vector"),
            Action::Call { .. } => "calls a function".into(),
        };
        let layers = Vec::from_iter(self.interventions.iter().filter_map(|intervention| intervention.site.label.layer));
        let place = match first.site.label.point {
            _ if layers.is_empty() => first.site.label.to_string(),
            None | Some(Point::ResidPost) => format!("the layers {layers:?}"),
            Some(point) => format!("{point} of the layers {layers:?}"),
        };
        (&self.name, format!("{what} at {place}"))
    }

    /// Applies it to a prompt's `positions`, which are in order. Returns None if its scale is 0.
    pub(super) fn at(&self, order: usize, prompt: u64, positions: Vec<usize>, generated: bool) -> Option<Steered> {
        let hash = match self.interventions.first()?.action {
            Action::Vector { .. } => self.hash,
            // A function may treat each prompt differently, so no two prompts can share the rows that it changes.
            Action::Call { .. } => mix(self.hash, prompt),
        };
        Some(Steered { interventions: self.interventions.clone(), order, hash, positions, generated })
    }
}

impl Intervention {
    /// Changes the rows of some tokens, which lie end to end.
    pub fn apply(&self, tokens: &[SteeredToken], rows: &mut [f32]) -> Result<(), TapError> {
        match &self.action {
            Action::Vector { mode, scale, vector } => {
                for row in rows.chunks_mut(vector.len()) {
                    let dot = || row.iter().zip(vector).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
                    let factor = f64::from(*scale) * if *mode == SteerMode::Add { 1.0 } else { -dot() };
                    for (value, &step) in row.iter_mut().zip(vector) {
                        *value = (f64::from(*value) + factor * f64::from(step)) as f32;
                    }
                }
            }
            Action::Call { steering, function } => {
                function.call(&self.site.label, tokens, rows)?;
                if let Some(index) = rows.iter().position(|value| !value.is_finite()) {
                    let (label, SteeredToken { prompt, position, .. }) =
                        (&self.site.label, tokens[index / self.site.width()]);
                    let place = format!("prompt {prompt}: steering `{steering}`, {label}, token {position}");
                    return Err(format!("{place}: the function returned {}", rows[index]).into());
                }
            }
        }
        rows.iter_mut().for_each(|value| *value = value.clamp(-LARGEST, LARGEST));
        Ok(())
    }
}

impl Steered {
    /// Returns its positions in the prompt, or None if it comes from another steering.
    pub fn by(&self, steering: &Steering) -> Option<&[usize]> {
        Arc::ptr_eq(&self.interventions, &steering.interventions).then_some(&self.positions)
    }

    /// The first position of the prompt that it changes.
    pub fn first_position(&self) -> Option<usize> {
        self.positions.first().copied()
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
