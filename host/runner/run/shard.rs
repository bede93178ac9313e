//! What a run does differently as a shard.

use super::{NO_WINDOW, Run};
use crate::output::{Shard, ShardInfo};
use crate::runner::{Error, Prepared};

impl Run<'_> {
    /// Finds the shard's prompts, and makes it store all that the sinks will be shown when the shards are merged.
    pub(super) fn divide(&mut self, shard: Shard) -> Result<ShardInfo, Error> {
        let Prepared { pipeline, resolved, .. } = &mut self.prepared;
        if pipeline.draws_seed() {
            if resolved.plan.generate.as_ref().is_some_and(|generation| generation.sampler.is_random()) {
                let message = "shards that sample need a `seed`, or each would draw its own";
                return Err(pipeline.problem(&["generate"], message).help("add `seed: 1` to `generate`").into());
            }
            resolved.reseed(0);
        }
        // The sinks run only at the merge, which would be too late to learn that one refuses its configuration.
        self.prepared.dry_run_plugins()?;

        let total = match self.prepared.resolved.plan.prompts.window {
            None => self.input.survey.rows,
            Some(_) => {
                let index = self.input.prompts(&self.prepared).index()?;
                self.input.windows.insert(index).total
            }
        };
        let Prepared { pipeline, resolved, .. } = &mut self.prepared;
        if total == 0 {
            return Err(pipeline.problem(&["prompts", "window"], NO_WINDOW).into());
        }
        let mut for_sinks = Vec::new();
        for index in pipeline.wiring().sink_captures() {
            let Some((name, info)) = resolved.captures.get_index_mut(index) else { continue };
            let asked = std::mem::replace(info, info.with_both_files(name));
            for_sinks.extend(info.file.clone().filter(|_| asked.file.is_none()));
            for_sinks.extend(info.index.clone().filter(|_| asked.index.is_none()));
        }
        Ok(ShardInfo { shard, prompts: shard.prompts(total), total, for_sinks })
    }
}
