//! Tracing tokens back to the text that they came from. llama.cpp does not report it.

use std::ops::Range;

/// Each piece's byte range in `text`. Returns None if the pieces do not spell the text.
///
/// Byte-level tokenizers spell the text exactly, less any byte that they have no token for.
/// SentencePiece adds a space before a text, WordPiece also lowers case, and special tokens may
/// swallow the white space beside them. Anything further is not guessed at.
pub(super) fn trace<'a>(text: &str, pieces: impl IntoIterator<Item = &'a [u8]>) -> Option<Vec<Range<usize>>> {
    let text = text.as_bytes();
    let is_droppable = |byte: &u8| byte.is_ascii_whitespace() || byte.is_ascii_control();
    let mut cursor = 0;
    let mut offsets = Vec::new();
    for piece in pieces {
        let mut starts = (cursor..=text.len()).take_while(|&start| start == cursor || is_droppable(&text[start - 1]));
        let unspaced = piece.strip_prefix(b" ").unwrap_or(piece);
        let found = starts.find_map(|start| {
            let spelled =
                |piece: &[u8]| text.get(start..start + piece.len()).is_some_and(|it| it.eq_ignore_ascii_case(piece));
            [piece, unspaced].into_iter().find(|piece| spelled(piece)).map(|piece| start..start + piece.len())
        })?;
        cursor = found.end;
        offsets.push(found);
    }
    text[cursor..].iter().all(is_droppable).then_some(offsets)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traced(text: &str, pieces: &[&str]) -> Option<Vec<Range<usize>>> {
        trace(text, pieces.iter().map(|piece| piece.as_bytes()))
    }

    #[test]
    fn added_spaces_lowered_case_and_dropped_bytes_are_traced() {
        assert_eq!(traced("Hi you", &[" Hi", " you"]), Some(vec![0..2, 2..6]));
        assert_eq!(traced("7 up", &[" ", "7", " up"]), Some(vec![0..0, 0..1, 1..4]));
        assert_eq!(traced("Hi,\n you", &[" hi", " ,", " you"]), Some(vec![0..2, 2..3, 4..8]));
        assert_eq!(traced("a\u{4}b", &["a", "b"]), Some(vec![0..1, 2..3]));
    }

    #[test]
    fn other_rewriting_is_not_guessed_at() {
        assert_eq!(traced("café", &[" cafe"]), None);
        assert_eq!(traced("a b", &["a"]), None);
    }
}
