//! Where in a model's graph a point or a tensor name is.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Point;
use super::branches::Branches;
use super::readout::{Kept, Readout};
use super::view::{Form, Keys, View};
use crate::llama::{Address, Graph, GraphNode, Layout, Memory};

/// How much of the graph is computed: up to and including a node, by its index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Depth(pub usize);

impl Depth {
    pub const FULL: Self = Self(usize::MAX);
}

/// What a row of a capture is, as the manifest records it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// The point, unless a tensor was named.
    pub point: Option<Point>,
    /// The block's number, from 0.
    pub layer: Option<usize>,
    /// llama.cpp's name for the tensor, if it has one.
    pub tensor: Option<String>,
    /// In a `rows` capture, the token, counted from the end if negative.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<i64>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.point {
            Some(point) => point.fmt(f)?,
            None => write!(f, "`{}`", self.tensor.as_deref().unwrap_or_default())?,
        }
        self.layer.iter().try_for_each(|layer| write!(f, " at layer {layer}"))
    }
}

/// A point at one layer, or a named tensor, as found in a model's graph. It has a row for each token.
#[derive(Debug, Clone)]
pub struct Site {
    /// The point or the tensor's name, and the layer.
    pub label: Label,
    pub(super) address: Address,
    pub(super) layout: Layout,
    pub(super) depth: Depth,
    pub(super) view: Arc<View>,
    pub(super) readout: Option<Arc<Readout>>,
}

/// Why there is no such site.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum SiteError {
    #[error("this model has no {0}")]
    NoPoint(Label),
    #[error("this model has no {0}, because {1}")]
    Absent(Label, &'static str),
    #[error("this model has no tensor `{0}`")]
    NoTensor(String),
    #[error(
        "this model has {count} tensors named `{name}`; pick one, in the order computed, as `{name}#1` to `{name}#{count}`"
    )]
    Ambiguous { name: String, count: usize },
    #[error("{0} {1}")]
    Unreadable(Label, &'static str),
}

impl Site {
    /// Finds a point. `layer` is ignored for one that has no layers. A pattern also needs [`with_keys`](Self::with_keys).
    pub fn point(graph: &Graph, point: Point, layer: usize) -> Result<Self, SiteError> {
        let mut label =
            Label { point: Some(point), layer: point.has_layers().then_some(layer), tensor: None, token: None };
        let (node, view) = point.find(graph, layer).map_err(|why| match why {
            Some(why) => SiteError::Absent(label.clone(), why),
            None => SiteError::NoPoint(label.clone()),
        })?;
        label.tensor = graph.nodes()[node].name().map(str::to_owned).filter(|_| matches!(view.form, Form::Stored));
        Ok(Self { view: Arc::new(view), ..Self::at(graph, node, label)? })
    }

    /// Finds a tensor by its exact name. `NAME#2` is the second of several that share a name.
    pub fn tensor(graph: &Graph, name: &str) -> Result<Self, SiteError> {
        let numbered = name.rsplit_once('#').and_then(|(name, number)| Some((name, number.parse::<usize>().ok()?)));
        let node = match (graph.named(name), numbered) {
            (&[node], _) => Some(node),
            ([], Some((name, number @ 1..))) => graph.named(name).get(number - 1).copied(),
            ([], _) => None,
            (nodes, _) => return Err(SiteError::Ambiguous { name: name.to_owned(), count: nodes.len() }),
        };
        let node = node.ok_or_else(|| SiteError::NoTensor(name.to_owned()))?;
        let layer = split_layer(&graph.nodes()[node].address.name).map(|(_, layer, _)| layer);
        Self::at(graph, node, Label { point: None, layer, tensor: Some(name.to_owned()), token: None })
    }

    /// Every tensor that can be captured, in the order computed.
    pub fn tensors(graph: &Graph) -> impl Iterator<Item = Self> {
        graph.nodes().iter().filter_map(|node| {
            let name = match (node.name()?, node.address.occurrence + 1) {
                (name, _) if graph.named(name).len() == 1 => name.to_owned(),
                (name, number) => format!("{name}#{number}"),
            };
            Self::tensor(graph, &name).ok()
        })
    }

