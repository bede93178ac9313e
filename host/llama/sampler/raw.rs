//! One llama.cpp sampler, and the candidates that pass from one to the next.

use std::ptr::NonNull;

use crate::llama::vocab::MisreadEnds;
use crate::llama::{Model, Token, backend, shim, sys};

/// A llama.cpp sampler. Its owner must keep the model alive, since some samplers refer to the vocabulary.
pub struct RawSampler(NonNull<sys::llama_sampler>, MisreadEnds);

// SAFETY: a sampler is plain memory, tied to no thread.
unsafe impl Send for RawSampler {}
// SAFETY: the only use through a shared reference is `copy`, which reads.
unsafe impl Sync for RawSampler {}

impl RawSampler {
    /// # Safety
    /// `raw` is null, or a sampler that nothing else owns.
    pub unsafe fn new(raw: *mut sys::llama_sampler) -> Result<Self, String> {
        NonNull::new(raw).map(|raw| Self(raw, MisreadEnds::default())).ok_or_else(backend::take_error)
    }

    /// Makes a grammar go by the model's end-of-generation tokens, where llama.cpp has guessed others.
    pub fn with_ends(mut self, misread: &MisreadEnds) -> Self {
        self.1 = misread.clone();
        self
    }

    /// Draws a token from the candidates' distribution.
    pub fn draw(seed: u32) -> Result<Self, String> {
        // SAFETY: any seed is valid, and the result is new.
        unsafe { Self::new(sys::llama_sampler_init_dist(seed)) }
    }

    pub fn copy(&self) -> Result<Self, String> {
        // SAFETY: the sampler is live, and the result is new.
        Ok(unsafe { Self::new(shim::tl_sampler_clone(self.0.as_ptr())) }?.with_ends(&self.1))
    }

    /// `token` must be in the vocabulary.
    pub fn accept(&mut self, token: Token) -> Result<(), String> {
        // SAFETY: the sampler is live, and the shim catches what a grammar throws or asserts.
        if unsafe { shim::tl_sampler_accept(self.0.as_ptr(), token) } { Ok(()) } else { Err(backend::take_error()) }
    }
}

impl Drop for RawSampler {
    fn drop(&mut self) {
        // SAFETY: we own the sampler.
        unsafe { sys::llama_sampler_free(self.0.as_ptr()) }
    }
}

/// The tokens that are still possible. Those at minus infinity are removed after each stage:
/// llama.cpp's samplers would turn them into NaN, or pick one when there is no other.
pub struct Candidates {
    tokens: Vec<sys::llama_token_data>,
    sorted: bool,
    selected: Option<Token>,
}

impl Candidates {
    pub fn new(model: &Model, logits: &[f32], end_bias: f32) -> Result<Self, String> {
        if logits.len() != model.vocab_size()
            || logits.iter().fold(false, |bad, &logit| bad | logit.is_nan() | (logit == f32::INFINITY))
        {
            return Err("the model's logits are not finite".into());
        }
        let mut tokens: Vec<_> =
            (0..).zip(logits).map(|(id, &logit)| sys::llama_token_data { id, logit, p: 0.0 }).collect();
        model.vocab().ends.iter().for_each(|&end| tokens[end as usize].logit += end_bias);
        model.vocab().suppressed.iter().for_each(|&token| tokens[token as usize].logit = f32::NEG_INFINITY);
        let mut candidates = Self { tokens, sorted: false, selected: None };
        candidates.prune()?;
        Ok(candidates)
    }

    pub fn best(&self) -> Self {
        let best = self.tokens.iter().copied().reduce(|best, next| if next.logit > best.logit { next } else { best });
        Self { tokens: Vec::from_iter(best), sorted: true, selected: None }
    }

    /// After an error, the candidates may be empty and must not be used again.
    pub fn apply(&mut self, sampler: &mut RawSampler) -> Result<(), String> {
        // Only a grammar has misread ends, and it leaves every candidate in its place.
        let mut swapped = Vec::new();
        if !sampler.1.is_empty() {
            for (index, token) in self.tokens.iter_mut().enumerate() {
                if let Some(stand_in) = sampler.1.stand_in(token.id) {
                    swapped.push((index, std::mem::replace(&mut token.id, stand_in)));
                } else if sampler.1.wrong.contains(&token.id) {
                    token.logit = f32::NEG_INFINITY;
                }
            }
        }
        let start = self.tokens.as_mut_ptr();
        let mut array =
            sys::llama_token_data_array { data: start, size: self.tokens.len(), selected: -1, sorted: self.sorted };
        // SAFETY: the array is not empty, and holds ids of the vocabulary, which only a grammar may see twice.
        if !unsafe { shim::tl_sampler_apply(sampler.0.as_ptr(), &mut array) } {
            return Err(backend::take_error());
        }
        swapped.into_iter().for_each(|(index, id)| self.tokens[index].id = id);
        // A sampler narrows the array in place, from either end.
        let skipped = (array.data.addr() - start.addr()) / size_of::<sys::llama_token_data>();
        self.tokens.truncate(skipped + array.size);
        self.tokens.drain(..skipped);
        self.selected = usize::try_from(array.selected).ok().and_then(|index| self.tokens.get(index)).map(|it| it.id);
        // A logit bias changes the order without clearing `sorted`.
        self.sorted = array.sorted && self.tokens.is_sorted_by(|a, b| a.logit >= b.logit);
        if self.selected.is_some() { Ok(()) } else { self.prune() }
    }

    pub fn selected(&self) -> Result<Token, String> {
        self.selected.ok_or_else(|| "no stage picked a token".into())
    }

    fn prune(&mut self) -> Result<(), String> {
        if let Some(first) = self.tokens.iter().position(|token| !token.logit.is_finite()) {
            self.tokens
                .extract_if(first.., |token| token.logit.is_nan() || token.logit == f32::NEG_INFINITY)
                .for_each(drop);
            // An extreme setting can overflow a logit, which softmax would turn into NaN.
            self.tokens[first..].iter_mut().for_each(|token| token.logit = token.logit.min(f32::MAX));
        }
        if self.tokens.is_empty() {
            Err("the grammar and the sampler's stages rule out every token".into())
        } else {
            Ok(())
        }
    }
}
