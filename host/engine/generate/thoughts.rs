//! Separates a reasoning model's thoughts from its answer, and counts the tokens of each.

use serde::{Deserialize, Serialize};

use crate::llama::{Model, Token};
use crate::prompt::answer_headers;

/// The texts that open and close a section, such as a thought block or a tool call. Neither is empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Markers {
    /// The text that opens the section.
    pub open: String,
    /// The text that closes it.
    pub close: String,
}

/// How a model marks its thoughts, and how long they may be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Thinking {
    /// The texts around a thought block.
    pub markers: Markers,
    /// The most tokens inside thought blocks, all blocks together. When they are used, the closing
    /// marker is fed to the model. 0 closes each block as it opens.
    pub budget: Option<usize>,
}

/// New text, divided into answer and thoughts. The markers are in neither.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Split {
    pub answer: String,
    pub thoughts: String,
}

#[derive(Default)]
pub struct Thoughts {
    thinking: Option<Thinking>,
    inside: bool,
    /// Text that may be the start of the next marker, and the answer tokens counted for it.
    held: String,
    held_tokens: usize,
    /// A block has closed, and nothing but white space has come since.
    just_closed: bool,
    has_closed: bool,
    /// Whether any of the answer has come, or its header.
    has_answered: bool,
    thought_tokens: usize,
    answer_tokens: usize,
}

impl Thoughts {
    pub fn new(thinking: Option<Thinking>, model: &Model, prompt: &[Token]) -> Self {
        let inside = thinking.as_ref().is_some_and(|Thinking { markers: Markers { open, close }, .. }| {
            // A block cannot stay open past another control token, such as the end of a turn.
            let ends_turn = |&token: &Token| model.is_control(token) && !open.contains(&*model.token_text(token));
            let turn = prompt.rsplit(ends_turn).next().unwrap_or_default();
            let bytes: Vec<_> =
                turn.iter().flat_map(|&token| model.piece(token).unwrap_or_default()).copied().collect();
            String::from_utf8_lossy(&bytes).rsplit_once(open).is_some_and(|(_, block)| !block.contains(close))
        });
        Self { thinking, inside, ..Self::default() }
    }

    pub fn is_inside(&self) -> bool {
        self.inside
    }

    /// The tokens that count towards `max_tokens`. Those that may still become a header do not.
    pub fn answer_tokens(&self) -> usize {
        self.answer_tokens - if self.awaited_headers().is_empty() { 0 } else { self.held_tokens }
    }

    /// If the budget has run out inside a block, returns the part of the closing marker that is still to be written.
    pub fn overdue_marker(&self) -> Option<String> {
        self.closing_marker().filter(|_| self.is_spent())
    }

    /// The same, whatever the budget.
    pub fn closing_marker(&self) -> Option<String> {
        let close = &self.thinking.as_ref().filter(|_| self.inside)?.markers.close;
        Some(close[self.held.len()..].to_owned())
    }

    /// Notes that the closing marker has been fed to the model.
    pub fn close(&mut self) {
        self.held.clear();
        (self.inside, self.just_closed, self.has_closed) = (false, true, true);
    }

    /// Takes the text of one token.
    pub fn push(&mut self, piece: &str) -> Split {
        let counted = usize::from(!self.inside);
        self.thought_tokens += 1 - counted;
        self.answer_tokens += counted;
        self.held_tokens += counted;

        let mut split = Split::default();
        let text = std::mem::take(&mut self.held) + piece;
        let mut rest = text.as_str();
        loop {
            if let Some(after) = self.awaited_headers().iter().find_map(|header| rest.strip_prefix(header)) {
                self.answer_tokens -= self.held_tokens;
                (rest, self.held_tokens, self.has_answered) = (after, 0, true);
            }
            let Some((before, after)) = self.marker().and_then(|marker| rest.split_once(marker)) else { break };
            self.append(before, &mut split);
            if self.inside {
                self.close();
            } else {
                // The marker's own tokens are not the answer's. But a model that keeps reopening
                // a block that it has no budget for must still reach the cap.
                let is_futile = self.has_closed && self.is_spent();
                self.answer_tokens -= if is_futile { 0 } else { self.held_tokens };
                self.inside = true;
            }
            (rest, self.held_tokens) = (after, 0);
        }
        let (settled, held) = match self.awaited_headers().iter().any(|header| header.starts_with(rest)) {
            true => ("", rest),
            false => rest.split_at(rest.len() - self.marker().map_or(0, |marker| partial_match(rest, marker))),
        };
        self.append(settled, &mut split);
        self.held = held.to_owned();
        if held.len() <= piece.len() {
            self.held_tokens = self.held_tokens.min(usize::from(!held.is_empty()));
        }
        split
    }

