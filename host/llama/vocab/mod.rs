//! A model's tokenizer: llama.cpp's, or the checkpoint's own if the importer stored it in the GGUF.

mod encoder;
mod roles;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::OnceLock;

pub(crate) use self::encoder::Encoder;
use self::encoder::Reading;
pub(super) use self::roles::MisreadEnds;
pub(crate) use self::roles::{Control, Roles};
use super::model::metadata;
use super::{Error, Model, Token, backend, shim, sys};

/// What [`Model::tokenize`] does about special tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Special {
    /// Add those that the model expects around a text, such as BOS.
    pub add: bool,
    /// Read control tokens that are spelled out in the text.
    pub parse: bool,
}

impl Special {
    /// As Transformers tokenises a prompt.
    pub const ALL: Self = Self { add: true, parse: true };
    /// Adds no tokens, and reads control tokens as plain text.
    pub const NONE: Self = Self { add: false, parse: false };
}

/// Each token's text and attributes, copied at load so that no later lookup can throw.
pub(super) struct Vocab {
    raw: NonNull<sys::llama_vocab>,
    size: usize,
    /// Empty, like `attributes`, when the model has no tokenizer.
    pieces: Vec<Box<[u8]>>,
    longest_piece: usize,
    attributes: Vec<sys::llama_token_attr>,
    pub ends: Vec<Token>,
    /// Tokens that the model's makers say must never be sampled.
    pub suppressed: Vec<Token>,
    pub misread_ends: MisreadEnds,
    affixes: OnceLock<(Vec<Token>, Vec<Token>)>,
    /// Set if the GGUF has the checkpoint's own tokenizer.
    roles: Option<Roles>,
    /// That tokenizer. It is slow to build, and so waits for the first text.
    encoder: OnceLock<Result<Encoder, String>>,
}

// SAFETY: a vocabulary is immutable, and llama.cpp documents tokenising as thread-safe.
unsafe impl Send for Vocab {}
// SAFETY: as above.
unsafe impl Sync for Vocab {}

impl Vocab {
    /// # Safety
    /// `model` is loaded and outlives the result.
    pub(super) unsafe fn of(model: *const sys::llama_model) -> Result<Self, Error> {
        // SAFETY: a model always has a vocabulary object. Per-token getters are called only
        // if it has a tokenizer, and only with ids below its size. The list of suppressed
        // tokens is as long as its count.
        unsafe {
            let raw = sys::llama_model_get_vocab(model);
            let size = sys::llama_vocab_n_tokens(raw).max(0);
            let known = if sys::llama_vocab_type(raw) == sys::LLAMA_VOCAB_TYPE_NONE { 0 } else { size };
            let mut buffer = vec![0u8; 256];
            let mut piece = |token| loop {
                match shim::tl_token_to_piece(raw, token, buffer.as_mut_ptr().cast(), buffer.len() as i32) {
                    shim::TL_THREW => return Err(Error::Tokenize(backend::take_error())),
                    length @ 0.. => return Ok(buffer[..length as usize].into()),
                    needed => buffer.resize(needed.unsigned_abs() as usize, 0),
                }
            };
            let mut count = 0;
            let suppressed = sys::llama_vocab_get_suppress_tokens(raw, &mut count);
            let suppressed = (0..count as usize).map(|index| *suppressed.add(index));
            let pieces: Vec<Box<[u8]>> = (0..known).map(&mut piece).collect::<Result<_, _>>()?;
            let vocab = Self {
                suppressed: suppressed.filter(|token| (0..size).contains(token)).collect(),
                raw: NonNull::new_unchecked(raw.cast_mut()),
                size: size as usize,
                longest_piece: pieces.iter().map(|piece| piece.len()).max().unwrap_or(0),
                pieces,
                attributes: (0..known).map(|token| sys::llama_vocab_get_attr(raw, token)).collect(),
                ends: (0..known).filter(|&token| sys::llama_vocab_is_eog(raw, token)).collect(),
                misread_ends: MisreadEnds::default(),
                affixes: OnceLock::new(),
                roles: None,
                encoder: OnceLock::new(),
            };
            match metadata(model, Roles::KEY) {
                Some(roles) => vocab.with_roles(&roles).map_err(|cause| Error::Tokenize(damaged(cause))),
                None => Ok(vocab),
            }
        }
    }

