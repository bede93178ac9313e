//! Reads a run's shards as if they were one run folder.

use std::path::{Path, PathBuf};

use super::{CaptureInfo, Error, Manifest, Reader, Shard, ShardInfo, SweepSummary};
use crate::engine::{Frame, Outcome};

/// All the shards of a run, or a run that has none.
pub(crate) struct Joined {
    /// Each shard's folder and manifest, by shard index.
    pub parts: Vec<(PathBuf, Manifest)>,
    /// The manifest that an unsharded run would have, except that the shards' times are added up.
    pub manifest: Manifest,
}

impl Joined {
    /// Expands each folder that holds shards into its shards. Fails if one is unfinished.
    pub fn find(runs: &[PathBuf]) -> Result<Vec<PathBuf>, Error> {
        let within = |run: &PathBuf| match Shard::list(run) {
            shards if shards.is_empty() => vec![run.clone()],
            shards => shards.into_iter().map(|(_, folder)| folder).collect(),
        };
        let folders = Vec::from_iter(runs.iter().flat_map(within));
        let is_partial = |folder: &&PathBuf| folder.extension().is_some_and(|extension| extension == "partial");
        match folders.iter().filter(is_partial).find(|folder| Shard::of_folder(folder).is_some()) {
            Some(folder) => Err(unfinished(folder)),
            None => Ok(folders),
        }
    }

    /// Like [`open`](Self::open), but also accepts a single run folder, even a lone shard.
    pub fn open_any(runs: &[PathBuf]) -> Result<Self, Error> {
        match runs {
            [one] if Shard::list(one).is_empty() => {
                Manifest::read(one).map(|manifest| Self { parts: vec![(one.clone(), manifest.clone())], manifest })
            }
            _ => Self::open(runs),
        }
    }

    /// Fails unless the folders hold every shard of one run, exactly once.
    pub fn open(runs: &[PathBuf]) -> Result<Self, Error> {
        let read = |folder: PathBuf| match folder.join("manifest.json").exists() {
            true => Manifest::read(&folder).map(|manifest| (folder, manifest)),
            false => Err(Error::Unfit(format!("{} is no shard, and holds none", folder.display()))),
        };
        let mut parts = Self::find(runs)?.into_iter().map(read).collect::<Result<Vec<_>, _>>()?;
        parts.sort_by_key(|(_, manifest)| manifest.shard.as_ref().map(|info| info.shard.index()));
        let mut manifest = parts.first().ok_or_else(|| Error::Unfit("no run is named".into()))?.1.clone();
        parts.iter_mut().for_each(|(_, other)| other.order_like(&manifest));
        check(&parts)?;
        Manifest::warn_if_mixed(parts.iter().map(|(_, manifest)| manifest));
        parts[1..].iter().for_each(|(_, other)| add(&mut manifest, other));
        let for_sinks = manifest.shard.take().map_or(Vec::new(), |info| info.for_sinks);
        for file in manifest.captures.values_mut().flat_map(|info| [&mut info.file, &mut info.index]) {
            file.take_if(|file| for_sinks.contains(file));
        }
        Ok(Self { parts, manifest })
    }

    /// Opens each point of a sweep, given its folder or its shards. Returns None if the folders are not a sweep's.
    pub fn open_sweep(
        folders: &[PathBuf],
        open: fn(&[PathBuf]) -> Result<Self, Error>,
    ) -> Result<Option<(SweepSummary, Vec<Self>)>, Error> {
        let shards = Self::find(folders)?;
        let sweeps = shards.iter().map(SweepSummary::read).collect::<Result<Vec<_>, _>>()?;
        let Some(summary) = sweeps.iter().flatten().next().cloned() else { return Ok(None) };
        let points = |it: &SweepSummary| Vec::from_iter(it.points.iter().map(|it| (it.dir.clone(), it.values.clone())));
        if let Some(at) = sweeps.iter().position(|other| other.as_ref().map(points) != Some(points(&summary))) {
            return Err(Error::Unfit(format!("{} is no shard of the same sweep", shards[at].display())));
        }
        let of_point = |dir: &str| open(&Vec::from_iter(shards.iter().map(|shard| shard.join(dir))));
        let runs = summary.points.iter().map(|point| of_point(&point.dir)).collect::<Result<_, _>>()?;
        Ok(Some((summary, runs)))
    }

