//! Resolves `capture` against a model.

use indexmap::IndexSet;

use super::cursor::Cursor;
use super::problem::Problem;
use super::sae::SaeCache;
use super::sources::Folder;
use super::spec::{self, CaptureSpec, Indices, NumberOr, RangeSpec, RowSpec, SelectorSpec, Selectors, Shape};
use crate::engine::{CapturePlan, Pick, Point, Site, SiteError, Tokens, resolve_index};
use crate::llama::{Graph, Model};
use crate::prompt::Template;

const PLACEHOLDER: &str = "{layer}";

/// What captures and steerings are resolved against.
pub struct Resolver<'a> {
    pub model: &'a Model,
    pub graph: &'a Graph,
    /// The graph with the session's cache type and kernels, which must have every site too.
    pub session_graph: &'a Graph,
    pub layers: usize,
    pub generates: bool,
    pub has_projector: bool,
    pub folder: Folder<'a>,
    pub saes: &'a SaeCache,
    /// The most tokens that a sequence can have.
    pub context: usize,
    /// The most that one of this run will have, or why that is not known.
    pub longest_sequence: &'a dyn Fn() -> Result<usize, String>,
}

/// A point or a tensor name, before it has a layer.
enum Target<'a> {
    Point(Point),
    Tensor(&'a str),
}

