//! Checks `steer`, and resolves it against a model.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexSet;

use super::capture::Resolver;
use super::cursor::Cursor;
use super::problem::Problem;
use super::spec::{SelectorSpec, Shape, SteerSpec};
use super::vectors::Vectors;
use crate::engine::{Point, RowFunction, Site, Steering};

/// The functions that `call` can name.
pub type Functions = HashMap<String, Arc<dyn RowFunction>>;

/// Checks the keys as far as that needs no model.
pub fn check(spec: &SteerSpec, at: &Cursor) {
    if spec.call.is_some() {
        let others = [
            ("vector", spec.vector.is_some()),
            ("from_layer", spec.from_layer.is_some()),
            ("scale", spec.scale.is_some()),
            ("mode", spec.mode.is_some()),
        ];
        at.forbid(&others, "with `call`, whose function says how rows change");
    } else if spec.vector.is_none() && !at.has_problem() {
        at.key("vector").refuse("the key `vector` is missing");
    }
}

/// Returns None if the vector, the function or the layers have a problem.
pub fn steering(
    name: &str,
    spec: &SteerSpec,
    resolver: &Resolver,
    functions: &Functions,
    at: &Cursor,
) -> Option<Steering> {
    let point = spec.point.map_or(Point::ResidPost, Into::into);
    let picks = || resolver.picks(spec.tokens.as_ref().unwrap_or(&Shape::Scalar(SelectorSpec::All)), &at.key("tokens"));
    if let Some(called) = &*spec.call {
        let function = functions.get(called).ok_or_else(|| {
            let problem = at.key("call").problem("`call` takes a function, which only Python can give");
            problem.help("pass the function itself to `model.run`, or in `set` to `tapline.run`")
        });
        let layers = spec.layers.as_ref().map(|layers| resolver.layer_list(layers, &at.key("layers")));
        let (function, sites, picks) = (at.keep(function), at.keep(sites(point, layers, resolver, at)), picks());
        return Some(Steering::calling(name, function?, sites?, picks));
    }
    let vectors = spec.vector.as_ref().and_then(|file| at.keep(vectors(spec, file, point, resolver, at)));
    let (picks, mode) = (picks(), spec.mode.unwrap_or_default().into());
    let vectors = vectors.filter(|vectors| !vectors.is_empty())?;
    at.keep(at.key("vector").check(Steering::new(name, mode, spec.scale.unwrap_or(1.0), vectors, picks)))
}

fn sites(point: Point, layers: Option<Vec<usize>>, resolver: &Resolver, at: &Cursor) -> Result<Vec<Site>, Problem> {
    let listed = layers.as_deref().unwrap_or_default();
    match listed.iter().find(|&&layer| is_doubled(listed, layer)) {
        Some(layer) => Err(at.key("layers").problem(format!("layer {layer} is listed twice"))),
        None => {
            let sites = resolver.point_sites(point, layers, at)?;
            at.key("point").check(sites.iter().try_for_each(Steering::check_site)).map(|()| sites)
        }
    }
}

fn is_doubled(layers: &[usize], layer: usize) -> bool {
    layers.iter().filter(|&&it| it == layer).count() > 1
}

/// Each steered site with its vector. Empty if the layers have a problem.
fn vectors(
    spec: &SteerSpec,
    file: &Path,
    point: Point,
    resolver: &Resolver,
    at: &Cursor,
) -> Result<Vec<(Site, Vec<f32>)>, Problem> {
    let at_file = at.key("vector");
    let Vectors { rows, layers: named, .. } = at_file.check(Vectors::read(resolver.folder, file))?;
    let named: Option<Vec<_>> =
        named.map(|named| named.into_iter().map(|layer| resolver.layer(layer, &at_file)).collect()).transpose()?;
    at.forbid(&[("from_layer", spec.from_layer.is_some() && named.is_none())], "with this file, which names no layers");
    let from_layer = spec.from_layer.map(|layer| resolver.layer(layer, &at.key("from_layer"))).transpose()?;

    let layers = match (&*spec.layers, &named) {
        (Some(layers), _) => Some(resolver.layer_list(layers, &at.key("layers"))),
        (None, _) if !point.has_layers() => None,
        (None, Some(named)) if from_layer.is_none() => {
            Some(Vec::from_iter(IndexSet::<usize>::from_iter(named.iter().copied())))
        }
        (None, _) => return Err(at.problem("this steering needs `layers`")),
    };
    if at.key("layers").has_problem() || at.key("from_layer").has_problem() {
        return Ok(Vec::new());
    }
    let sites = sites(point, layers, resolver, at)?;
    let row_of = |index: usize, site: &Site| match (&named, from_layer.or(site.label.layer)) {
        (Some(named), Some(wanted)) if is_doubled(named, wanted) => {
            Err(at_file.problem(format!("the file has two vectors for layer {wanted}")))
        }
        (Some(named), Some(wanted)) => named.iter().position(|&it| it == wanted).ok_or_else(|| {
            at.key(if from_layer.is_some() { "from_layer" } else { "layers" })
                .problem(format!("the file has no vector for layer {wanted}"))
                .help(format!("it has layers {named:?}; `from_layer` uses one of them at other layers"))
        }),
        _ if rows.len() == 1 => Ok(0),
        _ if rows.len() == sites.len() => Ok(index),
        (_, Some(_)) => Err(at_file
            .problem(format!("the file has {} rows for {} layers", rows.len(), sites.len()))
            .help("give one row, or one for each of `layers`")),
        (_, None) => Err(at_file
            .problem(format!("the file has {} rows, and `{point}` has no layers", rows.len()))
            .help("give one row, or choose one of the file's layers with `from_layer`")),
    };
    sites.iter().enumerate().map(|(index, site)| Ok((site.clone(), rows[row_of(index, site)?].clone()))).collect()
}
