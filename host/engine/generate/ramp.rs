//! A bias towards the end of generation, so that an answer near `max_tokens` ends at a sentence or a clause.

use serde::{Deserialize, Serialize};

/// A bias towards end of generation, which grows quadratically from `start` to the cap.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct EogRamp {
    /// The share of `max_tokens` past which the bias grows, from 0 up to but not including 1.
    pub start: f64,
    /// The bias on the last token that `max_tokens` allows.
    pub max_bias: f32,
}

impl Default for EogRamp {
    fn default() -> Self {
        Self { start: 0.75, max_bias: 100.0 }
    }
}

impl EogRamp {
    /// The bias when choosing the answer's token number `ordinal`, counted from 1.
    pub(super) fn bias(self, ordinal: usize, cap: usize, boundary: Boundary) -> f32 {
        let start = self.start * cap as f64;
        let height = (ordinal as f64 - start) / (cap as f64 - start);
        let applies = match boundary {
            _ if ordinal >= cap => true,
            Boundary::Sentence => height > 0.0,
            Boundary::Clause => height >= 0.5,
            Boundary::None => false,
        };
        if applies { self.max_bias * height.min(1.0).powi(2) as f32 } else { 0.0 }
    }
}

/// What the text so far ends with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Boundary {
    #[default]
    None,
    Clause,
    Sentence,
}

impl Boundary {
    pub fn advance(&mut self, text: &str, is_mid_character: bool) {
        for c in text.chars() {
            *self = match c {
                '.' | '!' | '?' | '…' | '。' | '！' | '？' | '؟' | '।' | '\n' => Self::Sentence,
                ')' if *self == Self::Sentence => Self::Sentence,
                ',' | ';' | ':' | '—' | ')' | '，' | '；' | '：' | '、' => Self::Clause,
                // Spaces and closing quotes leave it as it was.
                ' ' | '\t' | '\r' | '"' | '\'' | '”' | '’' | '»' | '」' => *self,
                _ => Self::None,
            };
        }
        if is_mid_character {
            *self = Self::None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn biases(text: &str) -> [f32; 6] {
        let mut boundary = Boundary::default();
        boundary.advance(text, false);
        [59, 60, 70, 80, 90, 100].map(|ordinal| EogRamp { start: 0.6, max_bias: 16.0 }.bias(ordinal, 100, boundary))
    }

    #[test]
    fn the_bias_is_quadratic_and_applies_only_where_text_can_end() {
        for text in ["So.", "So?", "So!\"", "So\n", "(So.)", "そう。"] {
            assert_eq!(biases(text), [0.0, 0.0, 1.0, 4.0, 9.0, 16.0], "{text}");
        }
        for text in ["So,", "So;", "So:", "So—", "(So)"] {
            assert_eq!(biases(text), [0.0, 0.0, 0.0, 4.0, 9.0, 16.0], "{text}");
        }
        for text in ["", "So", "So. And"] {
            assert_eq!(biases(text), [0.0, 0.0, 0.0, 0.0, 0.0, 16.0], "{text}");
        }
    }
}
