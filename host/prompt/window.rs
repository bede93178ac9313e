//! Cuts a corpus into windows of equally many tokens.

use std::collections::VecDeque;

use serde_json::{Value as Json, json};

use super::{Builder, Columns, Error, Recipe, Record, Window};
use crate::llama::{Model, Token};

/// An iterator over the records for a [`Builder`]: those of the input, or one for each window.
pub struct Prompts<I> {
    records: I,
    windower: Option<Windower>,
}

struct Windower {
    window: Window,
    recipe: Recipe,
    builder: Builder,
    /// Records with tokens that are in no window yet.
    pending: VecDeque<PendingRecord>,
    length: usize,
    made: u64,
    dropped: u64,
}

struct PendingRecord {
    number: u64,
    id: Json,
    origin: String,
    tokens: Vec<Token>,
    used: usize,
}

impl Recipe {
    /// Passes the records on, or with [`window`](Self::window) gives one for each window. That has the columns
    /// `token_ids`, `source_rows`, `source_offset` into the first of those, and `source_ids` if they have ids.
    ///
    /// An empty record gives no tokens. One that cannot be made into tokens is an error.
    pub(crate) fn prompts<I>(&self, model: &Model, records: I) -> Prompts<I> {
        let windower = |window| {
            let builder = Self { window: None, ..self.clone() }.builder(model, usize::MAX, false);
            Windower { window, recipe: self.clone(), builder, pending: VecDeque::new(), length: 0, made: 0, dropped: 0 }
        };
        Prompts { records, windower: self.window.map(windower) }
    }
}

impl<I> Prompts<I> {
    /// The number of tokens so far that were left out of every window. `None` without windows.
    pub(crate) fn dropped(&self) -> Option<u64> {
        self.windower.as_ref().map(|windower| windower.dropped)
    }
}

impl<I: Iterator<Item = Result<Record, E>>, E: From<Error>> Iterator for Prompts<I> {
    type Item = Result<Record, E>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(windower) = &mut self.windower else { return self.records.next() };
        let needed = windower.window.size.saturating_sub(usize::from(windower.window.bos.is_some())).max(1);
        while windower.length < needed {
            let record = self.records.next();
            if record.is_none() || !windower.window.pack {
                windower.dropped += std::mem::take(&mut windower.length) as u64;
                windower.pending.clear();
            }
            if let Err(error) = record?.and_then(|record| Ok(windower.add(record)?)) {
                return Some(Err(error));
            }
        }
        Some(Ok(windower.cut(needed)))
    }
}

impl Windower {
    fn add(&mut self, Record { number, columns, origin }: Record) -> Result<(), Error> {
        let failed = |error| Error::Column(format!("row {number} ({origin}): {error}"));
        let tokens = self.builder.tokens(&columns).map_err(failed)?;
        if !tokens.is_empty() {
            self.length += tokens.len();
            self.pending.push_back(PendingRecord { number, id: self.recipe.id(&columns), origin, tokens, used: 0 });
        }
        Ok(())
    }

    fn cut(&mut self, needed: usize) -> Record {
        let (mut tokens, mut records, mut ids) = (Vec::from_iter(self.window.bos), Vec::new(), Vec::new());
        let (offset, origin) = self.pending.front().map(|first| (first.used, first.origin.clone())).unwrap_or_default();
        let end = tokens.len() + needed;
        while let Some(source) = self.pending.front_mut().filter(|_| tokens.len() < end) {
            let count = (end - tokens.len()).min(source.tokens.len() - source.used);
            tokens.extend(&source.tokens[source.used..][..count]);
            records.push(source.number);
            ids.push(source.id.clone());
            source.used += count;
            self.pending.pop_front_if(|source| source.used == source.tokens.len());
        }
        (self.length, self.made) = (self.length - needed, self.made + 1);
        let mut columns =
            Columns::from_iter([("source_rows".into(), json!(records)), ("source_offset".into(), json!(offset))]);
        columns.extend(ids.iter().any(|id| !id.is_null()).then(|| ("source_ids".into(), json!(ids))));
        columns.insert("token_ids".into(), json!(tokens));
        Record { number: self.made - 1, columns, origin }
    }
}
