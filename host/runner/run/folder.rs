//! Claiming a run's folder, and finding the point from which the run starts in it.

use std::path::{Path, PathBuf};

use super::Run;
use super::checkpointer::Saved;
use crate::output::{self, Checkpoint, Manifest, RunFolder, ShardInfo, SweepSummary};
use crate::pipeline::{Pipeline, Survey};
use crate::runner::{Error, Prepared};

pub enum Claim {
    /// A new or unfinished folder, which this process has locked.
    Open(RunFolder),
    /// The path of a folder that was to be resumed, and has finished already.
    Complete(PathBuf),
}

/// Claims `dir`, or else a new folder under `runs/`.
pub fn claim(pipeline: &Pipeline, dir: Option<&Path>, resume: bool) -> Result<Claim, output::Error> {
    match dir {
        Some(dir) if resume => Ok(RunFolder::reopen(dir)?.map_or_else(Claim::Complete, Claim::Open)),
        Some(dir) => RunFolder::create(dir).map(Claim::Open),
        None => {
            let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
            RunFolder::create_in(Path::new("runs"), &format!("{}-{time}", pipeline.name())).map(Claim::Open)
        }
    }
}

impl Run<'_> {
    /// Returns the folder's latest checkpoint, or for a new run an empty one.
    pub(super) fn starting_point(
        &mut self,
        folder: &RunFolder,
        shard: Option<ShardInfo>,
    ) -> Result<(Checkpoint, Saved), Error> {
        if SweepSummary::read(folder.path())?.is_some() {
            return Err(Error::Changed { dir: folder.path().to_owned(), what: vec!["`sweep`".into()] });
        }
        let Some(mut start) = folder.checkpoint()? else {
            let manifest = self.empty_manifest(shard);
            return Ok((
                Checkpoint { manifest, lengths: Vec::new(), journal: 0, window_end: None, mean: None },
                Saved::default(),
            ));
        };
        self.require_same_run(folder.path(), &start.manifest)?;
        start.manifest.pipeline = self.prepared.resolved.record.clone();
        let prompts = start.manifest.counts.prompts.saturating_sub(start.manifest.counts.failed);
        Ok((start, Saved { in_files: prompts, in_checkpoint: prompts, has_progress: true }))
    }

    /// Takes an earlier run's seed if the pipeline names none, and fails unless the two are then the same run.
    pub(super) fn require_same_run(&mut self, dir: &Path, earlier: &Manifest) -> Result<(), Error> {
        let Prepared { pipeline, resolved, .. } = &mut self.prepared;
        if let Some(seed) = earlier.pipeline["generate"]["seed"].as_u64().filter(|_| pipeline.draws_seed()) {
            resolved.reseed(seed);
        }
        let now = self.empty_manifest(None);
        Manifest::warn_if_mixed([earlier, &now]);
        let mut what = earlier.changes(&now);
        what.extend((earlier.shard.as_ref().map(|info| info.shard) != self.options.shard).then(|| "`--shard`".into()));
        if what.is_empty() { Ok(()) } else { Err(Error::Changed { dir: dir.to_owned(), what }) }
    }

    /// The manifest before any prompt has run.
    fn empty_manifest(&self, shard: Option<ShardInfo>) -> Manifest {
        let Survey { rows, sha256, .. } = &self.input.survey;
        Manifest { shard, ..self.prepared.empty_manifest(*rows, sha256.clone()) }
    }
}
