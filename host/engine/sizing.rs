//! The size of an engine's session: what the work could use, cut down to what the memory allows.

use indicatif::HumanBytes;

use super::scheduler::Capacity;
use super::site::Depth;
use super::{Bytes, EngineOptions, Site, Task};
use crate::llama::{Budget, Draft, Error, MAX_UBATCH, Memory, Model, Session, SessionOptions};

/// Packing short prompts takes a sequence for each.
const PACKED_SEQUENCES: usize = 128;
const GENERATING_SEQUENCES: usize = 16;
/// The cache is first sized for an answer of at most this many tokens. It grows for a longer one.
const USUAL_ANSWER: usize = 512;
/// The cache grows beyond this many cells only if one sequence needs it. Otherwise the sequences take turns.
const SHARED_CACHE: usize = 16_384;
/// llama.cpp pads a cache to a multiple of this many cells.
pub(super) const CACHE_STEP: usize = 256;
/// Smaller passes save next to no memory.
const LEAST_UBATCH: usize = 16;

/// What a task asks of a session.
#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    /// The tokens that it has now.
    pub length: usize,
    /// The length that it may reach.
    pub reach: usize,
    pub generates: bool,
    /// The most rows that it needs in one pass, which are those of its largest image.
    pub unsplit_rows: usize,
    /// Whether llama.cpp computes logits for the rows that are captured of it, although nobody reads them.
    pub reads_cost_logits: bool,
}

/// A session's size.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Size {
    pub cache: usize,
    pub sequences: usize,
    pub ubatch: usize,
    /// The rows of a pass that can have logits, if that is more than one for each sequence.
    pub logits: usize,
    /// The most rows that must go through one pass together.
    pub unsplit_rows: usize,
    pub computes_logits: bool,
}

/// A session's size, and the size that it would have had with unlimited memory.
#[derive(Clone, Copy)]
pub(super) struct FittedSize {
    pub actual: Size,
    pub asked: Size,
}

impl Size {
    pub fn max(self, other: Self) -> Self {
        Self {
            cache: self.cache.max(other.cache),
            sequences: self.sequences.max(other.sequences),
            ubatch: self.ubatch.max(other.ubatch),
            logits: self.logits.max(other.logits),
            unsplit_rows: self.unsplit_rows.max(other.unsplit_rows),
            computes_logits: self.computes_logits || other.computes_logits,
        }
    }

    /// Whether a session of this size can do, however slowly, all that one of the size `least` can.
    pub fn holds(self, least: Self) -> bool {
        self.cache >= least.cache && self.unsplit_rows >= least.unsplit_rows
    }

    /// The largest size between `least` and this one that takes at most `cap` bytes, or else `least`.
    ///
    /// The cache gets at least half of what the cap leaves beyond `least`, if it can use that much.
    pub fn shrunk(self, least: Self, cap: u64, bytes: impl Fn(Self) -> u64) -> Self {
        let spare = cap.saturating_sub(bytes(least));
        let mut size = self;
        while bytes(size) > cap && bytes(Self { cache: least.cache, ..size }) > cap - spare / 2 {
            let halved = [
                Self { logits: size.logits / 2, ..size },
                Self { ubatch: (size.ubatch / 2).max(least.ubatch), ..size },
                Self { sequences: (size.sequences / 2).max(least.sequences), ..size },
            ];
            let Some(smaller) = halved.into_iter().filter(|it| *it != size).min_by_key(|it| bytes(*it)) else { break };
            size = smaller;
        }
        let with = |steps: usize| Self { cache: (steps * CACHE_STEP).clamp(least.cache, size.cache), ..size };
        with(largest(size.cache.div_ceil(CACHE_STEP), |steps| bytes(with(steps)) <= cap))
    }
}

/// The largest number up to `most` that fits, given that all below one that fits do too. 0 if none does.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = (low + high).div_ceil(2);
        (low, high) = if fits(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}

/// What some work needs of a session.
#[derive(Debug, Clone, Copy)]
pub(super) struct Need {
    /// The smallest session that does all of it, one task at a time.
    pub least: Size,
    /// The largest session that the work has use for.
    pub wanted: Size,
}

/// Sizes the sessions of one engine.
pub(super) struct Sizer {
    pub model: Model,
    pub options: EngineOptions,
    pub draft: Option<Draft>,
    pub memory: Memory,
    /// Whether the model is a bidirectional one that takes several prompts in a pass.
    packs_whole: bool,
    /// Whether rows can go through the last layer without getting logits. The plain path leaves the head as it is.
    pub narrows_head: bool,
    pub budget: Budget,
    /// Whether sequences that generated are to stay cached for a chat's next turn.
    pub keeps_history: bool,
}

