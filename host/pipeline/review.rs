//! Loading and resolving a pipeline for `tapline check`, which wants every problem and not only the first.

use std::path::Path;

use super::cursor::Cursor;
use super::load::{self, Pipeline};
use super::model::Companions;
use super::plugins;
use super::problem::{Problem, Problems};
use super::resolve::Resolved;
use super::sources::Sources;
use crate::llama::Model;

/// A pipeline whose wrong parts are left out, and the problems found so far.
pub struct Review {
    pub(crate) pipeline: Pipeline,
    pub(crate) problems: Problems,
}

impl Pipeline {
    /// Like [`load`](Self::load), but goes on after a problem. Fails if the file holds no YAML mapping.
    #[doc(hidden)]
    pub fn review(path: &Path, overrides: &[String]) -> Result<Review, Vec<Problem>> {
        let (sources, problems) = (Sources::default(), Problems::default());
        let built = load::read(path, &sources).and_then(|root| Self::build(path, root, overrides, &sources, &problems));
        match problems.keep(built) {
            Some(pipeline) => Ok(Review { pipeline, problems }),
            None => Err(problems.into_vec()),
        }
    }
}

impl Review {
    /// Whether a problem was found at this key path, inside it, or at a key that contains it.
    pub(crate) fn has_problem(&self, keys: &[&str]) -> bool {
        keys.iter().fold(Cursor::new(&self.pipeline.root, &self.problems), |at, key| at.key(key)).has_problem()
    }

    /// Like [`Pipeline::resolve`], but goes on after a problem. Captures and steerings that cannot be resolved are
    /// left out of the pipeline too, so that its indices are those of the plan.
    pub fn resolve(&mut self, model: &Model, companions: &Companions) -> Option<Resolved> {
        let resolved = self.problems.keep(self.pipeline.resolve_into(model, companions, &self.problems))?;
        let spec = &mut self.pipeline.spec;
        let captures = spec.capture.len() + usize::from(spec.patch.is_some());
        if (captures, spec.steer.len()) != (resolved.captures.len(), resolved.plan.steer.len()) {
            spec.patch.take_if(|_| resolved.plan.patch.is_none());
            spec.capture.retain(|name, _| resolved.captures.contains_key(name));
            spec.steer.retain(|name, _| resolved.plan.steer.iter().any(|steering| steering.describe().0 == name));
            self.rewire();
        }
        Some(resolved)
    }

    /// Adds the problems in the keys of the sweep's later runs. Those of this model are resolved against it.
    pub(crate) fn resolve_sweep(&self, model: &Model, companions: &Companions) {
        let Some(sweep) = &self.pipeline.sweep else { return };
        for run in 1..sweep.runs() {
            let problems = Problems::default();
            let pipeline = problems.keep(self.pipeline.of_run(sweep, run, &problems));
            if let Some(pipeline) = pipeline.filter(|it| it.model() == self.pipeline.model()) {
                problems.keep(pipeline.resolve_into(model, companions, &problems));
            }
            problems.into_vec().into_iter().for_each(|problem| self.problems.add(problem));
        }
    }

    /// Adds a problem under `plugins.NAME`, and leaves that plugin out. Returns false if the problem is elsewhere.
    pub(crate) fn reject_plugin(&mut self, problem: Problem) -> bool {
        let plugins = &mut self.pipeline.spec.plugins;
        let removed =
            matches!(&problem.keys[..], [key, name, ..] if key == "plugins" && plugins.shift_remove(name).is_some());
        self.problems.add(problem);
        self.rewire();
        removed
    }

    /// Finds the plugins' uses anew after something was left out. What goes wrong here only follows from that.
    fn rewire(&mut self) {
        let (pipeline, ignored) = (&mut self.pipeline, Problems::default());
        pipeline.spec.plugins.retain(|name, _| pipeline.wiring.plugins.iter().any(|plugin| plugin.name == *name));
        pipeline.wiring =
            plugins::wiring(&pipeline.spec, pipeline.folder().path, &Cursor::new(&pipeline.root, &ignored));
    }

    /// The problems in the order found.
    pub fn finish(self) -> Vec<Problem> {
        self.problems.into_vec()
    }
}
