//! Checks `steer`, and resolves it against a model.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexSet;

use super::capture::Resolver;
use super::cursor::Cursor;
use super::narrow::{Parts, narrowed};
use super::problem::Problem;
use super::spec::{FeatureSpec, FromSpec, ScaleSpec, SelectorSpec, Selectors, Shape, SteerMode, SteerSpec};
use super::vectors::Vectors;
use crate::engine::{Operation, Pick, Plan, Point, RowFunction, Scale, Site, Source, Steering};
use crate::prompt::Template;

/// The functions that `call` can name.
pub type Functions = HashMap<String, Arc<dyn RowFunction>>;

/// Each steered site with its vector, unless that comes from another prompt.
type SiteVectors = Vec<(Site, Option<Vec<f32>>)>;

/// Checks the keys as far as that needs no model.
pub fn check(spec: &SteerSpec, at: &Cursor) {
    let operands = [("vector", spec.vector.is_some()), ("from", spec.from.is_some()), ("value", spec.value.is_some())];
    let [scale, norm] = [("scale", spec.scale.is_some()), ("preserve_norm", spec.preserve_norm.is_some())];
    let from_layer = ("from_layer", spec.from_layer.is_some());
    if spec.call.is_some() {
        let others = [&operands[..], &[from_layer, scale, norm, ("mode", spec.mode.is_some())]].concat();
        return at.forbid(&others, "with `call`, whose function says how rows change");
    } else if spec.mode() == SteerMode::Zero {
        return at.forbid(&[&operands[..], &[from_layer, scale, norm]].concat(), "with `mode: zero`");
    }
    match operands.iter().position(|(_, is_written)| *is_written) {
        Some(first) => at.forbid(&operands[first + 1..], &format!("with `{}`; choose one", operands[first].0)),
        None if at.has_problem() => return,
        None => return at.key("vector").refuse("the key `vector` is missing"),
    }
    at.forbid(&[("from_layer", spec.from_layer.is_some() && spec.file().is_none())], "without a file of vectors");
    if spec.value.is_some() {
        at.forbid(&[("value", spec.mode() != SteerMode::Set)], "with another mode than `set`");
        at.forbid(&[scale], "with `value`");
    }
}

/// Returns None if the vector, the function or the layers have a problem.
pub fn steering(
    name: &str,
    spec: &SteerSpec,
    (resolver, plan): (&Resolver, &Plan),
    functions: &Functions,
    at: &Cursor,
) -> Option<Steering> {
    let point = spec.point.map_or(Point::ResidPost, Into::into);
    let picks = || resolver.picks(&spec.tokens(), &at.key("tokens"));
    let sites = || {
        let layers = spec.layers.as_ref().map(|layers| resolver.layer_list(layers, &at.key("layers")));
        resolver.changed_sites(point, layers, (&spec.heads, &spec.units), at)
    };
    if let Some(called) = &*spec.call {
        let function = functions.get(called).ok_or_else(|| {
            let problem = at.key("call").problem("`call` takes a function, which only Python can give");
            problem.help("pass the function itself to `model.run`, or in `set` to `tapline.run`")
        });
        let (function, sites, picks) = (at.keep(function), at.keep(sites()), picks());
        return Some(Steering::calling(name, function?, sites?, picks));
    }
    let constant = spec.value.or((spec.mode() == SteerMode::Zero).then_some(0.0));
    let with_constant = |site: Site| (constant.map(|value| vec![value; site.width()]), site);
    let vectors = match &*spec.vector {
        Some(Shape::Scalar(file)) => at.keep(vectors(spec, file, point, resolver, at)),
        Some(Shape::Map(written)) => at.keep(feature(spec, written, resolver, at)),
        _ if constant.is_none() && spec.from.is_none() => None,
        _ => at.keep(sites()).map(|sites| sites.into_iter().map(with_constant).map(|(it, site)| (site, it)).collect()),
    };
    let (picks, scale) = (picks(), at.keep(scale(spec, &at.key("scale"))));
    if spec.from.is_some() && picks.iter().any(|pick| matches!(pick, Pick::Generated)) {
        at.report(at.key("tokens").problem("`from` has no rows for generated tokens").help("select only the prompt's"));
    }
    let source = spec.from.as_ref().map(|from| resolver.source(from, &spec.tokens(), plan, at));
    let vectors = vectors.filter(|vectors| !vectors.is_empty())?;
    let operation =
        Operation { mode: spec.mode().into(), scale: scale?, preserves_norm: *spec.preserve_norm == Some(true) };
    let key = if spec.value.is_some() { "value" } else { "vector" };
    let steering = at.keep(at.key(key).check(Steering::with(name, operation, vectors, picks)))?;
    Some(if let Some(source) = source { steering.taking_from(source?) } else { steering })
}

