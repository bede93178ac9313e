//! A sweep's folder: a run folder for each point, `sweep.json` and `summary.csv`.

use std::path::{Component, Path};

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::manifest::read_versioned;
use super::{Error, Manifest};

/// The content of `sweep.json`, which lists a sweep's runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SweepSummary {
    /// The version of the layout: [`Manifest::FORMAT`].
    pub format: u32,
    /// The sampling seed of every point that does not set its own.
    pub seed: u64,
    /// The sweep's points, in the order in which they run.
    pub points: Vec<SweepPoint>,
}

/// One combination of a sweep's values. Its counts are 0 until it has run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SweepPoint {
    /// The name of the point's run folder, inside the sweep's folder.
    pub dir: String,
    /// The value of each swept key, by the key's dotted path.
    pub values: IndexMap<String, Json>,
    /// The number of prompts, including failed ones.
    pub prompts: u64,
    /// The number of prompts that failed.
    pub failed: u64,
    /// The number of tokens generated for all prompts together.
    pub generated: u64,
    /// The run's [`Timings::run`](super::Timings::run), which leaves out loading the model.
    pub seconds: f64,
    /// The run's [`Manifest::metrics`].
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub metrics: IndexMap<String, f64>,
}

impl SweepSummary {
    pub(crate) const FILE: &str = super::file::SWEEP_FILE;

    /// Lists the points of a sweep that has not begun, and names their folders.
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

    /// Reads a folder's `sweep.json`. Returns None if there is none, and fails if it is damaged or of another format.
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

    /// The cells of `summary.csv`: a header, and a line for each point.
    pub(crate) fn table(&self) -> Vec<Vec<String>> {
        let keys = self.points.iter().take(1).flat_map(|point| point.values.keys().map(String::as_str));
        let metrics =
            IndexSet::<&str>::from_iter(self.points.iter().flat_map(|it| it.metrics.keys().map(String::as_str)));
        let counts = ["prompts", "failed", "generated", "seconds"];
        let header = ["dir"].into_iter().chain(keys).chain(counts).chain(metrics.iter().copied()).map(String::from);
        let row = |it: &SweepPoint| {
            let counts = [it.prompts, it.failed, it.generated].map(|count| count.to_string());
            [it.dir.clone()]
                .into_iter()
                .chain(it.values.values().map(text))
                .chain(counts)
                .chain([format!("{:.2}", it.seconds)])
                .chain(
                    metrics
                        .iter()
                        .map(|&name| it.metrics.get(name).map_or(String::new(), |&it| (it as f32).to_string())),
                )
                .collect()
        };
        [header.collect()].into_iter().chain(self.points.iter().map(row)).collect()
    }
}

impl SweepPoint {
    /// Copies the counts from the manifest of the point's run.
    pub(crate) fn record(&mut self, Manifest { counts, timings, metrics, .. }: &Manifest) {
        (self.prompts, self.failed, self.generated) = (counts.prompts, counts.failed, counts.usage.generated);
        (self.seconds, self.metrics) = (timings.run, metrics.clone());
    }
}

fn text(value: &Json) -> String {
    crate::prompt::cell_text(value).into_owned()
}
