//! Decodes sequences on one llama.cpp context, and tracks what each holds.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::batch::{Batch, first_pass};
use super::context::{Context, Sizes};
use super::draft::{self, Speculator};
use super::slot_state::SlotState;
use super::tap::{ActiveTap, catch_panic};
use super::{
    Draft, Encoded, Error, Graph, Keep, Matrix, Memory, Model, Pass, Phase, Row, SessionOptions, Tap, Token, shim, sys,
};

/// One llama.cpp context over a shared [`Model`]: a cache, and sequences numbered from 0.
///
/// A decode that is refused changes nothing. One that fails halfway is undone, or, where the
/// model's memory cannot be rewound, resets its sequences.
pub struct Session {
    /// Declared first so that it is dropped before the context, which it refers to.
    pub(super) speculator: Option<Speculator>,
    pub(super) context: Context,
    draft: Option<Draft>,
    limit: usize,
    pub(super) sizes: Sizes,
    memory: Memory,
    can_exit_early: bool,
    /// Whether rows with [`Keep::State`] stay out of the output head.
    narrows_head: bool,
    pub(super) sequences: Vec<SlotState>,
    /// The rows of the last decode that asked for logits, and those logits end to end.
    logit_rows: Vec<usize>,
    logits: Vec<f32>,
}

impl Session {
    /// Allocates a context and its cache. Fails if a setting is out of range, the draft does not fit the model, or
    /// there is not enough memory.
    pub fn new(model: &Model, options: &SessionOptions) -> Result<Self, Error> {
        let (limit, sizes) = options.resolve(model)?;
        let context = Context::new(model, sizes)?;
        let speculator =
            options.draft.as_ref().map(|draft| Speculator::new(draft, &context, sizes)).transpose()?.flatten();
        // On one GPU that holds every layer, the only other split is the embedding lookup, which comes first.
        let on_one_gpu = model.gpus().len() == 1 && model.is_offloaded();
        Ok(Self {
            limit,
            sizes,
            memory: context.memory(),
            can_exit_early: context.splits() <= 1 + usize::from(on_one_gpu) && speculator.is_none(),
            narrows_head: false,
            draft: options.draft.clone(),
            speculator,
            sequences: vec![SlotState::default(); sizes.sequences],
            logit_rows: Vec::new(),
            logits: Vec::new(),
            context,
        })
    }

    /// The model that the session was created for.
    pub fn model(&self) -> &Model {
        &self.context.model
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        self.limit
    }

    /// The tokens that all sequences together can hold.
    pub fn cache(&self) -> usize {
        self.sizes.cache
    }

    /// The tensors that it computes, which depend on its cache's type and its kernels.
    pub(crate) fn graph(&self) -> Result<&Graph, Error> {
        self.model().graph_for(self.sizes.arithmetic)
    }

    /// From now on, keeps rows with [`Keep::State`] out of the output head, or stops doing so. They then cost no
    /// logits, and any number fit a pass. The model must [`allow`](Model::can_narrow_head) it.
    pub(crate) fn narrow_head(&mut self, narrows: bool) {
        self.narrows_head = narrows && self.memory != Memory::Bidirectional;
    }

    /// While the flag is set, a decode on the CPU fails within one operation.
    pub(crate) fn abort_on(&mut self, flag: Arc<AtomicBool>) {
        self.context.abort_on(flag);
    }

    /// Multiplies each of some rows with a matrix, on the device that holds it and in the session's precision.
    pub(crate) fn multiply(&self, matrix: &Matrix, rows: &[f32], products: &mut Vec<f32>) -> Result<(), Error> {
        self.context.devices.multiplier.multiply(matrix, rows, products)
    }

    /// The most rows of a pass that may be kept, and the [`Keep`] from which a row counts towards that.
    fn kept_limit(&self) -> (usize, Keep) {
        (self.sizes.kept, if self.narrows_head { Keep::Logits } else { Keep::State })
    }

    /// The most tokens in one pass through the graph. Longer decodes are split.
    pub fn ubatch(&self) -> usize {
        self.sizes.ubatch
    }

    /// The number of sequences.
    pub fn sequences(&self) -> usize {
        self.sizes.sequences
    }

