//! Choosing tokens with llama.cpp's samplers.

mod grammar;
mod raw;
mod stage;

use std::sync::Arc;

pub use grammar::Grammar;
pub use stage::Stage;

use self::grammar::GrammarState;
use self::raw::{Candidates, RawSampler};
use super::{Error, MEDIA_TOKEN, Model, Token};

/// Checked sampler stages for one model.
///
/// Stages apply in order, but a grammar applies first wherever it stands. Unless a stage picks
/// the token (greedy, Mirostat), one is drawn from the distribution that the stages leave.
#[derive(Clone)]
pub struct Chain(Arc<CompiledChain>);

struct CompiledChain {
    /// Each stage that is not a grammar, with the sampler to copy unless it needs a seed.
    stages: Vec<(Stage, Option<RawSampler>)>,
    grammars: Vec<(Arc<Grammar>, RawSampler)>,
    model: Model,
}

impl Chain {
    /// Compiles the stages. Fails on a value out of range, a bad grammar, or a stage after one that picks the token.
    pub fn new(model: &Model, stages: &[Stage]) -> Result<Self, Error> {
        let mut prepared = CompiledChain { stages: Vec::new(), grammars: Vec::new(), model: model.clone() };
        for (index, stage) in stages.iter().enumerate() {
            let mut add = || {
                stage.check(model)?;
                match stage {
                    Stage::Grammar(grammar) => {
                        prepared.grammars.push((Arc::new(grammar.clone()), grammar.compile(model, None)?))
                    }
                    _ if prepared.stages.iter().any(|(earlier, _)| earlier.picks()) => {
                        return Err(
                            "an earlier stage has already picked the token, so this one would do nothing".to_owned()
                        );
                    }
                    _ if stage.is_random() => prepared.stages.push((stage.clone(), None)),
                    _ => prepared.stages.push((stage.clone(), Some(stage.build(model, 0)?))),
                }
                Ok(())
            };
            add().map_err(|problem| Error::Stage { index, problem })?;
        }
        Ok(Self(Arc::new(prepared)))
    }

    /// Its stages, grammars first.
    pub(crate) fn stages(&self) -> Vec<Stage> {
        let grammars = self.0.grammars.iter().map(|(grammar, _)| Stage::Grammar(Grammar::clone(grammar)));
        grammars.chain(self.0.stages.iter().map(|(stage, _)| stage.clone())).collect()
    }

    /// Whether its choices depend on the seed.
    pub(crate) fn is_random(&self) -> bool {
        let stages = || self.0.stages.iter().map(|(stage, _)| stage);
        stages().any(Stage::is_random) || !stages().any(Stage::picks)
    }

    /// A chain that always picks the likeliest token.
    pub fn greedy(model: &Model) -> Result<Self, Error> {
        Self::new(model, &[Stage::Greedy])
    }

    /// Starts a sampler whose random numbers depend only on `seed` and `stream`. Penalties count the prompt's tokens,
    /// and grammars do not see them.
    pub(crate) fn start(&self, seed: u64, stream: u64, prompt: &[Token]) -> Result<Sampler, Error> {
        let CompiledChain { stages, grammars, model } = &*self.0;
        // llama.cpp takes 32 bits, and treats the highest value as "seed from the clock".
        let seed_for = |index: usize| (mix(mix(mix(seed) ^ stream) ^ index as u64) % u64::from(u32::MAX)) as u32;
        let start = |(index, (stage, prepared)): (usize, &(Stage, Option<RawSampler>))| match prepared {
            Some(raw) => raw.copy(),
            None => stage.build(model, seed_for(index + 1)),
        };
        let draw = (!stages.iter().any(|(stage, _)| stage.picks())).then(|| RawSampler::draw(seed_for(0)));
        let constrain =
            |(grammar, raw): &(Arc<Grammar>, RawSampler)| Ok(GrammarState::new(grammar.clone(), raw.copy()?));
        let mut sampler = Sampler {
            stages: stages
                .iter()
                .enumerate()
                .map(start)
                .chain(draw)
                .collect::<Result<_, _>>()
                .map_err(Error::Sampling)?,
            constraints: grammars.iter().map(constrain).collect::<Result<_, String>>().map_err(Error::Sampling)?,
            chain: self.clone(),
        };
        prompt
            .iter()
            .filter(|&&token| token != MEDIA_TOKEN)
            .try_for_each(|&token| sampler.accept(token, Grammars::None))?;
        Ok(sampler)
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stages().fmt(f)
    }
}

/// SplitMix64's step, so that neighbouring seeds give unrelated streams.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

/// Which grammars see a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grammars {
    /// No grammar, since the token is outside the text that they describe.
    None,
    /// The grammars that already apply. The token cannot trigger a lazy one.
    Armed,
    /// Every grammar, including lazy ones that the token may trigger.
    All,
}

/// One sequence's sampling state. After an error, discard it.
pub struct Sampler {
    stages: Vec<RawSampler>,
    constraints: Vec<GrammarState>,
    /// Declared last so that it is dropped after the samplers, which refer to its model's vocabulary.
    chain: Chain,
}

impl Sampler {
    /// Picks a token, without accepting it. `end_bias` is first added to each end-of-generation
    /// logit. Grammars apply only if `constrained`.
    pub fn sample(&mut self, logits: &[f32], end_bias: f32, constrained: bool) -> Result<Token, Error> {
        self.pick(logits, end_bias, constrained).map_err(Error::Sampling)
    }

    /// Records the token that the sequence goes on with.
    pub fn accept(&mut self, token: Token, grammars: Grammars) -> Result<(), Error> {
        let model = &self.chain.0.model;
        model.check_token(token)?;
        for constraint in &mut self.constraints {
            if grammars == Grammars::All || grammars == Grammars::Armed && constraint.armed().is_some() {
                constraint.accept(model, token).map_err(Error::Sampling)?;
            }
        }
        self.stages.iter_mut().try_for_each(|stage| stage.accept(token)).map_err(Error::Sampling)
    }

    fn pick(&mut self, logits: &[f32], end_bias: f32, constrained: bool) -> Result<Token, String> {
        let mut candidates = Candidates::new(&self.chain.0.model, logits, end_bias)?;
        let mut grammars: Vec<_> =
            self.constraints.iter_mut().filter(|_| constrained).filter_map(GrammarState::armed).collect();
        // Checking one token against a grammar is far cheaper than checking all.
        if let [(Stage::Greedy, _)] = self.chain.0.stages[..] {
            let mut best = candidates.best();
            if grammars.iter_mut().all(|grammar| best.apply(grammar).is_ok()) {
                (candidates, grammars) = (best, Vec::new());
            }
        }
        grammars.into_iter().chain(&mut self.stages).try_for_each(|stage| candidates.apply(stage))?;
        candidates.selected()
    }
}
