//! Finds each block's input, branches and output among the nodes of a model's graph.
//!
//! They are found from the graph's structure and not from a table of names, because one name
//! means different things on different architectures: `attn_out` is the attention branch in
//! Llama, and the residual after it in Gemma 4. With `x` as its input, a block has one of three forms:
//!
//! | Form | Between the branches | Output |
//! |---|---|---|
//! | Sequential, as in Llama | `mid = x + attention(x)` | `mid + mlp(mid)` |
//! | Parallel, as in Pythia | | `x + attention(x) + mlp(x)` |
//! | Post-norm, as in BERT | `mid = norm(x + attention(x))` | `norm(mid + mlp(mid))` |

use crate::llama::{Graph, GraphNode, Layout, Memory, Op};

/// The nodes within a block that has attention and an MLP.
pub(super) struct Inside {
    /// What attention adds.
    pub attention: usize,
    /// The residual from which the MLP is computed, unless that is the block's input.
    pub between: Option<usize>,
    /// What the MLP adds.
    pub mlp: usize,
}

/// An addition to the residual stream.
#[derive(Clone, Copy)]
struct Residual {
    sum: usize,
    branch: usize,
}

struct PostNorm {
    input: usize,
    inside: Inside,
    output: usize,
}

pub(super) struct Blocks<'a>(pub &'a Graph);

impl Blocks<'_> {
    pub fn output(&self, layer: usize) -> Option<usize> {
        self.named("l_out", layer).last().copied().or_else(|| Some(self.post_norm(layer)?.output))
    }

    pub fn input(&self, layer: usize) -> Option<usize> {
        if let Some(block) = self.post_norm(layer) {
            return Some(block.input);
        }
        self.output(layer)?;
        match layer.checked_sub(1) {
            // Qwen3-VL adds an image's deeper features between two blocks.
            Some(previous) => self.normed(layer).or_else(|| self.output(previous)),
            None => self.normed(0).or_else(|| Some(self.operands(*self.named("ffn_inp", 0).first()?)?.0)),
        }
    }

    /// Returns None for a block with one branch.
    pub fn inside(&self, layer: usize) -> Option<Inside> {
        if let Some(block) = self.post_norm(layer) {
            return Some(block.inside);
        }
        let (input, output) = (self.input(layer)?, self.output(layer)?);
        self.sequential(input, output).or_else(|| self.parallel(layer, input, output))
    }

    /// Whether the next block's input is this one's input plus its branches, and nothing else.
    pub fn only_adds_branches(&self, layer: usize) -> bool {
        let (Some(input), Some(output)) = (self.input(layer), self.output(layer)) else { return false };
        let ends_in_sum = match self.inside(layer) {
            Some(Inside { between: Some(between), .. }) => self.adds_to(output, between).is_some(),
            Some(Inside { between: None, .. }) => true,
            None => self.adds_to(output, input).is_some(),
        };
        ends_in_sum && self.input(layer + 1).is_none_or(|next| next == output)
    }

    /// The block adds one branch, and then another that is computed from the sum.
    fn sequential(&self, input: usize, output: usize) -> Option<Inside> {
        let next = |residual: usize| {
            let mut additions = (residual + 1..=output).filter_map(|sum| self.adds_to(sum, residual));
            additions.next().filter(|_| additions.next().is_none())
        };
        let attention = next(input)?;
        Some(Inside { attention: attention.branch, between: Some(attention.sum), mlp: next(attention.sum)?.branch })
    }

    /// The output is the sum of the input and two branches, in any order, of which only one goes through attention.
    fn parallel(&self, layer: usize, input: usize, output: usize) -> Option<Inside> {
        let heads = *self.named("kqv_out", layer).first()?;
        let [a, b] = self.terms(output)?;
        [(a, b), (b, a)].into_iter().find_map(|(sum, third)| {
            let [first, second] = self.terms(sum)?;
            let mut terms = [first, second, third];
            terms.sort_by_key(|&term| (term != input, self.depends(term, heads)));
            let [stream, mlp, attention] = terms;
            let is_mlp = self.depends(mlp, input) && !self.depends(mlp, heads);
            let is_parallel = stream == input && is_mlp && self.depends(attention, heads);
            is_parallel.then_some(Inside { attention, between: None, mlp })
        })
    }

    /// llama.cpp names only the first norm's result in such a block.
    fn post_norm(&self, layer: usize) -> Option<PostNorm> {
        let between = *self.named("ffn_inp", layer).first().filter(|_| self.named("l_out", layer).is_empty())?;
        let (input, attention) = self.operands(self.beneath_norm(between)?)?;
        let end = self.0.nodes().len();
        let mlp = (between + 1..end).find_map(|sum| self.adds_to(sum, between))?;
        let output = (mlp.sum + 1..end).take_while(|&node| self.beneath_norm(node) == Some(mlp.sum)).last()?;
        Some(PostNorm { input, inside: Inside { attention, between: Some(between), mlp: mlp.branch }, output })
    }

    /// What a block's first norm is applied to.
    fn normed(&self, layer: usize) -> Option<usize> {
        self.beneath_norm(*self.named("attn_norm", layer).first()?)
    }

    /// If `node` is a norm, with or without its weight and bias, what that is applied to.
    fn beneath_norm(&self, mut node: usize) -> Option<usize> {
        loop {
            match (self.node(node).op, &self.node(node).sources[..]) {
                (Op::NORM | Op::RMS_NORM, &[input]) => return Some(input),
                (Op::MUL | Op::ADD, &[inner]) => node = inner,
                _ => return None,
            }
        }
    }

    /// A sum's two operands as a residual, and a branch that is computed from it.
    fn operands(&self, sum: usize) -> Option<(usize, usize)> {
        self.terms(sum)?.into_iter().find_map(|residual| Some((residual, self.adds_to(sum, residual)?.branch)))
    }

    /// Whether `sum` adds to `residual` something that is computed from it.
    fn adds_to(&self, sum: usize, residual: usize) -> Option<Residual> {
        let branch = match self.terms(sum)? {
            [stream, branch] | [branch, stream] if stream == residual => branch,
            _ => return None,
        };
        self.depends(branch, residual).then_some(Residual { sum, branch })
    }

    /// If `sum` adds two computed tensors, those.
    fn terms(&self, sum: usize) -> Option<[usize; 2]> {
        let (Op::ADD, &[a, b]) = (self.node(sum).op, &self.node(sum).sources[..]) else { return None };
        Some([a, b].map(|term| self.ungathered(term)))
    }

    /// Looks through the gather by which the last layer drops tokens. An encoder has it too, but keeps them all.
    fn ungathered(&self, node: usize) -> usize {
        match (self.node(node), &self.node(node).sources[..]) {
            (GraphNode { op: Op::GET_ROWS, layout: Ok(Layout { kept_only, .. }), .. }, &[source])
                if *kept_only || self.0.memory() == Memory::Bidirectional =>
            {
                source
            }
            _ => node,
        }
    }

    fn depends(&self, node: usize, on: usize) -> bool {
        let mut tainted = vec![true];
        for later in on + 1..=node {
            tainted.push(self.node(later).sources.iter().any(|&source| source >= on && tainted[source - on]));
        }
        node > on && tainted[node - on]
    }

    fn named(&self, name: &str, layer: usize) -> &[usize] {
        self.0.named(&format!("{name}-{layer}"))
    }

    fn node(&self, index: usize) -> &GraphNode {
        &self.0.nodes()[index]
    }
}