    /// The thread counts for a pass of one token, and for a longer one.
    pub(crate) fn threads(&self) -> (usize, usize) {
        (self.sizes.threads, self.sizes.threads_batch)
    }

    /// Whether [`Flow::Exit`](super::Flow::Exit) is honoured. It is not when the layers are
    /// spread over several backends, where later ones would compute on garbage.
    pub fn can_exit_early(&self) -> bool {
        self.can_exit_early
    }

    /// The raw context, valid while `self` lives. Decoding through it, or changing its memory,
    /// invalidates the positions that the session keeps.
    pub fn as_raw(&self) -> *mut sys::llama_context {
        self.context.as_raw()
    }

    /// The number of rows in a sequence, which is also the index of its next one. Fails if there is no such sequence.
    pub fn position(&self, sequence: usize) -> Result<usize, Error> {
        let found = self.sequences.get(sequence).map(|sequence| sequence.length);
        found.ok_or(Error::BadSequence { sequence, count: self.sequences.len() })
    }

    /// Empties a sequence. Fails if there is no such sequence.
    pub fn reset(&mut self, sequence: usize) -> Result<(), Error> {
        self.truncate(sequence, 0)
    }

    /// Empties every sequence.
    pub fn reset_all(&mut self) {
        self.clear(false);
    }

    /// Makes the session compute as a new one does, whatever it did before. After an error, drop it.
    ///
    /// With `zero` it also overwrites the cache, since a NaN in a free cell can get past the attention mask.
    pub(crate) fn wipe(&mut self, zero: bool) -> Result<(), Error> {
        self.clear(zero);
        (self.narrows_head, self.logits) = (false, Vec::new());
        self.speculator
            .iter_mut()
            .zip(&self.draft)
            .try_for_each(|(speculator, draft)| speculator.restart(draft, &self.context))
    }

    fn clear(&mut self, zero: bool) {
        self.context.clear(zero);
        self.speculator.iter_mut().for_each(|speculator| speculator.context.clear(zero));
        self.sequences.fill(SlotState::default());
        self.logit_rows.clear();
    }

    /// Keeps only the first `length` tokens of a sequence. Unless that is none or all of them, the
    /// [`Memory`] must allow it, and the cut must not be inside media.
    pub fn truncate(&mut self, sequence: usize, length: usize) -> Result<(), Error> {
        let held = self.position(sequence)?;
        match length {
            1.. if length >= held => Ok(()),
            1.. if !self.has_all_tokens(sequence) => {
                Err(Error::Decode("this sequence cannot be rewound; reset it".into()))
            }
            _ => self.cut(sequence, length),
        }
    }

    /// Makes `to` hold the first `length` tokens of `from`, in the same cells of the cache. The
    /// [`Memory`] must allow it, and the session must not draft with a second model.
    pub fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<(), Error> {
        let is_sound = length <= self.position(from)? && from != to && self.can_share() && self.has_all_tokens(from);
        let end = self.sequences[from].position(length).filter(|_| is_sound);
        let end =
            end.ok_or_else(|| Error::Decode(format!("cannot fork {length} tokens from sequence {from} to {to}")))?;
        self.reset(to)?;
        // SAFETY: both sequences exist, and the cache is unified, so any range can be tagged.
        self.context.with_memory(|memory| unsafe { sys::llama_memory_seq_cp(memory, from as i32, to as i32, 0, end) });
        self.sequences[to] = self.sequences[from].prefix(length);
        Ok(())
    }

    /// How many drafted rows can join these in the next decode.
    ///
    /// A recurrent state can go back only within one pass. With a sliding window, a later pass
    /// could reuse cells that only the drafted tokens have left behind.
    pub(crate) fn room_for_drafts(&self, rows: &[Row]) -> usize {
        let can_draft = self.draft.is_some() && rows.iter().all(|row| row.media.is_none());
        if can_draft { self.sizes.kept.saturating_sub(rows.len()) } else { 0 }
    }

