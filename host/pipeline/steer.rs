//! Resolves `steer` against a model.

use super::capture::Resolver;
use super::cursor::Cursor;
use super::problem::Problem;
use super::sources::Folder;
use super::spec::{SelectorSpec, Shape, SteerSpec};
use super::vectors::Vectors;
use crate::engine::{Point, Site, Steering};

/// Returns None if the vector or the layers have a problem.
pub fn steering(name: &str, spec: &SteerSpec, resolver: &Resolver, folder: Folder, at: &Cursor) -> Option<Steering> {
    let vectors = at.keep(vectors(spec, resolver, folder, at));
    let picks = resolver.picks(spec.tokens.as_ref().unwrap_or(&Shape::Scalar(SelectorSpec::All)), &at.key("tokens"));
    let vectors = vectors.filter(|vectors| !vectors.is_empty())?;
    at.keep(at.key("vector").check(Steering::new(name, spec.mode.into(), spec.scale, vectors, picks)))
}

/// Each steered site with its vector. Empty if the layers have a problem.
fn vectors(
    spec: &SteerSpec,
    resolver: &Resolver,
    folder: Folder,
    at: &Cursor,
) -> Result<Vec<(Site, Vec<f32>)>, Problem> {
    let (path, file) = (folder.path.join(&spec.vector), at.key("vector"));
    let read = Vectors::parse(&file.check(folder.read(&spec.vector))?);
    let Vectors { rows, layers: named } =
        file.check(read.map_err(|problem| format!("cannot use {}: {problem}", path.display())))?;
    let named: Option<Vec<_>> =
        named.map(|named| named.into_iter().map(|layer| resolver.layer(layer, &file)).collect()).transpose()?;
    at.forbid(&[("from_layer", spec.from_layer.is_some() && named.is_none())], "with this file, which names no layers");
    let from_layer = spec.from_layer.map(|layer| resolver.layer(layer, &at.key("from_layer"))).transpose()?;

    let layers = match (&*spec.layers, &named) {
        (Some(layers), _) => resolver.layer_list(layers, &at.key("layers")),
        (None, Some(named)) if from_layer.is_none() => named.clone(),
        (None, _) => return Err(at.problem("this steering needs `layers`")),
    };
    let mut vectors = Vec::new();
    if at.key("layers").has_problem() || at.key("from_layer").has_problem() {
        return Ok(vectors);
    }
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
    Ok(vectors)
}
