//! A sweep's folder: a run folder for each point, `sweep.json` and `summary.csv`.

use std::path::{Component, Path};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::manifest::read_versioned;
use super::{Error, Manifest};

/// `sweep.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SweepSummary {
    /// The version of the layout: [`Manifest::FORMAT`].
    pub format: u32,
    /// The seed of the points that name none.
    pub seed: u64,
    /// In order.
    pub points: Vec<SweepPoint>,
}

/// One combination of a sweep's values. Its counts are 0 until it has run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SweepPoint {
    /// Its run folder's name.
    pub dir: String,
    /// The swept keys' values.
    pub values: IndexMap<String, Json>,
    /// Prompts, failed ones included.
    pub prompts: u64,
    /// Failed prompts.
    pub failed: u64,
    /// Generated tokens.
    pub generated: u64,
    /// How long it ran.
    pub seconds: f64,
}

impl SweepSummary {
    /// Its name in a sweep's folder.
    pub(crate) const FILE: &str = super::file::SWEEP_FILE;

    /// A sweep that has not begun.
    pub(crate) fn new(seed: u64, values: Vec<IndexMap<String, Json>>) -> Self {
        let digits = values.len().saturating_sub(1).to_string().len();
        let point = |(index, values): (usize, IndexMap<String, Json>)| {
            let words =
                values.iter().map(|(key, value)| format!("-{}={}", key.rsplit('.').next().unwrap_or(key), text(value)));
            let safe = |c: char| if c.is_ascii_alphanumeric() || "-=.".contains(c) { c } else { '_' };
            let words: String = words.collect::<String>().chars().map(safe).take(60).collect();
            SweepPoint {
                dir: format!("{index:0digits$}{}", words.replace(".partial", "")),
                values,
                ..SweepPoint::default()
            }
        };
        Self { format: Manifest::FORMAT, seed, points: values.into_iter().enumerate().map(point).collect() }
    }

    /// A folder's, if it is a sweep's.
    pub fn read(folder: impl AsRef<Path>) -> Result<Option<Self>, Error> {
        let path = folder.as_ref().join(Self::FILE);
        let Some(summary) = path.exists().then(|| read_versioned::<Self>(&path)).transpose()? else {
            return Ok(None);
        };
        let is_inside = |point: &SweepPoint| {
            matches!(Vec::from_iter(Path::new(&point.dir).components())[..], [Component::Normal(_)])
        };
        match !summary.points.is_empty() && summary.points.iter().all(is_inside) {
            true => Ok(Some(summary)),
            false => Err(Error::reading(&path)("it names no points, or a folder outside it")),
        }
    }

    /// A header, and a row for each point.
    pub(crate) fn table(&self) -> Vec<Vec<String>> {
        let keys = self.points.iter().take(1).flat_map(|point| point.values.keys().map(String::as_str));
        let header =
            ["dir"].into_iter().chain(keys).chain(["prompts", "failed", "generated", "seconds"]).map(String::from);
        let row = |it: &SweepPoint| {
            let counts = [it.prompts, it.failed, it.generated].map(|count| count.to_string());
            [it.dir.clone()]
                .into_iter()
                .chain(it.values.values().map(text))
                .chain(counts)
                .chain([format!("{:.2}", it.seconds)])
                .collect()
        };
        [header.collect()].into_iter().chain(self.points.iter().map(row)).collect()
    }
}

impl SweepPoint {
    /// Takes its counts from its run.
    pub(crate) fn record(&mut self, Manifest { counts, timings, .. }: &Manifest) {
        (self.prompts, self.failed, self.generated) = (counts.prompts, counts.failed, counts.usage.generated);
        self.seconds = timings.run;
    }
}

fn text(value: &Json) -> String {
    crate::prompt::cell_text(value).into_owned()
}
