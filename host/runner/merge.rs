//! Joins a run's shards into one folder, and shows their prompts to the run's sinks on the way.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Error, plugins};
use crate::engine::{JobError, Sink};
use crate::output::{Joined, RunFolder, Writer};

/// Joins all the shards of a run or a sweep, or the folder that holds them, into `out`, which must not exist.
/// It needs no model, and leaves the shards as they are. `overrides` may change its sinks. Returns the new folder.
pub fn merge(shards: &[PathBuf], overrides: &[String], out: &Path) -> Result<PathBuf, Error> {
    let Some((mut summary, runs)) = Joined::open_sweep(shards, Joined::open)? else {
        return merge_run(&Joined::open(shards)?, overrides, out);
    };
    whole_or_nothing(out, |folder| {
        for (point, joined) in summary.points.iter_mut().zip(&runs) {
            merge_run(joined, overrides, &folder.path().join(&point.dir))?;
            point.record(&joined.manifest);
        }
        Ok(summary.write(folder)?)
    })
}

fn merge_run(joined: &Joined, overrides: &[String], out: &Path) -> Result<PathBuf, Error> {
    whole_or_nothing(out, |folder| {
        let mut manifest = joined.manifest.clone();
        let mut sinks = plugins::recorded_sinks(&mut manifest, overrides, folder.path())?;
        let mut captures = manifest.captures.clone();
        captures.values_mut().for_each(|info| info.shape[0] = 0);
        // The writer is last, so that it stores what the plugins attach.
        sinks.push(Box::new(Writer::open(folder.path(), captures.values(), &[])?));

        joined.each(None, |mut outcome, frames| {
            let prompt = Arc::new(outcome.to_prompt());
            let show = |sink: &mut Box<dyn Sink>| sink.prompt(&prompt, &frames, &mut outcome);
            sinks.iter_mut().try_for_each(show).map_err(|fault| Error::from(JobError::from(fault)))
        })?;
        sinks.iter_mut().try_for_each(|sink| sink.close()).map_err(JobError::from)?;
        Ok(folder.write_manifest(&manifest)?)
    })
}

/// The shards have all that a merge which failed had written, so nothing of it is kept.
fn whole_or_nothing(out: &Path, write: impl FnOnce(&RunFolder) -> Result<(), Error>) -> Result<PathBuf, Error> {
    let folder = RunFolder::create_for_merge(out)?;
    match write(&folder) {
        Ok(()) => Ok(folder.finish()?),
        Err(error) => {
            folder.discard();
            Err(error)
        }
    }
}