impl Resolver<'_> {
    pub fn capture(&self, name: &str, spec: &CaptureSpec, at: &Cursor) -> Result<CapturePlan, Problem> {
        let (sites, tokens) = match &*spec.rows {
            Some(rows) => {
                let others = [
                    ("layers", spec.layers.is_some()),
                    ("point", spec.point.is_some()),
                    ("tensor", spec.tensor.is_some()),
                    ("tokens", spec.tokens.is_some()),
                    ("pool", spec.pool.is_some()),
                    ("skip_special", spec.skip_special.is_some()),
                ];
                at.forbid(&others, "with `rows`, where each row says what it is");
                let row = |(index, row)| self.row(row, &at.key("rows").key(index));
                (at.keep_all(rows.iter().enumerate().map(row)), Tokens::PerRow)
            }
            None => {
                let layers = spec.layers.as_ref().map(|layers| self.layer_list(layers, &at.key("layers")));
                let sites = at.keep(self.sites(target(*spec.point, &spec.tensor, at), layers, "layers", at));
                let tokens = spec.tokens.as_ref().unwrap_or(&Shape::Scalar(SelectorSpec::Last));
                let (picks, skip_special) = (self.picks(tokens, &at.key("tokens")), spec.skip_special.unwrap_or(false));
                (sites.unwrap_or_default(), Tokens::Selected { picks, skip_special, pool: spec.pool.map(Into::into) })
            }
        };
        sites.first().ok_or_else(|| at.problem("the capture has no rows"))?;
        let mut sites = self.narrow(sites, spec, at)?;
        if let Some(readout) = &*spec.readout {
            sites = self.read_out(name, sites, readout, &at.key("readout"))?;
        }
        let first = &sites[0];
        if let Some(other) = sites.iter().find(|site| site.width() != first.width()) {
            let message =
                format!("{} has width {}, but {} has {}", first.label, first.width(), other.label, other.width());
            return Err(at.problem(message).help("an array's rows must be equally wide, so use two captures"));
        }
        Ok(CapturePlan { name: name.to_owned(), sites: sites.into(), tokens })
    }

    fn row(&self, spec: &RowSpec, at: &Cursor) -> Result<Site, Problem> {
        let layer = spec.layer.map(|layer| self.layer(layer, &at.key("layer"))).transpose()?;
        let mut site =
            self.sites(target(*spec.point, &spec.tensor, at), layer.map(|it| vec![it]), "layer", at)?.remove(0);
        site.label.token = Some(spec.token);
        Ok(site)
    }

    /// A point's site at each layer, or its only one if it has no layers.
    pub fn point_sites(&self, point: Point, layers: Option<Vec<usize>>, at: &Cursor) -> Result<Vec<Site>, Problem> {
        self.sites(Target::Point(point), layers, "layers", at)
    }

    /// One site for each layer, or one for a target that has no layers. `key` is `layers` or `layer`.
    fn sites(&self, target: Target, layers: Option<Vec<usize>>, key: &str, at: &Cursor) -> Result<Vec<Site>, Problem> {
        let (name, has_layers) = match target {
            Target::Point(point) => (point.to_string(), point.has_layers()),
            Target::Tensor(name) => (name.to_owned(), name.contains(PLACEHOLDER)),
        };
        if has_layers && layers.is_none() {
            return Err(at.problem(format!("`{name}` needs `{key}`")).help(valid(self.layers, &self.has_layers())));
        }
        let without = if matches!(target, Target::Tensor(_)) { PLACEHOLDER } else { "layers" };
        at.forbid(&[(key, !has_layers && layers.is_some())], &format!("with `{name}`, which has no {without}"));
        let site = |layer: usize| match target {
            Target::Point(point) => Site::point(self.graph, point, layer).map_err(|error| {
                let exists = |point: &Point| Site::point(self.graph, *point, layer).is_ok();
                let points: Vec<_> = Point::every().filter(exists).map(|point| point.to_string()).collect();
                let is_parallel = point == Point::ResidMid && exists(&Point::AttnOut) && !exists(&point);
                let why = if is_parallel { ", because its attention and its MLP run in parallel" } else { "" };
                at.key("point").problem(format!("{error}{why}")).choices("", &points)
            }),
            Target::Tensor(name) => {
                Site::tensor(self.graph, &name.replace(PLACEHOLDER, &layer.to_string())).map_err(|error| {
                    let patterns: IndexSet<_> = Site::tensors(self.graph).filter_map(|site| site.pattern()).collect();
                    match at.key("tensor").problem(&error) {
                        problem if matches!(error, SiteError::Ambiguous { .. }) => problem,
                        problem => problem.choices(name, &Vec::from_iter(patterns)),
                    }
                })
            }
        };
        let key = if matches!(target, Target::Tensor(_)) { "tensor" } else { "point" };
        let checked = |site: Site| at.key(key).check(site.check_in(self.session_graph)).map(|()| site);
        layers
            .filter(|_| has_layers)
            .unwrap_or(vec![0])
            .into_iter()
            .map(|layer| site(layer).and_then(checked))
            .collect()
    }

    /// Reports the layers that do not exist, and returns the others.
    pub fn layer_list(&self, layers: &Indices, at: &Cursor) -> Vec<usize> {
        indices(layers, "layer", self.layers, &self.has_layers(), at)
    }

    pub fn layer(&self, layer: i64, at: &Cursor) -> Result<usize, Problem> {
        index(layer, "layer", self.layers, &self.has_layers(), at)
    }

    fn has_layers(&self) -> String {
        format!("the model has {} layers", self.layers)
    }

    /// Reports the selectors that are wrong, and resolves the others.
    pub fn picks(&self, tokens: &Selectors, at: &Cursor) -> Vec<Pick> {
        if tokens.items().is_empty() {
            at.refuse("the list of selectors is empty");
        }
        at.keep_all::<_, Vec<_>>(at.each(tokens).map(|(one, at)| self.pick(one, &at))).concat()
    }

    fn pick(&self, spec: &SelectorSpec, at: &Cursor) -> Result<Vec<Pick>, Problem> {
        Ok(vec![match spec {
            SelectorSpec::Last => Pick::Positions(vec![-1]),
            SelectorSpec::First => Pick::Positions(vec![0]),
            SelectorSpec::All if self.generates => return Ok(vec![Pick::Prompt, Pick::Generated]),
            SelectorSpec::Prompt | SelectorSpec::All => Pick::Prompt,
            SelectorSpec::Generated if self.generates => Pick::Generated,
            SelectorSpec::Generated => {
                return Err(at.problem("nothing is generated").help("add `generate: {max_tokens: 64}`"));
            }
            SelectorSpec::Media if self.has_projector => Pick::Media,
            SelectorSpec::Media => {
                return Err(at.problem("there is no media").help("set `model.projector` and `prompts.media`"));
            }
            // The runner adds a plugin's selector to the job's hooks.
            SelectorSpec::Plugin(_) => return Ok(Vec::new()),
            SelectorSpec::Role(role) => Pick::Role(role.clone()),
            SelectorSpec::Positions(positions) => match span(positions, &at.key("positions"))? {
                Span::List(list) => Pick::Positions(list),
                Span::Range { from, to, step } => Pick::Range { from, to, step },
            },
            SelectorSpec::Text(text) => Pick::Text(at.key("text").check(Template::new(text))?),
            SelectorSpec::Regex(pattern) => Pick::Regex(at.key("regex").check(regex::Regex::new(pattern))?),
        }])
    }
}

