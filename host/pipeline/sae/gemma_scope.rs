//! Gemma Scope's `params.npz`: a JumpReLU SAE, whose point and layer are only in its path.

use std::path::PathBuf;
use std::sync::Arc;

use regex::Regex;

use super::Trained;
use super::input::Input;
use super::tensors::Tensors;
use crate::engine::{Activation, Normalisation, Point};
use crate::llama::Model;
use crate::output::npy;

pub fn read(name: &str, files: &[PathBuf], model: &Model) -> Result<Trained, String> {
    let input = input(name)?;
    let mut tensors = Tensors::new(npy::read_all(&files[0])?)?;
    let features =
        (tensors.of_features("b_enc")?, Activation::JumpRelu { thresholds: tensors.of_features("threshold")? });
    Ok(Trained {
        sae: Arc::new(tensors.into_sae(model, features, false, Normalisation::None)?),
        input,
        was_centred: false,
    })
}

/// Reads a path such as `gemma-scope-2b-pt-res/layer_20/width_16k/...`, which may be in the hub's cache.
fn input(path: &str) -> Result<Option<Input>, String> {
    let pattern =
        Regex::new(r"gemma-scope-\w+-(?:pt|it)-(\w+)[^/]*/(?:.*/)?(?:layer_(\d+)|embedding)/").expect("valid");
    let Some(found) = pattern.captures(path) else { return Ok(None) };
    let point = match (&found[1], found.get(2)) {
        ("res", None) => Point::Embed,
        ("res", _) => Point::ResidPost,
        ("mlp", _) => Point::MlpOut,
        ("att", _) => Point::AttnZ,
        (other, _) => return Err(format!("it is one of Gemma Scope's `{other}`, which do not reconstruct a point")),
    };
    Ok(Some(Input::new(point, found.get(2).and_then(|layer| layer.as_str().parse().ok()).unwrap_or_default())))
}