impl Sizer {
    pub fn new(model: &Model, options: EngineOptions, draft: Option<Draft>) -> Result<Self, Error> {
        options.check(model, draft.as_ref())?;
        if let Some(short) = model.short_context().filter(|&short| options.context(model) > short) {
            tracing::warn!(
                "with a `session.context` above {short}, every prompt gets LongRoPE's long factors; Transformers gives \
                 the short ones to a prompt of up to {short} tokens"
            );
        }
        let draft = draft.filter(|_| options.is_fast());
        let sizer = Self {
            model: model.clone(),
            memory: model.graph()?.memory(),
            packs_whole: model.graph()?.packs_whole_sequences(),
            narrows_head: options.is_fast() && model.can_narrow_head(draft.as_ref())?,
            budget: options.memory.map_or_else(|| model.default_budget(), |Bytes(cap)| Budget { cap, most: cap }),
            options,
            draft,
            keeps_history: false,
        };
        // `bytes` cannot report an error, so we look for one now.
        sizer.session(sizer.least(1, 0, false)).planned_bytes(model, false)?;
        Ok(sizer)
    }

    pub fn context(&self) -> usize {
        self.options.context(&self.model)
    }

    /// The demand of a task that has `length` tokens so far.
    pub fn demand(&self, task: &Task, length: usize) -> Demand {
        let answer = task.generate.as_ref().map(|it| it.most_tokens().unwrap_or(usize::MAX));
        let demand = self.demand_of(task.tokens.len(), answer, task.sites());
        let reach = if length > demand.reach { length.next_multiple_of(CACHE_STEP) } else { demand.reach };
        Demand {
            length: demand.length.max(length),
            reach: reach.min(self.context()),
            unsplit_rows: task.unsplit_rows(),
            ..demand
        }
    }

