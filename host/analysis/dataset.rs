//! A capture's frames with their labels, read a few rows at a time.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use indexmap::IndexSet;
use ndarray::{Array2, ArrayView1};

use super::labels::{self, ColumnLookup, Labelling};
use super::unfit;
use crate::engine::Label;
use crate::output::{CaptureInfo, Error, Manifest, Provenance, Reader};
use crate::prompt::Variants;

/// The most bytes of frames in memory at once, unless a single layer is more.
const BUDGET: usize = 1 << 30;

#[derive(Debug, Clone, Copy)]
pub enum Classes<'a> {
    /// By their labels. There must be at least two different ones.
    ByLabel,
    /// By their labels, with the positive label of this training set. One class alone is allowed.
    Like(&'a Dataset),
    /// The first run's frames are positive, and the others negative.
    ByRun {
        /// Whether prompts with the same number form a group, unless a column gives the groups.
        pairs: bool,
    },
}

/// One capture of some runs, with a class and a group for each frame. Failed prompts have no frames.
#[derive(Debug)]
pub struct Dataset {
    folders: Vec<PathBuf>,
    /// Warnings about later runs whose model, point or tokens differ from the first run's.
    pub mismatches: Vec<String>,
    labels: IndexSet<String>,
    /// A hash of each prompt that has frames.
    prompts: HashSet<u64>,
    is_per_token: bool,
    /// The first run's manifest.
    pub manifest: Manifest,
    pub capture: String,
    /// The point and layer of each row of a frame.
    pub rows: Vec<Label>,
    pub positive: String,
    /// For each frame, whether it has that label.
    pub classes: Vec<bool>,
    /// For each frame, its group, numbered from 0.
    pub(super) groups: Vec<usize>,
    /// The groups' names, if a column gives them.
    pub(super) group_names: Option<IndexSet<String>>,
    pub(super) width: usize,
    /// The file that labels were joined from, and a hash of the prompt that each id names.
    pub(super) joined: Option<(PathBuf, HashMap<String, u64>)>,
}

