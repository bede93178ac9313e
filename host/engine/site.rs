//! Where in a model's graph a point or a tensor name is.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use crate::llama::{Address, Graph, GraphNode, Layout, Memory};

/// A hook point: a place in the model that means the same on every architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Point {
    /// Block 0's input.
    Embed,
    /// A block's input.
    ResidPre,
    /// What attention adds to the residual, after any post-norm.
    AttnOut,
    /// The residual between attention and the MLP. A block that runs the two in parallel has none.
    ResidMid,
    /// What the MLP adds to the residual, after any post-norm.
    MlpOut,
    /// A block's output.
    ResidPost,
    /// The last block's output after the final norm.
    FinalNorm,
}

impl Point {
    /// Every point, in the order computed.
    pub const ALL: [Self; 7] =
        [Self::Embed, Self::ResidPre, Self::AttnOut, Self::ResidMid, Self::MlpOut, Self::ResidPost, Self::FinalNorm];

    /// Whether each block has one.
    pub(crate) fn has_layers(self) -> bool {
        !matches!(self, Self::Embed | Self::FinalNorm)
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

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
}

/// Why there is no such site.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message says what its variant and fields are.
pub enum SiteError {
    #[error("this model has no {0}")]
    NoPoint(Label),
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
    /// Finds a point. `layer` is ignored for one that has no layers.
    pub fn point(graph: &Graph, point: Point, layer: usize) -> Result<Self, SiteError> {
        let blocks = Blocks(graph);
        let mut label =
            Label { point: Some(point), layer: point.has_layers().then_some(layer), tensor: None, token: None };
        let node = match point {
            Point::Embed => blocks.input(0),
            Point::ResidPre => blocks.input(layer),
            Point::AttnOut => blocks.inside(layer).map(|inside| inside.attention),
            Point::ResidMid => blocks.inside(layer).and_then(|inside| inside.between),
            Point::MlpOut => blocks.inside(layer).map(|inside| inside.mlp),
            Point::ResidPost => blocks.output(layer),
            Point::FinalNorm => graph.named("result_norm").last().copied(),
        };
        let node = node.ok_or_else(|| SiteError::NoPoint(label.clone()))?;
        label.tensor = graph.nodes()[node].name().map(str::to_owned);
        Self::at(graph, node, label)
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
        self.layout.width
    }

    /// Fails unless `graph`, which is the same model's with another cache type or other kernels, has it too.
    pub(crate) fn check_in(&self, graph: &Graph) -> Result<(), SiteError> {
        let unreadable = |why| Err(SiteError::Unreadable(self.label.clone(), why));
        match graph.nodes().iter().find(|node| node.address == self.address).map(|node| node.layout) {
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
        Ok(Self { label, address: address.clone(), layout, depth })
    }
}

/// `Qcur-3 (reshaped)` is `Qcur`, 3 and ` (reshaped)`.
fn split_layer(name: &str) -> Option<(&str, usize, &str)> {
    let (before, rest) = name.rsplit_once('-')?;
    let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    Some((before, digits.parse().ok()?, after))
}