    /// Drafts the next tokens of distinct sequences. Each entry is a sequence, all its tokens (the last not yet
    /// decoded), and the most tokens to draft. Decode that last token and the draft together, within
    /// [`room_for_drafts`](Self::room_for_drafts), and then [`reject`](Self::reject) the wrong tokens.
    pub(crate) fn draft(&mut self, sequences: &[(usize, &[Token], usize)]) -> Result<Vec<Vec<Token>>, Error> {
        let longest = self.draft.as_ref().ok_or(Error::Draft("the session has none".into()))?.tokens;
        let mut requests: Vec<shim::tl_draft_request> = Vec::new();
        for &(sequence, tokens, most) in sequences {
            let (length, most) = (self.position(sequence)?, most.min(longest));
            let is_new = requests.iter().all(|request| request.sequence != sequence as i32);
            let is_sound = is_new && length > 0 && tokens.len() == length + 1 && most > 0 && length + most < self.limit;
            let position = self.sequences[sequence].position(length).filter(|_| is_sound);
            let position = position.ok_or_else(|| Error::Draft(format!("sequence {sequence} is not ready for one")))?;
            self.model().check_token(tokens[length])?;
            self.sequences[sequence].draft_start = Some(length + 1);
            requests.push(shim::tl_draft_request {
                sequence: sequence as i32,
                position,
                token: tokens[length],
                most: most as i32,
            });
        }
        let mut drafts = match &mut self.speculator {
            Some(speculator) => speculator.draft(&requests)?,
            None => sequences.iter().map(|&(_, tokens, most)| draft::ngram(tokens, most.min(longest))).collect(),
        };
        for draft in &mut drafts {
            draft.truncate(draft.iter().take_while(|&&token| self.model().check_token(token).is_ok()).count());
        }
        Ok(drafts)
    }

    /// Removes the drafted tokens of the last decode, from the sequence's token number `length` on.
    pub(crate) fn reject(&mut self, sequence: usize, length: usize) -> Result<(), Error> {
        let held = self.position(sequence)?;
        let start = self.sequences[sequence].draft_start.filter(|&start| start <= length && length < held);
        let start = start.ok_or_else(|| Error::Draft(format!("sequence {sequence} has none to reject")))?;
        self.speculator.iter_mut().for_each(|speculator| speculator.accept(sequence, length - start));
        self.cut(sequence, length)
    }

    fn cut(&mut self, sequence: usize, length: usize) -> Result<(), Error> {
        let position = self.sequences[sequence].position(length).filter(|&from| self.context.remove(sequence, from));
        let position =
            position.ok_or_else(|| Error::Decode(format!("cannot cut sequence {sequence} to {length} tokens")))?;
        self.speculator.iter_mut().for_each(|speculator| _ = speculator.context.remove(sequence, position));
        self.sequences[sequence] = self.sequences[sequence].prefix(length);
        self.logit_rows.clear();
        Ok(())
    }

    fn can_share(&self) -> bool {
        matches!(self.memory, Memory::Plain | Memory::Sliding) && self.speculator.is_none()
    }

    /// Whether the cache still has every token of an existing sequence.
    fn has_all_tokens(&mut self, sequence: usize) -> bool {
        // SAFETY: the sequence exists.
        let first = |memory| unsafe { sys::llama_memory_seq_pos_min(memory, sequence as i32) };
        self.memory == Memory::Plain || self.memory == Memory::Sliding && self.context.with_memory(first) <= 0
    }

    /// Appends tokens to a sequence, and computes the logits of the last.
    pub fn decode(&mut self, sequence: usize, tokens: &[Token]) -> Result<(), Error> {
        self.append(sequence, tokens, Phase::Prompt, None)
    }

    /// Appends one generated token to a sequence, and computes its logits.
    pub fn decode_token(&mut self, sequence: usize, token: Token) -> Result<(), Error> {
        self.append(sequence, &[token], Phase::Generated, None)
    }

    /// Decodes tokens of any number of sequences together. Fails if a sequence would exceed the context, or the cache
    /// is full.
    pub fn decode_rows(&mut self, rows: &[Row]) -> Result<(), Error> {
        self.run(rows, Phase::Prompt, None)
    }

    /// The logits of the last token decoded, one per token id. Fails after a reset or an early exit.
    pub fn logits(&self) -> Result<&[f32], Error> {
        self.row_logits(self.logit_rows.last().copied().unwrap_or(0))
    }

