//! Recognises chosen nodes of the graph while a pass runs, and finds each token's row in them.

use std::collections::HashMap;

use crate::llama::{Address, Keep, Layout, Node, Op, Pass, Rows, TapError, Tensor};

type Path = Vec<(Op, usize)>;

/// Matches the nodes of a pass against a set of addresses, each of which has a number.
#[derive(Default)]
pub(super) struct NodeMatcher {
    by_path: Vec<(Path, HashMap<String, Named>)>,
    count: usize,
}

#[derive(Default)]
struct Named {
    /// How many nodes of this pass have had this path and name.
    seen: usize,
    /// Each wanted occurrence of the name, with its address's number.
    wanted: Vec<(usize, usize)>,
}

impl NodeMatcher {
    /// Adds an address and returns its number, counted from 0 in the order first added.
    pub fn add(&mut self, address: &Address) -> usize {
        let known = self.by_path.iter().position(|(path, _)| *path == address.path);
        let path = known.unwrap_or_else(|| {
            self.by_path.push((address.path.clone(), HashMap::new()));
            self.by_path.len() - 1
        });
        let wanted = &mut self.by_path[path].1.entry(address.name.clone()).or_default().wanted;
        if let Some(&(_, number)) = wanted.iter().find(|(occurrence, _)| *occurrence == address.occurrence) {
            return number;
        }
        wanted.push((address.occurrence, self.count));
        self.count += 1;
        self.count - 1
    }

    /// Starts a pass.
    pub fn rewind(&mut self) {
        self.by_path.iter_mut().flat_map(|(_, names)| names.values_mut()).for_each(|named| named.seen = 0);
    }

    /// Takes the next node of the pass. Returns its number if it is one of the addresses.
    pub fn offer(&mut self, node: Node<'_>) -> Option<usize> {
        self.count(node, usize::MAX)
    }

    /// Like `offer`, for an input of the graph. If its name has been seen in this pass, it is a copy on another device.
    pub fn offer_input(&mut self, input: Node<'_>) -> Option<usize> {
        self.count(input, 0)
    }

    fn count(&mut self, node: Node<'_>, most_seen: usize) -> Option<usize> {
        let mut found = None;
        for (path, names) in &mut self.by_path {
            if let Some(named) = Address::follow(path, node).and_then(|name| names.get_mut(name))
                && named.seen <= most_seen
            {
                found = named.wanted.iter().find(|(occurrence, _)| *occurrence == named.seen).map(|it| it.1).or(found);
                named.seen += 1;
            }
        }
        found
    }
}

/// Which tokens of a decode the tensors of the present pass hold.
#[derive(Default)]
pub(super) struct PassRows {
    /// Indices within the decode.
    all: Vec<usize>,
    kept: Vec<usize>,
}

impl PassRows {
    pub fn of(pass: Pass<'_>) -> Self {
        let all = pass.offset..pass.offset + pass.rows.len();
        let kept =
            all.clone().zip(pass.rows).filter(|(_, row)| row.keep > Keep::Cache).map(|(index, _)| index).collect();
        Self { all: all.collect(), kept }
    }

    /// The token of each row of a tensor with this layout, in ascending order.
    pub fn tokens(&self, layout: Layout) -> &[usize] {
        if layout.kept_only { &self.kept } else { &self.all }
    }

    /// Each token's row in a tensor with this layout.
    pub fn rows_of(
        &self,
        tokens: impl Iterator<Item = usize>,
        tensor: &Tensor<'_>,
        layout: Layout,
    ) -> Result<Vec<usize>, TapError> {
        let rows: Result<_, _> = tokens.map(|token| self.tokens(layout).binary_search(&token)).collect();
        rows.map_err(|_| format!("the model dropped a token before `{}`", tensor.node().name()).into())
    }

    /// The layout that a tensor has in this pass. With an MTP head, some models keep every row through the last layer.
    pub fn actual(&self, tensor: &Tensor<'_>, layout: Layout) -> Layout {
        let has_all = || tensor.rows_of_bits(layout.inner).is_ok_and(|rows| rows.count() == self.all.len());
        Layout { kept_only: layout.kept_only && !has_all(), ..layout }
    }

    /// For each row of a tensor with this layout, how many tokens of the pass follow its own.
    pub fn distances_from_end(&self, layout: Layout) -> impl Iterator<Item = usize> {
        let last = self.all.last().copied().unwrap_or(0);
        self.tokens(layout).iter().map(move |token| last - token)
    }

    /// A tensor's rows, if they are as many and as wide as the layout promises. Anything else
    /// would mean that rows are not the tokens we take them for.
    pub fn check<'a>(&self, tensor: &'a Tensor<'_>, layout: Layout) -> Result<Rows<'a>, TapError> {
        let rows = tensor.rows_of_bits(layout.inner)?;
        let (found, expected) = ((rows.count(), rows.width()), (self.tokens(layout).len(), layout.width));
        match found == expected {
            true => Ok(rows),
            false => {
                Err(format!("tensor `{}` has (rows, width) {found:?}, not {expected:?}", tensor.node().name()).into())
            }
        }
    }
}
