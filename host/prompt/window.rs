//! Cuts a corpus into windows of equally many tokens.

use std::collections::VecDeque;

use serde_json::{Value as Json, json};

use super::{Builder, Columns, Error, Recipe, Record, Window};
use crate::llama::{Model, Token};

/// A recipe's prompts, as rows for its [`Builder`]: the rows of input, or their windows.
pub struct Prompts<I> {
    rows: I,
    cutter: Option<Cutter>,
}

struct Cutter {
    window: Window,
    recipe: Recipe,
    builder: Builder,
    /// Rows with tokens that are in no window yet.
    pending: VecDeque<Source>,
    length: usize,
    made: u64,
    dropped: u64,
}

struct Source {
    number: u64,
    id: Json,
    origin: String,
    tokens: Vec<Token>,
    used: usize,
}

impl Recipe {
    /// The rows themselves, or with [`window`](Self::window) a row for each window. That has the columns
    /// `token_ids`, `source_rows`, `source_offset` into the first of those, and `source_ids` if they have ids.
    ///
    /// An empty row gives no tokens. One that cannot be made into tokens is an error.
    pub(crate) fn prompts<I>(&self, model: &Model, rows: I) -> Prompts<I> {
        let cutter = |window| {
            let builder = Self { window: None, ..self.clone() }.builder(model, usize::MAX, false);
            Cutter { window, recipe: self.clone(), builder, pending: VecDeque::new(), length: 0, made: 0, dropped: 0 }
        };
        Prompts { rows, cutter: self.window.map(cutter) }
    }
}

impl<I> Prompts<I> {
    /// With windows, the tokens so far that were left over.
    pub(crate) fn dropped(&self) -> Option<u64> {
        self.cutter.as_ref().map(|cutter| cutter.dropped)
    }
}

impl<I: Iterator<Item = Result<Record, E>>, E: From<Error>> Iterator for Prompts<I> {
    type Item = Result<Record, E>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(cutter) = &mut self.cutter else { return self.rows.next() };
        let needed = cutter.window.size.saturating_sub(usize::from(cutter.window.bos.is_some())).max(1);
        while cutter.length < needed {
            let row = self.rows.next();
            if row.is_none() || !cutter.window.pack {
                cutter.dropped += std::mem::take(&mut cutter.length) as u64;
                cutter.pending.clear();
            }
            if let Err(error) = row?.and_then(|row| Ok(cutter.add(row)?)) {
                return Some(Err(error));
            }
        }
        Some(Ok(cutter.cut(needed)))
    }
}

impl Cutter {
    fn add(&mut self, Record { number, columns, origin }: Record) -> Result<(), Error> {
        let failed = |error| Error::Column(format!("row {number} ({origin}): {error}"));
        let tokens = self.builder.tokens(&columns).map_err(failed)?;
        if !tokens.is_empty() {
            self.length += tokens.len();
            self.pending.push_back(Source { number, id: self.recipe.id(&columns), origin, tokens, used: 0 });
        }
        Ok(())
    }

    fn cut(&mut self, needed: usize) -> Record {
        let (mut tokens, mut rows, mut ids) = (Vec::from_iter(self.window.bos), Vec::new(), Vec::new());
        let (offset, origin) = self.pending.front().map(|first| (first.used, first.origin.clone())).unwrap_or_default();
        let end = tokens.len() + needed;
        while let Some(source) = self.pending.front_mut().filter(|_| tokens.len() < end) {
            let count = (end - tokens.len()).min(source.tokens.len() - source.used);
            tokens.extend(&source.tokens[source.used..][..count]);
            rows.push(source.number);
            ids.push(source.id.clone());
            source.used += count;
            self.pending.pop_front_if(|source| source.used == source.tokens.len());
        }
        (self.length, self.made) = (self.length - needed, self.made + 1);
        let mut columns =
            Columns::from_iter([("source_rows".into(), json!(rows)), ("source_offset".into(), json!(offset))]);
        columns.extend(ids.iter().any(|id| !id.is_null()).then(|| ("source_ids".into(), json!(ids))));
        columns.insert("token_ids".into(), json!(tokens));
        Record { number: self.made - 1, columns, origin }
    }
}
