//! Speculative decoding: a drafter guesses a sequence's next tokens cheaply, and one pass checks them all.

use std::ptr::NonNull;

use super::batch::Batch;
use super::context::{Context, Sizes};
use super::{Error, Memory, Model, Session, SessionOptions, Token, backend, shim, sys};

/// A session's settings for speculative decoding.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Draft {
    /// What proposes the tokens that the model then checks.
    pub drafter: Drafter,
    /// The most tokens in one draft, from 1 to [`MAX_TOKENS`](Self::MAX_TOKENS).
    pub tokens: usize,
}

/// What makes a [`Draft`]'s guesses.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Drafter {
    /// N-gram lookup: proposes what followed the latest tokens when they last occurred in the sequence.
    Ngram,
    /// A smaller model with the same vocabulary.
    Model(Model),
    /// A multi-token prediction head, which reads the model's hidden states: a separate assistant model, or the model
    /// itself if it has one. Load either with [`ModelOptions::mtp`](super::ModelOptions::mtp).
    Mtp(Model),
}

impl Draft {
    /// The most that `tokens` may be.
    pub const MAX_TOKENS: usize = 32;

    /// Fails unless it can draft for `model`. The first call creates a small session to find out.
    pub(crate) fn check(&self, model: &Model) -> Result<(), Error> {
        let context = Some(model.max_context().min(256));
        let options = SessionOptions { context, draft: Some(self.clone()), ..Default::default() };
        model.check_draft_once(self, || Session::new(model, &options).map(drop))
    }

    /// The sizes of the draft context, given those of the target's.
    pub(super) fn draft_sizes(&self, sizes: Sizes) -> Sizes {
        let cache = (sizes.cache + sizes.sequences * self.tokens).next_multiple_of(256);
        Sizes { cache, slides: false, rollback: 0, ..sizes }
    }

    /// The draft model, if there is one. Its context decodes every token too, which rules out prefix sharing and early
    /// exit.
    pub(crate) fn helper(&self) -> Option<&Model> {
        match &self.drafter {
            Drafter::Ngram => None,
            Drafter::Model(model) | Drafter::Mtp(model) => Some(model),
        }
    }
}

/// The draft model's context, and llama.cpp's drafter that runs on it.
pub(super) struct Speculator {
    raw: NonNull<shim::tl_drafter>,
    pub context: Context,
}

// SAFETY: plain memory that refers to two contexts, which move with it in one session.
unsafe impl Send for Speculator {}

impl Speculator {
    /// Fails unless the target can roll back a rejected draft. Returns None for n-gram drafts, which need no context.
    /// The result must be dropped before the target.
    pub fn new(draft: &Draft, target: &Context, sizes: Sizes) -> Result<Option<Self>, Error> {
        let refuse = |why: &str| Err(Error::Draft(why.into()));
        let can_rewind = match target.memory() {
            Memory::Plain | Memory::Sliding => true,
            Memory::Stateful => target.rollback() >= draft.tokens && target.model.window().is_none(),
            Memory::Bidirectional => false,
        };
        let (model, is_mtp) = match &draft.drafter {
            _ if !can_rewind => return refuse("this model's state cannot be taken back when a draft is rejected"),
            Drafter::Ngram => return Ok(None),
            Drafter::Model(model) => (model, false),
            Drafter::Mtp(model) if !model.has_mtp() => return refuse("its MTP head was not loaded"),
            // llama.cpp would abort.
            Drafter::Mtp(model) if !target.model.devices().all(|it| model.devices().any(|own| own.0 == it.0)) => {
                return refuse("it reads the model's cache, so it must be loaded on the model's GPUs");
            }
            Drafter::Mtp(model) => (model, true),
        };
        backend::enter();
        // SAFETY: both models are live.
        let (fits, rope) = unsafe {
            (
                shim::tl_draft_fits(target.model.as_raw(), model.as_raw(), is_mtp),
                sys::llama_model_rope_type(model.as_raw()),
            )
        };
        if !fits {
            return refuse(&backend::take_error());
        } else if rope == sys::LLAMA_ROPE_TYPE_NONE && model.max_context() < target.model.max_context() {
            return refuse("it has fewer positions than the model");
        }

        let context = target
            .for_draft(model, draft.draft_sizes(sizes), is_mtp)
            .map_err(|error| Error::Draft(error.to_string()))?;
        if !is_mtp && !matches!(context.memory(), Memory::Plain | Memory::Sliding) {
            return refuse("its state cannot be taken back; use a transformer");
        }
        Ok(Some(Self { raw: Self::new_drafter(draft, target, &context)?, context }))
    }