    /// Fails if a part lacks a file, or has an array of another shape or type than its manifest says.
    #[cfg(feature = "python")]
    pub fn check_files(&self) -> Result<(), Error> {
        self.parts
            .iter()
            .try_for_each(|(folder, manifest)| Reader::of_captures(folder, manifest.clone(), |_| true).map(drop))
    }

    /// Calls `take` with each prompt's result in order, and reads no array.
    #[cfg(feature = "python")]
    pub fn each_result(&self, mut take: impl FnMut(Outcome)) -> Result<(), Error> {
        self.each_with(&|_| false, |outcome, _| {
            take(outcome);
            Ok(())
        })
    }

    /// Calls `take` with each prompt in order, and with its frames of one capture or of all that are stored.
    pub fn each<E: From<Error>>(
        &self,
        capture: Option<&str>,
        take: impl FnMut(Outcome, Vec<Frame>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_with(&|name| capture.is_none_or(|capture| capture == name), take)
    }

    fn each_with<E: From<Error>>(
        &self,
        is_wanted: &dyn Fn(&str) -> bool,
        mut take: impl FnMut(Outcome, Vec<Frame>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut starts = vec![0u64; self.manifest.captures.len()];
        for (folder, manifest) in &self.parts {
            let (mut next, before) = (manifest.shard.as_ref().map(|info| info.prompts.start), starts.clone());
            let mut last = None;
            let miscounted = || Error::reading(folder)("its results and its manifest disagree; was it edited?");
            for stored in Reader::of_captures(folder, manifest.clone(), is_wanted)? {
                let (mut outcome, frames) = stored?;
                for (name, start) in manifest.captures.keys().zip(&mut starts) {
                    let span = outcome.frames.get_mut(name).ok_or_else(miscounted)?;
                    (span.0, *start) = (*start, start.saturating_add(span.1));
                }
                let counted = starts.iter().zip(&before).map(|(start, before)| start - before);
                let is_within = counted.zip(manifest.captures.values()).all(|(count, info)| count <= info.shape[0]);
                let is_in_order = last.replace(outcome.prompt) < Some(outcome.prompt);
                if !is_within || !is_in_order || next.is_some_and(|next| next != outcome.prompt) {
                    return Err(miscounted().into());
                }
                next = next.and(outcome.prompt.checked_add(1));
                take(outcome, frames)?;
            }
            if !starts.iter().zip(&before).map(|(a, b)| a - b).eq(manifest.captures.values().map(|it| it.shape[0])) {
                return Err(miscounted().into());
            }
        }
        Ok(())
    }
}

fn unfinished(folder: &Path) -> Error {
    Error::Unfit(format!("{} is unfinished; wait for it, or carry it on with --resume", folder.display()))
}

/// Fails unless `parts`, which are sorted by shard index, make up exactly one run.
fn check(parts: &[(PathBuf, Manifest)]) -> Result<(), Error> {
    let place = |(folder, manifest): &(PathBuf, Manifest)| match &manifest.shard {
        None => Err(Error::Unfit(format!("{} is a run of its own, and no shard", folder.display()))),
        Some(_) if manifest.error.is_some() => Err(unfinished(folder)),
        Some(info) => Ok(info.clone()),
    };
    let places: Vec<ShardInfo> = parts.iter().map(place).collect::<Result<_, _>>()?;
    let ((first, ours), count) = (&parts[0], places[0].shard.count());
    let layout = |it: &Manifest| {
        Vec::from_iter(
            it.captures
                .iter()
                .map(|(name, it)| (name.clone(), CaptureInfo { shape: [0, it.shape[1], it.shape[2]], ..it.clone() })),
        )
    };
    for ((folder, manifest), place) in parts.iter().zip(&places).skip(1) {
        let mut differences = ours.changes(manifest);
        differences.extend((place.shard.count() != count).then(|| "the number of shards".into()));
        differences.extend((differences.is_empty() && layout(ours) != layout(manifest)).then(|| "their arrays".into()));
        if !differences.is_empty() {
            let (first, folder, differences) = (first.display(), folder.display(), differences.join("; "));
            return Err(Error::Unfit(format!(
                "{first} and {folder} are not shards of one run. They differ in {differences}"
            )));
        }
    }
    if let Some(at) = places.windows(2).position(|pair| pair[0].shard == pair[1].shard) {
        let (one, other) = (parts[at].0.display(), parts[at + 1].0.display());
        return Err(Error::Unfit(format!("shard {} is given twice: {one} and {other}", places[at].shard)));
    }
    let is_missing = |index: &u32| places.binary_search_by_key(index, |place| place.shard.index()).is_err();
    let missing = Vec::from_iter((0..count).filter(is_missing).take(20).map(|index| format!("{index}/{count}")));
    if !missing.is_empty() {
        let (absent, named) = ((count as usize).saturating_sub(places.len()), missing.join(", "));
        return Err(Error::Unfit(format!(
            "{absent} of the {count} shards {} missing: {named}",
            if absent == 1 { "is" } else { "are" }
        )));
    }
    // Checks the ranges that the shards recorded, since another version may divide the prompts differently.
    let mut next = 0u64;
    for ((folder, manifest), place) in parts.iter().zip(&places) {
        let end = next.saturating_add(manifest.counts.prompts);
        let is_last = place.shard.index() >= count.saturating_sub(1);
        if place.prompts != (next..end) || place.total != places[0].total || is_last && end != place.total {
            return Err(Error::reading(folder)("its prompts do not fit between those of the other shards"));
        }
        next = end;
    }
    Ok(())
}

/// Adds a later shard's counts and timings to `sum`.
fn add(sum: &mut Manifest, other: &Manifest) {
    let plus = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
    let [ours, theirs] = [&*sum, other].map(|it| it.counts.prompts.saturating_sub(it.counts.failed) as f64);
    let (counts, more) = (&mut sum.counts, &other.counts);
    plus(&mut counts.prompts, more.prompts);
    plus(&mut counts.failed, more.failed);
    plus(&mut counts.decoded_tokens, more.decoded_tokens);
    plus(&mut counts.steps, more.steps);
    counts.usage.add(more.usage);
    more.scores.inspect(|&scores| counts.scores.get_or_insert_default().add(scores));
    counts.add_reconstructions(&more.reconstructions);
    sum.metrics = counts.metrics();
    more.draft.inspect(|draft| counts.draft.get_or_insert_default().add(draft.drafted, draft.accepted));
    sum.captures
        .values_mut()
        .zip(other.captures.values())
        .for_each(|(sum, more)| plus(&mut sum.shape[0], more.shape[0]));

    (sum.timings.load, sum.timings.run) = (sum.timings.load + other.timings.load, sum.timings.run + other.timings.run);
    let first_tokens = sum.timings.first_token.zip(other.timings.first_token);
    sum.timings.first_token = first_tokens.map(|(a, b)| (a * ours + b * theirs) / (ours + theirs).max(1.0));
    sum.started = sum.started.clone().min(other.started.clone());
    sum.session = other.session.clone().or(sum.session.take());
    sum.fast_paths = sum.fast_paths.or(other.fast_paths);
    sum.memory = sum.memory.max(other.memory);
    for (all, another) in [(&mut sum.device, &other.device), (&mut sum.cpu, &other.cpu)] {
        if !another.is_empty() && !all.split("; ").any(|known| known == another) {
            *all = if all.is_empty() { another.clone() } else { format!("{all}; {another}") };
        }
    }
    sum.verified = match (sum.verified.take(), other.verified.clone()) {
        (Some(a), Some(b)) => {
            let (mut worse, better) = if b.worst > a.worst { (b, a) } else { (a, b) };
            plus(&mut worse.prompts, better.prompts);
            plus(&mut worse.diverged, better.diverged);
            plus(&mut worse.rows, better.rows);
            worse.passed &= better.passed;
            Some(worse)
        }
        (a, b) => a.or(b),
    };
}
