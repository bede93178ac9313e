//! Finds each prompt's class and group.

use std::collections::HashMap;
use std::path::PathBuf;

use indexmap::IndexSet;

use super::unfit;
use crate::engine::Outcome;
use crate::output::{Error, Manifest};
use crate::pipeline::Input;
use crate::prompt::{Columns, Variants, cell_text, column, missing_column};

/// Pairs of labels of which the first is plainly the positive one.
const PAIRS: [[&str; 2]; 6] =
    [["1", "0"], ["1", "-1"], ["true", "false"], ["yes", "no"], ["positive", "negative"], ["pos", "neg"]];

/// Which columns hold a run's labels and groups.
#[derive(Debug, Clone, Default, serde::Deserialize)]
pub struct Labelling {
    /// The column that holds the labels.
    pub label: String,
    /// The positive label; all others are negative. Default: the first of a pair such as 1 and 0, or true and false.
    pub positive: Option<String>,
    /// A column whose equal values keep prompts together.
    pub group: Option<String>,
    /// A file whose records are joined to the run's by id. Its columns take precedence over the run's.
    pub file: Option<PathBuf>,
}

/// Looks up a prompt's columns, in the run's results or in a joined file.
pub(super) struct ColumnLookup {
    joined: Option<(PathBuf, HashMap<String, Columns>)>,
    /// The column whose equal values keep prompts together. By default the variants of one record stay together.
    group: Option<String>,
}

impl ColumnLookup {
    pub fn new(labelling: &Labelling, manifest: &Manifest) -> Result<Self, Error> {
        let group = labelling.group.clone().or(manifest.has_variants().then(|| Variants::ROW.into()));
        let Some(path) = &labelling.file else { return Ok(Self { joined: None, group }) };
        let key = manifest.pipeline["prompts"]["id"].as_str().unwrap_or("id");
        let input = Input::of_file(path, &[key.to_owned(), "id".into(), labelling.label.clone()]).map_err(unfit)?;
        let mut rows = HashMap::new();
        for record in input.records() {
            let record = record.map_err(unfit)?;
            let id = column(&record.columns, key).or_else(|| column(&record.columns, "id"));
            let id =
                id.ok_or_else(|| unfit(format!("{}: {}", record.origin, missing_column(&[key], &record.columns))))?;
            let id = cell_text(id).trim().to_owned();
            if rows.insert(id.clone(), record.columns.clone()).is_some_and(|earlier| earlier != record.columns) {
                return Err(unfit(format!("{}: an earlier row has the id {id:?} too", record.origin)));
            }
        }
        Ok(Self { joined: Some((path.clone(), rows)), group })
    }

    /// The name of a prompt's group. Without groups, that is its number, or its row's if it is one of several samples.
    pub fn group(&self, outcome: &Outcome) -> Result<String, Error> {
        self.group
            .as_ref()
            .map_or(Ok(outcome.row.unwrap_or(outcome.prompt).to_string()), |name| self.text(outcome, name))
    }

    /// A prompt's value in a column, without spaces around it.
    pub fn text(&self, outcome: &Outcome, name: &str) -> Result<String, Error> {
        let fault = |problem: String| unfit(format!("prompt {}: {problem}", outcome.prompt));
        let id = cell_text(&outcome.id);
        let row = match &self.joined {
            None => &outcome.columns,
            Some(_) if id.is_empty() => return Err(fault("it has no id to join labels on; set `prompts.id`".into())),
            Some((path, rows)) => {
                rows.get(id.trim()).ok_or_else(|| fault(format!("{} has no row with the id {id:?}", path.display())))?
            }
        };
        let value = column(row, name).or_else(|| column(&outcome.columns, name));
        match cell_text(value.ok_or_else(|| fault(missing_column(&[name], row)))?).trim() {
            "" => Err(fault(format!("its `{name}` is empty"))),
            text => Ok(text.to_owned()),
        }
    }
}

/// Normalises a label's spelling: `TRUE` becomes `true`, and `1.0` becomes `1`.
pub(super) fn canonical(label: &str) -> String {
    let label = label.trim();
    let number = label.parse::<f64>().ok().filter(|number| number.abs() < 1e15);
    number.map_or_else(|| label.to_lowercase(), |number| (number + 0.0).to_string())
}

/// Chooses the positive label among canonical `labels`. Fails if there is no obvious or requested one.
pub(super) fn positive(labels: &IndexSet<String>, labelling: &Labelling) -> Result<String, Error> {
    let shown =
        Vec::from_iter(labels.iter().take(12).map(|label| format!("{:?}", &label[..label.floor_char_boundary(40)])))
            .join(", ");
    let has = format!("`{}` holds {shown}{}", labelling.label, if labels.len() > 12 { " and more" } else { "" });
    let pair = PAIRS.iter().find(|pair| labels.len() == 2 && pair.iter().all(|&label| labels.contains(label)));
    match labelling.positive.as_deref().map(canonical) {
        _ if labels.len() < 2 => Err(unfit(format!("two classes are needed, and {has} alone"))),
        Some(chosen) if labels.contains(&chosen) => Ok(chosen),
        Some(chosen) => Err(unfit(format!("no prompt is labelled {chosen:?}; {has}"))),
        None => pair.map(|pair| pair[0].to_owned()).ok_or_else(|| unfit(format!("{has}; choose one with --positive"))),
    }
}