    /// Replaces llama.cpp's drafter by a new one on the same contexts. Clearing the caches is not enough: an MTP
    /// drafter keeps each sequence's last hidden state, and would pair it with the first token of the next prompt.
    pub fn restart(&mut self, draft: &Draft, target: &Context) -> Result<(), Error> {
        let old = std::mem::replace(&mut self.raw, Self::new_drafter(draft, target, &self.context)?);
        // SAFETY: we own it, nothing refers to it now, and its contexts are live.
        unsafe { shim::tl_drafter_free(old.as_ptr()) };
        Ok(())
    }

    fn new_drafter(draft: &Draft, target: &Context, context: &Context) -> Result<NonNull<shim::tl_drafter>, Error> {
        let is_mtp = matches!(draft.drafter, Drafter::Mtp(_));
        backend::enter();
        // SAFETY: the callers store the result beside `context`, and the target outlives both.
        let raw = unsafe { shim::tl_drafter_new(target.as_raw(), context.as_raw(), is_mtp, draft.tokens as i32) };
        NonNull::new(raw).ok_or_else(|| Error::Draft(backend::take_error()))
    }

    /// Feeds the draft model a batch that the target has just decoded in full. Each row must be of one sequence.
    pub fn follow(&mut self, batch: &mut Batch) -> Result<(), Error> {
        // SAFETY: the draft context is sized like the target, which took the batch.
        let followed = unsafe { shim::tl_drafter_process(self.raw.as_ptr(), batch.as_raw()) };
        if followed { Ok(()) } else { Err(Error::Draft(backend::take_error())) }
    }

    /// Returns a draft for each request. The requests must name distinct sequences of the session, each at its end.
    pub fn draft(&mut self, requests: &[shim::tl_draft_request]) -> Result<Vec<Vec<Token>>, Error> {
        backend::enter();
        // SAFETY: the sequences exist, and each result is as long as it says.
        unsafe {
            if !shim::tl_drafter_draft(self.raw.as_ptr(), requests.as_ptr(), requests.len()) {
                return Err(Error::Draft(backend::take_error()));
            }
            let result = |request: &shim::tl_draft_request| {
                let mut count = 0;
                let tokens = shim::tl_drafter_result(self.raw.as_ptr(), request.sequence, &mut count);
                (0..count).map(|index| *tokens.add(index)).collect()
            };
            Ok(requests.iter().map(result).collect())
        }
    }

    /// Tells the drafter how many tokens of a sequence's latest draft were accepted. The sequence must exist.
    pub fn accept(&mut self, sequence: usize, accepted: usize) {
        // SAFETY: the sequence exists.
        unsafe { shim::tl_drafter_accept(self.raw.as_ptr(), sequence as i32, accepted as u16) }
    }
}

impl Drop for Speculator {
    fn drop(&mut self) {
        // SAFETY: we own the drafter, and free it before the contexts that it refers to.
        unsafe { shim::tl_drafter_free(self.raw.as_ptr()) }
    }
}

/// Drafts up to `most` tokens by n-gram lookup. Longer n-grams are tried first, since they predict better.
pub(super) fn ngram(tokens: &[Token], most: usize) -> Vec<Token> {
    let lookup = |length: u16| {
        let mut draft = vec![0; most];
        // SAFETY: there is a last token, and room for `most`.
        let count =
            unsafe { shim::tl_ngram_draft(tokens.as_ptr(), tokens.len(), length, most as u16, draft.as_mut_ptr()) };
        draft.truncate(count);
        Some(draft).filter(|draft| !draft.is_empty())
    };
    [8, 4, 2].into_iter().filter(|_| !tokens.is_empty()).find_map(lookup).unwrap_or_default()
}
