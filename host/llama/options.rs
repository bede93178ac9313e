//! A session's settings, and the checks that keep llama.cpp from aborting on them.

use std::ops::RangeInclusive;

use super::context::Sizes;
use super::cpu::MAX_THREADS;
use super::{Arithmetic, CacheType, Draft, Error, Kernels, Memory, Model, Precision, default_threads};

/// llama.cpp's `LLAMA_MAX_SEQ`.
pub const MAX_SEQUENCES: usize = 256;
const MAX_TOKENS: usize = 1 << 24;
/// The largest `ubatch`.
pub(crate) const MAX_UBATCH: usize = 1 << 16;
/// The default limit on the memory for one pass's logits.
const LOGITS_BYTES: usize = 64 << 20;

/// How to create a [`Session`](super::Session). `None` takes the default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct SessionOptions {
    /// The most tokens in one sequence, at most the model's trained context. Default: 4,096 or
    /// the trained context, whichever is less.
    pub context: Option<usize>,
    /// The tokens that all sequences together can hold; a shared token counts once.
    /// Default: `context` for each sequence.
    pub cache: Option<usize>,
    /// How much rounding to accept for speed and memory. Default: `exact`.
    pub precision: Option<Precision>,
    /// The type of cached keys and values. Default: `f32` for the exact precision, unless Metal has every layer, and
    /// else `f16`.
    pub cache_type: Option<CacheType>,
    /// Whether to use tapline's CPU kernels or only llama.cpp's. Default: tapline's.
    pub kernels: Option<Kernels>,
    /// Give layers with a sliding window a cache of only that window for each sequence. A sequence that has
    /// outgrown the window can then never be forked or cut.
    pub sliding_cache: bool,
    /// The most tokens in one pass through the graph. Default: 512. A bidirectional model takes
    /// sequences whole, so for it this is at least `context`.
    pub ubatch: Option<usize>,
    /// The number of sequences, at most 256. Default: 1.
    pub sequences: Option<usize>,
    /// Threads for a pass of one token. Default: one for each physical core that the process may use, without
    /// efficiency cores.
    pub threads: Option<usize>,
    /// Threads for a longer pass. Default: `threads`.
    pub threads_batch: Option<usize>,
    /// The rows that one pass must be able to keep through the last layer, as for an image whose rows
    /// all see each other. Default: `logits`.
    pub kept: Option<usize>,
    /// The rows that one pass may keep, each with room for its logits, unless `kept`, the sequences or their
    /// drafts need more. Default: as many as have logits in 64 MiB.
    pub logits: Option<usize>,
    /// Speculative decoding. Default: none.
    pub draft: Option<Draft>,
}

impl SessionOptions {
    /// Checks the settings for a model without creating anything.
    pub(crate) fn check(&self, model: &Model) -> Result<(), Error> {
        self.resolve(model)?;
        let Arithmetic { cache_type, .. } = self.arithmetic(model);
        model.graph_for(self.arithmetic(model)).map(drop).map_err(|error| match error {
            Error::Session(cause) if cache_type == CacheType::Q8_0 => {
                Error::setting("cache_type", cache_type, format!("`f32` or `f16` for this model: {cause}"))
            }
            other => other,
        })
    }

    pub(crate) fn arithmetic(&self, model: &Model) -> Arithmetic {
        Arithmetic::new(model, self.precision, self.cache_type, self.kernels)
    }

    /// Fills in defaults and checks ranges. Returns the most tokens in one sequence, and the context's sizes.
    pub(super) fn resolve(&self, model: &Model) -> Result<(usize, Sizes), Error> {
        let longest = model.max_context();
        let context = self.context.unwrap_or(longest.min(4096));
        if !(1..=longest).contains(&context) {
            return Err(Error::setting("context", context, format!("from 1 to {longest}, the model's limit")));
        }
        let sequences = within("sequences", self.sequences.unwrap_or(1), 1..=MAX_SEQUENCES)?;
        let cache = self.cache.unwrap_or((context * sequences).min(MAX_TOKENS));
        let cache = within("cache", cache, context..=MAX_TOKENS)?.next_multiple_of(256);
        let threads = within("threads", self.threads.unwrap_or_else(default_threads), 1..=MAX_THREADS)?;
        let threads_batch = within("threads_batch", self.threads_batch.unwrap_or(threads), 1..=MAX_THREADS)?;
        let ubatch = within("ubatch", self.ubatch.unwrap_or(512), 1..=MAX_UBATCH)?.min(cache);
        let rollback = within("tokens", self.draft.as_ref().map_or(1, |draft| draft.tokens), 1..=Draft::MAX_TOKENS)?
            * usize::from(self.draft.is_some());
        if rollback > 0 && ubatch < rollback + 2 {
            return Err(Error::setting("ubatch", ubatch, format!("at least {} to check such drafts", rollback + 2)));
        }
        let needed = (sequences * (1 + rollback)).max(self.kept.unwrap_or(0));
        let (ubatch, kept) = match model.graph()?.memory() {
            Memory::Bidirectional => (ubatch.max(context), ubatch.max(context)),
            _ => (ubatch, self.logits.unwrap_or(model.default_logit_rows()).max(needed).min(ubatch)),
        };
        let (arithmetic, slides) = (self.arithmetic(model), self.sliding_cache && model.graph()?.footprint().slides());
        Ok((context, Sizes { cache, arithmetic, slides, ubatch, kept, sequences, threads, threads_batch, rollback }))
    }
}

impl Model {
    /// The largest `context` that a session accepts: the trained one. Past it a model's states
    /// mean little, and one with a table of positions would abort.
    pub fn max_context(&self) -> usize {
        match self.trained_context() {
            0 => MAX_TOKENS,
            trained => trained.min(MAX_TOKENS),
        }
    }

    /// How many rows' logits fit in [`LOGITS_BYTES`].
    pub(crate) fn default_logit_rows(&self) -> usize {
        LOGITS_BYTES / size_of::<f32>() / self.vocab_size().max(1)
    }
}

fn within(name: &'static str, value: usize, range: RangeInclusive<usize>) -> Result<usize, Error> {
    match range.contains(&value) {
        true => Ok(value),
        false => Err(Error::setting(name, value, format!("from {} to {}", range.start(), range.end()))),
    }
}
