//! A task inside the engine: what it wants of each step, and what follows from that step.

use std::sync::Arc;
use std::time::Instant;

use super::generate::{Generator, Next, Sampled, Split};
use super::router::Router;
use super::scheduler::{Sequence, Span};
use super::site::Depth;
use super::task::EventKind;
use super::{Finish, Latency, Task};
use crate::llama::{Error, Keep, Row, Session, Token};
use crate::prompt::Placed;

/// How much of a prompt the engine may leave out.
#[derive(Clone, Copy)]
pub(super) struct Shortcuts {
    /// The layers above its deepest row.
    pub upper_layers: bool,
    /// The tokens after its last row.
    pub later_tokens: bool,
}

pub(super) struct Running {
    pub task: Task,
    /// The tokens that the scheduler has of it.
    pub length: usize,
    generator: Option<Generator>,
    /// A token that is being fed back, and is reported once its rows are read.
    unreported: Option<Sampled>,
    started: Option<Instant>,
    latency: Latency,
}

/// A reader's rows at a position, and where the router will have put them.
pub(super) struct Wanted {
    position: usize,
    reader: usize,
    reading: usize,
}

/// What the scheduler is to do with a task after a step.
pub(super) enum Then {
    Wait,
    Extend(Vec<Token>),
    Finish,
}

/// What a step left behind.
pub(super) struct Computed<'a> {
    pub session: &'a Session,
    pub readings: &'a [Arc<[f32]>],
    pub context: usize,
    pub drafts: bool,
}

impl Running {
    /// The task, and what the scheduler is to decode for it.
    pub fn new(task: Task, shortcuts: Shortcuts) -> (Self, Sequence) {
        let grows = task.generate.is_some();
        let depths = task.reads.iter().flat_map(|&(_, reader)| task.readers[reader].iter().map(|site| site.depth));
        // A prompt of which nothing is read must not make its step any deeper.
        let shallowest = || task.readers.iter().flat_map(|reader| reader.iter().map(|site| site.depth)).min();
        let depth =
            depths.max().or_else(shallowest).filter(|_| shortcuts.upper_layers && !grows).unwrap_or(Depth::FULL);
        let length = match shortcuts.later_tokens && !grows {
            true => task.reads.last().map_or(1, |&(position, _)| position + 1),
            false => task.tokens.len(),
        };
        let blocks = Vec::from_iter(task.media.iter().map(Placed::positions).filter(|block| block.start < length));
        let length = blocks.last().map_or(length, |block| block.end.max(length));
        let marks = task.marks();
        let wanted_from = task.reads.first().map_or(length - 1, |&(position, _)| position);
        let sequence =
            Sequence { id: task.id, tokens: task.tokens[..length].to_vec(), marks, blocks, wanted_from, depth, grows };
        (Self { task, length, generator: None, unreported: None, started: None, latency: Latency::default() }, sequence)
    }

    /// How many guesses could be of use after its latest token.
    pub fn room_for_guesses(&self) -> usize {
        self.generator.as_ref().map_or(0, Generator::room)
    }

    /// Tells the router what it wants of its span, and keeps rows through the last layer as needed.
    /// `last` is how far its last row goes even if nothing needs it.
    pub fn route(&mut self, span: &Span, rows: &mut [Row], router: &mut Router, last: Keep) -> Vec<Wanted> {
        self.started.get_or_insert_with(Instant::now);
        let (task, end) = (&self.task, span.start + span.rows.len());
        let mut keep = |position: usize, keep: Keep| {
            let row = &mut rows[span.rows[position - span.start]];
            row.keep = row.keep.max(keep);
        };
        if end >= self.length {
            let samples = task.generate.is_some() && !self.generator.as_ref().is_some_and(Generator::is_full);
            (self.length - 1..end).for_each(|position| keep(position, if samples { Keep::Logits } else { last }));
        }
        let reads = &task.reads[task.reads.partition_point(|&(position, _)| position < span.start)..];
        let generated = self.unreported.iter().map(|sampled| sampled.position).chain(self.length..end);
        let fed_back =
            generated.flat_map(|position| task.generated_reads.iter().map(move |&reader| (position, reader)));
        let want = |(position, reader): (usize, usize)| {
            if task.readers[reader].iter().any(|site| site.layout.kept_only) {
                keep(position, Keep::State);
            }
            Wanted { position, reader, reading: router.want(&task.readers[reader], span.rows[position - span.start]) }
        };
        reads.iter().copied().chain(fed_back).take_while(|&(position, _)| position < end).map(want).collect()
    }