fn scale(spec: &SteerSpec, at: &Cursor) -> Result<Scale, Problem> {
    match spec.scale.as_ref().unwrap_or(&ScaleSpec::Number(1.0)) {
        &ScaleSpec::Number(number) => Ok(Scale::Fixed(number)),
        ScaleSpec::Template(source) if source.contains('{') => at.check(Template::new(source)).map(Scale::Template),
        ScaleSpec::Template(text) => text.replace(".inf", "inf").parse().map(Scale::Fixed).map_err(|_| {
            at.problem(format!("`{text}` is not a number"))
                .help("write one such as 1.5, or a template such as \"{{ alpha }}\"")
        }),
    }
}

impl Resolver<'_> {
    /// The sites of a steering or a patch.
    pub fn changed_sites(
        &self,
        point: Point,
        layers: Option<Vec<usize>>,
        parts: Parts,
        at: &Cursor,
    ) -> Result<Vec<Site>, Problem> {
        let listed = layers.as_deref().unwrap_or_default();
        if let Some(layer) = listed.iter().find(|&&layer| is_doubled(listed, layer)) {
            return Err(at.key("layers").problem(format!("layer {layer} is listed twice")));
        }
        let checked = |site: Site| {
            at.key("point").check(Steering::check_site(&site))?;
            let site = narrowed(site, parts, at)?;
            at.key(if parts.0.is_some() { "heads" } else { "units" }).check(Steering::check_site(&site)).map(|()| site)
        };
        self.point_sites(point, layers, at)?.into_iter().map(checked).collect()
    }

    /// The `from` of a steering or a patch, whose own selectors are `tokens`. Returns None if it has a problem.
    pub fn source(&self, spec: &FromSpec, tokens: &Selectors, plan: &Plan, at: &Cursor) -> Option<Source> {
        let (at, own) = (at.key("from"), at.key("tokens"));
        let (tokens, at_tokens) = spec.tokens.as_ref().map_or((tokens, own), |tokens| (tokens, at.key("tokens")));
        let picks = Resolver { generates: false, ..*self }.picks(tokens, &at_tokens);
        if tokens.items().iter().any(|it| matches!(it, SelectorSpec::Plugin(_))) {
            let problem = at.key("tokens").problem("a plugin cannot select the tokens of `from`");
            at.report(problem.help("give `from` its own `tokens`"));
        } else if plan.prompts.window.is_some() {
            at.refuse("`from` cannot be used with `prompts.window`, since a window has no row to render");
        }
        at.keep(at.key("template").check(Template::new(&spec.template))).map(|template| Source { template, picks })
    }
}

/// An SAE's feature at each steered site. The point and the layer default to those that the SAE states.
fn feature(spec: &SteerSpec, written: &FeatureSpec, resolver: &Resolver, at: &Cursor) -> Result<SiteVectors, Problem> {
    let trained =
        at.key("vector").key("sae").check(resolver.saes.get(&written.sae, resolver.folder, resolver.model))?;
    let (sae, input) = (&trained.sae, trained.input.as_ref());
    let row = sae.decoder.chunks(sae.decoder_bias.len()).nth(written.feature).ok_or_else(|| {
        let message = format!("there is no feature {} among the SAE's {}", written.feature, sae.encoder.height());
        at.key("vector").key("feature").problem(message)
    })?;
    let point = spec.point.map(Point::from).or(input.map(|input| input.point)).unwrap_or(Point::ResidPost);
    let own_layer = input.filter(|it| it.point == point && point.has_layers()).map(|it| vec![it.layer]);
    let layers = spec.layers.as_ref().map(|layers| resolver.layer_list(layers, &at.key("layers"))).or(own_layer);
    let sites = resolver.changed_sites(point, layers, (&spec.heads, &spec.units), at)?;
    Ok(sites.into_iter().map(|site| (site, Some(row.to_vec()))).collect())
}

fn is_doubled(layers: &[usize], layer: usize) -> bool {
    layers.iter().filter(|&&it| it == layer).count() > 1
}

/// The vectors of a file. Empty if the layers have a problem.
fn vectors(
    spec: &SteerSpec,
    file: &Path,
    point: Point,
    resolver: &Resolver,
    at: &Cursor,
) -> Result<SiteVectors, Problem> {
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
    let sites = resolver.changed_sites(point, layers, (&spec.heads, &spec.units), at)?;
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
    sites.iter().enumerate().map(|(index, site)| Ok((site.clone(), Some(rows[row_of(index, site)?].clone())))).collect()
}