    /// The demand of a prompt of `length` tokens, with an answer of at most `answer` tokens.
    pub fn demand_of<'a>(
        &self,
        length: usize,
        answer: Option<usize>,
        mut sites: impl Iterator<Item = &'a Site>,
    ) -> Demand {
        let costs_logits = |site: &Site| site.needs_last_layer() && (!self.narrows_head || site.depth == Depth::FULL);
        Demand {
            length,
            reach: (length + answer.unwrap_or(0).min(USUAL_ANSWER)).min(self.context()),
            generates: answer.is_some(),
            unsplit_rows: 0,
            reads_cost_logits: sites.any(costs_logits),
        }
    }

    /// The smallest session for one sequence of so many tokens.
    fn least(&self, tokens: usize, unsplit_rows: usize, computes_logits: bool) -> Size {
        let unsplit_rows = unsplit_rows.next_multiple_of(64);
        let drafted = self.draft.as_ref().map_or(0, |draft| draft.tokens + 2);
        let ubatch = LEAST_UBATCH.max(drafted).max(unsplit_rows).min(self.ubatch(unsplit_rows));
        Size { cache: self.padded(tokens), sequences: 1, ubatch, logits: 0, unsplit_rows, computes_logits }
    }

    /// The smallest session that holds a task as it is now.
    pub fn least_for(&self, demand: &Demand) -> Size {
        self.least(demand.length, demand.unsplit_rows, demand.generates || demand.reads_cost_logits)
    }

    fn ubatch(&self, unsplit_rows: usize) -> usize {
        self.options.ubatch.unwrap_or(self.options.ubatch().max(unsplit_rows))
    }

    /// The cells of a cache for so many tokens, as far as `session.cache` allows.
    pub fn padded(&self, tokens: usize) -> usize {
        let (least, most) = self.options.cache_range(&self.model).into_inner();
        tokens.max(1).next_multiple_of(CACHE_STEP).clamp(least, most).min(self.options.cache.unwrap_or(usize::MAX))
    }

    /// The need of those tasks that fit in `most` bytes, with earlier tasks preferred. Returns None if none fits.
    pub fn need(&self, work: &[Demand], most: u64) -> Option<Need> {
        // A long prompt and an image may each fit alone, but not together.
        let mut now = Size::default();
        let fits = |demand: &&Demand| {
            let with_it = now.max(self.least_for(demand));
            (with_it == now || self.bytes(with_it) <= most).then(|| now = with_it).is_some()
        };
        let work = Vec::from_iter(work.iter().filter(fits));
        if work.is_empty() {
            return None;
        }
        // An answer gets as much room as there is, and fails only if it outgrows that.
        let mut lengths = Vec::from_iter(work.iter().map(|demand| demand.reach));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let with = |tokens| Size { cache: self.padded(tokens).max(now.cache), ..now };
        let least = with(largest(lengths[0], |tokens| self.bytes(with(tokens)) <= most));

        let generates = work.iter().any(|demand| demand.generates);
        let sequences = self.sequences(&lengths, generates);
        // A prompt that is only read leaves the cache as soon as it is through.
        let shared = match generates {
            true => self.options.cache.unwrap_or(SHARED_CACHE),
            false => lengths[0].saturating_add(self.options.batch()),
        };
        let cache = self.padded(lengths.iter().take(sequences).sum::<usize>().min(shared)).max(least.cache);
        // A draft joins only a step all of whose rows could have logits.
        let has_many_logits = self.draft.is_some() || work.iter().any(|demand| demand.reads_cost_logits);
        let logits = if has_many_logits { self.model.default_logit_rows() } else { 0 };
        Some(Need {
            least,
            wanted: Size { cache, sequences, ubatch: self.ubatch(least.unsplit_rows), logits, ..least },
        })
    }

    /// A size that also has room for a history of so many slots and cells, as far as the settings allow. The history
    /// gets only the memory that `size` leaves under the cap, so that it never makes the passes smaller.
    pub fn with_history(&self, size: Size, (slots, cells): (usize, usize)) -> Size {
        if slots == 0 {
            return size;
        }
        // A session that grows is copied, so it gets several slots at once where those are cheap.
        let least = if self.memory == Memory::Plain { 8 } else { 2 };
        let sequences = (size.sequences + slots).next_power_of_two().max(least).min(self.most_sequences(true));
        let cache = self.padded((size.cache + cells).min(self.options.cache.unwrap_or(SHARED_CACHE)));
        let fits = |size: Size| self.bytes(size) <= self.budget.cap;
        let size =
            size.max(Size { sequences: largest(sequences, |sequences| fits(Size { sequences, ..size })), ..size });
        let with = |steps: usize| size.max(Size { cache: (steps * CACHE_STEP).min(cache), ..size });
        with(largest(cache.div_ceil(CACHE_STEP), |steps| fits(with(steps))))
    }

    /// The sequences that a session gets at most, however many tasks there are.
    pub fn most_sequences(&self, generates: bool) -> usize {
        match self.memory {
            _ if !self.options.is_fast() => 1,
            Memory::Bidirectional if !self.packs_whole => 1,
            _ if generates => self.options.sequences.unwrap_or(GENERATING_SEQUENCES),
            // A recurrent model cannot batch prompts of unequal length, and each slot costs a whole state.
            Memory::Stateful => self.options.sequences.unwrap_or(1),
            Memory::Plain | Memory::Sliding | Memory::Bidirectional => {
                self.options.sequences.unwrap_or(PACKED_SEQUENCES)
            }
        }
    }

    /// The number of sequences for tasks of these lengths, which are sorted longest first.
    fn sequences(&self, lengths: &[usize], generates: bool) -> usize {
        // Each sequence costs a window of cells, and few long prompts that are only read are in flight at once.
        let typical = lengths[lengths.len() / 2];
        let is_windowed = !generates && self.model.window().is_some_and(|window| typical > window);
        let useful = if is_windowed { self.options.batch() / typical + 2 } else { usize::MAX };
        self.most_sequences(generates).min(useful).min(lengths.len().next_power_of_two())
    }

    /// The largest size up to `wanted` that a budget allows.
    pub fn fit(&self, Need { least, wanted }: Need, budget: Budget) -> Size {
        let floor = self.bytes(least);
        // A prompt that is too long for the cap alone should not also get the smallest passes.
        let cap = if floor > budget.cap { (floor + floor / 4).min(budget.most) } else { budget.cap };
        wanted.max(least).shrunk(least, cap, |size| self.bytes(size))
    }

    /// An upper estimate of what such a session takes.
    pub fn bytes(&self, size: Size) -> u64 {
        self.session(size).planned_bytes(&self.model, size.computes_logits).unwrap_or(u64::MAX)
    }

    /// Says why a task does not fit the budget. Returns None if it fits.
    pub fn refusal(&self, demand: &Demand) -> Option<String> {
        let (needed, most) = (self.bytes(self.least_for(demand)), self.budget.most);
        let (limit, first_advice) = match self.options.memory {
            Some(cap) => (format!("`session.memory` is {cap}"), "Raise it"),
            None if self.model.gpu_layers() > 0 => {
                (format!("the weights leave {}", HumanBytes(most)), "Lower `model.gpu_layers`")
            }
            None => (format!("this process may use {}", HumanBytes(most)), "Use a machine with more"),
        };
        (needed > most).then(|| {
            format!(
                "{} tokens need {} of memory, but {limit}. {first_advice}, or set a smaller `session.cache_type`",
                demand.length,
                HumanBytes(needed)
            )
        })
    }

    pub fn session(&self, size: Size) -> SessionOptions {
        SessionOptions {
            context: Some(self.context().min(size.cache)),
            cache: Some(size.cache),
            sliding_cache: true,
            // Cells stand for the rows of a step here, so that the prompt which overfills one needs no pass of its own.
            ubatch: Some(if self.packs_whole { size.cache.min(MAX_UBATCH) } else { size.ubatch }),
            kept: Some(size.unsplit_rows),
            logits: Some(size.logits),
            draft: self.draft.clone(),
            sequences: Some(size.sequences),
            ..self.options.session()
        }
    }

    /// Creates a session, and makes sure that its passes will find their memory too.
    pub fn open(&self, size: Size) -> Result<Session, Error> {
        self.model.check_host_memory(self.bytes(size))?;
        let session = Session::new(&self.model, &self.session(size))?;
        session.check_scratch(size.computes_logits).map(|()| session)
    }

    fn batch(&self, size: Size) -> usize {
        let batch = self.options.batch.unwrap_or(self.options.ubatch().min(size.ubatch));
        // An encoder's step is one pass.
        if self.packs_whole { batch.min(size.ubatch) } else { batch }
    }

    pub fn capacity(&self, size: Size) -> Capacity {
        let can_reuse = self.options.is_fast() && self.draft.as_ref().and_then(Draft::helper).is_none();
        Capacity {
            rows: self.batch(size),
            slots: size.sequences,
            cells: size.cache,
            share: can_reuse && matches!(self.memory, Memory::Plain | Memory::Sliding),
            keeps_history: can_reuse && self.keeps_history,
            window: self.model.window().unwrap_or(usize::MAX),
        }
    }

    /// The settings of a session of this size, with every default filled in.
    pub fn resolved(&self, session: &Session, size: Size) -> EngineOptions {
        let ((threads, threads_batch), arithmetic) = (session.threads(), self.options.arithmetic(&self.model));
        EngineOptions {
            context: Some(self.context()),
            memory: Some(Bytes(self.budget.cap)),
            cache: Some(session.cache()),
            precision: Some(arithmetic.precision),
            cache_type: Some(arithmetic.cache_type),
            kernels: Some(arithmetic.kernels),
            batch: Some(self.batch(size)),
            ubatch: Some(session.ubatch()),
            sequences: Some(session.sequences()),
            threads: Some(threads),
            threads_batch: Some(threads_batch),
            fast: Some(self.options.is_fast()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_shrunk_size_fits_and_wastes_no_step_of_cache(
            rates in prop::array::uniform4(0..5000u64),
            (shortest, more) in (1..20usize, 0..60usize),
            (sequences, ubatch, logits) in (1..200usize, 16..600usize, 0..400usize),
            cap in 0..60_000_000u64,
        ) {
            let bytes = |it: Size| {
                let counts = [it.cache, it.sequences * 50, it.ubatch * (1 + it.cache / 500), it.logits * 10];
                counts.into_iter().zip(rates).map(|(count, rate)| count as u64 * rate).sum::<u64>()
            };
            let least = Size { cache: shortest * CACHE_STEP, sequences: 1, ubatch: 16, ..Size::default() };
            let wanted = Size { cache: (shortest + more) * CACHE_STEP, sequences, ubatch, logits, ..least };
            let size = wanted.shrunk(least, cap, bytes);
            prop_assert_eq!((size.max(least), size.max(wanted)), (size, wanted));
            prop_assert!(bytes(size) <= cap.max(bytes(least)));
            prop_assert!(size == wanted || bytes(wanted) > cap);
            let larger = Size { cache: size.cache + CACHE_STEP, ..size };
            prop_assert!(size.cache == wanted.cache || bytes(larger) > cap);
        }
    }
}