    pub fn flush(&mut self) -> Split {
        let (held, mut split) = (std::mem::take(&mut self.held), Split::default());
        self.append(&held, &mut split);
        split
    }

    fn is_spent(&self) -> bool {
        self.thinking.as_ref().and_then(|thinking| thinking.budget).is_some_and(|budget| self.thought_tokens >= budget)
    }

    fn headers(&self) -> &'static [&'static str] {
        self.thinking.as_ref().map_or(&[], |thinking| answer_headers(&thinking.markers.open))
    }

    fn awaited_headers(&self) -> &'static [&'static str] {
        if self.inside || self.has_answered { &[] } else { self.headers() }
    }

    /// The marker that would come next.
    fn marker(&self) -> Option<&str> {
        let Markers { open, close } = &self.thinking.as_ref()?.markers;
        Some(if self.inside { close.as_str() } else { open }).filter(|marker| !marker.is_empty())
    }

    fn append(&mut self, text: &str, split: &mut Split) {
        if self.inside {
            return split.thoughts.push_str(text);
        }
        // Models put a blank line after a block. It is no part of the answer, and no stop string's.
        let text = if self.just_closed && self.headers().is_empty() { text.trim_start() } else { text };
        self.has_answered |= !text.is_empty();
        self.just_closed &= text.is_empty();
        split.answer.push_str(text);
    }
}

/// The length of the longest end of `text` that starts `marker` without being all of it.
pub fn partial_match(text: &str, marker: &str) -> usize {
    let longest = text.len().min(marker.len().saturating_sub(1));
    (1..=longest).rev().find(|&length| marker.get(..length).is_some_and(|start| text.ends_with(start))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text must give the same answer and thoughts however tokens cut it.
    fn assert_split((open, close): (&str, &str), text: &str, expected: (&str, &str)) {
        for size in 1..=text.len() {
            let markers = Markers { open: open.into(), close: close.into() };
            let mut thoughts = Thoughts { thinking: Some(Thinking { markers, budget: None }), ..Thoughts::default() };
            let mut splits: Vec<_> =
                text.as_bytes().chunks(size).map(|it| thoughts.push(str::from_utf8(it).unwrap())).collect();
            splits.push(thoughts.flush());
            let joined: (String, String) = splits.into_iter().map(|split| (split.answer, split.thoughts)).unzip();
            assert_eq!((&*joined.0, &*joined.1), expected, "in pieces of {size}");
        }
    }

    #[test]
    fn markers_are_found_however_tokens_cut_them() {
        assert_split(("<think>", "</think>"), "a<b <think>x</y</think>\n\nc <thi", ("a<b c <thi", "x</y"));
    }

    #[test]
    fn the_analysis_channel_is_thought_and_the_final_one_loses_its_header() {
        let markers = crate::prompt::thought_markers("<|channel|>analysis<|message|>").unwrap();
        let call = " to=functions.f<|channel|>commentary json<|message|>{}";
        let json = "<|channel|>final <|constrain|>JSON<|message|>{}";
        for (rest, answer) in [("<|channel|>final<|message|> Yes", " Yes"), (json, "{}"), (call, call)] {
            assert_split(markers, rest, (answer, ""));
            assert_split(markers, &format!("{}Hm.{}{rest}", markers.0, markers.1), (answer, "Hm."));
        }
    }
}
