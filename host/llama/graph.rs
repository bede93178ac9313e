//! A model's compute graph: its nodes, how to recognise each in a later pass, and which hold a row per token.

use std::collections::{HashMap, VecDeque};

use super::batch::Batch;
use super::context::{Context, Sizes};
use super::footprint::{Footprint, TrialMemory};
use super::tap::ActiveTap;
use super::{Arithmetic, Error, Flow, Keep, Memory, Model, Node, Op, Row, Tap, TapError, Tensor, backend, shim, sys};

/// The GGUF key of the factor by which the importer has multiplied the queries, to make up for llama.cpp's scale of attention.
pub(crate) const QUERY_FACTOR_KEY: &str = "tapline.query_factor";

/// How to recognise a node in any pass.
///
/// Names alone are not enough: some repeat, and ggml names the unnamed by an index that changes
/// with the batch. An unnamed node is known by the way from it to an operand that has a name.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Address {
    /// From the node down: each operation, and which operand to follow. Empty for a named node.
    pub path: Vec<(Op, usize)>,
    /// The name at the end of the path.
    pub name: String,
    /// How many earlier nodes of a pass fit the same path and name.
    pub occurrence: usize,
}

impl Address {
    /// The name at the end of `path` from `node`, if the operations match.
    pub(crate) fn follow<'graph>(path: &[(Op, usize)], node: Node<'graph>) -> Option<&'graph str> {
        let end = path.iter().try_fold(node, |node, &(op, operand)| node.source(operand).filter(|_| node.op() == op));
        end.map(Node::name)
    }
}

/// Where the tokens are in a tensor that has one row for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// The axes that make a row; see [`Tensor::rows`].
    pub inner: usize,
    /// The values in a row.
    pub width: usize,
    /// Whether the tensor has rows only for tokens that are kept beyond [`Keep::Cache`].
    pub kept_only: bool,
}

/// A node of a model's [`Graph`].
#[derive(Debug, Clone)]
pub struct GraphNode {
    /// How to find it in a pass.
    pub address: Address,
    /// The operation that computes it.
    pub op: Op,
    /// Its operands that are computed too, as indices of earlier nodes.
    pub sources: Vec<usize>,
    /// Where its tokens are, or why it cannot be read a token at a time.
    pub layout: Result<Layout, &'static str>,
}

impl GraphNode {
    /// The node's name, such as `l_out-3`. Returns None if ggml only numbered it.
    pub fn name(&self) -> Option<&str> {
        Some(self.address.name.as_str()).filter(|name| self.address.path.is_empty() && is_stable(name))
    }
}

/// What it takes to do a node's operation again on other rows.
#[derive(Debug, Clone)]
pub(crate) struct Detail {
    /// Its extents in a trial pass, innermost first.
    pub shape: [usize; 4],
    /// The name of the operand that is one of the model's weights or an adapter's.
    pub weight: Option<String>,
    /// A norm's epsilon, or a scale's factor and offset.
    pub parameters: [f32; 2],
    pub is_tanh: bool,
}

/// The nodes that a model computes, in order.
#[derive(Debug)]
pub struct Graph {
    nodes: Vec<GraphNode>,
    details: Vec<Detail>,
    by_name: HashMap<String, Vec<usize>>,
    /// The last product with each of the model's matrices.
    by_matrix: HashMap<String, usize>,
    architecture: String,
    query_factor: Option<f32>,
    memory: Memory,
    /// Whether a pass goes through a cache. An encoder's does not, even if llama.cpp has made one.
    uses_cache: bool,
    footprint: Footprint,
}

impl Graph {
    /// The nodes in the order in which they are computed.
    pub fn nodes(&self) -> &[GraphNode] {
        &self.nodes
    }

