//! Cuts a corpus into windows of equally many tokens.

use std::collections::VecDeque;
use std::ops::Range;

use serde_json::{Value as Json, json};

use super::{Builder, Columns, Error, Recipe, Record, Window};
use crate::llama::{Model, Token};

/// A [`WindowIndex`] notes the start of one window in this many.
const INDEX_STEP: u64 = 64;

/// What cutting a whole input gave, so that a part of it can be cut again without tokenising the rest.
#[derive(Default)]
pub struct WindowIndex {
    /// The number of windows.
    pub total: u64,
    dropped: u64,
    starts: Vec<Start>,
}

/// Where in the input a window begins.
#[derive(Clone, Copy, Default)]
struct Start {
    record: u64,
    token: usize,
}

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
    /// Where the latest window began, and before the first one, where that will begin.
    start: Start,
    /// The number of the window before which it stops, and the tokens that the whole input drops.
    end: Option<(u64, u64)>,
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
            let (pending, length, made, dropped, start, end) = Default::default();
            Windower { window, recipe: self.clone(), builder, pending, length, made, dropped, start, end }
        };
        Prompts { records, windower: self.window.map(windower) }
    }
}

impl<I> Prompts<I> {
    /// The number of tokens so far that were left out of every window. `None` without windows.
    pub(crate) fn dropped(&self) -> Option<u64> {
        self.windower.as_ref().map(|windower| windower.end.map_or(windower.dropped, |(_, dropped)| dropped))
    }

    /// Cuts only the windows of `wanted`, and a few before them. All records are still read.
    pub(crate) fn keep_to(&mut self, wanted: &Range<u64>, index: &WindowIndex) {
        let Some(windower) = &mut self.windower else { return };
        let step = (wanted.start / INDEX_STEP).min(index.starts.len().saturating_sub(1) as u64);
        windower.start = index.starts.get(step as usize).copied().unwrap_or_default();
        (windower.made, windower.end) = (step * INDEX_STEP, Some((wanted.end, index.dropped)));
    }
}

impl<I: Iterator<Item = Result<Record, E>>, E: From<Error>> Prompts<I> {
    /// Cuts all the windows, and keeps only their index.
    pub(crate) fn index(mut self) -> Result<WindowIndex, E> {
        let mut index = WindowIndex::default();
        while self.next().transpose()?.is_some() {
            let noted = self.windower.as_ref().filter(|_| index.total.is_multiple_of(INDEX_STEP));
            index.starts.extend(noted.map(|windower| windower.start));
            index.total += 1;
        }
        Ok(WindowIndex { dropped: self.dropped().unwrap_or(0), ..index })
    }
}

impl<I: Iterator<Item = Result<Record, E>>, E: From<Error>> Iterator for Prompts<I> {
    type Item = Result<Record, E>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(windower) = &mut self.windower else { return self.records.next() };
        if windower.end.is_some_and(|(end, _)| windower.made >= end) {
            return self.records.find(Result::is_err);
        }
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
        if number < self.start.record {
            return Ok(());
        }
        let failed = |error| Error::Column(format!("row {number} ({origin}): {error}"));
        let tokens = self.builder.tokens(&columns).map_err(failed)?;
        let used = if number == self.start.record { self.start.token } else { 0 };
        if tokens.len() > used {
            self.length += tokens.len() - used;
            self.pending.push_back(PendingRecord { number, id: self.recipe.id(&columns), origin, tokens, used });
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
        self.start = Start { record: records.first().copied().unwrap_or_default(), token: offset };
        (self.length, self.made) = (self.length - needed, self.made + 1);
        let mut columns =
            Columns::from_iter([("source_rows".into(), json!(records)), ("source_offset".into(), json!(offset))]);
        columns.extend(ids.iter().any(|id| !id.is_null()).then(|| ("source_ids".into(), json!(ids))));
        columns.insert("token_ids".into(), json!(tokens));
        Record { number: self.made - 1, columns, origin }
    }
}
