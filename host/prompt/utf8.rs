//! Decodes UTF-8 that arrives one token at a time.

/// Holds back the start of a character until its end arrives.
#[derive(Debug, Clone, Default)]
pub struct Utf8Stream {
    pending: Vec<u8>,
}

impl Utf8Stream {
    /// The text that `bytes` complete. Bytes that can belong to no character become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.pending.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.pending[..whole]).into_owned();
        self.pending.drain(..whole);
        text
    }

    pub fn is_mid_character(&self) -> bool {
        !self.pending.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_comes_with_its_last_byte() {
        let mut stream = Utf8Stream::default();
        let pieces: Vec<_> =
            [&b"a\xF0\x9F"[..], b"\xA6", b"\x99b", b"\xFF", b"\xE6", b"c"].map(|it| stream.push(it)).into();
        assert_eq!(pieces, ["a", "", "🦙b", "\u{FFFD}", "", "\u{FFFD}c"]);
    }
}
