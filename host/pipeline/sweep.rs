//! `sweep`: one run for each combination of the listed values.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::cursor::Cursor;
use super::problem::{Problem, Problems};
use super::spec::{List, Named, Opt};
use super::yaml::Node;

const MAX_RUNS: usize = 1000;

#[derive(Debug, Clone)]
pub struct Sweep {
    /// The pipeline as written, with its `sweep`.
    pub root: Node,
    /// No list is empty.
    lists: IndexMap<String, Vec<Json>>,
}

impl Sweep {
    /// Removes `sweep` from the tree. Returns None if it has no sound key.
    pub fn take(root: &mut Node, problems: &Problems) -> Option<Self> {
        let written: Opt<Named<List<Json>>> = problems.keep(root.get_mut("sweep")?.deserialize(problems))?;
        let (written, at) = (written.0.unwrap_or_default(), Cursor::new(root, problems).key("sweep"));
        let list = |(index, (key, list)): (usize, (&String, &List<Json>))| {
            let is_within =
                |other: &str| other.strip_prefix(key.as_str()).is_some_and(|rest| rest.starts_with(['.', '=']));
            let (path, at) = (Vec::from_iter(key.split('.')), at.key(key));
            if list.is_empty() {
                Err(at.problem("the list is empty"))
            } else if path[0] == "sweep" || path.starts_with(&["output", "dir"]) || key == "output" {
                Err(at.problem(format!("`{key}` cannot be swept")))
            } else if let Some(earlier) = written.keys().take(index).find(|other| is_within(other)) {
                Err(at.problem(format!("this would undo `{earlier}`")).help("put it first"))
            } else if let Some(set) = root.find_place(&|node| node.override_text().is_some_and(is_within)) {
                let problem = Problem::new(format!("`{key}` is swept, so this would have no effect"));
                Err(at.place(problem.at(set).help("add --set sweep=null")))
            } else {
                Ok((key.clone(), list.to_vec()))
            }
        };
        let mut sweep = Self { root: root.clone(), lists: at.keep_all(written.iter().enumerate().map(list)) };
        if sweep.runs() > MAX_RUNS {
            at.refuse(format!("the sweep has {} combinations, and the limit is {MAX_RUNS}", sweep.runs()));
            sweep.lists.values_mut().for_each(|list| list.truncate(1));
        }
        root.take_lists("sweep");
        Some(sweep).filter(|sweep| !sweep.lists.is_empty())
    }

    pub fn runs(&self) -> usize {
        self.lists.values().fold(1, |count, list| count.saturating_mul(list.len()))
    }

    /// For each key, the index of its value in a run. The last key changes fastest.
    fn choices(&self, mut run: usize) -> Vec<usize> {
        let mut choices = vec![0; self.lists.len()];
        for (choice, list) in choices.iter_mut().zip(self.lists.values()).rev() {
            (*choice, run) = (run % list.len(), run / list.len());
        }
        choices
    }

    pub fn values(&self, run: usize) -> IndexMap<String, Json> {
        let lists = self.lists.iter().zip(self.choices(run));
        lists.map(|((key, list), choice)| (key.clone(), list[choice].clone())).collect()
    }

    /// The tree of one run: its values are set, and it has no `sweep`.
    pub fn tree(&self, run: usize, problems: &Problems) -> Node {
        let mut root = self.root.clone();
        let mut lists = root.take_lists("sweep");
        lists.retain(|(key, _)| key.text().is_some_and(|key| self.lists.contains_key(key)));
        for ((key, mut items), choice) in lists.into_iter().zip(self.choices(run)) {
            problems.keep(root.set_at(&key, items.swap_remove(choice)));
        }
        root
    }
}
