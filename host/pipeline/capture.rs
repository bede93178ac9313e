//! Resolves `capture` against a model.

use indexmap::IndexSet;

use super::Problem;
use super::cursor::Cursor;
use super::spec::{CaptureSpec, Indices, NumberOr, RangeSpec, RowSpec, SelectorSpec, Selectors};
use super::yaml::Shape;
use crate::engine::{CapturePlan, Pick, Point, Site, SiteError, Tokens, resolve_index};
use crate::llama::Graph;
use crate::prompt::Template;

const PLACEHOLDER: &str = "{layer}";

/// What captures are resolved against.
pub struct Resolver<'a> {
    pub graph: &'a Graph,
    /// The graph with the session's cache type and kernels, which must have every site too.
    pub session_graph: &'a Graph,
    pub layers: usize,
    pub generates: bool,
    pub has_projector: bool,
}

/// A point or a tensor name, before it has a layer.
enum Target<'a> {
    Point(Point),
    Tensor(&'a str),
}

impl Resolver<'_> {
    pub fn capture(&self, name: &str, spec: &CaptureSpec, at: &Cursor) -> Result<CapturePlan, Problem> {
        let (sites, tokens) = match &spec.rows {
            Some(rows) => {
                let others = [
                    ("layers", spec.layers.is_some()),
                    ("point", spec.point.is_some()),
                    ("tensor", spec.tensor.is_some()),
                    ("tokens", spec.tokens.is_some()),
                    ("pool", spec.pool.is_some()),
                    ("skip_special", spec.skip_special.is_some()),
                ];
                at.forbid(&others, "with `rows`, where each row says what it is")?;
                let row = |(index, row)| self.row(row, &at.key("rows").key(index));
                (rows.iter().enumerate().map(row).collect::<Result<Vec<_>, _>>()?, Tokens::PerRow)
            }
            None => {
                let layers =
                    spec.layers.as_ref().map(|layers| self.layer_list(layers, &at.key("layers"))).transpose()?;
                let sites = self.sites(target(spec.point, &spec.tensor, at)?, layers, "layers", at)?;
                let skip_special = spec.skip_special.unwrap_or(false);
                (
                    sites,
                    Tokens::Selected {
                        picks: self.picks(
                            spec.tokens.as_ref().unwrap_or(&Shape::Scalar(SelectorSpec::Last)),
                            &at.key("tokens"),
                        )?,
                        skip_special,
                        pool: spec.pool,
                    },
                )
            }
        };
        let first = sites.first().ok_or_else(|| at.problem("the capture has no rows"))?;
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
            self.sites(target(spec.point, &spec.tensor, at)?, layer.map(|it| vec![it]), "layer", at)?.remove(0);
        site.label.token = Some(spec.token);
        Ok(site)
    }

    /// One site for each layer, or one for a target that has no layers. `key` names the layers.
    fn sites(&self, target: Target, layers: Option<Vec<usize>>, key: &str, at: &Cursor) -> Result<Vec<Site>, Problem> {
        let (name, has_layers) = match target {
            Target::Point(point) => (point.to_string(), point.has_layers()),
            Target::Tensor(name) => (name.to_owned(), name.contains(PLACEHOLDER)),
        };
        if has_layers && layers.is_none() {
            return Err(at.problem(format!("`{name}` needs `{key}`")).help(self.valid_layers()));
        }
        let without = if matches!(target, Target::Tensor(_)) { PLACEHOLDER } else { "layers" };
        at.forbid(&[(key, !has_layers && layers.is_some())], &format!("with `{name}`, which has no {without}"))?;
        let site = |layer: usize| match target {
            Target::Point(point) => Site::point(self.graph, point, layer).map_err(|error| {
                let exists = |point: &Point| Site::point(self.graph, *point, layer).is_ok();
                let points: Vec<_> = Point::ALL.into_iter().filter(exists).map(|point| point.to_string()).collect();
                at.key("point").problem(error).choices("", &points)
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
        layers.unwrap_or(vec![0]).into_iter().map(|layer| site(layer).and_then(checked)).collect()
    }

    pub fn layer_list(&self, layers: &Indices, at: &Cursor) -> Result<Vec<usize>, Problem> {
        let layers: Vec<_> = match span(layers, at)? {
            Span::List(list) => {
                (0..).zip(list).map(|(index, layer)| self.layer(layer, &at.key(index))).collect::<Result<_, _>>()?
            }
            Span::Range { from, to, step } => {
                (self.layer(from, &at.key("from"))?..=self.layer(to, &at.key("to"))?).step_by(step).collect()
            }
        };
        if layers.is_empty() { Err(at.problem("`from` is after `to`, so there are no layers")) } else { Ok(layers) }
    }

    pub fn layer(&self, layer: i64, at: &Cursor) -> Result<usize, Problem> {
        resolve_index(layer, self.layers)
            .ok_or_else(|| at.problem(format!("there is no layer {layer}")).help(self.valid_layers()))
    }

    fn valid_layers(&self) -> String {
        format!(
            "the model has {0} layers: 0 to {1}, or -{0} to -1 from the end",
            self.layers,
            self.layers.saturating_sub(1)
        )
    }

    pub fn picks(&self, tokens: &Selectors, at: &Cursor) -> Result<Vec<Pick>, Problem> {
        if tokens.items().is_empty() {
            return Err(at.problem("the list of selectors is empty"));
        }
        Ok(at.each(tokens).into_iter().map(|(one, at)| self.pick(one, &at)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn pick(&self, spec: &SelectorSpec, at: &Cursor) -> Result<Vec<Pick>, Problem> {
        Ok(vec![match spec {
            SelectorSpec::Last => Pick::Positions(vec![-1]),
            SelectorSpec::First => Pick::Positions(vec![0]),
            SelectorSpec::All if self.generates => return Ok(vec![Pick::Prompt, Pick::Generated]),
            SelectorSpec::Prompt | SelectorSpec::All => Pick::Prompt,
            SelectorSpec::Generated if self.generates => Pick::Generated,
            SelectorSpec::Generated => {
                return Err(at
                    .problem("nothing is generated")
                    .following(&["generate"])
                    .help("add `generate: {max_tokens: 64}`"));
            }
            SelectorSpec::Media if self.has_projector => Pick::Media,
            SelectorSpec::Media => {
                return Err(at
                    .problem("there is no media")
                    .following(&["projector"])
                    .help("set `model.projector` and `prompts.media`"));
            }
            // It joins the job as one of its parts.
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

fn target<'a>(point: Option<Point>, tensor: &'a Option<String>, at: &Cursor) -> Result<Target<'a>, Problem> {
    at.forbid(&[("tensor", point.is_some() && tensor.is_some())], "with `point`; choose one")?;
    Ok(tensor.as_deref().map_or(Target::Point(point.unwrap_or(Point::ResidPost)), Target::Tensor))
}

/// Indices that are not empty by their form alone.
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
        Shape::List(list) => Ok(Span::List(list.clone())),
        Shape::Map(RangeSpec { step: Some(0), .. }) => Err(at.key("step").problem("`step` must be at least 1")),
        Shape::Map(RangeSpec { from, to, step }) => Ok(Span::Range { from: *from, to: *to, step: step.unwrap_or(1) }),
    }
}