    /// The indices of the nodes with exactly this name.
    pub fn named(&self, name: &str) -> &[usize] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    /// The kind of cache in which the model keeps earlier tokens.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    pub(crate) fn detail(&self, node: usize) -> &Detail {
        &self.details[node]
    }

    /// The node that multiplies with the model's matrix of this name.
    pub(crate) fn product_with(&self, matrix: &str) -> Option<usize> {
        self.by_matrix.get(matrix).copied()
    }

    pub(crate) fn architecture(&self) -> &str {
        &self.architecture
    }

    /// The factor by which its queries differ from those of the checkpoint, if they do.
    pub(crate) fn query_factor(&self) -> Option<f32> {
        self.query_factor
    }

    pub(crate) fn uses_cache(&self) -> bool {
        self.uses_cache
    }

    pub(super) fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    /// Whether this is a bidirectional model of which several sequences can share a pass: only llama.cpp's masked
    /// attention mixes its tokens, and no cache regroups them.
    pub(crate) fn packs_whole_sequences(&self) -> bool {
        let has_head_for_batch = !self.named("result_decision").is_empty();
        let is_masked = !self.named("kqv_out-0").is_empty() && !has_head_for_batch;
        self.memory == Memory::Bidirectional && !self.uses_cache && is_masked
    }

    /// Whether all that follows the final norm is computed from it alone, a row at a time.
    pub(super) fn has_plain_head(&self) -> bool {
        let &[norm] = self.named("result_norm") else { return false };
        let steps = [sys::GGML_OP_MUL_MAT, sys::GGML_OP_ADD, sys::GGML_OP_MUL, sys::GGML_OP_SCALE, sys::GGML_OP_UNARY];
        let is_step = |node: &GraphNode| steps.contains(&node.op.0) && node.sources.iter().all(|&it| it >= norm);
        let has_kept_rows = |node: &GraphNode| matches!(node.layout, Ok(Layout { inner: 1, kept_only: true, .. }));
        let head = &self.nodes[norm + 1..];
        head.last().is_some_and(|last| last.name() == Some("result_output"))
            && has_kept_rows(&self.nodes[norm])
            && head.iter().all(|node| is_step(node) && has_kept_rows(node))
    }

    /// Discovers the graph from two trial passes of different lengths. An axis holds tokens if its extent is the number
    /// of tokens in both, while the other axes stay the same. The second pass is longer than the 256 cells to which the
    /// cache is padded, which reveals a tensor whose width depends on the cache.
    pub(super) fn probe(model: &Model, arithmetic: Arithmetic) -> Result<Self, Error> {
        let longest = model.max_context();
        let sizes = |cache, ubatch, kept| {
            let (sequences, threads, threads_batch) = (1, 1, 1);
            Sizes { cache, arithmetic, slides: false, ubatch, kept, sequences, threads, threads_batch, rollback: 0 }
        };
        let (memory, short) = TrialPass::run(model, sizes(256, longest.div_ceil(2).min(7), 7), 3)?;
        let tokens = longest.min(263);
        let outputs = if memory == Memory::Bidirectional { tokens } else { 5 };
        let (_, long) = TrialPass::run(model, sizes(512, tokens, outputs), 5)?;
        let footprint = Footprint::new(&short.measured, &long.measured);
        let long_shapes: HashMap<_, _> =
            long.nodes.iter().map(|traced| (&traced.address, traced.detail.shape)).collect();
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        let mut nodes = Vec::with_capacity(short.nodes.len());
        for traced in &short.nodes {
            let layout = match long_shapes.get(&traced.address) {
                _ if !traced.is_f32 => Err("does not hold f32 values"),
                _ if traced.is_rotated => Err("is in a rotated basis, as a quantised cache has it"),
                Some(&shape) if is_stable(&traced.address.name) => {
                    layout((&short, traced.detail.shape), (&long, shape))
                }
                _ => Err("is not computed for every batch size"),
            };
            let node =
                GraphNode { address: traced.address.clone(), op: traced.op, sources: traced.sources.clone(), layout };
            if let Some(name) = node.name() {
                by_name.entry(name.to_owned()).or_default().push(nodes.len());
            }
            nodes.push(node);
        }
        // SAFETY: a getter on a live model.
        let uses_cache = footprint.has_cache() && !unsafe { sys::llama_model_has_encoder(model.as_raw()) };
        let details = Vec::from_iter(short.nodes.into_iter().map(|traced| traced.detail));
        let products = (0..nodes.len()).filter(|&node| nodes[node].op == Op::MUL_MAT);
        let by_matrix = products.filter_map(|node| Some((details[node].weight.clone()?, node))).collect();
        Ok(Self {
            nodes,
            details,
            by_name,
            by_matrix,
            architecture: model.architecture(),
            query_factor: model.metadata(QUERY_FACTOR_KEY).and_then(|text| text.parse().ok()),
            memory,
            uses_cache,
            footprint,
        })
    }
}

