//! Divides a run's prompts into shards.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Error;
use super::file::holds_run;
use crate::engine::CHUNK_PROMPTS;

/// Shards of at least this many chunks end on a chunk boundary, which changes their size by a quarter at most.
const ALIGNED_FROM: u64 = 4;

/// One of the parts into which a run's prompts are divided: the `I/N` of `--shard`, as which it parses and prints.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    index: u32,
    count: u32,
}

/// Which part of a run a shard's folder holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardInfo {
    /// The shard's index, and the number of shards.
    #[serde(flatten)]
    pub shard: Shard,
    /// The numbers of the shard's prompts within the whole run.
    pub prompts: Range<u64>,
    /// The number of prompts in all shards together.
    pub total: u64,
    /// Files that the pipeline does not save, but that a merge needs in order to replay their frames to the sinks.
    pub for_sinks: Vec<String>,
}

impl Shard {
    /// Parses `--shard`: `I/N`, or `auto` for this task's place in a Slurm job array.
    pub(crate) fn parse_flag(text: &str) -> Result<Self, String> {
        if text != "auto" {
            return text.parse();
        }
        let read = |name: &str| {
            let name = format!("SLURM_ARRAY_TASK_{name}");
            let value =
                std::env::var(&name).map_err(|_| format!("{name} is not set, so this is no Slurm job array"))?;
            value.parse::<u32>().map_err(|_| format!("{name} is `{value}`, which is no number"))
        };
        let (id, count, min, max) = (read("ID")?, read("COUNT")?, read("MIN")?, read("MAX")?);
        let step = read("STEP").unwrap_or(1).max(1);
        let place = |id: u32| id.checked_sub(min).filter(|offset| offset % step == 0).map(|offset| offset / step);
        match place(id).filter(|_| place(max) == count.checked_sub(1)) {
            Some(index) => Self::new(index, count),
            None => Err("the job array has gaps; submit it as a range, such as --array=0-7, or write I/N".into()),
        }
    }

    /// Fails unless `index`, which counts from 0, is below `count`.
    pub fn new(index: u32, count: u32) -> Result<Self, String> {
        match count {
            0 => Err("there must be at least one shard".into()),
            _ if index >= count => Err(format!("shards count from 0, so the last of {count} is {}/{count}", count - 1)),
            _ => Ok(Self { index, count }),
        }
    }

    /// The shard's number, from 0.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many shards the run has.
    pub fn count(self) -> u32 {
        self.count
    }

    /// The shard's folder within `dir`. Fails if `dir` holds a run, or shards of another count.
    pub(crate) fn folder_in(self, dir: &Path) -> Result<PathBuf, Error> {
        if Self::of_folder(dir).is_some() {
            return Err(Error::Unfit(format!("{} is a shard's own folder; name the one that holds it", dir.display())));
        }
        if holds_run(dir) {
            return Err(Error::Exists(dir.to_owned()));
        }
        match Self::list(dir).into_iter().find(|(other, _)| other.count != self.count) {
            Some((other, _)) => Err(Error::Unfit(format!(
                "{} holds a run in {} shards, not {}; to run one of them again, name it, as in --shard {other}",
                dir.display(),
                other.count,
                self.count
            ))),
            None => Ok(dir.join(format!("shard-{}-of-{}", self.index, self.count))),
        }
    }

    /// The shard's range of `total` prompts. It is contiguous, since common prefixes are usually among neighbours.
    pub(crate) fn prompts(self, total: u64) -> Range<u64> {
        let chunk = CHUNK_PROMPTS as u64;
        let border = |index: u32| match (u128::from(total) * u128::from(index) / u128::from(self.count)) as u64 {
            even if index == self.count || total / u64::from(self.count) < ALIGNED_FROM * chunk => even,
            even => (even + chunk / 2) / chunk * chunk,
        };
        border(self.index)..border(self.index + 1)
    }

    /// Finds the finished and partial shards in a folder by their names.
    pub(super) fn list(dir: &Path) -> Vec<(Self, PathBuf)> {
        let paths = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter_map(|path| Some((Self::of_folder(&path)?, path))).collect()
    }

    /// Parses a folder name such as `shard-0-of-8`.
    pub(crate) fn of_folder(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_prefix("shard-")?;
        name.strip_suffix(".partial").unwrap_or(name).replace("-of-", "/").parse().ok()
    }
}

impl std::str::FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        numbers.ok_or("expected I/N, such as 0/8".into()).and_then(|(index, count)| Self::new(index, count))
    }
}

impl std::fmt::Display for Shard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn shards_take_each_prompt_once_and_about_as_many_each(total in 0..400_000u64, count in 1..60u32) {
            let (mut next, even) = (0, total / u64::from(count));
            for prompts in (0..count).map(|index| Shard { index, count }.prompts(total)) {
                assert_eq!(prompts.start, next);
                assert!((prompts.end - prompts.start).abs_diff(even) <= 1 + even / 4);
                next = prompts.end;
            }
            assert_eq!(next, total);
        }
    }
}
