//! An engine's session over time: creating it, growing it with all that its sequences hold, and keeping it for new work.

use indicatif::HumanBytes;

use super::decode::apply;
use super::scheduler::Scheduler;
use super::site::Depth;
use super::sizing::{Demand, FittedSize, Need, Size};
use super::task::EventKind;
use super::{Engine, EngineOptions, Event, FastPaths, MemoryUse, Plan, Task, TaskId};
use crate::llama::{Budget, Error, Session};

/// Which session an engine may keep when it is reset for new work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reuse {
    /// Only the very session that a new engine would create, so that the results have the same bytes as a new engine's.
    Identical,
    /// Any session that is large enough. Its size decides the batches, and so the rounding.
    LargeEnough,
    /// The same, after work in which no prompt failed. The cache then holds no NaN, so it is not zeroed, which would
    /// take longer than a short prompt does.
    LargeEnoughAndClean,
}

/// The session that an engine would create for some prompts.
#[derive(Debug, Clone)]
pub(crate) struct SessionEstimate {
    /// The shortcuts that it can take, given enough prompts with something in common.
    pub fast_paths: FastPaths,
    pub session: EngineOptions,
    /// The bytes planned for the session.
    pub planned: u64,
}

impl Engine {
    /// Drops every task and empties the cache. The session is kept if `reuse` allows it for the work that comes next.
    pub(crate) fn reset(&mut self, reuse: Reuse) -> Result<(), Error> {
        let held = self.session.take().or(self.spare.take());
        self.clear();
        match held {
            Some((mut session, sizes)) if reuse != Reuse::Identical => {
                session.wipe(reuse == Reuse::LargeEnough)?;
                self.scheduler = Scheduler::new(self.sizer.capacity(sizes.actual));
                self.adopt(session, sizes);
            }
            held => self.spare = held,
        }
        Ok(())
    }

    /// Says why a prompt of this length does not fit the memory. Returns None if it fits.
    pub(crate) fn refusal(&self, plan: &Plan, length: usize) -> Option<String> {
        self.sizer.refusal(&self.sizer.demand_of(length, plan.longest_answer(), plan.sites()))
    }

    /// Estimates the session for a plan and prompts of these lengths. Returns None if none of them fits.
    pub(crate) fn estimate(&self, plan: &Plan, lengths: &[usize]) -> Result<Option<SessionEstimate>, Error> {
        let sizer = &self.sizer;
        let work = Vec::from_iter(lengths.iter().map(|&it| sizer.demand_of(it, plan.longest_answer(), plan.sites())));
        let Some(need) = sizer.need(&work, sizer.budget.most) else { return Ok(None) };
        let size = sizer.fit(need, sizer.budget);
        // Only a session knows how its layers are split, and one with a small cache will do.
        let session = sizer.open(Size { cache: sizer.padded(1), ..need.least })?;
        let is_shallow = plan.sites().all(|site| site.depth != Depth::FULL) && plan.generate.is_none();
        let fast_paths = FastPaths {
            early_exit: sizer.options.is_fast() && session.can_exit_early() && is_shallow,
            packing: sizer.most_sequences(plan.generate.is_some()) > 1,
            prefix_tree: sizer.capacity(size).share,
            late_entry: plan.patch.as_ref().is_some_and(|patching| patching.fallback.is_none()),
        };
        Ok(Some(SessionEstimate { fast_paths, session: sizer.resolved(&session, size), planned: sizer.bytes(size) }))
    }

