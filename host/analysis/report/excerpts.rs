//! The first frames of a run in full, from which the page draws a lens, attention patterns or experts token by token.

use serde_json::{Value as Json, json};

use super::display::{pieces, rounded};
use crate::engine::{Frame, Outcome};
use crate::output::{CaptureInfo, Error, Reader};

const MOST_PROMPTS: usize = 8;
const MOST_FRAMES: usize = 64;
/// No frame is added once the page has so many values of a capture.
const MOST_VALUES: usize = 600_000;
/// The most values that are shown of a row, or of a head's part of it.
const MOST_COLUMNS: usize = 1024;
/// A result has the text of so many of a row's `top` tokens.
const MOST_RANKS: usize = 10;

pub fn excerpts(reader: Reader, info: &CaptureInfo, name: &str) -> Result<Json, Error> {
    let (mut prompts, mut count) = (Vec::new(), 0);
    for read in reader {
        let (outcome, frames) = read?;
        let (pieces, mut shown) = (pieces(&outcome), Vec::new());
        for frame in frames.iter().take(MOST_FRAMES) {
            if count < MOST_VALUES {
                shown.push(of_frame(frame, info, &outcome, &pieces, &mut count));
            }
        }
        if !shown.is_empty() {
            let of = outcome.of.get(name).map(|ids| Vec::from_iter(ids.iter().map(|&id| text(&outcome, id))));
            let tokens = &pieces[..pieces.len().min(MOST_COLUMNS)];
            prompts.push(json!({
                "prompt": outcome.prompt, "tokens": tokens, "of": of, "is_cut": shown.len() < frames.len(), "frames": shown,
            }));
        }
        if prompts.len() == MOST_PROMPTS || count >= MOST_VALUES {
            break;
        }
    }
    Ok(prompts.into())
}

/// `values` has a list for each head of each row, without the zeros at its end. `count` grows by their number.
fn of_frame(frame: &Frame, info: &CaptureInfo, outcome: &Outcome, pieces: &[&str], count: &mut usize) -> Json {
    let ((values, ids), most) = (info.split(&frame.values), info.top.map_or(MOST_COLUMNS, |_| MOST_RANKS));
    let width = (info.shape[2] as usize / info.heads.as_ref().map_or(1, Vec::len).max(1)).max(1);
    let shown = |part: &[f32]| {
        let length = part[..part.len().min(most)].iter().rposition(|&value| value != 0.0).map_or(0, |last| last + 1);
        *count += length + 1;
        Vec::from_iter(part[..length].iter().map(|&value| rounded(value)))
    };
    let texts = |ids: &[f32]| Vec::from_iter(ids.iter().take(most).map(|&id| text(outcome, id as i32)));
    json!({
        "token": frame.origin.position.and_then(|position| pieces.get(position)),
        "values": Vec::from_iter(values.chunks(width).map(shown)),
        "top": Vec::from_iter(ids.chunks(width).map(texts)),
    })
}

pub fn text(outcome: &Outcome, id: i32) -> String {
    outcome.token_texts.get(&id).cloned().unwrap_or_else(|| format!("#{id}"))
}
