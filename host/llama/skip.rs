//! Leaves out the first layers of a pass, for a tap that then writes the residual stream itself.
//!
//! A node is left out if it uses a weight, or a node that is left out. What remains, such as a cast of the attention
//! mask, depends only on the pass's inputs, and later layers may need it.

use std::collections::HashSet;

use super::graph::{operands, weight_of};
use super::{Graph, Model, Node, sys};

const COMPUTE: i32 = sys::GGML_TENSOR_FLAG_COMPUTE as i32;

/// Only this crate can make one, since what follows a node that is left out would compute on garbage.
pub struct BeforeEntry(pub(crate) ());

#[derive(Default)]
pub(super) struct Skipped {
    all: HashSet<*const sys::ggml_tensor>,
    /// Those whose flag is cleared. llama.cpp reuses a graph, so they must get it back.
    cleared: Vec<*mut sys::ggml_tensor>,
}

impl Skipped {
    /// # Safety
    /// `node` belongs to the graph of this pass, and ggml is asking about it.
    pub unsafe fn offer(&mut self, node: *mut sys::ggml_tensor) {
        // SAFETY: the caller's contract. Nothing is being computed just now.
        unsafe {
            let is_skipped = |(_, operand): (usize, Node)| self.all.contains(&std::ptr::from_ref(operand.0));
            if weight_of(Node(&*node)).is_some() || operands(Node(&*node)).any(is_skipped) {
                self.all.insert(node);
                self.cleared.extend(((*node).flags & COMPUTE != 0).then_some(node));
                (*node).flags &= !COMPUTE;
            }
        }
    }

    /// # Safety
    /// The pass is still under way, and ggml has got past every node that it has asked about.
    pub unsafe fn restore(&mut self) {
        // SAFETY: the caller's contract.
        self.cleared.drain(..).for_each(|node| unsafe { (*node).flags |= COMPUTE });
    }
}

impl Graph {
    /// Whether the nodes after this one need no other node that would be left out before it.
    pub(crate) fn can_enter_at(&self, entry: usize) -> bool {
        let mut is_skipped = Vec::new();
        for (index, node) in self.nodes()[..entry].iter().enumerate() {
            is_skipped.push(self.detail(index).weight.is_some() || node.sources.iter().any(|&it| is_skipped[it]));
        }
        let mut sources = self.nodes()[entry + 1..].iter().flat_map(|node| &node.sources);
        !sources.any(|&source| source < entry && is_skipped[source])
    }
}

impl Model {
    /// Whether its device is known to pass over such nodes. With several devices, the copies between them would hide
    /// which nodes depend on which.
    pub(crate) fn can_skip_nodes(&self) -> bool {
        self.devices().next().is_none() || self.gpus().len() == 1 && self.is_offloaded()
    }
}
