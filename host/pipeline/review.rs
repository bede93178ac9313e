//! Finds all of a pipeline's problems at once.
//!
//! Loading stops at the first. So we mend or remove what it points at, load again, and keep quiet about
//! what merely follows from a removal.

use std::path::Path;

use super::spec::SelectorSpec;
use super::yaml::{Node, Shape};
use super::{Pipeline, Problem, Sources};
use crate::prompt::{Columns, Template, column, missing_column};

const MAX_PROBLEMS: usize = 100;
/// Stands in for a model that is wrongly named, so that the rest can be looked at.
const NO_MODEL: &str = "model.source=hf:no/model";

/// What is left of a pipeline without its problems.
pub struct Reviewed<T> {
    /// In the order found.
    pub problems: Vec<Problem>,
    /// What `examine` made of the rest.
    pub rest: Option<(Pipeline, T)>,
    /// Whether the rest has all of `prompts` as it was written.
    pub has_its_prompts: bool,
}

impl Pipeline {
    /// Loads a pipeline and passes it to `examine`, again and again until neither finds a problem.
    /// `examine` is also told whether the pipeline's model is the one that was written.
    pub fn review<T>(
        path: &Path,
        overrides: &[String],
        mut examine: impl FnMut(&Self, bool) -> Result<T, Problem>,
    ) -> Reviewed<T> {
        let (sources, mut reviewed) =
            (Sources::default(), Reviewed { problems: Vec::new(), rest: None, has_its_prompts: true });
        let text = sources.read_text(path).map_err(Problem::new);
        let mut root = match text.and_then(|text| Node::parse(path.display().to_string(), &text)) {
            Ok(root) => root,
            Err(problem) => return Reviewed { problems: vec![problem], ..reviewed },
        };
        reviewed.problems.extend(overrides.iter().filter_map(|assignment| root.set(assignment).err()));

        let (mut removed, mut has_model) = (Vec::<Vec<String>>::new(), true);
        for _ in 0..MAX_PROBLEMS {
            let loaded = Self::of_tree(path, root.clone(), sources.clone());
            let problem = match loaded.and_then(|pipeline| Ok((examine(&pipeline, has_model)?, pipeline))) {
                Ok((examined, pipeline)) => {
                    reviewed.rest = Some((pipeline, examined));
                    break;
                }
                Err(problem) => problem,
            };
            let mended = problem.place.as_ref().and_then(|place| root.mend(place, problem.clues.guess.as_deref()));
            let is_above_a_removal = |paths: &Vec<Vec<String>>| {
                paths.iter().any(|path| removed.iter().any(|old| old.len() > path.len() && old.starts_with(path)))
            };
            let is_caused = removed.iter().flatten().any(|key| problem.clues.causes.contains(key));

            if !(is_caused || mended.as_ref().is_some_and(is_above_a_removal)) {
                reviewed.problems.push(problem.clone());
            }
            let lost = |keys: &[&str]| mended.iter().flatten().any(|path| path == keys);
            if lost(&["model"]) || lost(&["model", "source"]) || problem.clues.causes == ["model"] {
                if !std::mem::take(&mut has_model) || root.set(NO_MODEL).is_err() {
                    break;
                }
            } else if mended.is_none() {
                break;
            }
            removed.extend(mended.into_iter().flatten());
        }
        reviewed.has_its_prompts = removed.iter().all(|path| path[0] != "prompts");

        reviewed
    }

    /// A problem for each key that needs a column which this row lacks.
    pub fn missing_columns(&self, columns: &Columns) -> Vec<Problem> {
        let at =
            |keys: &[String], message: String| self.problem(&Vec::from_iter(keys.iter().map(String::as_str)), message);
        let templates = self.templates().into_iter();
        let mut problems =
            Vec::from_iter(templates.filter_map(|(keys, it)| Some(at(&keys, it.render(columns).err()?.to_string()))));
        for (key, name) in [("id", &self.spec.prompts.id), ("messages", &self.spec.prompts.messages)] {
            let missing = name.as_deref().filter(|name| column(columns, name).is_none());
            problems.extend(missing.map(|name| self.problem(&["prompts", key], missing_column(&[name], columns))));
        }
        problems
    }

    /// Every template over a row's columns, with the keys that lead to it.
    pub(super) fn templates(&self) -> Vec<(Vec<String>, Template)> {
        let (prompts, mut found) = (&self.spec.prompts, Vec::new());
        let mut add = |keys: &[&str], source: &str| {
            found.extend(
                Template::new(source).ok().map(|template| (keys.iter().map(|&key| key.to_owned()).collect(), template)),
            );
        };
        prompts.template.iter().for_each(|source| add(&["prompts", "template"], source));
        if let Some(Shape::Map(chat)) = &prompts.chat {
            chat.system.iter().for_each(|source| add(&["prompts", "chat", "system"], source));
            chat.reply.iter().for_each(|source| add(&["prompts", "chat", "reply"], source));
        }
        for (index, source) in prompts.media.iter().flat_map(Shape::as_slice).enumerate() {
            add(&["prompts", "media", &index.to_string()], source);
        }
        let captures = self.spec.capture.iter().map(|(name, it)| ("capture", name, &it.tokens));
        for (key, name, tokens) in captures.chain(self.spec.steer.iter().map(|(name, it)| ("steer", name, &it.tokens)))
        {
            for (index, selector) in tokens.iter().flat_map(Shape::items).enumerate() {
                if let SelectorSpec::Text(source) = selector {
                    add(&[key, name, "tokens", &index.to_string()], source);
                }
            }
        }
        found
    }
}
