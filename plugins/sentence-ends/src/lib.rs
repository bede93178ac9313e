//! Selects each token that ends a sentence.

use common::host::{Frame, Prompt};
use exports::tapline::plugin::selector::{Guest, Options};

common::bindings!("selector-plugin");

const ENDS: [char; 4] = ['.', '!', '?', '…'];
/// These need no space after them.
const WIDE_ENDS: [char; 3] = ['。', '！', '？'];
const CLOSERS: [char; 9] = ['"', '\'', ')', ']', '”', '’', '»', '」', '）'];
const ABBREVIATIONS: [&str; 9] = ["Dr", "Mr", "Mrs", "Ms", "Prof", "St", "vs", "e.g", "i.e"];

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {}

struct SentenceEnds;

export!(SentenceEnds);

impl Guest for SentenceEnds {
    fn open(config: String) -> Result<Options, String> {
        common::start::<Config>(&config).map(|_| Options { generated: false, reads_frames: false })
    }

    fn select(prompt: &Prompt) -> Result<Vec<u32>, String> {
        let tokens = prompt.tokens();
        let text = tokens.concat();
        let (mut start, mut positions) = (0, Vec::new());
        for (position, token) in (0..).zip(&tokens) {
            let mut ends = token.char_indices().map(|(offset, c)| start + offset + c.len_utf8());
            positions.extend(ends.any(|end| ends_sentence(text.split_at(end))).then_some(position));
            start += token.len();
        }
        Ok(positions)
    }

    fn keep(_: &Prompt, _: &Frame) -> Result<bool, String> {
        Ok(true)
    }

    fn retain(_: &Prompt) -> Result<Option<Vec<u32>>, String> {
        Ok(None)
    }

    fn finish(_: &Prompt) {}
}

/// A sentence ends at its last mark, closing quotes included. `<` may start a chat's control token.
fn ends_sentence((before, after): (&str, &str)) -> bool {
    let marked = before.trim_end_matches(CLOSERS);
    let is_abbreviation = marked.strip_suffix('.').is_some_and(|text| {
        ABBREVIATIONS.contains(&text.rsplit(|c: char| !c.is_alphabetic() && c != '.').next().unwrap_or_default())
    });
    let next = after.chars().next();
    match marked.ends_with(WIDE_ENDS) {
        true => next.is_none_or(|next| !CLOSERS.contains(&next) && !WIDE_ENDS.contains(&next)),
        false => {
            marked.ends_with(ENDS) && !is_abbreviation && next.is_none_or(|next| next.is_whitespace() || next == '<')
        }
    }
}
