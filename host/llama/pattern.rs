//! The attention probabilities of some tokens of a pass, by the position of each key in the token's own sequence.
//!
//! Without flash attention the graph computes them. With it, they are computed again from the queries and the keys that
//! it has just read, and only for the tokens that are wanted.

use std::collections::hash_map::{Entry, HashMap};

use half::f16;

use super::multiplier::Multiplier;
use super::{Error, Node, Op, Tensor, backend, shim, sys};

/// The most scores that are held at once.
const BLOCK_SCORES: usize = 4 << 20;

/// The patterns that are wanted of one layer's attention.
pub(crate) struct PatternRequest<'a> {
    pub layer: usize,
    /// Whether keys come from the cache. If not, they are those of the pass's own rows.
    pub uses_cache: bool,
    /// A sequence that each row of the pass belongs to.
    pub sequences: &'a [usize],
    /// Each wanted row of the pass, in ascending order, with the heads that are wanted of it.
    pub wanted: &'a [(usize, &'a [usize])],
}

/// Takes an index into `wanted`, an index into its heads, the positions of some keys, and their probabilities.
pub(crate) type TakePattern<'a> = dyn FnMut(usize, usize, &[usize], &[f32]) + 'a;

/// For each sequence, the column and the position of each of its keys.
struct Keys<'a> {
    request: &'a PatternRequest<'a>,
    multiplier: &'a Multiplier,
    columns: usize,
    known: HashMap<usize, (Vec<usize>, Vec<usize>)>,
}

impl Tensor<'_> {
    /// The tensor must be flash attention's result, or the softmax of plain attention.
    pub(crate) fn patterns(&self, request: &PatternRequest, take: &mut TakePattern) -> Result<(), Error> {
        let (node, is_flash) = (self.node(), self.node().op() == Op::FLASH_ATTENTION);
        let odd = || node.error("is not attention over this pass's tokens".into());
        let (queries, keys) = if is_flash { node.source(0).zip(node.source(1)).ok_or_else(odd)? } else { (node, node) };
        let ([_, tokens, heads, streams], columns) = (queries.shape(), keys.shape()[usize::from(is_flash)]);
        let exists = |(row, wanted): &(usize, &[usize])| *row < tokens && wanted.iter().all(|&head| head < heads);
        let devices = self.1.filter(|_| tokens == request.sequences.len() && streams == 1);
        let devices = devices.filter(|_| request.wanted.iter().all(exists)).ok_or_else(odd)?;
        devices.transfers.wait()?;
        let mut known = Keys { request, multiplier: &devices.multiplier, columns, known: HashMap::new() };
        if is_flash {
            self.compute_patterns(queries, keys, &mut known, take)
        } else {
            self.read_patterns(&mut known, take)
        }
    }

    fn read_patterns(&self, keys: &mut Keys, take: &mut TakePattern) -> Result<(), Error> {
        let (rows, wanted, width, tokens) = (self.rows(1)?, keys.request.wanted, keys.columns, self.node().shape()[1]);
        let (mut values, mut probabilities) = (Vec::new(), Vec::new());
        // The tensor is ordered by head, so the rows of one head come in few copies.
        for head in 0..self.node().shape()[2] {
            let slots = wanted.iter().enumerate().flat_map(|(number, (row, heads))| {
                (0..heads.len()).filter(move |&slot| heads[slot] == head).map(move |slot| (number, slot, *row))
            });
            let slots = Vec::from_iter(slots);
            values.clear();
            rows.read(slots.iter().map(|(.., row)| head * tokens + row), &mut values)?;
            for ((number, slot, row), values) in slots.into_iter().zip(values.chunks(width)) {
                let (columns, positions) = keys.of(row)?;
                probabilities.clear();
                probabilities.extend(columns.iter().map(|&column| values[column]));
                take(number, slot, positions, &probabilities);
            }
        }
        Ok(())
    }

    fn compute_patterns(
        &self,
        queries: Node,
        cache: Node,
        keys: &mut Keys,
        take: &mut TakePattern,
    ) -> Result<(), Error> {
        let ([_, tokens, heads, _], width, node) = (queries.shape(), keys.columns, self.node());
        // SAFETY: the call only reads the node.
        let [scale, max_bias, cap] = [0, 1, 2].map(|index| unsafe { shim::tl_node_parameter(node.0, index) });
        let mut sinks = Vec::new();
        node.source(4).map_or(Ok(()), |source| Tensor(source, self.1).rows(1)?.read([0], &mut sinks))?;
        let (queries, block_rows) = (Tensor(queries, self.1), (BLOCK_SCORES / (width * heads)).max(1));
        let (mut values, mut scores, mut probabilities) = (Vec::new(), Vec::new(), Vec::new());
        for (first, block) in (0..).step_by(block_rows).zip(keys.request.wanted.chunks(block_rows)) {
            values.clear();
            let rows = (0..heads).flat_map(|head| block.iter().map(move |(row, _)| head * tokens + row));
            queries.rows(1)?.read(rows, &mut values)?;
            keys.multiplier.score(cache, &values, heads, &mut scores)?;
            let masks = Masks::read(node, block[0].0, block[block.len() - 1].0, width)?;
            for (number, &(row, wanted)) in block.iter().enumerate() {
                let (columns, positions) = keys.of(row)?;
                let all = columns.iter().zip(positions).map(|(&column, &at)| (at, (column, masks.at(row, column))));
                let (positions, visible): (Vec<_>, Vec<_>) = all.filter(|(_, (_, mask))| mask.is_finite()).unzip();
                for (slot, &head) in wanted.iter().enumerate() {
                    let (scores, slope) =
                        (&scores[(head * block.len() + number) * width..], slope(max_bias, head, heads));
                    let capped = |score: f32| if cap == 0.0 { score } else { cap * (score / cap).tanh() };
                    probabilities.clear();
                    probabilities
                        .extend(visible.iter().map(|&(column, mask)| capped(scale * scores[column]) + slope * mask));
                    softmax(&mut probabilities, sinks.get(head).copied().unwrap_or(f32::NEG_INFINITY));
                    take(first + number, slot, &positions, &probabilities);
                }
            }
        }
        Ok(())
    }
}

