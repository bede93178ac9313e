//! Mistakes in a pipeline, their places, and the list in which they are collected.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// Checking stops after this many problems.
const MAX_PROBLEMS: usize = 100;

/// Where a part of a pipeline came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Yaml,
    Override,
    /// A value that was given to `Pipeline::from_value`. It has no text.
    Value,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Text {
    pub origin: Origin,
    /// The file's path, `--set`, or a value's key path.
    pub name: String,
    pub content: String,
}

/// Where a [`Problem`] is. It prints as `pipeline.yaml:7`, or as `pipeline.capture.x.layers` if the pipeline was
/// given as values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    pub(crate) text: Arc<Text>,
    pub(crate) bytes: Range<usize>,
}

impl Place {
    /// The 1-based line of the YAML or the override. None if the pipeline was given as values.
    pub fn line(&self) -> Option<usize> {
        let breaks = self.text.content.bytes().take(self.bytes.start).filter(|&byte| byte == b'\n');
        (self.text.origin != Origin::Value).then(|| 1 + breaks.count())
    }

    /// The text that the problem points at, which may be empty.
    pub fn excerpt(&self) -> &str {
        &self.text.content[self.bytes.clone()]
    }

    pub(crate) fn is_override(&self) -> bool {
        self.text.origin == Origin::Override
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text.name)?;
        self.line().map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

/// A mistake in a pipeline or in a file that it names.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// What is wrong.
    pub message: String,
    /// What is allowed, or what to do.
    pub help: Option<String>,
    /// Where it is in the pipeline. None if it is in no one place, as when the file cannot be read.
    pub place: Option<Place>,
    /// The key path that was being checked. Empty for problems of syntax and of types.
    pub(crate) keys: Vec<String>,
}

impl Problem {
    pub(super) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), help: None, place: None, keys: Vec::new() }
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Sets the place, unless the problem has a more exact one already.
    pub(super) fn at(self, place: &Place) -> Self {
        Self { place: self.place.or_else(|| Some(place.clone())), ..self }
    }

    /// Sets the help to what could be written instead of `found`, leading with a near miss.
    pub(super) fn choices<S: AsRef<str>>(self, found: &str, choices: &[S]) -> Self {
        let guess = crate::prompt::near_miss(found, choices.iter().map(S::as_ref));
        let guess = guess.map(|choice| format!("did you mean `{choice}`? ")).unwrap_or_default();
        let all: Vec<_> = choices.iter().map(|choice| format!("`{}`", choice.as_ref())).collect();
        self.help(format!("{guess}allowed here: {}", if all.is_empty() { "nothing".into() } else { all.join(", ") }))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.iter().try_for_each(|place| write!(f, "{place}: "))?;
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, " ({help})"))
    }
}

impl std::error::Error for Problem {}

/// The problems found so far. A check adds its problem here, leaves out what is wrong, and goes on.
#[derive(Debug, Default)]
pub struct Problems(RefCell<Vec<Problem>>);

impl Problems {
    /// Runs `check`, and returns the first problem that it adds, or else its own result.
    pub(super) fn first<T>(check: impl FnOnce(&Self) -> Result<T, Problem>) -> Result<T, Problem> {
        let problems = Self::default();
        let result = check(&problems);
        problems.0.into_inner().into_iter().next().map_or(result, Err)
    }

    pub(crate) fn add(&self, problem: Problem) {
        if !self.is_full() && !self.0.borrow().contains(&problem) {
            self.0.borrow_mut().push(problem);
        }
    }

    /// Returns the value, or adds the problem and returns None.
    pub(crate) fn keep<T>(&self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.add(problem)).ok()
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.borrow().len() >= MAX_PROBLEMS
    }

    /// Whether a check has failed at this key path, inside it, or at a key that contains it.
    pub(super) fn overlaps(&self, keys: &[String]) -> bool {
        let overlaps = |it: &Problem| !it.keys.is_empty() && it.keys.iter().zip(keys).all(|(a, b)| a == b);
        self.0.borrow().iter().any(overlaps)
    }

    /// The problems in the order found. One that YAML aliases have copied to several keys is listed once.
    pub(super) fn into_vec(self) -> Vec<Problem> {
        let mut distinct = Vec::<Problem>::new();
        for problem in self.0.into_inner() {
            if !distinct.iter().any(|it| (&it.message, &it.place) == (&problem.message, &problem.place)) {
                distinct.push(problem);
            }
        }
        distinct
    }
}