    /// Gets the best session that the memory allows for the present tasks and the arriving ones. Then fails each
    /// task that the session cannot hold, and returns the arriving tasks that it can.
    pub(super) fn fit(&mut self, mut arriving: Vec<Task>) -> Result<Vec<Task>, Error> {
        let present = self.tasks.values().map(|state| (&state.task, state.length));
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

    /// Moves to a session that suits the work. If only a smaller one could be created, returns the reason.
    fn resize(&mut self, work: &[Demand]) -> Result<Option<String>, Error> {
        let (held, mut budget) = (self.session.as_ref().map(|(_, sizes)| *sizes), self.sizer.budget);
        let Some(mut need) = self.sizer.need(work, budget.most) else { return Ok(None) };
        need.wanted = self.sizer.with_history(need.wanted, self.scheduler.history());
        self.needed_bytes = self.sizer.bytes(need.wanted);
        let Some(mut next) = self.next_sizes(need, held, budget) else { return Ok(None) };
        if let Some((_, sizes)) = &mut self.session
            && self.sizer.session(sizes.actual) == self.sizer.session(next.actual)
        {
            *sizes = next;
            return Ok(None);
        }

        // The old session is freed first, so that the two never take memory together.
        let mut snapshot = None;
        if !self.scheduler.fits(self.sizer.capacity(next.actual)) {
            self.scheduler.drop_history();
        }
        if let Some((mut old, _)) = self.session.take() {
            apply(&mut old, &self.scheduler.take_edits())?;
            snapshot = self.scheduler.has_cached_tokens().then(|| old.snapshot());
        }
        let mut shortage = None;
        let mut session = loop {
            let error = match self.open(next.actual) {
                Ok(session) => break session,
                Err(error) if held.is_some_and(|held| held.actual == next.actual) => return Err(error),
                Err(error) => error,
            };
            // Another program has the memory. We ask for less, and in the end for the size that we had.
            let refused = self.sizer.bytes(next.actual);
            budget = Budget { cap: refused / 2, most: refused / 8 * 7 };
            let smaller = self.sizer.need(work, budget.most).and_then(|need| self.next_sizes(need, held, budget));
            let is_worth_it = |it: &FittedSize| {
                self.sizer.bytes(it.actual) < refused && held.is_none_or(|held| it.actual.cache > held.actual.cache)
            };
            let Some(smaller) = smaller.filter(is_worth_it).or(held) else { return Err(error) };
            (next, shortage) = (smaller, shortage.or(Some((refused, error.to_string()))));
        };
        if let Some((refused, cause)) = &shortage {
            let [refused, planned] = [*refused, self.sizer.bytes(next.actual)].map(HumanBytes);
            tracing::warn!("{refused} of memory were not free ({cause}), so the session makes do with {planned}");
        }

        let capacity = self.sizer.capacity(next.actual);
        match snapshot.filter(|_| self.scheduler.fits(capacity)).map(|snapshot| session.restore(&snapshot?)) {
            Some(Ok(())) => self.scheduler.resize(capacity),
            outcome => {
                if let Some(Err(error)) = outcome {
                    tracing::warn!("the cache could not be moved to a larger session, and is computed again: {error}");
                }
                self.scheduler.restart(capacity);
            }
        }
        self.adopt(session, next);
        Ok(shortage.map(|(_, cause)| cause))
    }

    /// Returns None if the present session is as good as any that the budget allows.
    fn next_sizes(&self, Need { least, wanted }: Need, held: Option<FittedSize>, budget: Budget) -> Option<FittedSize> {
        let fit = |least, wanted| FittedSize { actual: self.sizer.fit(Need { least, wanted }, budget), asked: wanted };
        let Some(held) = held else { return Some(fit(least, wanted)) };
        let (suffices, mut asked) = (held.actual.holds(least), held.asked.max(wanted));
        if suffices && asked == held.asked {
            return None;
        }
        if asked.cache > held.asked.cache {
            // The cache grows by half at least, so that a cache which keeps growing is copied only a few times.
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

    /// Takes the spare session if it has just this size, and otherwise frees it and creates one.
    fn open(&mut self, size: Size) -> Result<Session, Error> {
        let is_identical = |spare: Size| {
            self.sizer.session(spare) == self.sizer.session(size) && spare.computes_logits == size.computes_logits
        };
        match self.spare.take().filter(|(_, sizes)| is_identical(sizes.actual)) {
            Some((mut session, _)) => session.wipe(true).map(|()| session),
            None => self.sizer.open(size).inspect(|_| self.stats.sessions_created += 1),
        }
    }

    fn adopt(&mut self, mut session: Session, sizes: FittedSize) {
        session.abort_on(self.abort.clone());
        let planned = self.sizer.bytes(sizes.actual);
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