impl Dataset {
    /// Reads the labels of the capture that is named, or of the only one. There is at least one folder.
    pub fn open(
        folders: &[PathBuf],
        capture: Option<&str>,
        labelling: &Labelling,
        classes: Classes,
    ) -> Result<Self, Error> {
        let manifest = Manifest::read(&folders[0])?;
        let (capture, info) = manifest.one_saved(capture).map(|(name, info)| (name.clone(), info.clone()))?;
        let has_groups = labelling.group.is_some()
            || manifest.has_variants() && labelling.label == Variants::NAME
            || matches!(classes, Classes::ByRun { pairs: true });
        let mut data = Self {
            folders: folders.to_vec(),
            mismatches: Vec::new(),
            labels: IndexSet::new(),
            prompts: HashSet::new(),
            is_per_token: false,
            classes: Vec::new(),
            groups: Vec::new(),
            group_names: None,
            positive: String::new(),
            width: info.shape[2] as usize,
            rows: info.rows,
            joined: labelling.file.clone().map(|file| (file, HashMap::new())),
            manifest,
            capture,
        };
        let (mut group_names, mut labels) = (IndexSet::new(), Vec::new());
        for (run, folder) in folders.iter().enumerate() {
            let reader = Reader::of_capture(folder, &data.capture)?;
            data.check_compatible(folder, reader.manifest())?;
            let lookup = ColumnLookup::new(labelling, reader.manifest())?;
            for read in reader {
                let (outcome, frames) = read?;
                let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&outcome.prompt_token_ids);
                if let Some((_, prompts)) = &mut data.joined {
                    prompts.insert(crate::prompt::cell_text(&outcome.id).into_owned(), hash);
                }
                if frames.is_empty() {
                    continue;
                }
                let (label, mut group) = match classes {
                    Classes::ByRun { .. } => (["first", "second"][run.min(1)].into(), lookup.group(&outcome)?),
                    _ => (labels::canonical(&lookup.text(&outcome, &labelling.label)?), lookup.group(&outcome)?),
                };
                // Equal record or prompt numbers in two runs are unrelated, unless the runs are paired.
                if run > 0 && labelling.group.is_none() && !matches!(classes, Classes::ByRun { .. }) {
                    group = format!("{group} of {}", folder.display());
                }
                data.prompts.insert(hash);
                data.is_per_token |= frames.len() > 1;
                labels.extend(std::iter::repeat_n(data.labels.insert_full(label).0, frames.len()));
                data.groups.extend(std::iter::repeat_n(group_names.insert_full(group).0, frames.len()));
            }
        }
        if labels.is_empty() {
            return Err(unfit(format!("`{}` has no frames", data.capture)));
        }
        data.positive = match classes {
            Classes::ByRun { .. } if data.labels.len() == 2 => "first".into(),
            Classes::ByRun { .. } => return Err(unfit(format!("`{}` has no frames in one of the runs", data.capture))),
            Classes::Like(trained) if labelling.positive.is_some() || data.labels.is_subset(&trained.labels) => {
                trained.positive.clone()
            }
            _ => labels::positive(&data.labels, labelling)?,
        };
        data.classes = labels.iter().map(|&label| data.labels[label] == data.positive).collect();
        data.group_names = has_groups.then_some(group_names);
        Ok(data)
    }

    /// Fails unless a run's capture has the first run's rows and width. Other differences go to `mismatches`.
    fn check_compatible(&mut self, folder: &std::path::Path, other: &Manifest) -> Result<(), Error> {
        let (info, first) = (&other.captures[&self.capture], &self.manifest.captures[&self.capture]);
        if info.top.is_some() {
            let why = "so a column is another token or feature in each frame; capture without it";
            return Err(unfit(format!("the read-out of `{}` has `top`, {why}", self.capture)));
        }
        let part = |it: &CaptureInfo| (it.heads.clone(), it.units.clone(), it.keys.clone(), it.readout.clone());
        if info.rows != self.rows || info.shape[2] != self.width as u64 || part(info) != part(first) {
            return Err(unfit(format!(
                "`{}` has other layers, points or widths in {}",
                self.capture,
                folder.display()
            )));
        }
        for (row, label) in self.rows.iter().enumerate().take(1) {
            let theirs = Provenance::of(&other.model, &other.pipeline["capture"][&self.capture], label);
            self.mismatches.extend(self.provenance(row).mismatches(&theirs, true));
        }
        Ok(())
    }

    /// Identifies the activations in one row of the capture.
    pub fn provenance(&self, row: usize) -> Provenance {
        let Manifest { model, pipeline, .. } = &self.manifest;
        Provenance {
            per_token: self.is_per_token,
            ..Provenance::of(model, &pipeline["capture"][&self.capture], &self.rows[row])
        }
    }

    /// Returns how many of its distinct prompts are also in `other`, and how many it has in all.
    pub fn overlap(&self, other: &Self) -> (usize, usize) {
        (self.prompts.intersection(&other.prompts).count(), self.prompts.len())
    }

    /// The number of rows of each frame that fit in [`BUDGET`], and at least 1.
    pub(super) fn rows_per_read(&self) -> usize {
        (BUDGET / (self.classes.len() * self.width * size_of::<f32>())).max(1)
    }

    /// Reads each of `rows` as a `(frames, width)` matrix. Fails if a value is not finite.
    pub(super) fn read(&self, rows: &[usize]) -> Result<Vec<Array2<f32>>, Error> {
        let mut matrices = Vec::from_iter(rows.iter().map(|_| Array2::zeros((0, self.width))));
        let too_large = |_| unfit("a layer of the capture does not fit in memory");
        matrices.iter_mut().try_for_each(|matrix| matrix.reserve_rows(self.classes.len())).map_err(too_large)?;
        let readers = self.folders.iter().map(|folder| Reader::of_capture(folder, &self.capture));
        for read in readers.collect::<Result<Vec<_>, _>>()?.into_iter().flatten() {
            for frame in read?.1 {
                for (matrix, row) in matrices.iter_mut().zip(rows) {
                    let values = frame.values.get(row * self.width..(row + 1) * self.width).unwrap_or_default();
                    if !values.iter().all(|value| value.is_finite()) {
                        return Err(unfit(format!("a frame of prompt {} is not finite", frame.origin.prompt)));
                    }
                    matrix.push_row(ArrayView1::from(values)).map_err(unfit)?;
                }
            }
        }
        match matrices.iter().all(|matrix| matrix.nrows() == self.classes.len()) {
            true => Ok(matrices),
            false => Err(unfit(format!("{} changed while it was being read", self.folders[0].display()))),
        }
    }
}
