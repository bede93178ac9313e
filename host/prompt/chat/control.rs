//! Keeps control tokens that are typed inside a message as text.
//!
//! The first character of each is swapped for a stand-in before rendering. What then still reads as
//! a control token is the template's own. The text between those is restored and tokenised as
//! plain text, which gives ordinary content the ids that tokenising the whole would.

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use serde_json::Value as Json;

use crate::llama::{Model, Token};
use crate::prompt::Error;

/// A model's control tokens.
#[derive(Debug)]
pub struct ControlTokens {
    /// Sorted by text.
    tokens: Vec<(String, Token)>,
    finder: AhoCorasick,
    longest: usize,
}

/// The stand-ins of one conversation: private-use characters that it does not contain.
pub struct StandIns<'a> {
    controls: &'a ControlTokens,
    taken: Vec<char>,
    originals: HashMap<char, char>,
}

impl ControlTokens {
    pub fn new(model: &Model) -> Result<Self, Error> {
        let mut tokens: Vec<_> =
            model.parsed_tokens().map(|token| (model.token_text(token).into_owned(), token)).collect();
        tokens.retain(|(text, _)| !text.is_empty());
        tokens.sort();
        let finder =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(tokens.iter().map(|(text, _)| text));
        let longest = tokens.iter().map(|(text, _)| text.len()).max().unwrap_or(0);
        Ok(Self { finder: finder.map_err(|error| Error::Template(error.to_string()))?, tokens, longest })
    }

    /// Escapes every string in `value`, keys included. `around` is other text that the result will hold.
    pub fn escape(&self, value: &mut Json, around: &str) -> Result<StandIns<'_>, Error> {
        let mut taken: Vec<_> = value.to_string().chars().chain(around.chars()).filter(|&c| c >= '\u{F0000}').collect();
        taken.sort_unstable();
        let mut stand_ins = StandIns { controls: self, taken, originals: HashMap::new() };
        stand_ins.escape(value)?;
        Ok(stand_ins)
    }

    /// Whether `text` begins with a control token.
    pub fn begins(&self, text: &str) -> bool {
        self.finder.find(text).is_some_and(|found| found.start() == 0)
    }

    /// The offsets at which control tokens start in `text`, or might once something is appended to it.
    fn starts(&self, text: &str) -> Vec<usize> {
        let find_from = |from: usize| self.finder.find(Input::new(text).range(from..)).map(|found| found.start());
        let mut starts: Vec<_> = std::iter::successors(find_from(0), |start| find_from(start + 1)).collect();
        let trimmed = text.trim_end();
        let tails = (trimmed.len().saturating_sub(self.longest)..trimmed.len())
            .filter_map(|start| Some((start, trimmed.get(start..)?)));
        let is_prefix = |tail: &str| {
            let next = self.tokens.partition_point(|(token, _)| token.as_str() < tail);
            self.tokens.get(next).is_some_and(|(token, _)| token.starts_with(tail))
        };
        starts.extend(tails.filter(|(_, tail)| is_prefix(tail)).map(|(start, _)| start));
        starts.sort_unstable();
        starts
    }
}

impl StandIns<'_> {
    /// Replaces the stand-ins by the characters that were typed.
    pub fn restore(&self, text: &str) -> String {
        text.chars().map(|c| self.originals.get(&c).copied().unwrap_or(c)).collect()
    }

    /// Tokenises rendered text that still has its stand-ins. `previous` is the control token just before it, if any.
    pub fn tokenize(&self, model: &Model, mut previous: Option<Token>, rendered: &str) -> Result<Vec<Token>, Error> {
        let found =
            self.controls.finder.find_iter(rendered).map(|it| (it.range(), Some(self.controls.tokens[it.pattern()].1)));
        let (mut tokens, mut cursor) = (Vec::new(), 0);
        for (range, control) in found.chain([(rendered.len()..rendered.len(), None)]) {
            let text = self.restore(&rendered[cursor..range.start]);
            tokens.extend(model.tokenize_between(previous, &text, control)?.into_iter().chain(control));
            (cursor, previous) = (range.end, control);
        }
        Ok(tokens)
    }

    fn escape(&mut self, value: &mut Json) -> Result<(), Error> {
        match value {
            Json::String(text) => *text = self.escaped(text)?,
            Json::Array(items) => items.iter_mut().try_for_each(|item| self.escape(item))?,
            Json::Object(entries) => {
                for (key, mut value) in std::mem::take(entries) {
                    self.escape(&mut value)?;
                    entries.insert(self.escaped(&key)?, value);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn escaped(&mut self, text: &str) -> Result<String, Error> {
        let starts = self.controls.starts(text);
        text.char_indices()
            .map(|(offset, c)| if starts.binary_search(&offset).is_ok() { self.stand_in(c) } else { Ok(c) })
            .collect()
    }

    fn stand_in(&mut self, original: char) -> Result<char, Error> {
        let is_usable =
            |c: &char| self.originals.get(c).map_or(self.taken.binary_search(c).is_err(), |&it| it == original);
        let stand_in = ('\u{F0000}'..=char::MAX).find(is_usable);
        let stand_in = stand_in.ok_or_else(|| Error::Column("the messages hold every private-use character".into()))?;
        self.originals.insert(stand_in, original);
        Ok(stand_in)
    }
}
