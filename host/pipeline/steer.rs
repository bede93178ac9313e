//! Resolves `steer`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::capture::Resolver;
use super::cursor::Cursor;
use super::spec::{Indices, SelectorSpec, Selectors};
use super::vectors::Vectors;
use super::yaml::Shape;
use super::{Problem, Sources};
use crate::engine::{Point, Site, SteerMode, Steering};

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SteerSpec {
    /// An `.npy`, an `.npz` or `.safetensors` with `vectors` and `layers`, a probe, or a control-vector GGUF.
    pub vector: PathBuf,
    /// The blocks whose output is changed. Default: those that the file names.
    layers: Option<Indices>,
    /// Use the file's vector for this layer at every one of `layers`.
    from_layer: Option<i64>,
    /// How strongly. Default: 1.
    #[serde(default = "one")]
    scale: f32,
    /// What is done with the vector.
    #[serde(default)]
    mode: SteerMode,
    /// A selector, or a list for their union. Default: `all`.
    pub tokens: Option<Selectors>,
}

fn one() -> f32 {
    1.0
}

pub fn steering(
    name: &str,
    spec: &SteerSpec,
    resolver: &Resolver,
    base: &Path,
    sources: &Sources,
    at: &Cursor,
) -> Result<Steering, Problem> {
    let (path, file) = (base.join(&spec.vector), at.key("vector"));
    let read = Vectors::parse(&file.check(sources.read(&path))?);
    let Vectors { rows, layers: named } =
        file.check(read.map_err(|problem| format!("cannot use {}: {problem}", path.display())))?;
    let named: Option<Vec<_>> =
        named.map(|named| named.into_iter().map(|layer| resolver.layer(layer, &file)).collect()).transpose()?;
    at.forbid(
        &[("from_layer", spec.from_layer.is_some() && named.is_none())],
        "with this file, which names no layers",
    )?;
    let from_layer = spec.from_layer.map(|layer| resolver.layer(layer, &at.key("from_layer"))).transpose()?;

    let layers = match (&spec.layers, &named) {
        (Some(layers), _) => resolver.layer_list(layers, &at.key("layers"))?,
        (None, Some(named)) if from_layer.is_none() => named.clone(),
        (None, _) => return Err(at.problem("this steering needs `layers`").following(&["layers"])),
    };
    let mut vectors = Vec::new();
    for (index, &layer) in layers.iter().enumerate() {
        let (wanted, key) = from_layer.map_or((layer, "layers"), |layer| (layer, "from_layer"));
        let is_doubled = |layers: &[usize], layer| layers.iter().filter(|&&it| it == layer).count() > 1;
        let row = match &named {
            Some(named) if is_doubled(named, wanted) => {
                return Err(file.problem(format!("the file has two vectors for layer {wanted}")));
            }
            _ if is_doubled(&layers, layer) => {
                return Err(at.key("layers").problem(format!("layer {layer} is listed twice")));
            }
            Some(named) => named.iter().position(|&it| it == wanted).ok_or_else(|| {
                at.key(key)
                    .problem(format!("the file has no vector for layer {wanted}"))
                    .help(format!("it has layers {named:?}; `from_layer` uses one of them at other layers"))
            })?,
            None if rows.len() == 1 => 0,
            None if rows.len() == layers.len() => index,
            None => {
                return Err(file
                    .problem(format!("the file has {} rows for {} layers", rows.len(), layers.len()))
                    .help("give one row, or one for each of `layers`"));
            }
        };
        vectors
            .push((at.key("layers").check(Site::point(resolver.graph, Point::ResidPost, layer))?, rows[row].clone()));
    }
    let picks = resolver.picks(spec.tokens.as_ref().unwrap_or(&Shape::Scalar(SelectorSpec::All)), &at.key("tokens"))?;
    file.check(Steering::new(name, spec.mode, spec.scale, vectors, picks))
}
