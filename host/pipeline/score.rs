//! Checks `score`, and resolves it against a model.

use super::cursor::Cursor;
use super::problem::Problem;
use super::spec::{ScoreSpec, Shape};
use crate::engine::{Choices, Scoring};
use crate::llama::Model;
use crate::prompt::Template;

/// Checks the keys as far as that needs no model.
pub fn check(spec: &ScoreSpec, at: &Cursor) {
    if spec.choices.is_none() && !at.has_problem() {
        at.forbid(&[("correct", spec.correct.is_some())], "without `choices`");
        if *spec.prompt != Some(true) {
            at.report(at.problem("nothing is scored").help("set `prompt: true`, or give `choices`"));
        }
    }
    if matches!(&*spec.choices, Some(Shape::List(list)) if !(1..=Scoring::MOST_CHOICES).contains(&list.len())) {
        at.key("choices").refuse(format!("there must be from 1 to {} choices", Scoring::MOST_CHOICES));
    }
}

pub fn scoring(spec: &ScoreSpec, model: &Model, at: &Cursor) -> Result<Scoring, Problem> {
    let choices = match &*spec.choices {
        Some(Shape::Map(written)) => Choices::Column(written.column.clone()),
        Some(Shape::List(list)) => {
            let compile = |(index, source): (usize, &String)| at.key("choices").key(index).check(Template::new(source));
            Choices::Templates(at.keep_all(list.iter().enumerate().map(compile)))
        }
        _ => Choices::Templates(Vec::new()),
    };
    let correct = spec.correct.as_ref().and_then(|source| at.keep(at.key("correct").check(Template::new(source))));
    at.check(Scoring::new(model, spec.prompt.unwrap_or(false), choices, correct))
}
