//! The model's final norm and output head, for rows of any layer.

use super::{Block, Results};
use crate::engine::blocks::Blocks;
use crate::engine::chain::{Chain, dot};
use crate::llama::{Error, Matrix, Memory, Model, Token};

#[derive(Debug)]
pub(super) struct Head {
    /// All that comes before the product.
    pub norm: Chain,
    pub matrix: Matrix,
    /// Any bias, scaling and soft cap.
    pub after: Chain,
}

impl Head {
    /// With `is_normed`, it is for rows that have been through the final norm.
    pub fn of(model: &Model, is_normed: bool) -> Result<Self, String> {
        let graph = model.graph().map_err(|error| error.to_string())?;
        let named = |name: &str| graph.named(name).last().copied();
        let found =
            ["output.weight", "token_embd.weight"].into_iter().find_map(|it| Some((it, graph.product_with(it)?)));
        let (Some((name, product)), false) = (found, graph.memory() == Memory::Bidirectional) else {
            return Err("this model has no output head, and so no logits".into());
        };
        let start = if is_normed { named("result_norm") } else { Blocks(graph).output(model.layers() - 1) };
        let norm =
            start.zip(graph.nodes()[product].sources.first()).and_then(|(from, &to)| Chain::trace(graph, from, to));
        let after = named("result_output").and_then(|logits| Chain::trace(graph, product, logits));
        let (norm, after) = (norm.zip(after).filter(|(norm, after)| !norm.has_soft_cap() && !after.has_norm()))
            .ok_or("this model does more after its last layer than a norm and a head")?;
        let load = || {
            let matrix = model.matrix(name)?;
            Ok::<_, Error>(Self {
                norm: norm.load(model, matrix.width())?,
                after: after.load(model, matrix.height())?,
                matrix,
            })
        };
        match load().map_err(|error| error.to_string())? {
            head if head.matrix.height() == model.vocab_size() => Ok(head),
            _ => Err("this model's head is not as wide as its vocabulary".into()),
        }
    }

    /// The logits of the tokens that each request names, from those rows of the matrix alone. With `attributes`, each row
    /// is taken as a share of its token's final residual.
    pub fn named_logits(
        &self,
        Block { rows, width, requests, residuals }: Block,
        attributes: bool,
    ) -> Result<Results, Error> {
        let (mut results, mut last) = (Results::new(), None::<(&[Token], Vec<f32>, Chain)>);
        for ((rows, requests), residual) in rows.chunks_mut(rows.len() / requests.len()).zip(requests).zip(residuals) {
            match attributes {
                true => self.norm.apply_with_shares(&mut residual.to_vec(), rows),
                false => rows.chunks_mut(width).for_each(|row| self.norm.apply(row)),
            }
            let results = results.push_mut(Vec::new());
            for request in *requests {
                let (_, directions, after) = match last.take().filter(|(tokens, ..)| **tokens == *request.tokens) {
                    Some(same) => last.insert(same),
                    None => {
                        let ids = Vec::from_iter(request.tokens.iter().map(|&token| token as usize));
                        last.insert((
                            &request.tokens,
                            self.matrix.rows(ids.iter().copied())?,
                            self.after.narrowed(&ids),
                        ))
                    }
                };
                let of_row = |row| directions.chunks(width).map(move |direction| dot(row, direction));
                let logits = results.push_mut(Vec::from_iter(rows.chunks(width).flat_map(of_row)));
                match attributes {
                    true => after.apply_with_shares(&mut vec![0.0; request.tokens.len()], logits),
                    false => logits.chunks_mut(request.tokens.len()).for_each(|logits| after.apply(logits)),
                }
            }
        }
        Ok(results)
    }
}
