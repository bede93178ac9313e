//! How a point's row follows from what the model computes, and which of its heads or units are kept.

use super::chain::Chain;
use super::{Pick, Selection};
use crate::llama::{Address, Error, Session};

#[derive(Debug, Clone, Default)]
pub(super) struct View {
    pub form: Form,
    /// The number of heads. 0 if the point has none.
    pub head_count: usize,
    /// The heads that are kept, in order.
    pub heads: Vec<usize>,
    /// The values that are kept, if not all.
    pub units: Option<Vec<usize>>,
}

#[derive(Debug, Clone, Default)]
pub(super) enum Form {
    /// The tensor's own row.
    #[default]
    Stored,
    /// The tensor has the two halves of each head interleaved.
    Interleaved,
    /// The tensor is the row times this factor.
    Scaled(f32),
    /// The heads' results. Their tensor depends on the type of the cache.
    HeadResults,
    /// Each head's result goes alone through the output projection, and through what follows that.
    HeadShares { matrix: String, after: Chain<String>, width: usize },
    /// The tensor has the weights of the experts whose numbers `chosen` has.
    Router { chosen: Address, experts: usize },
    /// Attention's probabilities, which the tap reduces to their heads and keys as it reads them.
    Pattern(Keys),
    /// Nothing is read. A row has the metric of patching the site: one value, or one for each head.
    Patched,
}

/// What a head's part of a pattern has a value for.
#[derive(Debug, Clone)]
pub(crate) enum Keys {
    /// Each of so many positions.
    Positions(usize),
    /// Each name, which gets the sum over the tokens that its selectors pick.
    Named(Vec<(String, Vec<Pick>)>),
}

impl Keys {
    pub fn count(&self) -> usize {
        match self {
            Self::Positions(count) => *count,
            Self::Named(names) => names.len(),
        }
    }
}

/// The tokens that each named key stands for in one prompt, with positions in order.
#[derive(Debug)]
pub(super) struct KeyTokens {
    pub selections: Vec<Selection>,
    pub prompt_length: usize,
}

impl KeyTokens {
    /// Adds the probability of a position to each name that has it.
    pub fn add(&self, sums: &mut [f32], position: usize, probability: f32) {
        for (sum, Selection { positions, generated }) in sums.iter_mut().zip(&self.selections) {
            let has =
                if position < self.prompt_length { positions.binary_search(&position).is_ok() } else { *generated };
            *sum += if has { probability } else { 0.0 };
        }
    }
}

impl View {
    pub fn with_heads(form: Form, head_count: usize) -> Self {
        Self { form, head_count, heads: (0..head_count).collect(), units: None }
    }

    /// Whether the point's row is what the tap reads.
    pub fn is_read_as_it_is(&self) -> bool {
        let has_every_head = self.heads.iter().copied().eq(0..self.head_count);
        self.units.is_none()
            && match self.form {
                Form::Stored | Form::HeadResults => has_every_head,
                Form::Pattern(_) => true,
                _ => false,
            }
    }

    /// The values that the tap reads for a token, given the width of the site's tensor.
    pub fn read_width(&self, stored: usize) -> usize {
        match &self.form {
            Form::Router { .. } => 2 * stored,
            Form::Pattern(keys) => self.heads.len() * keys.count(),
            _ => stored,
        }
    }

    /// The values in the point's row.
    pub fn width(&self, stored: usize) -> usize {
        self.units.as_ref().map_or_else(|| self.width_of_heads(stored), Vec::len)
    }

    fn width_of_heads(&self, stored: usize) -> usize {
        match &self.form {
            Form::HeadShares { width, .. } => self.heads.len() * width,
            Form::Router { experts, .. } => *experts,
            Form::Patched => self.heads.len().max(1),
            Form::Pattern(_) => self.read_width(stored),
            _ => stored.checked_div(self.head_count).map_or(stored, |size| self.heads.len() * size),
        }
    }

    /// For a form that only picks from the tensor's row, where each value of the point's row is in that. Returns None if
    /// the two are the same.
    pub fn columns(&self, stored: usize) -> Option<Vec<usize>> {
        let size = stored / self.head_count.max(1);
        let within_head = |at: usize| match self.form {
            Form::Interleaved => at % (size / 2) * 2 + at / (size / 2),
            _ => at,
        };
        let column = |at: usize| self.heads.get(at / size).map_or(at, |head| head * size + within_head(at % size));
        (!self.is_read_as_it_is()).then(|| match &self.units {
            Some(units) => units.iter().copied().map(column).collect(),
            None => (0..self.width(stored)).map(column).collect(),
        })
    }

    /// The tensor's values are the point's times this.
    pub fn factor(&self) -> f32 {
        if let Form::Scaled(factor) = self.form { factor } else { 1.0 }
    }

    /// Makes the point's rows from what the tap has read of some tokens.
    pub fn write(&self, session: &Session, read: &[&[f32]], rows: &mut [&mut [f32]]) -> Result<(), Error> {
        let stored = read[0].len() / if matches!(self.form, Form::Router { .. }) { 2 } else { 1 };
        if matches!(self.form, Form::Stored | Form::Interleaved | Form::Scaled(_) | Form::HeadResults)
            && let Some(columns) = self.columns(stored)
        {
            for (read, row) in read.iter().zip(rows) {
                row.iter_mut().zip(&columns).for_each(|(value, &column)| *value = read[column] / self.factor());
            }
            return Ok(());
        }
        let (width, shares) = (self.width_of_heads(stored), self.head_shares(session, read)?);
        let mut whole = vec![0.0; if self.units.is_some() { width } else { 0 }];
        for (token, (read, row)) in read.iter().zip(rows).enumerate() {
            let out = if self.units.is_some() { &mut whole[..] } else { &mut **row };
            match &self.form {
                Form::HeadShares { width: whole, .. } => {
                    out.copy_from_slice(&shares[token * (width + whole)..][..width])
                }
                Form::Router { .. } => {
                    out.fill(0.0);
                    for (weight, expert) in read[..stored].iter().zip(&read[stored..]) {
                        out.get_mut(expert.to_bits() as usize).into_iter().for_each(|value| *value = *weight);
                    }
                }
                _ => out.copy_from_slice(read),
            }
            self.units.iter().flatten().zip(row.iter_mut()).for_each(|(&unit, value)| *value = whole[unit]);
        }
        Ok(())
    }

    /// For each token, the share of each head that is kept, and then the whole. It is empty for any other form.
    fn head_shares(&self, session: &Session, results: &[&[f32]]) -> Result<Vec<f32>, Error> {
        let Form::HeadShares { matrix, after, width } = &self.form else { return Ok(Vec::new()) };
        let (stored, model) = (results[0].len(), session.model());
        // The model's own matrix takes a row that is zero but for one head, whatever its type and its device.
        let (size, mut masked) = (stored / self.head_count, Vec::new());
        for result in results {
            for start in self.heads.iter().map(|head| head * size) {
                masked.extend(std::iter::repeat_n(0.0, start));
                masked.extend(&result[start..start + size]);
                masked.extend(std::iter::repeat_n(0.0, stored - start - size));
            }
            masked.extend(*result);
        }
        let (after, mut shares) = (after.load(model, *width)?, Vec::new());
        session.multiply(&model.matrix(matrix)?, &masked, &mut shares)?;
        for token in shares.chunks_mut((self.heads.len() + 1) * width) {
            let (shares, whole) = token.split_at_mut(self.heads.len() * width);
            after.apply_with_shares(whole, shares);
        }
        Ok(shares)
    }
}
