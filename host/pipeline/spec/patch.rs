//! `patch`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capture::{Point, Selectors};
use super::forms::{Indices, Never, Shape, choices};
use super::lenient::{List, Opt};
use super::readout::TokenSpec;
use super::steer::FromSpec;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("required" = ["from", "metric"]))]
pub struct PatchSpec {
    /// What takes the place of a row: that of another prompt, `zero` or `mean`.
    pub from: Opt<Shape<Baseline, Never, FromSpec>>,
    /// Where rows are replaced. Default: `resid_pre`, or `attn_z` with `each: head`.
    pub point: Opt<Point>,
    /// The blocks that are tried. Default: all that have the point.
    pub layers: Opt<Indices>,
    /// Replace only these heads of a point that has some.
    pub heads: Opt<Indices>,
    /// Replace only these values of each row.
    pub units: Opt<Indices>,
    /// A selector, or a list for their union. Default: `prompt`.
    pub tokens: Opt<Selectors>,
    /// What is patched at a time. Default: `token`.
    pub each: Opt<Each>,
    /// What is measured at the prompt's last token.
    pub metric: Opt<MetricSpec>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Baseline {
    /// Zeros.
    Zero,
    /// The layer's mean over the selected tokens of the whole input.
    Mean,
}

choices! {
    /// What is patched at a time.
    #[derive(Default)]
    Each => crate::engine::Each {
        /// One token of one layer.
        #[default]
        Token,
        /// One head of one layer, at all the selected tokens.
        Head,
        /// All the selected tokens of one layer.
        Layer,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MetricSpec {
    /// The first token's logit minus the second's. Each is an id, or a template that gives exactly one token.
    LogitDiff(List<TokenSpec>),
    /// That token's log-probability.
    Logprob(TokenSpec),
    /// The KL divergence of the patched run from the other prompt's, or without one from the untouched prompt's.
    Kl,
}

impl PatchSpec {
    pub fn point(&self) -> Point {
        self.point.unwrap_or(if *self.each == Some(Each::Head) { Point::AttnZ } else { Point::ResidPre })
    }

    /// The other prompt, if the rows come from one.
    pub fn source(&self) -> Option<&FromSpec> {
        if let Some(Shape::Map(source)) = &*self.from { Some(source) } else { None }
    }
}

impl MetricSpec {
    /// Its key, and the tokens that it names.
    pub fn tokens(&self) -> (&'static str, &[TokenSpec]) {
        match self {
            Self::LogitDiff(tokens) => ("logit_diff", tokens),
            Self::Logprob(token) => ("logprob", std::slice::from_ref(token)),
            Self::Kl => ("kl", &[]),
        }
    }
}