    fn with_roles(self, json: &str) -> Result<Self, String> {
        let roles: Roles = serde_json::from_str(json).map_err(|error| error.to_string())?;
        roles.check(self.pieces.len())?;
        Ok(Self {
            attributes: roles.attributes(self.pieces.len()),
            misread_ends: MisreadEnds::between(&roles.ends, &self.ends),
            ends: roles.ends.clone(),
            affixes: (roles.before.clone(), roles.after.clone()).into(),
            roles: Some(roles),
            ..self
        })
    }
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the GGUF's tokenizer is damaged: {cause}")
}

/// The file that holds a chat template in place of the GGUF's key `key`.
pub(crate) fn template_beside(gguf: &Path, key: &str) -> PathBuf {
    gguf.with_added_extension(key)
}

impl Model {
    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab().size
    }

    pub(crate) fn has_tokenizer(&self) -> bool {
        !self.vocab().pieces.is_empty()
    }

    /// Turns text into tokens. Fails if the model has no tokenizer.
    pub fn tokenize(&self, text: &str, special: Special) -> Result<Vec<Token>, Error> {
        if !self.has_tokenizer() {
            return Err(Error::NoTokenizer);
        }
        let length = i32::try_from(text.len()).map_err(|_| Error::Tokenize("it is over 2 GiB long".into()))?;
        if let Some(encoder) = self.encoder()? {
            let tokens = self.encode(encoder, text, if special.parse { Reading::Parsed } else { Reading::Plain })?;
            let (before, after) = if special.add { self.affixes()? } else { Default::default() };
            return Ok([before, &tokens, after].concat());
        }
        let mut tokens = vec![0; text.len() / 2 + 8];
        loop {
            // SAFETY: both buffers are as long as stated, and the text is valid UTF-8.
            let count = unsafe {
                shim::tl_tokenize(
                    self.raw_vocab(),
                    text.as_ptr().cast(),
                    length,
                    tokens.as_mut_ptr(),
                    tokens.len() as i32,
                    special.add,
                    special.parse,
                )
            };
            match count {
                shim::TL_THREW => return Err(Error::Tokenize(backend::take_error())),
                0.. => return Ok(tokens[..count as usize].to_vec()),
                _ => tokens.resize(count.unsigned_abs() as usize, 0),
            }
        }
    }

    /// Tokenises text that lies between two control tokens, or an end of the prompt, as it would be within the whole.
    /// Control tokens that it spells out stay text.
    pub(crate) fn tokenize_between(
        &self,
        before: Option<Token>,
        mut text: &str,
        after: Option<Token>,
    ) -> Result<Vec<Token>, Error> {
        let encoder = self.encoder()?;
        let is_space = |c: char| if encoder.is_some() { c.is_whitespace() } else { c.is_ascii_whitespace() };
        if before.is_some_and(|token| self.has_attribute(token, sys::LLAMA_TOKEN_ATTR_RSTRIP)) {
            text = text.trim_start_matches(is_space);
        }
        if after.is_some_and(|token| self.has_attribute(token, sys::LLAMA_TOKEN_ATTR_LSTRIP)) {
            text = text.trim_end_matches(is_space);
        }
        match encoder {
            Some(encoder) => self.encode(encoder, text, before.map_or(Reading::Plain, |_| Reading::Continued)),
            None => self.tokenize(text, Special::NONE),
        }
    }

    /// The byte range of `text` that each of its `tokens` came from. Only a checkpoint's own tokenizer tells.
    pub(crate) fn offsets(&self, text: &str, tokens: &[Token]) -> Option<Vec<Range<usize>>> {
        let encoder = self.encoder().ok()??;
        [Reading::Parsed, Reading::Plain].into_iter().find_map(|reading| encoder.offsets(text, reading, tokens))
    }

    /// The checkpoint's own tokenizer, if the GGUF has it.
    fn encoder(&self) -> Result<Option<&Encoder>, Error> {
        let build = || Encoder::parse(&self.metadata(Encoder::KEY).unwrap_or_default()).map_err(damaged);
        let encoder = self.vocab().roles.as_ref().map(|_| self.vocab().encoder.get_or_init(build).as_ref());
        encoder.transpose().map_err(|cause| Error::Tokenize(cause.clone()))
    }

    fn encode(&self, encoder: &Encoder, text: &str, reading: Reading) -> Result<Vec<Token>, Error> {
        let tokens = encoder.tokens(text, reading).map_err(|error| Error::Tokenize(error.to_string()))?;
        tokens.iter().try_for_each(|&token| self.check_token(token))?;
        Ok(tokens)
    }

    /// Tokenises text that continues other text, without the space that SentencePiece would put
    /// before it.
    pub(crate) fn tokenize_fragment(&self, text: &str, special: Special) -> Result<Vec<Token>, Error> {
        let spells =
            |tokens: &[Token]| tokens.iter().flat_map(|&it| self.piece(it).unwrap_or_default()).eq(text.as_bytes());
        let alone = self.tokenize(text, special)?;
        if spells(&alone) {
            return Ok(alone);
        }
        let after_line = self.tokenize(&format!("\n{text}"), special)?;
        Ok((0..after_line.len())
            .map(|start| &after_line[start..])
            .find(|tokens| spells(tokens))
            .map_or(alone, Vec::from))
    }

    /// The tokens that [`Special::add`] puts before and after a text.
    pub(crate) fn affixes(&self) -> Result<(&[Token], &[Token]), Error> {
        let (before, after) = match self.vocab().affixes.get() {
            Some(affixes) => affixes,
            None => {
                let mut added = self.tokenize("", Special::ALL)?;
                let around = self.tokenize("a", Special::ALL)?;
                let after = added.split_off(added.iter().zip(&around).take_while(|(a, b)| a == b).count());
                self.vocab().affixes.get_or_init(|| (added, after))
            }
        };
        Ok((before, after))
    }

    /// A token's bytes, which may be part of a character. Control tokens are spelled out.
    /// Without a tokenizer every piece is empty.
    pub fn piece(&self, token: Token) -> Result<&[u8], Error> {
        self.check_token(token)?;
        Ok(self.vocab().pieces.get(token as usize).map_or(&[], |piece| piece))
    }

    /// A token's piece for display: U+FFFD stands for part of a character, and a bad id is empty.
    pub fn token_text(&self, token: Token) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.piece(token).unwrap_or_default())
    }

    pub(crate) fn check_token(&self, token: Token) -> Result<(), Error> {
        match usize::try_from(token) {
            Ok(index) if index < self.vocab_size() => Ok(()),
            _ => Err(Error::BadToken { token, size: self.vocab_size() }),
        }
    }

    /// Whether `token` ends generation.
    pub fn is_end_of_generation(&self, token: Token) -> bool {
        self.vocab().ends.contains(&token)
    }

    /// Whether `token` is a control token, such as BOS or a chat marker.
    pub fn is_control(&self, token: Token) -> bool {
        self.has_attribute(token, sys::LLAMA_TOKEN_ATTR_CONTROL)
    }

    /// The beginning-of-sequence token, whether or not the tokenizer adds it.
    pub fn bos(&self) -> Option<Token> {
        // SAFETY: a getter on a live vocabulary.
        let known = Some(unsafe { sys::llama_vocab_bos(self.raw_vocab()) }).filter(|&token| token >= 0);
        self.vocab().roles.as_ref().map_or(known, |roles| roles.bos)
    }

    /// The end-of-sequence token, if the model has one.
    pub fn eos(&self) -> Option<Token> {
        // SAFETY: a getter on a live vocabulary.
        let known = Some(unsafe { sys::llama_vocab_eos(self.raw_vocab()) }).filter(|&token| token >= 0);
        self.vocab().roles.as_ref().map_or(known, |roles| roles.ends.first().copied())
    }

    /// The texts of the special tokens that a chat template can name, such as `bos_token`.
    pub(crate) fn named_tokens(&self) -> Vec<(String, String)> {
        if let Some(roles) = &self.vocab().roles {
            return roles.named.clone().into_iter().collect();
        }
        let named = [("bos_token", self.bos()), ("eos_token", self.eos())].into_iter();
        named.filter_map(|(name, token)| Some((name.into(), self.token_text(token?).into()))).collect()
    }

    /// The most bytes that one token spells.
    pub(crate) fn longest_piece(&self) -> usize {
        self.vocab().longest_piece
    }

    /// The tokens that are read from text only with [`Special::parse`].
    pub(crate) fn parsed_tokens(&self) -> impl Iterator<Item = Token> {
        let mask = sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN;
        (0..self.vocab_size() as Token).filter(move |&token| self.has_attribute(token, mask))
    }

    /// The raw vocabulary, valid while any clone of `self` lives.
    pub(crate) fn raw_vocab(&self) -> *const sys::llama_vocab {
        self.vocab().raw.as_ptr()
    }

    fn has_attribute(&self, token: Token, mask: sys::llama_token_attr) -> bool {
        self.vocab().attributes.get(token as usize).is_some_and(|attributes| attributes & mask != 0)
    }
}
