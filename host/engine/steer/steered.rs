//! A steering or a patch as it applies to one task.

use std::sync::Arc;

use super::{Intervention, SteeredToken, Steering, Target, mix};
use crate::engine::source::SourcePrompt;
use crate::engine::step_tap::SiteGroup;

/// One site's rows at some tokens, in their order.
pub(in crate::engine) type SiteRows = Arc<[Arc<[f32]>]>;

/// The tokens of one task that a steering changes.
#[derive(Debug, Clone)]
pub(in crate::engine) struct Steered {
    pub interventions: Arc<[Intervention]>,
    /// The steering's index in the plan. Steerings apply in that order.
    pub order: usize,
    /// None if it only puts back rows that were not computed.
    pub(super) hash: Option<u64>,
    /// The positions in the prompt, in order.
    pub positions: Arc<[usize]>,
    pub(super) generated: bool,
    pub(super) scale: f32,
    /// The prompt that its vectors come from, with a group for each intervention's site, until they have been read.
    pub source: Option<(Arc<SourcePrompt>, Arc<[SiteGroup]>)>,
    /// If each position has a vector of its own, those of each intervention.
    pub vectors: Vec<SiteRows>,
}

impl Steered {
    /// Puts `rows` in the place of those at `positions`, with an intervention that is [replacing](Intervention::replacing).
    pub fn replacing(
        interventions: &Arc<[Intervention]>,
        (order, hash): (usize, Option<u64>),
        positions: Arc<[usize]>,
        rows: SiteRows,
    ) -> Self {
        let (interventions, vectors) = (interventions.clone(), vec![rows]);
        Self { interventions, order, hash, positions, generated: false, scale: 1.0, source: None, vectors }
    }

    /// Makes it take its vectors from another prompt.
    pub fn take_from(&mut self, prompt: SourcePrompt, groups: &Arc<[SiteGroup]>) {
        self.hash = self.hash.map(|hash| mix(hash, prompt.hash));
        self.source = Some((Arc::new(prompt), groups.clone()));
    }

    /// Returns its positions in the prompt, or None if it comes from another steering.
    pub fn by(&self, steering: &Steering) -> Option<&[usize]> {
        Arc::ptr_eq(&self.interventions, &steering.interventions).then_some(&self.positions)
    }

    /// The first position of the prompt that it changes.
    pub fn first_position(&self) -> Option<usize> {
        self.positions.first().copied()
    }

    /// Whether it changes a position of a sequence whose prompt has `prompt` tokens.
    pub fn covers(&self, position: usize, prompt: usize) -> bool {
        if position < prompt { self.positions.binary_search(&position).is_ok() } else { self.generated }
    }

    /// What its intervention number `index` needs in order to change a token that it covers.
    pub fn target(&self, index: usize, origin: SteeredToken) -> Target {
        let own = |rows: &SiteRows| rows.get(self.positions.binary_search(&origin.position).ok()?).cloned();
        Target { origin, scale: self.scale, vector: self.vectors.get(index).and_then(own) }
    }

    /// Returns the hash of a row that had `hash` before this steering changed it.
    pub fn after(&self, hash: u64) -> u64 {
        self.hash.map_or(hash, |own| mix(hash, own))
    }
}