impl Keys<'_> {
    /// The columns and the positions of the keys of a row's sequence.
    fn of(&mut self, row: usize) -> Result<&(Vec<usize>, Vec<usize>), Error> {
        let (PatternRequest { layer, uses_cache, sequences, .. }, sequence) =
            (self.request, self.request.sequences[row]);
        let unknown = match self.known.entry(sequence) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(unknown) => unknown,
        };
        if !uses_cache {
            let columns = (0..sequences.len().min(self.columns)).filter(|&column| sequences[column] == sequence);
            return Ok(unknown.insert(columns.zip(0..).unzip()));
        }
        let (context, mut tokens) = (self.multiplier.context.as_ptr(), vec![0; self.columns]);
        // SAFETY: the context is computing this sequence and this layer, and there is a place for each column.
        if !unsafe { shim::tl_cell_tokens(context, *layer as i32, sequence as i32, tokens.as_mut_ptr(), tokens.len()) }
        {
            return Err(Error::Decode(backend::take_error()));
        }
        let held = tokens.into_iter().enumerate().filter_map(|(column, token)| Some((column, token.try_into().ok()?)));
        Ok(unknown.insert(held.collect::<Vec<(usize, usize)>>().into_iter().unzip()))
    }
}

/// Adjacent rows of flash attention's mask: minus infinity for a key that is hidden, and else ALiBi's distance or 0.
struct Masks {
    first: usize,
    width: usize,
    values: Vec<u16>,
}

impl Masks {
    fn read(attention: Node, first: usize, last: usize, width: usize) -> Result<Self, Error> {
        let is_usual = |mask: &Node| {
            let is_plain = mask.0.type_ == sys::GGML_TYPE_F16 && mask.0.nb[1] == width * size_of::<u16>();
            is_plain && matches!(mask.shape(), [columns, rows, 1, 1] if columns == width && rows > last)
        };
        let mask = attention.source(3).filter(is_usual).ok_or_else(|| attention.error("has an unusual mask".into()))?;
        let mut values = vec![0u16; (last + 1 - first) * width];
        // SAFETY: the mask has these rows, one after the other, and attention has only just read it.
        unsafe {
            sys::ggml_backend_tensor_get(
                mask.0,
                values.as_mut_ptr().cast(),
                first * mask.0.nb[1],
                size_of_val(&values[..]),
            )
        };
        Ok(Self { first, width, values })
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        f16::from_bits(self.values[(row - self.first) * self.width + column]).to_f32()
    }
}

/// A head's factor on the mask, as ALiBi defines it. It is 1 without ALiBi.
fn slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    let power = 1 << heads.ilog2();
    let steps = if head < power { (head + 1) as f32 } else { (head - power) as f32 + 0.5 };
    (-max_bias * steps / power as f32).exp2()
}

/// A sink is one more score, whose probability goes to no key.
fn softmax(scores: &mut [f32], sink: f32) {
    let highest = scores.iter().copied().fold(sink, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total = scores.iter().copied().chain([(sink - highest).exp()]).map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|score| *score /= total);
}
