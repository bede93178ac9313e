//! A key path in the pipeline, at which checks report their problems.

use super::problem::{Problem, Problems};
use super::spec::{List, Shape};
use super::yaml::Node;

#[derive(Clone)]
pub struct Cursor<'a> {
    root: &'a Node,
    problems: &'a Problems,
    keys: Vec<String>,
}

impl<'a> Cursor<'a> {
    pub fn new(root: &'a Node, problems: &'a Problems) -> Self {
        Self { root, problems, keys: Vec::new() }
    }

    /// Steps down to a key or a list's index, which need not have been written.
    pub fn key(&self, key: impl ToString) -> Self {
        Self { keys: [&self.keys[..], &[key.to_string()]].concat(), ..*self }
    }

    /// The one item or the list of items that is written here, each with its cursor.
    pub fn each<'s, T>(&self, written: &'s Shape<T, List<T>, T>) -> impl Iterator<Item = (&'s T, Self)> {
        let is_list = matches!(written, Shape::List(_));
        written.items().iter().zip((0..).map(move |index| if is_list { self.key(index) } else { self.clone() }))
    }

    /// Makes a problem at this key. It is not reported yet.
    pub fn problem(&self, message: impl ToString) -> Problem {
        self.place(Problem::new(message))
    }

    pub fn place(&self, problem: Problem) -> Problem {
        Problem { keys: self.keys.clone(), ..problem.at(self.root.place_of(&self.keys)) }
    }

    /// Turns a result's error into a problem at this key.
    pub fn check<T>(&self, result: Result<T, impl ToString>) -> Result<T, Problem> {
        result.map_err(|error| self.problem(error))
    }

    /// Whether a problem was found at this key, inside it, or at a key that contains it. Once the list of problems
    /// is full, every key counts as wrong.
    pub fn has_problem(&self) -> bool {
        self.is_full() || self.problems.overlaps(&self.keys) || self.root.is_broken_at(&self.keys)
    }

    /// Whether so many problems were found that checking should stop.
    pub fn is_full(&self) -> bool {
        self.problems.is_full()
    }

    /// Adds a problem to the list, unless its key has one already, from which it probably follows.
    pub fn report(&self, problem: Problem) {
        if !(Self { keys: problem.keys.clone(), ..*self }).has_problem() {
            self.problems.add(problem);
        }
    }

    /// Reports a problem at this key.
    pub fn refuse(&self, message: impl ToString) {
        self.report(self.problem(message));
    }

    /// Returns the value, or reports the problem and returns None.
    pub fn keep<T>(&self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.report(problem)).ok()
    }

    /// Collects the values, and reports the problems.
    pub fn keep_all<T, C: FromIterator<T>>(&self, results: impl IntoIterator<Item = Result<T, Problem>>) -> C {
        results.into_iter().take_while(|_| !self.is_full()).filter_map(|result| self.keep(result)).collect()
    }

    /// Refuses each key that is paired with `true`, since it would have no effect.
    pub fn forbid(&self, keys: &[(&str, bool)], reason: &str) {
        for (key, _) in keys.iter().filter(|(_, is_written)| *is_written && !self.is_full()) {
            self.key(key).refuse(format!("`{key}` cannot be used {reason}"));
        }
    }

    /// Refuses each name that could not safely name a file, or that differs from another only in case.
    pub fn check_names<'n>(&self, names: impl IntoIterator<Item = &'n String>) {
        let mut seen = std::collections::HashSet::new();
        for name in names.into_iter().take_while(|_| !self.is_full()) {
            let at = self.key(name);
            if !(1..=100).contains(&name.len()) || !name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
                at.report(at.problem(format!("`{name}` cannot name a file")).help("use letters, digits, `_` and `-`"));
            } else if !seen.insert(name.to_lowercase()) {
                at.refuse(format!("`{name}` differs from another name only in case"));
            }
        }
    }
}