fn layout((short, a): (&TrialPass, [usize; 4]), (long, b): (&TrialPass, [usize; 4])) -> Result<Layout, &'static str> {
    let refusal = "does not have one row for each token";
    let inner = (0..4).find(|&axis| a[axis] != b[axis]).ok_or(refusal)?;
    let kept_only = match (a[inner], b[inner]) {
        _ if a[inner + 1..].iter().chain(&b[inner + 1..]).any(|&extent| extent != 1) => return Err(refusal),
        counts if counts == (short.tokens, long.tokens) => false,
        counts if counts == (short.kept, long.kept) => true,
        _ => return Err(refusal),
    };
    Ok(Layout { inner, width: a[..inner].iter().product(), kept_only })
}

/// Whether a name means the same in every pass, unlike `node_12` or ` (view)`.
fn is_stable(name: &str) -> bool {
    !(name.is_empty() || ["node_", "leaf_", " "].iter().any(|prefix| name.starts_with(prefix)))
}

/// A tap that records every node of a trial pass.
#[derive(Default)]
struct TrialPass {
    tokens: usize,
    kept: usize,
    nodes: Vec<TracedNode>,
    measured: TrialMemory,
    index_of: HashMap<*const sys::ggml_tensor, usize>,
    /// The latest node of each name. Only the name links a copy on another device to its original.
    latest: HashMap<String, usize>,
}

struct TracedNode {
    raw: *const sys::ggml_tensor,
    address: Address,
    op: Op,
    detail: Detail,
    is_f32: bool,
    is_rotated: bool,
    sources: Vec<usize>,
}

impl TrialPass {
    fn run(model: &Model, sizes: Sizes, kept: usize) -> Result<(Memory, Self), Error> {
        let (mut context, tokens) = (Context::dry(model, sizes)?, sizes.ubatch);
        let keep = |index| if index + kept >= tokens { Keep::State } else { Keep::Cache };
        let rows: Vec<_> = (0..tokens).map(|index| Row::new(0, 0, keep(index))).collect();
        let mut batch = Batch::new(&rows, &Vec::from_iter((0..tokens as i32).map(|position| [position; 4])));
        let measured = TrialMemory::new(sizes, context.buffers());
        let mut trial = Self { tokens, kept: kept.min(tokens), measured, ..Self::default() };
        let mut active = ActiveTap::new(&mut trial, false);
        // SAFETY: the context was sized for these rows, which are within the trained context.
        if !backend::quietly(|| unsafe { context.pass(&mut batch, None, Some(&mut active)) })? {
            return Err(Error::CacheFull(sizes.cache));
        }
        drop(active);
        trial.number_repeats();
        Ok((context.memory(), trial))
    }

    /// llama.cpp rotates values before it quantises them for the cache, and rotates attention's output back.
    /// Given a rotation's operand, this marks the nodes between attention and there.
    fn mark_rotated(&mut self, operand: Option<usize>) {
        let is_reshape = |traced: &TracedNode| [sys::GGML_OP_RESHAPE, sys::GGML_OP_CONT].contains(&traced.op.0);
        let earlier =
            |&node: &usize| self.nodes[node].sources.first().copied().filter(|_| is_reshape(&self.nodes[node]));
        let chain = Vec::from_iter(std::iter::successors(operand, earlier));
        if chain.last().is_some_and(|&first| self.nodes[first].op.0 == sys::GGML_OP_FLASH_ATTN_EXT) {
            chain.into_iter().for_each(|node| self.nodes[node].is_rotated = true);
        }
    }