    /// The tensor's name with `{layer}` in place of its layer, as a pipeline writes it.
    pub(crate) fn pattern(&self) -> Option<String> {
        let name = self.label.tensor.as_deref()?;
        Some(split_layer(name).map_or(name.to_owned(), |(before, _, after)| format!("{before}-{{layer}}{after}")))
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        let segments = self.point_width() / self.segment_width();
        self.readout.as_ref().map_or(self.point_width(), |readout| segments * readout.width())
    }

    /// The heads that lie end to end in a row. None if the row is not of heads.
    pub fn heads(&self) -> Option<&[usize]> {
        let is_by_head = self.readout.is_none() || matches!(self.view.form, Form::HeadShares { .. });
        Some(&self.view.heads[..]).filter(|heads| !heads.is_empty() && self.view.units.is_none() && is_by_head)
    }

    /// Keeps only these heads, in this order. Returns None unless the site has them all.
    pub fn with_heads(mut self, heads: Vec<usize>) -> Option<Self> {
        let exist =
            self.heads().is_some() && !heads.is_empty() && heads.iter().all(|&head| head < self.view.head_count);
        Arc::make_mut(&mut self.view).heads = heads;
        exist.then_some(self)
    }

    /// Keeps only these values of a row, in this order. Returns None unless the site has them all.
    pub fn with_units(mut self, units: Vec<usize>) -> Option<Self> {
        let is_whole = self.view.units.is_none() && self.readout.is_none() && self.keys().is_none();
        let exist = is_whole && !units.is_empty() && units.iter().all(|&unit| unit < self.point_width());
        Arc::make_mut(&mut self.view).units = Some(units);
        exist.then_some(self)
    }

    /// Gives each head of a pattern a value for so many positions. Returns None for any other site, and for none.
    pub fn with_keys(self, count: usize) -> Option<Self> {
        self.keyed_by(Keys::Positions(count))
    }

    pub(crate) fn keyed_by(mut self, keys: Keys) -> Option<Self> {
        let is_sound = self.keys().is_some() && keys.count() > 0;
        Arc::make_mut(&mut self.view).form = Form::Pattern(keys);
        is_sound.then_some(self)
    }

    /// Fails unless the read-out takes rows, or with `head_out` heads, of this width.
    pub(crate) fn with_readout(mut self, readout: &Arc<Readout>) -> Result<Self, String> {
        let (name, takes, has) = (readout.name(), readout.input_width(), self.segment_width());
        if takes != has {
            return Err(format!("`{name}` takes rows of width {takes}, but {} has width {has}", self.label));
        }
        self.depth = readout.residual().map_or(self.depth, |residual| residual.depth.max(self.depth));
        Ok(Self { readout: Some(readout.clone()), ..self })
    }

    pub(crate) fn readout(&self) -> Option<&Readout> {
        self.readout.as_deref()
    }

    pub(crate) fn units(&self) -> Option<&[usize]> {
        self.view.units.as_deref()
    }

    /// The keys of a pattern.
    pub(crate) fn keys(&self) -> Option<&Keys> {
        if let Form::Pattern(keys) = &self.view.form { Some(keys) } else { None }
    }

    /// The K of a read-out that keeps its K largest values.
    pub(crate) fn top(&self) -> Option<usize> {
        if let Kept::Top(count) = self.readout()?.kept { Some(count) } else { None }
    }

    /// The site of a capture that has the metrics of patching this one. `metric` is where they are measured.
    pub(super) fn patched(&self, metric: &Self, by_head: bool) -> Self {
        let heads = if by_head { self.view.heads.clone() } else { Vec::new() };
        let view = Arc::new(View { form: Form::Patched, heads, ..View::default() });
        Self { label: self.label.clone(), view, readout: None, ..metric.clone() }
    }

    /// Whether a value may rightly be near 0 though the model's own rows are not.
    pub(crate) fn is_reduced(&self) -> bool {
        self.readout.is_some() || self.units().is_some() || matches!(self.view.form, Form::Pattern(_) | Form::Patched)
    }

