//! Read-outs, which replace each row by something smaller: logits, attributions, projections or an SAE's features.

mod dense;
mod head;
mod sae;
mod top;

use std::sync::Arc;

use self::head::Head;
use self::sae::FIT_VALUES;
pub use self::sae::Reconstruction;
pub(crate) use self::sae::{Activation, Normalisation, Sae};
pub(super) use self::top::keep_largest;
use super::blocks::Blocks;
use super::derive::Request;
use super::{Fault, Point, Site};
use crate::llama::{Error, Matrix, Model, Session, Special, Token};
use crate::prompt::{Prompt, Template};

/// A frame holds ids as `f32`, which counts exactly up to here.
const MOST_IDS: usize = 1 << 24;

#[derive(Debug, Clone)]
pub(crate) struct Readout {
    kind: Arc<Kind>,
    pub kept: Kept,
}

#[derive(Debug)]
enum Kind {
    Logits { head: Head, log_softmax: bool },
    Attribution { head: Head, residual: Site },
    Project { matrix: Matrix, biases: Vec<f32> },
    Sae { sae: Arc<Sae>, centres: bool },
}

/// Which of a read-out's values are kept.
#[derive(Debug, Clone)]
pub(crate) enum Kept {
    All,
    Indices(Vec<usize>),
    /// The logits of tokens that each prompt names.
    Tokens(Vec<NamedToken>),
    /// So many of the largest, with their ids.
    Top(usize),
    /// The value of the token that comes next, and 1 if that is the largest or else 0. With a count, its rank follows,
    /// and then so many of the largest values, and their ids.
    Next(Option<usize>),
}

#[derive(Debug, Clone)]
pub(crate) enum NamedToken {
    Id(Token),
    Text(Template),
}

/// The rows of some tokens, and what is wanted of each token.
pub(super) struct Block<'a> {
    /// Token after token. A read-out may overwrite them.
    pub rows: &'a mut [f32],
    pub width: usize,
    pub requests: &'a [&'a [Request]],
    /// Each token's residual after the last block, if the read-out asked for it.
    pub residuals: &'a [&'a [f32]],
}

/// For each token of a block, the result of each of its requests.
pub(super) type Results = Vec<Vec<Vec<f32>>>;

impl Readout {
    /// The logit lens. With `is_normed`, rows have been through the final norm already.
    pub fn logits(model: &Model, is_normed: bool, log_softmax: bool, kept: Kept) -> Result<Self, String> {
        Self::new(Kind::Logits { head: Head::of(model, is_normed)?, log_softmax }, kept)
    }

    pub fn attribution(model: &Model, tokens: Vec<NamedToken>) -> Result<Self, String> {
        let (head, graph) = (Head::of(model, false)?, model.graph().map_err(|error| error.to_string())?);
        if let Some(layer) = (0..model.layers()).find(|&layer| !Blocks(graph).only_adds_branches(layer)) {
            return Err(format!(
                "layer {layer} of this model adds or scales more than its branches, so their shares would not sum to a logit"
            ));
        }
        let residual = Site::point(graph, Point::ResidPost, model.layers() - 1).map_err(|error| error.to_string())?;
        Self::new(Kind::Attribution { head, residual }, Kept::Tokens(tokens))
    }

    /// The dot product with each of some equally long vectors, plus its bias.
    pub fn project(model: &Model, vectors: &[Vec<f32>], biases: Vec<f32>) -> Result<Self, String> {
        let matrix = Matrix::new(model, &vectors.concat(), vectors[0].len()).map_err(|error| error.to_string())?;
        Self::new(Kind::Project { matrix, biases }, Kept::All)
    }

    pub fn sae(sae: Arc<Sae>, centres: bool, kept: Kept) -> Result<Self, String> {
        Self::new(Kind::Sae { sae, centres }, kept)
    }

    fn new(kind: Kind, kept: Kept) -> Result<Self, String> {
        let readout = Self { kind: Arc::new(kind), kept };
        match (&readout.kept, readout.dense_width()) {
            (&Kept::Top(count), all) if !(1..=all).contains(&count) => Err(format!("`top` must be from 1 to {all}")),
            (Kept::Top(_), MOST_IDS..) => Err(format!("`top` takes fewer than {MOST_IDS} values")),
            _ => Ok(readout),
        }
    }

