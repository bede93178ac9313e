//! Activation patching: one intervention at a time over a grid, with a metric for each cell.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::readout::{Kept, NamedToken, Readout};
use super::source::SourcePrompt;
use super::steer::{Intervention, short_hash};
use super::step_tap::SiteGroup;
use super::{CapturePlan, Pick, Point, Pool, Site, Source, Steering, Tokens};
use crate::llama::{Graph, Memory, Model, Token};

/// A grid of patches that is tried on each prompt. A pipeline's `patch` gives one.
#[derive(Debug, Clone)]
pub struct Patching {
    /// The index of the plan's capture that gets the metrics.
    pub(crate) capture: usize,
    pub(crate) replacement: Replacement,
    pub(crate) each: Each,
    pub(crate) metric: Metric,
    /// Why patched runs cannot enter at their layer, if they cannot.
    pub(crate) fallback: Option<&'static str>,
    /// A line of the grid for each patched site.
    pub(super) lines: Arc<[Line]>,
    /// The metric's group, and then for each line those of its site and of its entry.
    pub(super) groups: Arc<[SiteGroup]>,
    pub(super) hash: u64,
}

/// What takes the place of a row.
#[derive(Debug, Clone)]
pub(crate) enum Replacement {
    Prompt(Source),
    Zero,
    /// Each line's mean. The list is empty until a first pass has found them.
    Mean(Vec<Arc<[f32]>>),
}

/// What one cell of a line patches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Each {
    #[default]
    Token,
    Head,
    Layer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Metric {
    LogitDiff,
    Logprob,
    Kl,
}

#[derive(Debug)]
pub(super) struct Line {
    pub site: Site,
    /// It replaces the rows of each head in turn, or else whole rows.
    pub parts: Vec<Arc<[Intervention]>>,
    /// It writes the residual stream at the site's layer, if a run can begin there.
    pub entry: Option<Arc<[Intervention]>>,
}

/// What one prompt adds to the plan's patching.
#[derive(Debug, Clone)]
pub(super) struct PatchTask {
    pub plan: Arc<Patching>,
    /// The task's group that gets the metrics. Its reads say which tokens are patched.
    pub group: usize,
    pub source: Option<Arc<SourcePrompt>>,
    /// The tokens that the metric names.
    pub named: Arc<[Token]>,
}

/// A prompt's metrics without any patch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unpatched {
    /// That of the prompt itself.
    pub base: f32,
    /// That of the prompt which the rows come from, if there is one.
    pub source: Option<f32>,
}

impl Patching {
    /// The capture's name.
    pub(crate) const NAME: &str = "patch";

    /// `named` has as many tokens as the metric takes. `graph` is the session's.
    pub(crate) fn new(
        (model, graph): (&Model, &Graph),
        capture: usize,
        (sites, each): (Vec<Site>, Each),
        replacement: Replacement,
        (metric, named): (Metric, Vec<NamedToken>),
        obstacle: Option<&'static str>,
    ) -> Result<Self, String> {
        let find = |point, layer| {
            Site::point(model.graph().map_err(|it| it.to_string())?, point, layer).map_err(|it| it.to_string())
        };
        let kept = if metric == Metric::Kl { Kept::All } else { Kept::Tokens(named) };
        let readout = Readout::logits(model, true, metric != Metric::LogitDiff, kept)?;
        let mut groups = vec![SiteGroup::from([find(Point::FinalNorm, 0)?.with_readout(&Arc::new(readout))?])];
        let fallback = obstacle.or_else(|| entry_obstacle(model, graph));
        let (mut lines, mut hasher) = (Vec::new(), Sha256::new_with_prefix([each as u8]));
        for site in sites {
            Steering::check_site(&site)?;
            let parts = match site.heads().filter(|_| each == Each::Head) {
                Some(heads) => heads.iter().filter_map(|&head| site.clone().with_heads(vec![head])).collect(),
                None => vec![site.clone()],
            };
            let layer = site.label.layer.filter(|&layer| layer > 0 && fallback.is_none());
            let entry = layer.map(|layer| find(Point::ResidPre, layer)).transpose()?;
            site.hash_into(&mut hasher);
            groups.extend([&site, entry.as_ref().unwrap_or(&site)].map(|it| SiteGroup::from([it.clone()])));
            let parts = parts.into_iter().map(Intervention::replacing).collect();
            lines.push(Line { site, parts, entry: entry.map(Intervention::replacing) });
        }
        let (lines, groups) = (lines.into(), groups.into());
        Ok(Self { capture, replacement, each, metric, fallback, lines, groups, hash: short_hash(hasher) })
    }

