//! Checking a pipeline against its model, which gives the engine's plan.

use std::cell::LazyCell;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::cursor::Cursor;
use super::load::Pipeline;
use super::model::{Companions, check_weights};
use super::problem::{Problem, Problems};
use super::sources::Folder;
use super::{capture, draft, generate, manifest, prompts, score, session, steer};
use crate::engine::{EngineOptions, Plan};
use crate::llama::{Draft, Model};
use crate::output::{CaptureInfo, Files, PatchInfo};
use crate::prompt::{ChatUse, answer_header};

/// A pipeline resolved against its model.
#[derive(Debug, Clone)]
pub struct Resolved {
    /// What each job does.
    pub plan: Arc<Plan>,
    /// How the engine batches.
    pub session: EngineOptions,
    /// The source of guesses for speculative decoding.
    pub draft: Option<Draft>,
    /// The arrays of a run folder, in the plan's order.
    pub captures: IndexMap<String, CaptureInfo>,
    /// The SHA-256 of each file that resolving read, in order.
    pub files: Vec<String>,
    /// The pipeline as the manifest stores it. It does the same again when it is run from any folder.
    pub record: Json,
}

impl Resolved {
    /// Changes the seed. Does nothing if the pipeline does not generate.
    pub(crate) fn reseed(&mut self, seed: u64) {
        if let Some(generation) = &mut Arc::make_mut(&mut self.plan).generate {
            Arc::make_mut(generation).seed = seed;
            self.record["generate"]["seed"] = seed.into();
        }
    }
}

impl Pipeline {
    /// Checks layers, points, tensors and session settings against the model, and returns the first problem.
    #[doc(hidden)]
    pub fn resolve(&self, model: &Model, companions: &Companions) -> Result<Resolved, Problem> {
        Problems::first(|problems| self.resolve_into(model, companions, problems))
    }

    /// Checks only `model` and `session` against the model. Returns their keys as a manifest records them, so that they
    /// mean the same in any working folder.
    #[cfg(feature = "python")]
    pub(crate) fn resolve_model(&self, model: &Model) -> Result<Json, Problem> {
        Problems::first(|problems| {
            let at = Cursor::new(&self.root, problems);
            self.check_model(model, &at);
            session::options(&self.spec.session, model, None, &at.key("session"));
            let record = manifest::record(&self.spec, self.model(), self.folder().path);
            Ok(serde_json::json!({"model": record["model"], "session": record["session"]}))
        })
    }

    /// Checks the keys that can only be judged once the model has been found.
    fn check_model(&self, model: &Model, root: &Cursor) {
        check_weights(self.model(), self.spec.model.weights.is_some(), &root.key("model"));
        let draft = self.spec.generate.as_ref().and_then(|generate| generate.draft.as_ref());
        if let Some((helper, draft)) = self.model().helper.as_ref().zip(draft) {
            check_weights(helper, draft.weights.is_some(), &root.key("generate").key("draft"));
        }
        if let Some(expected) = &*self.spec.model.architecture {
            root.keep(root.key("model").key("architecture").check(model.require_architecture(expected)));
        }
    }

    /// Leaves out what is wrong, and adds to `problems`. Fails only if the model's graph cannot be built.
    pub(super) fn resolve_into(
        &self,
        model: &Model,
        companions: &Companions,
        problems: &Problems,
    ) -> Result<Resolved, Problem> {
        let (spec, at) = (&self.spec, Cursor::new(&self.root, problems));
        let sources = self.folder().sources.branch();
        let folder = Folder { sources: &sources, ..self.folder() };
        self.check_model(model, &at);
        let graph = at.key("model").key("source").check(model.graph())?;
        let (at_generate, at_prompts) = (at.key("generate"), at.key("prompts"));
        let draft = spec.generate.as_ref().and_then(|generate| generate.draft.as_ref());
        let draft = draft.and_then(|written| draft::draft(written, model, companions, &at_generate.key("draft")));
        let session = session::options(&spec.session, model, draft.as_ref(), &at.key("session"));

        let (dtype, on_error) = (spec.output.dtype.into(), spec.on_error.into());
        let mut plan = Plan { prompts: self.recipe.clone(), dtype, on_error, ..Plan::default() };
        plan.prompts.chat = at.keep(prompts::chat(&spec.prompts, model, folder, &at_prompts)).unwrap_or_default();
        plan.prompts.media = prompts::media(spec, companions, session.ubatch, folder, &at);
        plan.prompts.window =
            at.keep(prompts::window(&spec.prompts, model, session.context(model), &at_prompts)).flatten();
        if let Some(written) = &*spec.generate {
            let template = match &plan.prompts.chat {
                ChatUse::Always(chat) => Some(chat.template.source().to_owned()),
                _ => model.chat_template(false),
            };
            let mut generation = generate::generation(written, model, template.as_deref(), folder, &at_generate);
            if let (Ok(generation), ChatUse::Always(chat)) = (&mut generation, &plan.prompts.chat)
                && chat.thinking == Some(false)
                && generation.thinking.as_ref().is_some_and(|it| answer_header(&it.markers.open).is_some())
            {
                generation.limit_thoughts(0);
            }
            plan.generate = at.keep(generation).map(Arc::new);
        }
        plan.score =
            spec.score.as_ref().and_then(|it| at.keep(score::scoring(it, model, &at.key("score")))).map(Arc::new);
        let (context, so_far) = (session.context(model), plan.clone());
        let longest = LazyCell::new(|| self.longest_sequence(&so_far, model, context));
        let resolver = capture::Resolver {
            model,
            graph,
            session_graph: at.key("session").check(model.graph_for(session.arithmetic(model)))?,
            layers: model.layers(),
            generates: spec.generate.is_some() || at_generate.has_problem(),
            has_projector: companions.projector.is_some() || at.key("model").key("projector").has_problem(),
            folder,
            saes: &companions.saes,
            context,
            longest_sequence: &|| Result::clone(&longest),
        };
        // Steering takes a choice's tokens for generated ones.
        let has_choices = spec.score.as_ref().is_some_and(|score| score.choices.is_some());
        let for_steering = capture::Resolver { generates: resolver.generates || has_choices, ..resolver };
        for (name, written) in spec.steer.iter().take_while(|_| !problems.is_full()) {
            let at = at.key("steer").key(name);
            let steering = steer::steering(name, written, (&for_steering, &plan), &self.functions, &at);
            plan.steer.extend(steering);
        }
        let mut captures = IndexMap::new();
        for (name, written) in spec.capture.iter().take_while(|_| !problems.is_full()) {
            let Some(capture) = at.keep(resolver.capture(name, written, &at.key("capture").key(name))) else {
                continue;
            };
            let array = written.save.unwrap_or(true);
            let files = Files { array, index: written.index.unwrap_or(array) };
            captures.insert(name.clone(), CaptureInfo::new(&capture, plan.dtype, files));
            plan.captures.push(capture);
        }
        let circumstances = (&plan, &session, !self.is_given_records);
        let patch = spec.patch.as_ref().and_then(|written| resolver.patching(written, circumstances, &at.key("patch")));
        if let Some((patching, capture)) = patch {
            let info = CaptureInfo::new(&capture, plan.dtype, Files { array: true, index: true });
            captures.insert(capture.name.clone(), CaptureInfo { patch: Some(PatchInfo::new(&patching)), ..info });
            plan.captures.push(capture);
            plan.patch = Some(Arc::new(patching));
        }
        let record = manifest::record(spec, self.model(), folder.path);
        let files = self.folder().sources.join(&sources);
        Ok(Resolved { plan: Arc::new(plan), session, draft, captures, files, record })
    }
}
