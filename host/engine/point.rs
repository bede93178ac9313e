//! The hook points, and where each is in a model's graph.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::branches::{Branches, Operand};
use super::chain::Chain;
use super::view::{Form, Keys, View};
use crate::llama::Graph;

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
    /// Each head's query, after any norm and RoPE.
    AttnQ,
    /// Each K/V head's key, after any norm and RoPE.
    AttnK,
    /// Each K/V head's value.
    AttnV,
    /// Each head's attention probabilities, by the position of the key.
    AttnPattern,
    /// Each head's result: the input of the output projection.
    AttnZ,
    /// Each head's share of [`AttnOut`](Self::AttnOut), without the bias.
    HeadOut,
    /// The MLP's neurons: the input of its down projection.
    MlpAct,
    /// The weight that each expert gets, which is 0 for those that are not chosen.
    Router,
    /// The router's score for each expert.
    RouterLogits,
}

impl Point {
    /// The points on the residual stream and those that are added to it, in the order computed.
    pub const ALL: [Self; 7] =
        [Self::Embed, Self::ResidPre, Self::AttnOut, Self::ResidMid, Self::MlpOut, Self::ResidPost, Self::FinalNorm];

    /// The other points, which are inside attention and the MLP.
    pub const INNER: &[Self] = &[
        Self::AttnQ,
        Self::AttnK,
        Self::AttnV,
        Self::AttnPattern,
        Self::AttnZ,
        Self::HeadOut,
        Self::MlpAct,
        Self::Router,
        Self::RouterLogits,
    ];

    pub(crate) fn every() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().chain(Self::INNER.iter().copied())
    }

    /// Whether its rows, or each head's, are in the space of the residual stream.
    pub(crate) fn is_residual(self) -> bool {
        Self::ALL.contains(&self) || self == Self::HeadOut
    }

    /// Finds its node, and how its rows follow from that node's. The error says why there is none, if that is known.
    pub(super) fn find(self, graph: &Graph, layer: usize) -> Result<(usize, View), Option<&'static str>> {
        let (blocks, branches) = (Blocks(graph), Branches { graph, layer });
        let stored = |node: Option<usize>| node.map(|node| (node, View::default())).ok_or(None);
        let of_heads = |form| Ok((branches.head_results()?, View::with_heads(form, branches.head_count()?)));
        let operand = |which| {
            let node = branches.operand(which)?;
            let form = match (which, graph.query_factor()) {
                (Operand::Queries, Some(factor)) => Form::Scaled(factor),
                (Operand::Queries | Operand::Keys, _) if branches.is_interleaved() => Form::Interleaved,
                _ => Form::Stored,
            };
            Ok((node, View::with_heads(form, graph.detail(node).shape[1])))
        };
        match self {
            Self::Embed => stored(blocks.input(0)),
            Self::ResidPre => stored(blocks.input(layer)),
            Self::AttnOut => stored(blocks.inside(layer).map(|inside| inside.attention)),
            Self::ResidMid => stored(blocks.inside(layer).and_then(|inside| inside.between)),
            Self::MlpOut => stored(blocks.inside(layer).map(|inside| inside.mlp)),
            Self::ResidPost => stored(blocks.output(layer)),
            Self::FinalNorm => stored(graph.named("result_norm").last().copied()),
            Self::AttnQ => operand(Operand::Queries),
            Self::AttnK => operand(Operand::Keys),
            Self::AttnV => operand(Operand::Values),
            Self::AttnPattern => of_heads(Form::Pattern(Keys::Positions(1))),
            Self::AttnZ => of_heads(Form::HeadResults),
            Self::HeadOut => {
                let product = branches.attention().and(branches.output_projection())?;
                let after = blocks.inside(layer).and_then(|inside| Chain::trace(graph, product, inside.attention));
                let after =
                    after.filter(|it| !it.has_soft_cap()).ok_or("its attention's output is no sum over heads")?;
                of_heads(Form::HeadShares {
                    matrix: branches.matrix("attn_output"),
                    after,
                    width: graph.detail(product).shape[0],
                })
            }
            Self::MlpAct => stored(Some(branches.neurons()?)),
            Self::RouterLogits => stored(Some(branches.router_logits()?)),
            Self::Router => {
                let ((chosen, weights), experts) =
                    (branches.chosen_experts()?, graph.detail(branches.router_logits()?).shape[0]);
                let form = Form::Router { chosen: graph.nodes()[chosen].address.clone(), experts };
                Ok((weights, View { form, ..View::default() }))
            }
        }
    }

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