    /// The capture whose frames are the metrics of patching these tokens.
    pub(crate) fn capture(&self, picks: Vec<Pick>) -> CapturePlan {
        let sites = self.lines.iter().map(|line| line.site.patched(&self.groups[0][0], self.each == Each::Head));
        // Unless each token is patched alone, every token reports the same values.
        let pool = (self.each != Each::Token).then_some(Pool::First);
        let tokens = Tokens::Selected { picks, skip_special: false, pool };
        CapturePlan { name: Self::NAME.into(), sites: sites.collect(), tokens }
    }

    /// If it needs the means of its sites, a capture for each that pools them over a prompt's `tokens`.
    pub(crate) fn captures_for_mean(&self, tokens: &Tokens) -> Option<Vec<CapturePlan>> {
        let (Replacement::Mean(_), Tokens::Selected { picks, .. }) = (&self.replacement, tokens) else { return None };
        let tokens = Tokens::Selected { picks: picks.clone(), skip_special: false, pool: Some(Pool::Mean) };
        let capture = |line: &Line| CapturePlan {
            name: Self::NAME.into(),
            sites: [line.site.clone()].into(),
            tokens: tokens.clone(),
        };
        Some(self.lines.iter().map(capture).collect())
    }

    /// Takes those means, which lie end to end.
    pub(crate) fn set_means(&mut self, mut means: &[f32]) {
        self.hash =
            short_hash(Sha256::new_with_prefix(self.hash.to_le_bytes()).chain_update(bytemuck::cast_slice(means)));
        let rows = self.lines.iter().map_while(|line| means.split_off(..line.site.width()).map(Arc::from));
        self.replacement = Replacement::Mean(rows.collect());
    }

    /// The read-out from which the metric follows.
    pub(super) fn readout(&self) -> Option<&Readout> {
        self.groups[0][0].readout()
    }
}

impl Metric {
    /// The metric of a run's read-out. `reference` is that of the run from which the divergence is measured.
    pub(super) fn of(self, values: &[f32], reference: &[f32]) -> f32 {
        match self {
            Self::LogitDiff => values[0] - values[1],
            Self::Logprob => values[0],
            Self::Kl => {
                let term = |(&own, &other): (&f32, &f32)| f64::from(other.exp() * (other - own));
                // Rounding can take it a little below 0.
                (values.iter().zip(reference).map(term).sum::<f64>() as f32).clamp(0.0, f32::INFINITY)
            }
        }
    }
}

/// Why a pass of this model cannot begin at a later layer, given only the residual stream there.
fn entry_obstacle(model: &Model, graph: &Graph) -> Option<&'static str> {
    let is_cut = |layer: usize| Point::ResidPre.find(graph, layer).is_ok_and(|(node, _)| graph.can_enter_at(node));
    if !matches!(graph.memory(), Memory::Plain | Memory::Sliding) {
        Some("the model has a recurrent state")
    } else if (0..model.layers()).any(|layer| Point::AttnK.find(graph, layer).is_err()) {
        Some("not every layer has keys and values of its own")
    } else if !(1..model.layers()).all(is_cut) {
        Some("later layers read more of the earlier ones than the residual stream")
    } else if !model.can_skip_nodes() {
        Some("that has not been tested on this device")
    } else {
        None
    }
}