    /// Hashes which values of which tensor it has.
    pub(super) fn hash_into(&self, hasher: &mut Sha256) {
        hasher.update(self.depth.0.to_le_bytes());
        hasher.update(self.label.to_string());
        hasher.update(bytemuck::cast_slice(&self.view.columns(self.layout.width).unwrap_or_default()));
    }

    /// The same site with all of its read-out's values, if it keeps only the largest.
    pub(super) fn without_top(&self) -> Self {
        let mut site = self.clone();
        site.readout.iter_mut().filter(|_| self.top().is_some()).for_each(|it| Arc::make_mut(it).kept = Kept::All);
        site
    }

    /// Whether its row is not what the tap reads, but is computed from that after the step.
    pub(crate) fn is_derived(&self) -> bool {
        self.readout.is_some() || !self.view.is_read_as_it_is()
    }

    /// Whether its tokens must be kept through the last layer.
    pub(super) fn needs_last_layer(&self) -> bool {
        self.layout.kept_only || self.readout().and_then(Readout::residual).is_some_and(Self::needs_last_layer)
    }

    /// The values that the tap reads for a token.
    pub(super) fn read_width(&self) -> usize {
        self.view.read_width(self.layout.width)
    }

    /// The values in a row before its read-out.
    pub(super) fn point_width(&self) -> usize {
        self.view.width(self.layout.width)
    }

    /// The values that a read-out takes at a time: a head's share, or else the whole row.
    pub(super) fn segment_width(&self) -> usize {
        match self.view.form {
            Form::HeadShares { width, .. } if self.view.units.is_none() => width,
            _ => self.point_width(),
        }
    }

    /// Where the tap finds it in `graph`, which is the same model's with any cache type and kernels.
    pub(super) fn address_in<'a>(&'a self, graph: &'a Graph) -> &'a Address {
        let branches = Branches { graph, layer: self.label.layer.unwrap_or_default() };
        let node = match self.view.form {
            Form::HeadResults | Form::HeadShares { .. } => branches.head_results().ok(),
            Form::Pattern(_) => branches.attention().ok(),
            _ => None,
        };
        node.map_or(&self.address, |node| &graph.nodes()[node].address)
    }

    /// Fails unless `graph`, which is the same model's with another cache type or other kernels, has it too.
    pub(crate) fn check_in(&self, graph: &Graph) -> Result<(), SiteError> {
        let (unreadable, address) = (|why| Err(SiteError::Unreadable(self.label.clone(), why)), self.address_in(graph));
        match graph.nodes().iter().find(|node| node.address == *address).map(|node| node.layout) {
            Some(_) if self.keys().is_some() => Ok(()),
            Some(Ok(layout)) if layout == self.layout => Ok(()),
            Some(Err(why)) => unreadable(why),
            _ => unreadable("is not computed with this session's `cache_type`, `precision` and `kernels`"),
        }
    }

    fn at(graph: &Graph, node: usize, label: Label) -> Result<Self, SiteError> {
        let GraphNode { address, layout, .. } = &graph.nodes()[node];
        let layout = layout.map_err(|why| SiteError::Unreadable(label.clone(), why))?;
        // A pass ends only at the end of a block, by when all its cache writes are done.
        let ends_block = |name: &str| name == "result_norm" || matches!(split_layer(name), Some(("l_out", _, "")));
        let exit =
            graph.nodes()[node..].iter().position(|node| node.layout.is_ok() && node.name().is_some_and(ends_block));
        // Nothing of a bidirectional model's pass is used again, so it can end anywhere.
        let exit = if graph.memory() == Memory::Bidirectional { Some(0) } else { exit };
        let depth = exit.map_or(Depth::FULL, |distance| Depth(node + distance));
        Ok(Self { label, address: address.clone(), layout, depth, view: Arc::default(), readout: None })
    }
}

/// `Qcur-3 (reshaped)` is `Qcur`, 3 and ` (reshaped)`.
fn split_layer(name: &str) -> Option<(&str, usize, &str)> {
    let (before, rest) = name.rsplit_once('-')?;
    let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    Some((before, digits.parse().ok()?, after))
}
