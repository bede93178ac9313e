//! An SAE's tensors by name, and the parts of it that every format has.

use std::collections::BTreeMap;

use ndarray::{Array2, ArrayD, Ix2};

use crate::engine::{Activation, Normalisation, Sae};
use crate::llama::{Matrix, Model};

pub struct Tensors {
    left: BTreeMap<String, ArrayD<f32>>,
    /// Both are `(features, width)`.
    pub encoder: Array2<f32>,
    pub decoder: Array2<f32>,
}

impl Tensors {
    pub fn new(mut left: BTreeMap<String, ArrayD<f32>>) -> Result<Self, String> {
        if let Some((name, _)) = left.iter().find(|(_, values)| !values.iter().all(|value| value.is_finite())) {
            return Err(format!("a value of `{name}` is not finite"));
        }
        let mut matrix = |name: &str| {
            let matrix = left.remove(name).ok_or_else(|| format!("it has no `{name}`"))?.into_dimensionality::<Ix2>();
            matrix.ok().filter(|matrix| !matrix.is_empty()).ok_or_else(|| format!("`{name}` is no matrix"))
        };
        let (encoder, decoder) = (matrix("W_enc")?.reversed_axes(), matrix("W_dec")?);
        if encoder.shape() != decoder.shape() {
            return Err(format!("`W_enc` has the shape {:?}, and `W_dec` {:?}", encoder.t().shape(), decoder.shape()));
        }
        Ok(Self { left, encoder, decoder })
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    /// Takes a tensor that has a value for each feature.
    pub fn of_features(&mut self, name: &str) -> Result<Vec<f32>, String> {
        self.vector(name, self.encoder.nrows())
    }

    fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>, String> {
        match self.left.remove(name).ok_or_else(|| format!("it has no `{name}`"))? {
            values if values.shape() == [length] => Ok(values.into_iter().collect()),
            values => Err(format!("`{name}` has the shape {:?} instead of [{length}]", values.shape())),
        }
    }

    /// Fails if a tensor is left that has no use.
    pub fn into_sae(
        mut self,
        model: &Model,
        (encoder_bias, activation): (Vec<f32>, Activation),
        subtracts_decoder_bias: bool,
        normalisation: Normalisation,
    ) -> Result<Sae, String> {
        let (width, decoder_bias) = (self.encoder.ncols(), self.vector("b_dec", self.encoder.ncols())?);
        if let Some(name) = self.left.keys().next() {
            return Err(format!("it has a tensor `{name}`, which tapline does not know how to apply"));
        }
        let by_row = |matrix: Array2<f32>| match matrix.is_standard_layout() {
            true => matrix.into_raw_vec_and_offset().0,
            false => matrix.as_standard_layout().into_owned().into_raw_vec_and_offset().0,
        };
        let encoder = Matrix::new(model, &by_row(self.encoder), width).map_err(|error| error.to_string())?;
        let decoder = by_row(self.decoder);
        Ok(Sae { encoder, encoder_bias, activation, decoder, decoder_bias, subtracts_decoder_bias, normalisation })
    }
}