    /// The pipeline's word for it.
    pub fn name(&self) -> &'static str {
        match *self.kind {
            Kind::Logits { .. } => "logits",
            Kind::Attribution { .. } => "attribution",
            Kind::Project { .. } => "project",
            Kind::Sae { .. } => "sae",
        }
    }

    /// The values in a row that it takes.
    pub fn input_width(&self) -> usize {
        self.matrix().width()
    }

    /// The values that it has for a row, of which some are kept.
    pub fn dense_width(&self) -> usize {
        self.matrix().height()
    }

    /// The values that it gives for a row, without their ids.
    pub fn width(&self) -> usize {
        match &self.kept {
            Kept::All => self.dense_width(),
            Kept::Indices(indices) => indices.len(),
            Kept::Tokens(tokens) => tokens.len(),
            Kept::Top(count) => *count,
            Kept::Next(top) => top.map_or(2, |count| 3 + 2 * count),
        }
    }

    /// Whether its values are of the vocabulary's tokens.
    pub fn is_of_tokens(&self) -> bool {
        matches!(*self.kind, Kind::Logits { .. } | Kind::Attribution { .. })
    }

    /// Another site that it needs of each token.
    pub(super) fn residual(&self) -> Option<&Site> {
        if let Kind::Attribution { residual, .. } = &*self.kind { Some(residual) } else { None }
    }

    /// The ids of the tokens that it names in a prompt.
    pub(super) fn tokens(&self, model: &Model, prompt: &Prompt) -> Result<Vec<Token>, Fault> {
        let Kept::Tokens(tokens) = &self.kept else { return Ok(Vec::new()) };
        let id = |token: &NamedToken| match token {
            NamedToken::Id(id) => Ok(*id),
            NamedToken::Text(template) => {
                one_token(model, &template.render(&prompt.record.columns)?).map_err(Fault::Prompt)
            }
        };
        tokens.iter().map(id).collect()
    }

    /// The number of values for each row that follow a reading's own, and that are for [`Reconstruction::count`].
    pub(super) fn fit_width(&self) -> usize {
        if let Kind::Sae { .. } = *self.kind { FIT_VALUES + self.input_width() } else { 0 }
    }

    pub(super) fn apply(&self, session: &Session, block: Block) -> Result<Results, Error> {
        match (&*self.kind, &self.kept) {
            (Kind::Logits { head, log_softmax: false }, Kept::Tokens(_)) => head.named_logits(block, false),
            (Kind::Attribution { head, .. }, _) => head.named_logits(block, true),
            (Kind::Logits { head, log_softmax }, _) => {
                block.rows.chunks_mut(block.width).for_each(|row| head.norm.apply(row));
                let finish = |_, logits: &mut [f32]| {
                    head.after.apply(logits);
                    if *log_softmax {
                        subtract_log_sum(logits);
                    }
                };
                Ok(self.multiply(session, &block, finish)?.0)
            }
            (Kind::Project { biases, .. }, _) => {
                Ok(self.multiply(session, &block, |_, products| super::chain::add(products, 1.0, biases))?.0)
            }
            (Kind::Sae { sae, centres }, _) => {
                let (inputs, scalings) = sae.prepare(block.rows, *centres);
                let encode = |row: usize, features: &mut [f32]| {
                    sae.activate(features);
                    sae.judge(&inputs[row * block.width..][..block.width], scalings[row], features)
                };
                let (mut results, fits) = self.multiply(session, &block, encode)?;
                let rows_each = fits.len() / results.len();
                for (row, (input, fit)) in inputs.chunks(block.width).zip(fits).enumerate() {
                    results[row / rows_each].iter_mut().for_each(|result| result.extend(fit.iter().chain(input)));
                }
                Ok(results)
            }
        }
    }

    fn matrix(&self) -> &Matrix {
        match &*self.kind {
            Kind::Logits { head, .. } | Kind::Attribution { head, .. } => &head.matrix,
            Kind::Project { matrix, .. } => matrix,
            Kind::Sae { sae, .. } => &sae.encoder,
        }
    }
}

/// The id of a text that is exactly one token.
pub(crate) fn one_token(model: &Model, text: &str) -> Result<Token, String> {
    match model.tokenize_fragment(text, Special { add: false, parse: true }).map_err(|error| error.to_string())?[..] {
        [token] => Ok(token),
        ref tokens => {
            let pieces = Vec::from_iter(tokens.iter().map(|&token| model.token_text(token)));
            Err(format!("{text:?} must be one token, but is {}: {pieces:?}", tokens.len()))
        }
    }
}

/// Turns logits into log-probabilities.
fn subtract_log_sum(logits: &mut [f32]) {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = *logit - highest - total);
}
