//! Replacing an engine's session by one of another size, with all that its sequences hold.

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::decode::apply;
use super::sizing::{Demand, Need, Size};
use super::task::EventKind;
use super::{Engine, Event, Task, TaskId};
use crate::llama::{Budget, Error, Session};

/// The memory of an engine's largest session, in bytes beyond the weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryUse {
    /// The upper estimate by which it was fitted under the cap.
    pub planned: u64,
    /// What llama.cpp allocated for its cache and its graphs.
    pub allocated: u64,
}

impl MemoryUse {
    pub(crate) fn max(self, other: Self) -> Self {
        Self { planned: self.planned.max(other.planned), allocated: self.allocated.max(other.allocated) }
    }
}

/// A session's size, and the size that it would have had with unlimited memory.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub actual: Size,
    asked: Size,
}

impl Engine {
    /// Gets the best session that there is memory for, for the present tasks and these. Then fails each
    /// task that the session cannot hold, and returns the arrivals that it can.
    pub(super) fn fit(&mut self, mut arriving: Vec<Task>) -> Result<Vec<Task>, Error> {
        let present = self.tasks.values().map(|running| (&running.task, running.length));
        let (ids, work): (Vec<_>, Vec<_>) = present
            .chain(arriving.iter().map(|task| (task, 0)))
            .map(|(task, length)| (task.id, self.sizer.demand(task, length)))
            .unzip();
        let shortage = self.resize(&work).inspect_err(|_| self.clear())?;

        let held = self.session.as_ref().map(|(_, sizes)| sizes.actual);
        let mut failed = Vec::<TaskId>::new();
        for (task, demand) in ids.into_iter().zip(&work) {
            let least = self.sizer.least_for(demand);
            if held.is_some_and(|held| held.holds(least)) {
                continue;
            }
            let message = self.sizer.refusal(demand).unwrap_or_else(|| {
                let cause = shortage.as_deref().unwrap_or("other prompts take the rest of `session.memory`");
                let needed = HumanBytes(self.sizer.bytes(least));
                let advice = "Free some, lower `model.gpu_layers`, or set a smaller `session.cache_type`";
                format!("{} tokens need {needed} of memory, which is not free ({cause}). {advice}", demand.length)
            });
            self.cancel(task);
            self.failures.push(Event { task, kind: EventKind::Failed(message) });
            failed.push(task);
        }
        failed.sort_unstable();
        arriving.retain(|task| failed.binary_search(&task.id).is_err());
        Ok(arriving)
    }

    /// Returns why a session could not be created, if the engine has made do with a smaller one.
    fn resize(&mut self, work: &[Demand]) -> Result<Option<String>, Error> {
        let (held, mut budget) = (self.session.as_ref().map(|(_, sizes)| *sizes), self.sizer.budget);
        let Some(need) = self.sizer.need(work, budget.most) else { return Ok(None) };
        self.needed_bytes = self.sizer.bytes(need.wanted);
        let Some(mut next) = self.next_sizes(need, held, budget) else { return Ok(None) };
        if let Some((_, sizes)) = &mut self.session
            && self.sizer.session(sizes.actual) == self.sizer.session(next.actual)
        {
            *sizes = next;
            return Ok(None);
        }

        // The old session goes first, so that the two never take memory together.
        let mut snapshot = None;
        if let Some((mut old, _)) = self.session.take() {
            apply(&mut old, &self.scheduler.take_edits())?;
            snapshot = self.scheduler.has_cached_tokens().then(|| old.snapshot());
        }
        let mut shortage = None;
        let mut session = loop {
            let error = match self.sizer.open(next.actual) {
                Ok(session) => break session,
                Err(error) if held.is_some_and(|held| held.actual == next.actual) => return Err(error),
                Err(error) => error,
            };
            // Something else has the memory. Ask for less, and in the end for what we had.
            let refused = self.sizer.bytes(next.actual);
            budget = Budget { cap: refused / 2, most: refused / 8 * 7 };
            let smaller = self.sizer.need(work, budget.most).and_then(|need| self.next_sizes(need, held, budget));
            let is_worth_it = |it: &Sizes| {
                self.sizer.bytes(it.actual) < refused && held.is_none_or(|held| it.actual.cache > held.actual.cache)
            };
            let Some(smaller) = smaller.filter(is_worth_it).or(held) else { return Err(error) };
            (next, shortage) = (smaller, shortage.or(Some((refused, error.to_string()))));
        };
        let planned = self.sizer.bytes(next.actual);
        if let Some((refused, cause)) = &shortage {
            let [refused, planned] = [*refused, planned].map(HumanBytes);
            tracing::warn!("{refused} of memory were not free ({cause}), so the session makes do with {planned}");
        }

        let limits = self.sizer.limits(next.actual);
        match snapshot.filter(|_| self.scheduler.fits(limits)).map(|snapshot| session.restore(&snapshot?)) {
            Some(Ok(())) => self.scheduler.resize(limits),
            outcome => {
                if let Some(Err(error)) = outcome {
                    tracing::warn!("the cache could not be moved to a larger session, and is computed again: {error}");
                }
                self.scheduler.restart(limits);
            }
        }
        self.adopt(session, next, planned);
        Ok(shortage.map(|(_, cause)| cause))
    }

    /// Returns None if the present session is as good as any that the budget allows.
    fn next_sizes(&self, Need { least, wanted }: Need, held: Option<Sizes>, budget: Budget) -> Option<Sizes> {
        let fit = |least, wanted| Sizes { actual: self.sizer.fit(Need { least, wanted }, budget), asked: wanted };
        let Some(held) = held else { return Some(fit(least, wanted)) };
        let (suffices, mut asked) = (held.actual.holds(least), held.asked.max(wanted));
        if suffices && asked == held.asked {
            return None;
        }
        if asked.cache > held.asked.cache {
            // By half at least, so that a cache which keeps growing is copied only a few times.
            asked.cache = asked.cache.max(self.sizer.padded(held.actual.cache * 3 / 2));
        }
        // With fewer slots or cells than are in use, their tokens would have to be computed again.
        let (slots, cells) = self.scheduler.in_use();
        let keeping = least.max(Size { sequences: slots, cache: self.sizer.padded(cells), ..least });
        let room = if suffices { budget.cap.max(self.sizer.bytes(held.actual)) } else { budget.most };
        match self.sizer.bytes(keeping) <= room {
            true => Some(fit(keeping, asked)),
            false => (!suffices).then(|| fit(least, asked)),
        }
    }

    fn adopt(&mut self, session: Session, sizes: Sizes, planned: u64) {
        self.stats.session = Some(self.sizer.resolved(&session, sizes.actual));
        self.stats.memory = self.stats.memory.max(MemoryUse { planned, allocated: session.allocated_bytes() });
        self.session = Some((session, sizes));
    }

    /// Whether the work that came last had use for at least half of the session's memory.
    pub(crate) fn needs_its_session(&self) -> bool {
        self.session.as_ref().is_some_and(|(_, sizes)| self.needed_bytes >= self.sizer.bytes(sizes.actual) / 2)
    }

    /// Fits sessions under `cap`, if that is less than the engine may take. A prompt that needs more still gets it.
    pub(crate) fn prefer_cap(&mut self, cap: u64) {
        self.sizer.budget.cap = cap.min(self.sizer.budget.most);
    }

    /// The bytes under which sessions are fitted.
    pub(crate) fn cap(&self) -> u64 {
        self.sizer.budget.cap
    }
}