    /// Sets each [`Address::occurrence`] as a tap will count it: over all earlier nodes that match, named or not. The
    /// graph must still be alive.
    fn number_repeats(&mut self) {
        let mut by_path: HashMap<Vec<(Op, usize)>, Vec<usize>> = HashMap::new();
        for (index, traced) in self.nodes.iter().enumerate() {
            by_path.entry(traced.address.path.clone()).or_default().push(index);
        }
        for (path, members) in by_path {
            let mut counts: HashMap<&str, usize> = HashMap::new();
            for (index, traced) in self.nodes.iter_mut().enumerate() {
                // SAFETY: a context keeps its last graph until its next pass.
                let Some(name) = Address::follow(&path, Node(unsafe { &*traced.raw })) else { continue };
                let count = counts.entry(name).or_default();
                if members.binary_search(&index).is_ok() {
                    traced.address.occurrence = *count;
                }
                *count += 1;
            }
        }
    }
}

/// A node's address: the shortest path through its operands to a stable name, or failing that its own name.
fn locate(node: Node<'_>) -> Address {
    const LONGEST_PATH: usize = 4;
    let mut queue = VecDeque::from([(Vec::new(), node)]);
    while let Some((path, end)) = queue.pop_front() {
        if is_stable(end.name()) {
            return Address { path, name: end.name().to_owned(), occurrence: 0 };
        }
        for (operand, source) in operands(end).filter(|_| path.len() < LONGEST_PATH) {
            queue.push_back(([path.as_slice(), &[(end.op(), operand)]].concat(), source));
        }
    }
    Address { path: Vec::new(), name: node.name().to_owned(), occurrence: 0 }
}

pub(super) fn operands(node: Node<'_>) -> impl Iterator<Item = (usize, Node<'_>)> {
    (0..node.0.src.len()).filter_map(move |operand| Some((operand, node.source(operand)?)))
}

/// The operand that is one of the model's weights or an adapter's.
pub(super) fn weight_of(node: Node<'_>) -> Option<Node<'_>> {
    let endings = [".weight", ".bias", ".scale", ".lora_a", ".lora_b"];
    let is_weight = |it: &Node| it.op() == Op::NONE && endings.iter().any(|ending| it.name().ends_with(ending));
    operands(node).map(|(_, operand)| operand).find(is_weight)
}

impl Detail {
    fn of(node: Node<'_>) -> Self {
        Self {
            shape: node.shape(),
            weight: weight_of(node).map(|it| it.name().to_owned()),
            // SAFETY: the call only reads the node.
            parameters: [0, 1].map(|index| unsafe { shim::tl_node_parameter(node.0, index) }),
            is_tanh: node.0.op == sys::GGML_OP_UNARY && node.0.op_params[0] == sys::GGML_UNARY_OP_TANH as i32,
        }
    }
}

impl Tap for TrialPass {
    fn wants(&mut self, node: Node<'_>) -> bool {
        let raw = std::ptr::from_ref(node.0);
        let index = |(_, source): (usize, Node)| match source.original() {
            Some(name) => self.latest.get(name),
            None => self.index_of.get(&std::ptr::from_ref(source.0)),
        };
        let sources = Vec::from_iter(operands(node).filter_map(index).copied());
        if node.op().0 == sys::GGML_OP_MUL_MAT && node.0.op_params[1] == sys::GGML_HINT_SRC0_IS_HADAMARD as i32 {
            self.mark_rotated(sources.last().copied());
        }
        self.measured.note(node, self.latest.contains_key("result_norm"));
        self.index_of.insert(raw, self.nodes.len());
        self.latest.insert(node.name().to_owned(), self.nodes.len());
        self.nodes.push(TracedNode {
            raw,
            address: locate(node),
            op: node.op(),
            detail: Detail::of(node),
            is_f32: node.is_f32(),
            is_rotated: false,
            sources,
        });
        false
    }

    fn read(&mut self, _: &Tensor<'_>) -> Result<Flow, TapError> {
        Ok(Flow::Continue)
    }
}
