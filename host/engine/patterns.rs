//! The attention patterns that a step's tap has yet to read of one layer.

use std::ops::Range;
use std::sync::Arc;

use super::view::{Form, KeyTokens, View};
use crate::llama::{PatternRequest, TapError, Tensor};

/// A pattern to write: of a token of the step, at an offset in a reading.
pub(super) struct WantedPattern {
    pub token: usize,
    pub reading: usize,
    pub offset: usize,
    pub view: Arc<View>,
    /// Only for named keys.
    pub keys: Option<Arc<KeyTokens>>,
}

#[derive(Default)]
pub(super) struct PatternQueue {
    pub layer: usize,
    pub wanted: Vec<WantedPattern>,
    /// How many of `wanted` are written.
    done: usize,
}

/// The pass under way.
pub(super) struct PatternPass<'a> {
    /// Its tokens' numbers in the step.
    pub tokens: Range<usize>,
    pub sequences: &'a [usize],
    pub uses_cache: bool,
}

impl PatternQueue {
    pub fn sort(&mut self) {
        self.wanted.sort_by_key(|pattern| pattern.token);
    }

    pub fn is_done(&self) -> bool {
        self.done == self.wanted.len()
    }

    /// Those that are wanted of the tokens before `end`.
    pub fn due(&self, end: usize) -> &[WantedPattern] {
        let left = &self.wanted[self.done..];
        &left[..left.partition_point(|pattern| pattern.token < end)]
    }

    /// Writes the pass's patterns into their readings. A key beyond a pattern's last is left out: the job fails that prompt.
    pub fn read(&mut self, attention: &Tensor, pass: PatternPass, readings: &mut [Arc<[f32]>]) -> Result<(), TapError> {
        let due = self.due(pass.tokens.end);
        if due.is_empty() {
            return Ok(());
        }
        let wanted = Vec::from_iter(due.iter().map(|it| (it.token - pass.tokens.start, &it.view.heads[..])));
        let (uses_cache, sequences) = (pass.uses_cache, pass.sequences);
        let request = PatternRequest { layer: self.layer, uses_cache, sequences, wanted: &wanted };
        attention.patterns(&request, &mut |number, head, positions, probabilities| {
            let WantedPattern { reading, offset, view, keys, .. } = &due[number];
            let count = if let Form::Pattern(keys) = &view.form { keys.count() } else { 0 };
            let out = &mut Arc::make_mut(&mut readings[*reading])[offset + head * count..][..count];
            for (&position, &probability) in positions.iter().zip(probabilities) {
                match keys {
                    Some(keys) => keys.add(out, position, probability),
                    None => out.get_mut(position).into_iter().for_each(|value| *value = probability),
                }
            }
        })?;
        self.done += due.len();
        Ok(())
    }
}