    /// The logits of row number `row` of the last decode. Fails unless that row had [`Keep::Logits`].
    pub fn row_logits(&self, row: usize) -> Result<&[f32], Error> {
        let size = self.model().vocab_size();
        match self.logit_rows.binary_search(&row) {
            Ok(index) => Ok(&self.logits[index * size..][..size]),
            Err(_) if self.memory == Memory::Bidirectional => Err(Error::NoLogits("the model is not a causal one")),
            Err(_) => Err(Error::NoLogits("no whole decode has computed them since the last reset or early exit")),
        }
    }

    /// The likeliest next token after the last one decoded.
    pub fn greedy(&self) -> Result<Token, Error> {
        let best = self.logits()?.iter().enumerate().reduce(|best, next| if next.1 > best.1 { next } else { best });
        best.map(|(token, _)| token as Token).ok_or(Error::NoLogits("the vocabulary is empty"))
    }

    pub(super) fn append(
        &mut self,
        sequence: usize,
        tokens: &[Token],
        phase: Phase,
        tap: Option<(&mut dyn Tap, usize)>,
    ) -> Result<(), Error> {
        let (tap, kept) = tap.unzip();
        let rows = tokens.iter().zip((0..tokens.len()).rev()).map(|(&token, after)| {
            let keep = match after {
                0 => Keep::Logits,
                _ if after < kept.unwrap_or(0) => Keep::State,
                _ => Keep::Cache,
            };
            Row::new(token, sequence, keep)
        });
        self.run(&rows.collect::<Vec<_>>(), phase, tap)
    }

    pub(super) fn run(&mut self, rows: &[Row], phase: Phase, mut tap: Option<&mut dyn Tap>) -> Result<(), Error> {
        let (coords, after) = self.check_rows(rows)?;
        let cannot_pack = self.memory == Memory::Bidirectional && !self.model().graph()?.packs_whole_sequences();
        let before = std::mem::replace(&mut self.sequences, after);
        self.logit_rows.clear();
        self.logits.clear();

        let mut offset = 0;
        while offset < rows.len() {
            // A pass of several sequences may move an earlier pass's recurrent state without the snapshots
            // that it needs to go back.
            let is_alone = cannot_pack || offset > 0 && self.memory == Memory::Stateful && self.sizes.rollback > 0;
            let mut runs = rows[offset..].chunk_by(|a, b| !is_alone || a.sequences == b.sequences);
            let end =
                offset + first_pass(runs.next().unwrap_or_default(), self.memory, self.sizes.ubatch, self.kept_limit());
            let pass = Pass { rows: &rows[offset..end], offset, phase };
            if let Err(error) = self.pass(pass, &coords[offset..end], &mut tap) {
                self.undo(&before)?;
                return Err(error);
            }
            offset = end;
        }
        Ok(())
    }

    /// Refuses all that llama.cpp would abort on or misread. Returns each row's coordinates, and the state that the
    /// sequences will have afterwards.
    fn check_rows(&self, rows: &[Row]) -> Result<(Vec<[i32; 4]>, Vec<SlotState>), Error> {
        let refuse = |why: &str| Err(Error::Decode(why.to_owned()));
        if rows.is_empty() {
            return refuse("there are no tokens");
        }
        let (mut sequences, mut coords) = (self.sequences.clone(), Vec::with_capacity(rows.len()));
        for (index, row) in rows.iter().enumerate() {
            match &row.media {
                None => self.model().check_token(row.token)?,
                Some(media) if media.index == 0 => self.check_media(&media.encoded, &rows[index..])?,
                Some(_) if index > 0 && row.continues_media(&rows[index - 1]) => {}
                Some(_) => return refuse("media must be decoded whole"),
            }
            let Some(&first) = row.sequences.first() else { return refuse("a row has no sequence") };
            row.sequences.iter().try_for_each(|&sequence| self.position(sequence).map(drop))?;
            if row.sequences.len() > 1 && !self.can_share() {
                return refuse("this session cannot share a token between sequences");
            }
            let length = sequences[first].length;
            let continues_run = index > 0 && rows[index - 1].sequences == row.sequences;
            if self.memory == Memory::Bidirectional && length > 0 && !continues_run {
                return refuse("a bidirectional model takes a sequence whole; reset it first");
            }
            let mut place = None;
            for &sequence in &row.sequences {
                if sequences[sequence].length != length {
                    return refuse("sequences that share a token must be distinct and equally long");
                }
                place = sequences[sequence].push(row);
            }
            coords.push(place.ok_or(Error::Decode("media must be decoded whole".into()))?);
        }
        for (after, before) in sequences.iter_mut().zip(&self.sequences) {
            after.draft_start = before.draft_start.filter(|&start| start == before.length + 1);
        }
        match sequences.iter().map(|sequence| sequence.length).max() {
            Some(tokens) if tokens > self.limit => Err(Error::ContextFull { tokens, context: self.limit }),
            _ => Ok((coords, sequences)),
        }
    }

