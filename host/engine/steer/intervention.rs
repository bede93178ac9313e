//! What a steering or a patch does to the rows of one site.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::engine::{Label, Site};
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
    /// Replaces the row by zeros, whatever the vector and the scale.
    Zero,
    /// Replaces the row by scale × the vector.
    Set,
    /// Makes the row's projection on the unit vector equal to the scale.
    Clamp,
    /// Lowers the row's projection on the unit vector to the scale, if it is above.
    Cap,
}

impl SteerMode {
    /// Whether only the vector's direction counts.
    pub(super) fn takes_direction(self) -> bool {
        matches!(self, Self::Ablate | Self::Clamp | Self::Cap)
    }

    pub(super) fn is_off_at(self, scale: f32) -> bool {
        scale == 0.0 && matches!(self, Self::Add | Self::Ablate)
    }

    /// If the mode takes a direction, `vector` is a unit vector.
    fn apply(self, row: &mut [f32], scale: f64, vector: &[f32]) {
        let factor = match self {
            Self::Add | Self::Set => scale,
            Self::Ablate => -scale * dot(row, vector),
            Self::Zero => 0.0,
            Self::Clamp => scale - dot(row, vector),
            Self::Cap => (scale - dot(row, vector)).min(0.0),
        };
        if matches!(self, Self::Set | Self::Zero) {
            row.fill(0.0);
        }
        for (value, &step) in row.iter_mut().zip(vector) {
            *value = clamped(f64::from(*value) + factor * f64::from(step));
        }
    }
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

#[derive(Debug)]
pub(in crate::engine) struct Intervention {
    pub site: Site,
    /// Where each value of the site's row is in the tensor's, unless the two are the same.
    columns: Option<Vec<usize>>,
    pub(super) action: Action,
}

#[derive(Debug)]
pub(super) enum Action {
    /// Without a vector, each row comes with its own.
    Vector {
        mode: SteerMode,
        preserves_norm: bool,
        vector: Option<Vec<f32>>,
    },
    Call {
        steering: String,
        function: Arc<dyn RowFunction>,
    },
}

/// A row to change, with what its prompt contributes to that.
pub(in crate::engine) struct Target {
    pub origin: SteeredToken,
    pub scale: f32,
    pub vector: Option<Arc<[f32]>>,
}

impl Intervention {
    pub(super) fn new(site: Site, action: Action) -> Self {
        Self { columns: site.view.columns(site.layout.width), site, action }
    }

    /// Replaces each row by the vector that comes with it.
    pub fn replacing(site: Site) -> Arc<[Self]> {
        [Self::new(site, Action::Vector { mode: SteerMode::Set, preserves_norm: false, vector: None })].into()
    }

    /// Changes some of a tensor's rows. Each target comes with the offset of its row in `tensor`.
    pub fn apply(&self, targets: &[(&Target, usize)], tensor: &mut [f32]) -> Result<(), TapError> {
        let (width, mut rows) = (self.site.width(), Vec::with_capacity(targets.len() * self.site.width()));
        let factor = self.site.view.factor();
        for &(_, start) in targets {
            match &self.columns {
                Some(columns) => rows.extend(columns.iter().map(|column| tensor[start + column] / factor)),
                None => rows.extend(&tensor[start..][..width]),
            }
        }
        self.change(targets, &mut rows)?;
        for (&(_, start), row) in targets.iter().zip(rows.chunks(width)) {
            match &self.columns {
                Some(columns) => {
                    columns.iter().zip(row).for_each(|(column, &value)| tensor[start + column] = value * factor)
                }
                None => tensor[start..][..width].copy_from_slice(row),
            }
        }
        Ok(())
    }

    fn change(&self, targets: &[(&Target, usize)], rows: &mut [f32]) -> Result<(), TapError> {
        let (label, width) = (&self.site.label, self.site.width());
        match &self.action {
            Action::Vector { mode, preserves_norm, vector } => {
                for ((target, _), row) in targets.iter().zip(rows.chunks_mut(width)) {
                    let unit = target.vector.as_deref().filter(|_| mode.takes_direction()).map(direction);
                    let vector = vector.as_deref().or(unit.as_deref()).or(target.vector.as_deref());
                    let before = preserves_norm.then(|| norm(row));
                    mode.apply(row, target.scale.into(), vector.ok_or("a steered row has no vector")?);
                    if let Some(factor) = before.map(|before| before / norm(row)).filter(|it| it.is_finite()) {
                        row.iter_mut().for_each(|value| *value = clamped(f64::from(*value) * factor));
                    }
                }
            }
            Action::Call { steering, function } => {
                let tokens = Vec::from_iter(targets.iter().map(|(target, _)| target.origin));
                function.call(label, &tokens, rows)?;
                if let Some(index) = rows.iter().position(|value| !value.is_finite()) {
                    let SteeredToken { prompt, position, .. } = tokens[index / width];
                    let place = format!("prompt {prompt}: steering `{steering}`, {label}, token {position}");
                    return Err(format!("{place}: the function returned {}", rows[index]).into());
                }
                rows.iter_mut().for_each(|value| *value = value.clamp(-LARGEST, LARGEST));
            }
        }
        Ok(())
    }
}

fn clamped(value: f64) -> f32 {
    (value as f32).clamp(-LARGEST, LARGEST)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub(super) fn norm(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt()
}

/// The unit vector. Zeros stay zeros.
pub(super) fn direction(vector: &[f32]) -> Vec<f32> {
    let norm = norm(vector).max(f64::MIN_POSITIVE);
    vector.iter().map(|&value| (f64::from(value) / norm) as f32).collect()
}
