//! Checks `patch`, and resolves it against a model.

use super::capture::Resolver;
use super::cursor::Cursor;
use super::problem::Problem;
use super::spec::{Baseline, MetricSpec, PatchSpec, SelectorSpec, Shape, Spec};
use crate::engine::{CapturePlan, Each, EngineOptions, Metric, NamedToken, Patching, Plan, Point, Replacement, Site};

/// Checks the keys as far as that needs no model.
pub fn check(patch: &PatchSpec, spec: &Spec, root: &Cursor) {
    let at = root.key("patch");
    let others = [("generate", spec.generate.is_some()), ("score", spec.score.is_some())];
    root.forbid(&others, "with `patch`, which measures one pass over the prompt");
    for name in spec.capture.keys().filter(|name| name.eq_ignore_ascii_case(Patching::NAME)) {
        root.key("capture").key(name).refuse("`patch` writes patch.npy, so choose another name");
    }
    if patch.from.is_none() {
        at.report(at.key("from").problem("the key `from` is missing").help("write zero, mean or {template: TEXT}"));
    }
    match &*patch.metric {
        None => {
            let help = "write kl, {logprob: TOKEN} or {logit_diff: [TOKEN, TOKEN]}";
            at.report(at.key("metric").problem("the key `metric` is missing").help(help));
        }
        Some(MetricSpec::LogitDiff(tokens)) if tokens.len() != 2 => {
            at.key("metric").refuse("`logit_diff` takes two tokens")
        }
        _ => {}
    }
    if patch.tokens.iter().flat_map(Shape::items).any(|it| matches!(it, SelectorSpec::Plugin(_))) {
        at.key("tokens").refuse("a plugin cannot select the tokens to patch");
    }
}

impl Resolver<'_> {
    /// Returns the patching and its capture, which is to follow the plan's others. Returns None if a key has a problem.
    pub fn patching(
        &self,
        spec: &PatchSpec,
        (plan, session, knows_input): (&Plan, &EngineOptions, bool),
        at: &Cursor,
    ) -> Option<(Patching, CapturePlan)> {
        let (point, each) = (Point::from(spec.point()), Each::from(spec.each.unwrap_or_default()));
        // The embedding of media cannot be changed.
        let first = usize::from(point == Point::ResidPre && plan.prompts.media.projector.is_some());
        let usual = || {
            let having =
                Vec::from_iter((first..self.layers).filter(|&layer| Site::point(self.graph, point, layer).is_ok()));
            // If no layer has the point, the first says why.
            point.has_layers().then(|| if having.is_empty() { vec![0] } else { having })
        };
        let layers = spec.layers.as_ref().map(|it| self.layer_list(it, &at.key("layers"))).or_else(usual);
        let sites = at.keep(self.changed_sites(point, layers, (&spec.heads, &spec.units), at));
        let tokens = Option::clone(&spec.tokens).unwrap_or(Shape::Scalar(SelectorSpec::Prompt));
        let (picks, metric) = (self.picks(&tokens, &at.key("tokens")), at.keep(self.metric(spec.metric.as_ref()?, at)));
        let replacement = match spec.from.as_ref()? {
            Shape::Map(source) => Replacement::Prompt(self.source(source, &tokens, plan, at)?),
            Shape::Scalar(Baseline::Mean) if knows_input => Replacement::Mean(Vec::new()),
            Shape::Scalar(Baseline::Mean) => {
                at.key("from").refuse("`mean` needs the whole input, and here the prompts are not known in advance");
                return None;
            }
            _ => Replacement::Zero,
        };
        let (sites, metric) = (sites.filter(|sites| !sites.is_empty())?, metric?);
        if each == Each::Head && !sites.iter().all(|site| site.heads().is_some() && site.heads() == sites[0].heads()) {
            let problem = at.key("each").problem("`each: head` needs a point with the same heads in every layer");
            at.report(problem.help("attn_q, attn_k, attn_v and attn_z have heads, unless `units` is set"));
            return None;
        }
        let obstacles = [
            (!session.is_fast(), "`session.fast` is false"),
            (!plan.steer.is_empty(), "the pipeline has steering"),
            (plan.prompts.media.projector.is_some(), "the model has a projector"),
        ];
        let obstacle = obstacles.into_iter().find_map(|(applies, why)| applies.then_some(why));
        let graph = (self.model, self.session_graph);
        let patching = Patching::new(graph, plan.captures.len(), (sites, each), replacement, metric, obstacle);
        let patching = at.keep(at.check(patching))?;
        let capture = patching.capture(picks);
        Some((patching, capture))
    }

    fn metric(&self, spec: &MetricSpec, at: &Cursor) -> Result<(Metric, Vec<NamedToken>), Problem> {
        let (key, tokens) = spec.tokens();
        let named = || self.tokens(tokens, &at.key("metric").key(key));
        Ok(match spec {
            MetricSpec::LogitDiff(_) => (Metric::LogitDiff, named()?),
            MetricSpec::Logprob(_) => (Metric::Logprob, named()?),
            MetricSpec::Kl => (Metric::Kl, Vec::new()),
        })
    }
}