    /// Fails unless `rows` begin with all the rows of `encoded`, and the session can decode those.
    fn check_media(&self, encoded: &Encoded, rows: &[Row]) -> Result<(), Error> {
        let (count, Sizes { ubatch, kept, .. }) = (encoded.count(), self.sizes);
        // SAFETY: a getter on a live model.
        let width = unsafe { sys::llama_model_n_embd_inp(self.model().as_raw()) } as usize;
        let given = rows.chunk_by(|a, b| b.continues_media(a)).next().unwrap_or_default();
        if given.len() != count || encoded.values().len() != count * width || self.memory == Memory::Bidirectional {
            Err(Error::Decode("media must be decoded whole, by the causal model that it was encoded for".into()))
        } else if !encoded.is_causal() && first_pass(given, self.memory, ubatch, self.kept_limit()) < count {
            let name = if count > ubatch { "ubatch" } else { "kept" };
            Err(Error::setting(
                name,
                if count > ubatch { ubatch } else { kept },
                format!("at least {count} for this image"),
            ))
        } else {
            Ok(())
        }
    }

    fn pass(&mut self, pass: Pass<'_>, coords: &[[i32; 4]], tap: &mut Option<&mut dyn Tap>) -> Result<(), Error> {
        if let Some(tap) = tap {
            catch_panic(|| {
                tap.begin(pass);
                Ok(())
            })?;
        }
        let mut active = tap.as_mut().map(|tap| ActiveTap::new(*tap, self.can_exit_early));
        let mut batch = Batch::new(pass.rows, coords);
        if self.sizes.slides {
            self.context.slide();
        }
        let (is_narrow, start) =
            (self.narrows_head && pass.rows.iter().any(|row| row.keep == Keep::State), self.logits.len());
        let narrow = is_narrow.then_some((pass.rows, &mut self.logits));
        // SAFETY: `first_pass` cut the rows to the sizes, and `check_rows` held positions to the limit.
        let had_room = unsafe { self.context.pass(&mut batch, narrow, active.as_mut()) };
        let exited = active.is_some_and(|active| active.exited);
        for &sequence in pass.rows.iter().flat_map(|row| &row.sequences) {
            self.sequences[sequence].stale |= exited;
        }
        if !had_room? {
            return Err(Error::CacheFull(self.cache()));
        }
        if let Some(tap) = tap {
            catch_panic(|| tap.end())?;
        }
        self.speculator.iter_mut().try_for_each(|speculator| speculator.follow(&mut batch))?;

        let (size, mut end) = (self.model().vocab_size(), start);
        for (index, row) in pass.rows.iter().enumerate().filter(|(_, row)| row.keep == Keep::Logits) {
            let trusted = self.memory != Memory::Bidirectional && !self.sequences[row.sequences[0]].stale;
            match (is_narrow, trusted) {
                (true, false) => drop(self.logits.drain(end..end + size)),
                (true, true) => {
                    end += size;
                    self.logit_rows.push(pass.offset + index);
                }
                (false, true) if let Some(logits) = self.context.logits(index) => {
                    self.logits.extend_from_slice(logits);
                    self.logit_rows.push(pass.offset + index);
                }
                (false, _) => {}
            }
        }
        Ok(())
    }

    fn undo(&mut self, before: &[SlotState]) -> Result<(), Error> {
        for (sequence, was) in before.iter().enumerate() {
            if self.sequences[sequence].length != was.length {
                self.sequences[sequence].stale = was.stale;
                self.cut(sequence, if self.memory == Memory::Plain { was.length } else { 0 })?;
            }
        }
        Ok(())
    }
}
