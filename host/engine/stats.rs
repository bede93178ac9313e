//! Counts of what an engine has done.

use serde::{Deserialize, Serialize};

use super::EngineOptions;

/// What an engine has done, since it was created or for one job.
#[derive(Debug, Clone, Default)]
pub struct Stats {
    /// The shortcuts that it has taken.
    pub fast_paths: FastPaths,
    /// The number of batches that it has decoded.
    pub steps: u64,
    /// The number of tokens that it has decoded. A token that several prompts share counts once.
    pub tokens: u64,
    /// The settings of the latest session.
    pub session: Option<EngineOptions>,
    /// The memory of the largest session.
    pub memory: MemoryUse,
    /// The number of sessions (llama.cpp contexts) that it has created.
    pub sessions_created: u64,
}

impl Stats {
    pub(crate) fn add(&mut self, later: Self) {
        self.fast_paths = self.fast_paths.or(later.fast_paths);
        self.steps += later.steps;
        self.tokens += later.tokens;
        self.session = later.session.or(self.session.take());
        self.memory = self.memory.max(later.memory);
        self.sessions_created += later.sessions_created;
    }
}

/// Which shortcuts an engine has taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FastPaths {
    /// A pass stopped at the deepest captured layer.
    pub early_exit: bool,
    /// Several prompts shared a step.
    pub packing: bool,
    /// A prefix that prompts have in common was computed once.
    pub prefix_tree: bool,
    /// A patched run began at the patched layer, with the residual stream of the untouched run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub late_entry: bool,
}

impl FastPaths {
    /// The shortcuts that either of the two has.
    pub fn or(self, other: Self) -> Self {
        Self {
            early_exit: self.early_exit || other.early_exit,
            packing: self.packing || other.packing,
            prefix_tree: self.prefix_tree || other.prefix_tree,
            late_entry: self.late_entry || other.late_entry,
        }
    }
}

impl std::fmt::Display for FastPaths {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let all = [
            (self.early_exit, "early exit"),
            (self.packing, "packing"),
            (self.prefix_tree, "prefix tree"),
            (self.late_entry, "late entry"),
        ];
        let used = Vec::from_iter(all.into_iter().filter_map(|(used, name)| used.then_some(name)));
        f.write_str(&if used.is_empty() { "no shortcut".to_owned() } else { used.join(", ") })
    }
}

/// The memory of an engine's largest session, in bytes beyond the weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryUse {
    /// The upper estimate by which the session was fitted under the cap.
    pub planned: u64,
    /// What llama.cpp allocated for its cache and its graphs.
    pub allocated: u64,
}

impl MemoryUse {
    pub(crate) fn max(self, other: Self) -> Self {
        Self { planned: self.planned.max(other.planned), allocated: self.allocated.max(other.allocated) }
    }
}
