//! The stages of a sampler chain.

use std::ffi::CString;

use super::Grammar;
use super::raw::RawSampler;
use crate::llama::{Model, Token, backend, shim, sys};

/// A stage of a sampler [`Chain`](super::Chain). `min_keep` is the fewest tokens that one leaves.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs)] // The variants explain their fields.
pub enum Stage {
    /// Picks the likeliest token.
    Greedy,
    /// Divides the logits. At 0 or less only the likeliest token is left.
    Temperature(f32),
    /// Keeps the likeliest k. 0 keeps all.
    TopK(usize),
    /// Keeps the likeliest tokens whose probabilities add up to `p`.
    TopP { p: f32, min_keep: usize },
    /// Keeps tokens at least `p` times as likely as the likeliest.
    MinP { p: f32, min_keep: usize },
    /// Keeps the tokens nearest the expected surprise whose probabilities add up to `p`.
    Typical { p: f32, min_keep: usize },
    /// Lowers the logits of the `last_n` tokens: divides by `repeat`, then subtracts `frequency`
    /// for each occurrence and `presence` once.
    Penalties { last_n: usize, repeat: f32, frequency: f32, presence: f32 },
    /// Subtracts `multiplier * base^(n - allowed_length)` from a token that would extend a
    /// repetition of n tokens within the `last_n`. No repetition spans one of the `breakers`.
    Dry { multiplier: f32, base: f32, allowed_length: usize, last_n: usize, breakers: Vec<String> },
    /// With `probability`, removes all but the least likely of the tokens above `threshold`.
    Xtc { probability: f32, threshold: f32, min_keep: usize },
    /// Mirostat 2, which picks the token: aims for a surprise of `tau` bits, learning at rate `eta`.
    Mirostat { tau: f32, eta: f32 },
    /// Adds to tokens' logits. Minus infinity bans a token.
    LogitBias(Vec<(Token, f32)>),
    /// Allows only what a grammar does.
    Grammar(Grammar),
}

impl Stage {
    pub(super) fn picks(&self) -> bool {
        matches!(self, Self::Greedy | Self::Mirostat { .. })
    }

    pub(super) fn is_random(&self) -> bool {
        matches!(self, Self::Xtc { .. } | Self::Mirostat { .. })
    }

    /// Refuses values that llama.cpp would misread, or silently treat as "off".
    pub(super) fn check(&self, model: &Model) -> Result<(), String> {
        const ANY: (f32, f32, &str) = (f32::MIN, f32::MAX, "finite");
        const POSITIVE: (f32, f32, &str) = (f32::MIN_POSITIVE, f32::MAX, "above 0");
        const FRACTION: (f32, f32, &str) = (0.0, 1.0, "from 0 to 1");
        let need = |name: &str, value: f32, (low, high, allowed): (f32, f32, &str)| match (low..=high).contains(&value)
        {
            true => Ok(()),
            false => Err(format!("`{name}` is {value}, but must be {allowed}")),
        };
        match *self {
            Self::Greedy | Self::TopK(_) | Self::Grammar(_) => Ok(()),
            Self::Temperature(temperature) => need("temperature", temperature, ANY),
            Self::TopP { p, .. } | Self::MinP { p, .. } | Self::Typical { p, .. } => need("p", p, FRACTION),
            Self::Penalties { repeat, frequency, presence, .. } => need("repeat", repeat, POSITIVE)
                .and(need("frequency", frequency, ANY))
                .and(need("presence", presence, ANY)),
            Self::Dry { multiplier, base, .. } => {
                need("multiplier", multiplier, ANY).and(need("base", base, (1.0, f32::MAX, "at least 1")))
            }
            Self::Xtc { probability, threshold, .. } => need("probability", probability, FRACTION).and(need(
                "threshold",
                threshold,
                (0.0, 0.5, "from 0 to 0.5"),
            )),
            Self::Mirostat { tau, eta } => need("tau", tau, POSITIVE).and(need("eta", eta, FRACTION)),
            Self::LogitBias(ref biases) => biases.iter().try_for_each(|&(token, bias)| {
                model.check_token(token).map_err(|error| error.to_string())?;
                need("bias", bias, (f32::NEG_INFINITY, f32::MAX, "finite or minus infinity"))
            }),
        }
    }

    /// The stage must have passed [`check`](Self::check).
    pub(super) fn build(&self, model: &Model, seed: u32) -> Result<RawSampler, String> {
        let vocab = model.vocab_size();
        let capped = |length: usize| length.min(model.max_context()) as i32;
        let text = |text: &String| CString::new(text.as_str()).map_err(|error| error.to_string());
        backend::enter();
        // SAFETY: the values are checked, llama.cpp copies the arrays, and each result is new.
        unsafe {
            RawSampler::new(match *self {
                Self::Greedy => sys::llama_sampler_init_greedy(),
                Self::Temperature(temperature) => sys::llama_sampler_init_temp(temperature),
                Self::TopK(k) => sys::llama_sampler_init_top_k(k.min(vocab) as i32),
                Self::TopP { p, min_keep } => sys::llama_sampler_init_top_p(p, min_keep.min(vocab)),
                Self::MinP { p, min_keep } => sys::llama_sampler_init_min_p(p, min_keep.min(vocab)),
                Self::Typical { p, min_keep } => sys::llama_sampler_init_typical(p, min_keep.min(vocab)),
                Self::Penalties { last_n, repeat, frequency, presence } => {
                    sys::llama_sampler_init_penalties(vocab as i32, capped(last_n), repeat, frequency, presence)
                }
                Self::Dry { multiplier, base, allowed_length, last_n, ref breakers } => {
                    let breakers = breakers.iter().map(text).collect::<Result<Vec<_>, _>>()?;
                    let mut pointers: Vec<_> = breakers.iter().map(|breaker| breaker.as_ptr()).collect();
                    let (allowed, last_n) = (capped(allowed_length), capped(last_n));
                    shim::tl_sampler_dry(
                        model.raw_vocab(),
                        multiplier,
                        base,
                        allowed,
                        last_n,
                        pointers.as_mut_ptr(),
                        pointers.len(),
                    )
                }
                Self::Xtc { probability, threshold, min_keep } => {
                    sys::llama_sampler_init_xtc(probability, threshold, min_keep, seed)
                }
                Self::Mirostat { tau, eta } => sys::llama_sampler_init_mirostat_v2(seed, tau, eta),
                Self::LogitBias(ref biases) => {
                    let biases: Vec<_> =
                        biases.iter().map(|&(token, bias)| sys::llama_logit_bias { token, bias }).collect();
                    sys::llama_sampler_init_logit_bias(vocab as i32, biases.len() as i32, biases.as_ptr())
                }
                Self::Grammar(ref grammar) => return grammar.compile(model, None),
            })
        }
    }
}
