//! Turns text into tokens with the `tokenizers` crate, by the rules that the importer stored.

use std::ops::Range;

use serde::Deserialize;
use tokenizers::models::bpe::{self, BPE};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{
    AddedToken, AddedVocabulary, Model, ModelWrapper, NormalizerWrapper, OffsetType, PreTokenizer, PreTokenizerWrapper,
};

use crate::llama::Token;

/// The parts of a `tokenizer.json` that turn text into tokens.
#[derive(Deserialize)]
struct Rules {
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    model: Algorithm,
}

/// A model inside an object whose one key is its type. The crate's own form has the type among the model's keys, and
/// is copied several times before it is read.
#[derive(Deserialize)]
enum Algorithm {
    #[serde(rename = "BPE")]
    Bpe(Merging),
    Unigram(Box<Unigram>),
    WordLevel(WordLevel),
    WordPiece(WordPiece),
}

#[derive(Deserialize)]
struct Merging {
    vocab: bpe::Vocab,
    merges: bpe::Merges,
    unk_token: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

impl Merging {
    fn build(self) -> tokenizers::Result<BPE> {
        // The crate panics at a merge that is longer than every token.
        let longest = self.vocab.keys().map(String::len).max().unwrap_or(0);
        if let Some((left, right)) = self.merges.iter().find(|(left, right)| left.len() + right.len() > longest) {
            return Err(format!("the merge of {left:?} and {right:?} is not in the vocabulary").into());
        }
        let mut model = BPE::builder().vocab_and_merges(self.vocab, self.merges).build()?;
        model.unk_token = self.unk_token;
        model.fuse_unk = self.fuse_unk.unwrap_or(false);
        model.byte_fallback = self.byte_fallback.unwrap_or(false);
        model.ignore_merges = self.ignore_merges.unwrap_or(false);
        Ok(model)
    }
}

/// Where a text stands, and how it is read.
#[derive(Clone, Copy)]
pub(super) enum Reading {
    /// A whole text, in which control tokens are read.
    Parsed,
    /// A whole text, in which control tokens stay text.
    Plain,
    /// Like `Plain`, for a text that follows a control token.
    Continued,
}

/// A tokenizer without its post-processor, and so without padding and truncation.
pub(crate) struct Encoder {
    pub model: ModelWrapper,
    pub added: AddedVocabulary,
    added_without_controls: AddedVocabulary,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    continuing_pre_tokenizer: Option<PreTokenizerWrapper>,
}

impl Encoder {
    /// The GGUF key of the rules, which are JSON.
    pub const KEY: &str = "tapline.tokenizer.rules";

    pub fn parse(rules: &str) -> tokenizers::Result<Self> {
        let Rules { added_tokens, normalizer, pre_tokenizer, model } = serde_json::from_str(rules)?;
        let model: ModelWrapper = match model {
            Algorithm::Bpe(model) => model.build()?.into(),
            Algorithm::Unigram(model) => (*model).into(),
            Algorithm::WordLevel(model) => model.into(),
            Algorithm::WordPiece(model) => model.into(),
        };
        let mut added = AddedVocabulary::new();
        added.add_tokens(added_tokens, &model, normalizer.as_ref())?;
        let mut added_without_controls = added.clone();
        added_without_controls.set_encode_special_tokens(true);
        let mut continuing_pre_tokenizer = pre_tokenizer.clone();
        continuing_pre_tokenizer.iter_mut().for_each(drop_first_space);
        Ok(Self { model, added, added_without_controls, normalizer, pre_tokenizer, continuing_pre_tokenizer })
    }

    pub(super) fn tokens(&self, text: &str, reading: Reading) -> tokenizers::Result<Vec<Token>> {
        Ok(self.encode(text, reading, OffsetType::None)?.get_ids().iter().map(|&id| id as Token).collect())
    }

    /// Each token's byte range in `text`, if reading it in this way gives just these tokens.
    pub(super) fn offsets(&self, text: &str, reading: Reading, tokens: &[Token]) -> Option<Vec<Range<usize>>> {
        let encoding = self.encode(text, reading, OffsetType::Byte).ok()?;
        let is_same = encoding.get_ids().iter().map(|&id| id as Token).eq(tokens.iter().copied());
        is_same.then(|| encoding.get_offsets().iter().map(|&(start, end)| start..end).collect())
    }

    fn encode(&self, text: &str, reading: Reading, offsets: OffsetType) -> tokenizers::Result<tokenizers::Encoding> {
        let (added, pre_tokenizer) = match reading {
            Reading::Parsed => (&self.added, &self.pre_tokenizer),
            Reading::Plain => (&self.added_without_controls, &self.pre_tokenizer),
            Reading::Continued => (&self.added_without_controls, &self.continuing_pre_tokenizer),
        };
        let mut words = added.extract_and_normalize(self.normalizer.as_ref(), text);
        pre_tokenizer.iter().try_for_each(|pre_tokenizer| pre_tokenizer.pre_tokenize(&mut words))?;
        words.tokenize(|word| match reading {
            Reading::Parsed => self.model.tokenize(word.get()),
            _ => self.without_controls(word.get()),
        })?;
        words.into_encoding(None, 0, offsets)
    }

    /// Tokenises a word. A control token may also be an ordinary entry of the vocabulary, as in XLM-R, and is then
    /// broken up after its first character.
    fn without_controls(&self, word: &str) -> tokenizers::Result<Vec<tokenizers::Token>> {
        let mut tokens = Vec::new();
        for token in self.model.tokenize(word)? {
            let (start, end) = token.offsets;
            let cut = word.ceil_char_boundary(start + 1);
            if !self.added.is_special_token(&token.value) || word.get(start..end) != Some(&token.value) || cut >= end {
                tokens.push(token);
                continue;
            }
            for (start, end) in [(start, cut), (cut, end)] {
                tokens.extend(self.without_controls(&word[start..end])?.into_iter().map(|part| tokenizers::Token {
                    offsets: (start + part.offsets.0, start + part.offsets.1),
                    ..part
                }));
            }
        }
        Ok(tokens)
    }
}

/// Turns off the space that a pre-tokenizer puts only before the very start of a text.
fn drop_first_space(step: &mut PreTokenizerWrapper) {
    match step {
        PreTokenizerWrapper::Metaspace(step) if step.prepend_scheme == PrependScheme::First => {
            step.prepend_scheme = PrependScheme::Never;
        }
        PreTokenizerWrapper::Sequence(steps) => steps.as_mut().iter_mut().for_each(drop_first_space),
        _ => {}
    }
}
