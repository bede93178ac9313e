//! Texts and numbers as the page shows them, shortened to keep it small.

use crate::engine::Outcome;

/// The most characters of a prompt or an answer that are shown.
const MAX_TEXT: usize = 1500;

/// Cuts the middle out of a long text.
pub fn shortened(text: &str) -> String {
    match text.len().saturating_sub(MAX_TEXT) {
        0 => text.to_owned(),
        _ => format!(
            "{} … {}",
            &text[..text.floor_char_boundary(MAX_TEXT / 2)],
            &text[text.ceil_char_boundary(text.len() - MAX_TEXT / 2)..]
        ),
    }
}

/// Rounds to four significant digits.
pub fn rounded(value: f32) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(0.0)
}

/// The text of each token of a sequence, by position.
pub fn pieces(outcome: &Outcome) -> Vec<&str> {
    let mut pieces = Vec::from_iter(
        outcome.prompt_tokens.iter().chain(outcome.answer.iter().flat_map(|it| &it.tokens)).map(String::as_str),
    );
    for injected in outcome.answer.iter().flat_map(|answer| &answer.injected) {
        let at = injected.position.min(pieces.len());
        pieces.splice(at..at, injected.token_ids.iter().map(|_| "·"));
    }
    pieces
}
