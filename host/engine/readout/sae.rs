//! A sparse autoencoder (SAE): its features, and how well they reconstruct the rows.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::top::largest;
use crate::engine::Dtype;
use crate::engine::chain::{add, centre, dot, scale};
use crate::llama::Matrix;

pub(crate) struct Sae {
    /// A row for each feature.
    pub encoder: Matrix,
    pub encoder_bias: Vec<f32>,
    pub activation: Activation,
    /// A row for each feature.
    pub decoder: Vec<f32>,
    pub decoder_bias: Vec<f32>,
    pub subtracts_decoder_bias: bool,
    pub normalisation: Normalisation,
}

pub(crate) enum Activation {
    Relu,
    JumpRelu {
        thresholds: Vec<f32>,
    },
    TopK(usize),
    /// A feature is on where its product plus the encoder's bias is above 0. Its size then has a factor and a bias of its own.
    Gated {
        factors: Vec<f32>,
        biases: Vec<f32>,
    },
}

/// What is done to a row before it is encoded, and undone after it is decoded.
#[derive(Clone, Copy)]
pub(crate) enum Normalisation {
    None,
    /// Its norm becomes the root of its width.
    ConstantNorm,
    LayerNorm,
}

/// The factor and the offset that undo a row's normalisation.
pub(super) type Scaling = (f32, f32);

/// A row's fit is its number of active features, and the squared error of its reconstruction.
pub(super) const FIT_VALUES: usize = 2;

impl Sae {
    /// Turns rows into what the encoder takes. Returns the rows that are to be reconstructed, and each one's scaling.
    pub(super) fn prepare(&self, rows: &mut [f32], centres: bool) -> (Vec<f32>, Vec<Scaling>) {
        let width = self.decoder_bias.len();
        rows.chunks_mut(width).filter(|_| centres).for_each(|row| _ = centre(row));
        let inputs = rows.to_vec();
        let normalise = |row: &mut [f32]| {
            let (divisor, scaling) = match self.normalisation {
                Normalisation::None => (1.0, (1.0, 0.0)),
                Normalisation::ConstantNorm => {
                    let size = Some((dot(row, row) / width as f32).sqrt()).filter(|&size| size > 0.0).unwrap_or(1.0);
                    (size, (size, 0.0))
                }
                Normalisation::LayerNorm => {
                    let mean = centre(row);
                    let deviation = (dot(row, row) / (width - 1).max(1) as f32).sqrt();
                    (deviation + 1e-5, (deviation, mean))
                }
            };
            scale(row, divisor.recip());
            add(row, if self.subtracts_decoder_bias { -1.0 } else { 0.0 }, &self.decoder_bias);
            scaling
        };
        (inputs, rows.chunks_mut(width).map(normalise).collect())
    }

    /// Turns a row's products with the encoder into its features.
    pub(super) fn activate(&self, values: &mut [f32]) {
        let relu = |value: f32| if value <= 0.0 { 0.0 } else { value };
        let products = values.iter_mut().zip(&self.encoder_bias);
        match &self.activation {
            Activation::Relu => products.for_each(|(value, bias)| *value = relu(*value + bias)),
            Activation::JumpRelu { thresholds } => products.zip(thresholds).for_each(|((value, bias), &threshold)| {
                *value = if *value + bias <= threshold { 0.0 } else { relu(*value + bias) };
            }),
            Activation::Gated { factors, biases } => {
                products.zip(factors.iter().zip(biases)).for_each(|((value, gate_bias), (factor, bias))| {
                    *value = if *value + gate_bias <= 0.0 { 0.0 } else { relu(*value * factor + bias) };
                })
            }
            Activation::TopK(count) => {
                add(values, 1.0, &self.encoder_bias);
                let kept = largest(values, *count);
                values.fill(0.0);
                kept.into_iter().for_each(|(value, feature)| values[feature] = relu(value));
            }
        }
    }

    /// Decodes a row's features, of which few are active, and compares the result with the row.
    pub(super) fn judge(&self, input: &[f32], (factor, offset): Scaling, features: &[f32]) -> [f32; FIT_VALUES] {
        let (mut decoded, mut active) = (self.decoder_bias.clone(), 0);
        for (&feature, row) in features.iter().zip(self.decoder.chunks(input.len())).filter(|(it, _)| **it != 0.0) {
            add(&mut decoded, feature, row);
            active += 1;
        }
        decoded.iter_mut().zip(input).for_each(|(value, input)| *value = *value * factor + offset - input);
        [active as f32, dot(&decoded, &decoded)]
    }
}

impl std::fmt::Debug for Sae {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sae({:?})", self.encoder)
    }
}

/// Sums over the selected rows of the prompts that succeeded, from which an SAE's L0 and explained variance follow.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reconstruction {
    rows: u64,
    active: u64,
    squared_error: f64,
    squared_norm: f64,
    /// The sum of the rows. It is stored as Base64 of `f32`, to keep a manifest short.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    sum: Vec<f64>,
}

impl Reconstruction {
    /// The mean number of active features. None if there were no rows.
    pub fn l0(&self) -> Option<f64> {
        (self.rows > 0).then(|| self.active as f64 / self.rows as f64)
    }

    /// One minus the squared error over the rows' squared distance from their mean. None if they are all alike.
    pub fn explained_variance(&self) -> Option<f64> {
        let variance = self.squared_norm - self.sum.iter().map(|sum| sum * sum).sum::<f64>() / self.rows as f64;
        (variance > 1e-5 * self.squared_norm).then(|| 1.0 - self.squared_error / variance)
    }

    /// Takes a row's fit, followed by the row.
    pub(in crate::engine) fn count(&mut self, fit_and_row: &[f32]) {
        let Some((&[active, squared_error], row)) = fit_and_row.split_first_chunk::<FIT_VALUES>() else { return };
        let squared_norm = dot(row, row);
        if squared_error.is_finite() && squared_norm.is_finite() {
            (self.rows, self.active) = (self.rows + 1, self.active + active as u64);
            self.squared_error += f64::from(squared_error);
            self.squared_norm += f64::from(squared_norm);
            self.add_to_sum(row.iter().map(|&value| f64::from(value)));
        }
    }

    pub(crate) fn add(&mut self, more: &Self) {
        (self.rows, self.active) = (self.rows.saturating_add(more.rows), self.active.saturating_add(more.active));
        self.squared_error += more.squared_error;
        self.squared_norm += more.squared_norm;
        self.add_to_sum(more.sum.iter().copied());
    }

    fn add_to_sum(&mut self, row: impl ExactSizeIterator<Item = f64>) {
        self.sum.resize(self.sum.len().max(row.len()), 0.0);
        self.sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
}

fn to_base64<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
    let bytes = Vec::from_iter(values.iter().flat_map(|&value| (value as f32).to_le_bytes()));
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
    Ok(Dtype::F32.decode(&bytes).into_iter().map(f64::from).collect())
}