fn target<'a>(point: Option<spec::Point>, tensor: &'a Option<String>, at: &Cursor) -> Target<'a> {
    at.forbid(&[("tensor", point.is_some() && tensor.is_some())], "with `point`; choose one");
    match (point, tensor) {
        (None, Some(tensor)) => Target::Tensor(tensor),
        _ => Target::Point(point.map_or(Point::ResidPost, Into::into)),
    }
}

/// Resolves indices among `count` things of some `kind`. Reports those that do not exist, with `has` as help, and returns the others.
pub fn indices(written: &Indices, kind: &str, count: usize, has: &str, at: &Cursor) -> Vec<usize> {
    let one = |number: i64, at: Cursor| index(number, kind, count, has, &at);
    let indices: Vec<_> = match at.keep(span(written, at)) {
        Some(Span::List(list)) => at.keep_all((0..).zip(list).map(|(place, it)| one(it, at.key(place)))),
        Some(Span::Range { from, to, step }) => {
            let ends = at.keep(one(from, at.key("from"))).zip(at.keep(one(to, at.key("to"))));
            ends.into_iter().flat_map(|(from, to)| (from..=to).step_by(step)).collect()
        }
        None => Vec::new(),
    };
    if indices.is_empty() {
        at.refuse(format!("`from` is after `to`, so there are no {kind}s"));
    }
    indices
}

fn index(number: i64, kind: &str, count: usize, has: &str, at: &Cursor) -> Result<usize, Problem> {
    resolve_index(number, count)
        .ok_or_else(|| at.problem(format!("there is no {kind} {number}")).help(valid(count, has)))
}

fn valid(count: usize, has: &str) -> String {
    format!("{has}: 0 to {}, or -{count} to -1 from the end", count.saturating_sub(1))
}

/// Layers or positions, whose list is not empty and whose step is not 0.
enum Span {
    List(Vec<i64>),
    Range { from: i64, to: i64, step: usize },
}

fn span(indices: &Indices, at: &Cursor) -> Result<Span, Problem> {
    match indices {
        Shape::Scalar(NumberOr::Number(index)) => Ok(Span::List(vec![*index])),
        Shape::Scalar(NumberOr::Word(word)) if word == "all" => Ok(Span::Range { from: 0, to: -1, step: 1 }),
        Shape::Scalar(NumberOr::Word(word)) => Err(at
            .problem(format!("`{word}` is not a number"))
            .help("write one such as 7, [7, -1], all or {from: 4, to: 12, step: 2}")),
        Shape::List(list) if list.is_empty() => Err(at.problem("the list is empty")),
        Shape::List(list) => Ok(Span::List(list.to_vec())),
        Shape::Map(RangeSpec { step, .. }) if **step == Some(0) => {
            Err(at.key("step").problem("`step` must be at least 1"))
        }
        Shape::Map(RangeSpec { from, to, step }) => Ok(Span::Range { from: *from, to: *to, step: step.unwrap_or(1) }),
    }
}
