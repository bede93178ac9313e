//! Finds the nodes inside a block's attention, its MLP and its router.
//!
//! The search starts from the product with a matrix, whose name every GGUF shares. An error says why the block has no such node.

use crate::llama::{Graph, Layout, Op};

/// The architectures in whose GGUFs each head of Q and K has its two halves interleaved, unlike in Transformers.
const INTERLEAVED: [&str; 16] = [
    "arcee",
    "arctic",
    "baichuan",
    "chameleon",
    "deci",
    "deepseek",
    "granite",
    "granitehybrid",
    "granitemoe",
    "internlm2",
    "llama",
    "minicpm",
    "mistral3",
    "olmo",
    "smollm3",
    "xverse",
];

const NO_ATTENTION: &str = "that layer has no softmax attention";
const NO_EXPERTS: &str = "that layer is no mixture of experts";

type Found = Result<usize, &'static str>;

/// One of attention's three operands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operand {
    Queries,
    Keys,
    Values,
}

pub(super) struct Branches<'a> {
    pub graph: &'a Graph,
    pub layer: usize,
}

impl Branches<'_> {
    pub fn is_interleaved(&self) -> bool {
        INTERLEAVED.contains(&self.graph.architecture())
    }

    /// The name of the block's matrix of this kind.
    pub fn matrix(&self, kind: &str) -> String {
        format!("blk.{}.{kind}.weight", self.layer)
    }

    /// The product with attention's output projection.
    pub fn output_projection(&self) -> Found {
        self.graph.product_with(&self.matrix("attn_output")).ok_or(NO_ATTENTION)
    }

    /// The heads' results, which that projection takes.
    pub fn head_results(&self) -> Found {
        self.attention()?;
        self.source(self.output_projection()?, 0).ok_or(NO_ATTENTION)
    }

    /// Flash attention, or the softmax of plain attention.
    pub fn attention(&self) -> Found {
        let is_attention =
            |&node: &usize| self.op(node) == Op::FLASH_ATTENTION || self.name(node).starts_with("kq_soft_max-");
        self.before(self.output_projection()?).find(is_attention).ok_or(NO_ATTENTION)
    }

    /// The number of query heads.
    pub fn head_count(&self) -> Found {
        let attention = self.attention()?;
        Ok(self.graph.detail(attention).shape[if self.op(attention) == Op::FLASH_ATTENTION { 1 } else { 2 }])
    }

    /// An operand of attention as `(head size, heads, tokens)`, before the scores' scaling.
    pub fn operand(&self, which: Operand) -> Found {
        let attention = self.attention()?;
        if self.graph.product_with(&self.matrix("attn_kv_a_mqa")).is_some() {
            return Err("llama.cpp computes its latent attention in another form than Transformers does");
        }
        let named = |name: &str| self.graph.named(&format!("{name}-{}", self.layer)).first().copied();
        let (node, operand, cache) = match (which, self.op(attention) == Op::FLASH_ATTENTION) {
            (Operand::Queries, true) => (Some(attention), 0, None),
            (Operand::Keys, true) => (Some(attention), 1, Some("cache_k")),
            (Operand::Values, true) => (Some(attention), 2, Some("cache_v")),
            (Operand::Queries, false) => (named("kq"), 1, None),
            (Operand::Keys, false) => (named("kq"), 0, Some("cache_k")),
            (Operand::Values, false) => (named("kqv"), 0, Some("cache_v")),
        };
        let written = |cache: &str| {
            let is_write = |&node: &usize| self.op(node) == Op::SET_ROWS && self.name(node).starts_with(cache);
            let write = self.before(attention).find(is_write);
            write.map(|write| self.source(write, 0)).ok_or("that layer reads the keys and values of an earlier one")
        };
        let start = match cache.filter(|_| self.graph.uses_cache()) {
            Some(cache) => written(cache)?,
            None => node.and_then(|node| self.source(node, operand)),
        };
        start.and_then(|start| self.by_head(start, which)).ok_or("its attention is built in an unusual way")
    }

    /// The input of the MLP's down projection.
    pub fn neurons(&self) -> Found {
        let found = self.graph.product_with(&self.matrix("ffn_down")).and_then(|down| self.source(down, 0));
        found.ok_or(match self.router_logits() {
            Ok(_) => "each of that layer's experts has neurons of its own",
            Err(_) => "that layer has no MLP",
        })
    }

    /// The router's scores, before its softmax or sigmoid.
    pub fn router_logits(&self) -> Found {
        let mut earlier = std::iter::successors(Some(self.of_router("probs")?), |&node| self.source(node, 0));
        earlier.find(|&node| [Op::MUL_MAT, Op::ADD].contains(&self.op(node))).ok_or(NO_EXPERTS)
    }

    /// The numbers of the experts that are chosen, and the weights with which their results are added.
    pub fn chosen_experts(&self) -> Result<(usize, usize), &'static str> {
        Ok((self.of_router("topk")?, self.source(self.of_router("weighted")?, 1).ok_or(NO_EXPERTS)?))
    }

    fn of_router(&self, name: &str) -> Found {
        self.graph.named(&format!("ffn_moe_{name}-{}", self.layer)).first().copied().ok_or(NO_EXPERTS)
    }

    /// Goes back through copies and views to the first node that has a row of heads for each token.
    fn by_head(&self, node: usize, which: Operand) -> Option<usize> {
        let passes =
            |node: usize| self.op(node).only_moves() || which == Operand::Queries && self.op(node) == Op::SCALE;
        let has_heads = |node: &usize| matches!(self.graph.nodes()[*node].layout, Ok(Layout { inner: 2, .. }));
        let earlier = std::iter::successors(Some(node), |&node| self.source(node, 0).filter(|_| passes(node)));
        earlier.skip_while(|node| !has_heads(node)).take_while(has_heads).last()
    }

    /// The nodes from just before this one back to the start of its block.
    fn before(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..node).rev().take_while(|&node| !self.name(node).starts_with("l_out-") || self.op(node).only_moves())
    }

    fn source(&self, node: usize, operand: usize) -> Option<usize> {
        self.graph.nodes()[node].sources.get(operand).copied()
    }

    fn op(&self, node: usize) -> Op {
        self.graph.nodes()[node].op
    }

    fn name(&self, node: usize) -> &str {
        self.graph.nodes()[node].name().unwrap_or_default()
    }
}