    /// Reports what a step computed for it, and chooses its next token if it has reached its end.
    ///
    /// A guess is accepted if it is the very token that the sampler then chooses, so drafts change
    /// neither the distribution nor the random stream. Also returns how many guesses were not.
    pub fn advance(
        &mut self,
        span: &Span,
        wanted: &[Wanted],
        computed: &Computed,
        report: &mut impl FnMut(EventKind),
    ) -> (Then, usize) {
        let values = |wanted: &Wanted| computed.readings[wanted.reading].clone();
        for it in wanted.iter().filter(|it| it.position < self.task.tokens.len()) {
            report(EventKind::Read { reader: it.reader, position: it.position, values: values(it) });
        }
        let mut guesses = &span.draft[..];
        loop {
            if let Some(sampled) = self.unreported.take() {
                let reads =
                    wanted.iter().filter(|it| it.position == sampled.position).map(|it| (it.reader, values(it)));
                report(EventKind::Token { reads: reads.collect(), sampled });
            }
            let Some(&row) = span.rows.get(self.length - 1 - span.start) else { return (Then::Wait, 0) };
            if computed.drafts && self.task.generate.is_some() && guesses.len() == span.draft.len() {
                report(EventKind::Drafted(guesses.len()));
            }
            let then = self.generate(row, guesses.first().copied(), computed, report).unwrap_or_else(|error| {
                report(EventKind::Failed(error.to_string()));
                Then::Finish
            });
            let Then::Extend(tokens) = &then else { return (then, guesses.len()) };
            self.length += tokens.len();
            match guesses.split_first() {
                Some((&guess, rest)) if tokens[..] == [guess] => guesses = rest,
                _ => return (then, guesses.len()),
            }
        }
    }

    fn generate(
        &mut self,
        row: usize,
        guess: Option<Token>,
        computed: &Computed,
        report: &mut impl FnMut(EventKind),
    ) -> Result<Then, Error> {
        let Some(settings) = &self.task.generate else {
            report(EventKind::Done);
            return Ok(Then::Finish);
        };
        let is_first = self.generator.is_none();
        let generator = match &mut self.generator {
            Some(generator) => generator,
            none => {
                let (model, number) = (computed.session.model(), self.task.id.prompt);
                none.insert(Generator::new(settings.clone(), model, number, &self.task.tokens, computed.context)?)
            }
        };
        let next = if generator.is_full() {
            Next::End(Finish::Length, None)
        } else {
            generator.next(computed.session.row_logits(row)?, guess)?
        };
        let is_full = generator.is_full();
        self.latency.total = self.started.map(|started| started.elapsed()).unwrap_or_default();
        if is_first {
            self.latency.first_token = self.latency.total;
        }
        report(EventKind::Latency(self.latency));

        let (finish, logprob) = match next {
            Next::End(finish, logprob) => (finish, logprob),
            Next::Inject(tokens) => {
                report(EventKind::Injected { position: self.length, tokens: tokens.clone() });
                return Ok(Then::Extend(tokens));
            }
            Next::Token(sampled) if !self.task.generated_reads.is_empty() => {
                return Ok(Then::Extend(vec![self.unreported.insert(sampled).token]));
            }
            Next::Token(sampled) => {
                let token = sampled.token;
                report(EventKind::Token { sampled, reads: Vec::new() });
                if !is_full {
                    return Ok(Then::Extend(vec![token]));
                }
                (Finish::Length, None)
            }
        };
        let rest = self.generator.take().map_or_else(Split::default, Generator::finish);
        report(EventKind::Ended { finish, rest, logprob });
        Ok(Then::Finish)
    }
}
