//! What a run does differently as a shard.

use super::{Error, LoadedModel, NO_WINDOW, Run};
use crate::output::{Shard, ShardInfo};
use crate::pipeline::Resolved;

impl Run<'_> {
    /// Finds the shard's prompts, and has it store all that the sinks will be shown when the shards are merged.
    pub(super) fn divide(
        &self,
        shard: Shard,
        resolved: &mut Resolved,
        loaded: &LoadedModel,
    ) -> Result<ShardInfo, Error> {
        if self.pipeline.draws_seed() {
            if resolved.plan.generate.as_ref().is_some_and(|generation| generation.sampler.is_random()) {
                let problem = self
                    .pipeline
                    .problem(&["generate"], "shards that sample need a `seed`, or each would draw its own");
                return Err(problem.help("add `seed: 1` to `generate`").into());
            }
            resolved.reseed(0);
        }
        // Now, and not after a night of decoding.
        self.plugins.dry_run(self.pipeline, resolved, &loaded.info)?;

        let total = match resolved.plan.prompts.window {
            None => self.survey.rows,
            Some(_) => self.prompts(resolved, loaded).try_fold(0, |count, window| window.map(|_| count + 1))?,
        };
        if total == 0 {
            return Err(self.pipeline.problem(&["prompts", "window"], NO_WINDOW).into());
        }
        let mut for_sinks = Vec::new();
        for index in self.pipeline.wiring().sink_captures() {
            let Some((name, info)) = resolved.captures.get_index_mut(index) else { continue };
            let asked = std::mem::replace(info, info.with_both_files(name));
            for_sinks.extend(info.file.clone().filter(|_| asked.file.is_none()));
            for_sinks.extend(info.index.clone().filter(|_| asked.index.is_none()));
        }
        Ok(ShardInfo { shard, prompts: shard.prompts(total), total, for_sinks })
    }
}
