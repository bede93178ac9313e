//! A task inside the engine: the rows that it asks of each step, and the events and next token that follow from the step.

use std::sync::Arc;
use std::time::Instant;

use super::generate::{Generator, Next, Sampled, Split};
use super::scheduler::{Sequence, Span};
use super::score::ScoredToken;
use super::site::Depth;
use super::step_tap::{Arguments, StepTap};
use super::task::EventKind;
use super::{Finish, Latency, Site, Task};
use crate::llama::{Error, Graph, Keep, Row, Session, Token};
use crate::prompt::Placed;

/// Which parts of a prompt's computation the engine may skip.
#[derive(Clone, Copy)]
pub(super) struct Shortcuts {
    /// The layers above the deepest one that is captured.
    pub upper_layers: bool,
    /// The tokens after the last one that is captured.
    pub later_tokens: bool,
    /// Whether a token is independent of later ones. If not, none is skipped, and the prompt is never split.
    pub is_causal: bool,
}

pub(super) struct TaskState {
    pub task: Task,
    /// The number of its tokens that the scheduler has been given.
    pub length: usize,
    generator: Option<Generator>,
    /// A token that is being fed back, and is reported once its rows are read.
    unreported: Option<Sampled>,
    started: Option<Instant>,
    has_advanced: bool,
    latency: Latency,
}

/// A group's rows at a position, and their index among the step's readings.
pub(super) struct PendingRead {
    position: usize,
    /// None for the score of the next token.
    group: Option<usize>,
    reading: usize,
}

/// What the scheduler is to do with a task after a step.
pub(super) enum NextAction {
    Wait,
    Extend(Vec<Token>),
    Finish,
}

/// The logits and the captured rows of one decode step.
pub(super) struct StepResult<'a> {
    pub session: &'a Session,
    pub readings: &'a [Arc<[f32]>],
    pub context: usize,
    pub drafts: bool,
}

impl TaskState {
    /// Returns the task's state, and the sequence that the scheduler is to decode for it.
    pub fn new(task: Task, shortcuts: Shortcuts) -> (Self, Sequence) {
        let generates = task.generate.is_some();
        let depths = task.reads.iter().flat_map(|&(_, group)| task.groups[group].iter().map(|site| site.depth));
        // A prompt of which nothing is read must not make its step any deeper.
        let shallowest = || task.groups.iter().flat_map(|group| group.iter().map(|site| site.depth)).min();
        let depth = depths
            .chain(task.least_depth)
            .max()
            .or_else(shallowest)
            .filter(|_| shortcuts.upper_layers && !generates)
            .unwrap_or(Depth::FULL);
        let length = match shortcuts.later_tokens && shortcuts.is_causal && !generates {
            true => task.wanted().map_or(1, |(_, last)| last + 1),
            false => task.tokens.len(),
        };
        let media_blocks =
            Vec::from_iter(task.media.iter().map(Placed::positions).filter(|block| block.start < length));
        let length = media_blocks.last().map_or(length, |block| block.end.max(length));
        let blocks = if shortcuts.is_causal { media_blocks } else { Vec::from_iter(std::iter::once(0..length)) };
        let hashes = task.hashes();
        let wanted_from = task.wanted().map_or(length - 1, |(first, _)| first);
        let sequence = Sequence {
            id: task.sequence_id(),
            tokens: task.tokens[..length].to_vec(),
            hashes,
            blocks,
            wanted_from,
            entry: task.entry_site().and_then(|site| site.label.layer).unwrap_or(0),
            depth,
            generates,
        };
        let (generator, unreported, started, has_advanced, latency) = Default::default();
        (Self { task, length, generator, unreported, started, has_advanced, latency }, sequence)
    }

    /// The most drafted tokens that could be accepted after its latest token.
    pub fn max_draft_tokens(&self) -> usize {
        self.generator.as_ref().map_or(0, Generator::room)
    }

    /// Tells the tap which rows of its span to copy, and marks the rows that must go through the last layer.
    /// `last` says how far the last token goes when nothing is sampled from it.
    pub fn route(
        &mut self,
        span: &Span,
        rows: &mut [Row],
        (tap, graph): (&mut StepTap, &Graph),
        last: Keep,
    ) -> Vec<PendingRead> {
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
        let fed_back = generated.flat_map(|position| task.generated_reads.iter().map(move |&group| (position, group)));
        let reads = reads.iter().copied().chain(fed_back).map(|(position, group)| (position, Some(group)));
        let scored = task.scored[task.scored.partition_point(|&position| position < span.start)..].iter();
        let is_due = |&(position, _): &(usize, _)| position < end;
        let want = |(position, group): (usize, Option<usize>)| {
            let (sites, arguments) = match group {
                Some(group) => (&task.groups[group], &task.arguments[group]),
                None => (task.scorer.as_ref()?, &Arguments { tokens: [task.tokens[position + 1]].into(), keys: None }),
            };
            if sites.iter().any(Site::needs_last_layer) {
                keep(position, Keep::State);
            }
            Some(PendingRead {
                position,
                group,
                reading: tap.want(graph, sites, span.rows[position - span.start], arguments),
            })
        };
        reads
            .take_while(is_due)
            .chain(scored.map(|&position| (position, None)).take_while(is_due))
            .filter_map(want)
            .collect()
    }

    /// Reports what a step computed for it, and chooses its next token if it has reached its end.
    ///
    /// A drafted token is accepted if the sampler chooses that very token, so drafts change neither the
    /// distribution nor the random stream. Also returns the number of drafted tokens that were rejected.
    pub fn advance(
        &mut self,
        span: &Span,
        wanted: &[PendingRead],
        result: &StepResult,
        report: &mut impl FnMut(EventKind),
    ) -> (NextAction, usize) {
        if !std::mem::replace(&mut self.has_advanced, true) && span.reused > 0 && self.task.generate.is_some() {
            report(EventKind::Reused(span.reused));
        }
        let values = |wanted: &PendingRead| result.readings[wanted.reading].clone();
        for it in wanted.iter().filter(|it| it.position < self.task.tokens.len()) {
            let (choice, values) = (self.task.branch.checked_sub(1), values(it));
            report(match it.group {
                Some(group) => EventKind::Read { group, position: it.position, values },
                None => EventKind::Scored { choice, position: it.position + 1, scored: ScoredToken::read(&values) },
            });
        }
        let mut draft = &span.draft[..];
        loop {
            if let Some(sampled) = self.unreported.take() {
                let reads = wanted
                    .iter()
                    .filter(|it| it.position == sampled.position)
                    .filter_map(|it| Some((it.group?, values(it))));
                report(EventKind::Token { reads: reads.collect(), sampled });
            }
            let Some(&row) = span.rows.get(self.length - 1 - span.start) else { return (NextAction::Wait, 0) };
            if result.drafts && self.task.generate.is_some() && draft.len() == span.draft.len() {
                report(EventKind::Drafted(draft.len()));
            }
            let then = self.generate(row, draft.first().copied(), result, report).unwrap_or_else(|error| {
                report(EventKind::Failed(error.to_string()));
                NextAction::Finish
            });
            let NextAction::Extend(tokens) = &then else { return (then, draft.len()) };
            self.length += tokens.len();
            match draft.split_first() {
                Some((&drafted, rest)) if tokens[..] == [drafted] => draft = rest,
                _ => return (then, draft.len()),
            }
        }
    }

    fn generate(
        &mut self,
        row: usize,
        drafted: Option<Token>,
        result: &StepResult,
        report: &mut impl FnMut(EventKind),
    ) -> Result<NextAction, Error> {
        let Some(settings) = &self.task.generate else {
            (self.task.branch == 0).then(|| report(EventKind::Done));
            return Ok(if self.task.is_kept { NextAction::Wait } else { NextAction::Finish });
        };
        let is_first = self.generator.is_none();
        let generator = match &mut self.generator {
            Some(generator) => generator,
            none => {
                let (model, number) = (result.session.model(), self.task.id.prompt);
                none.insert(Generator::new(settings.clone(), model, number, &self.task.tokens, result.context)?)
            }
        };
        let next = if generator.is_full() {
            Next::End(Finish::Length, None)
        } else {
            generator.next(result.session.row_logits(row)?, drafted)?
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
                return Ok(NextAction::Extend(tokens));
            }
            Next::Token(sampled) if !self.task.generated_reads.is_empty() => {
                return Ok(NextAction::Extend(vec![self.unreported.insert(sampled).token]));
            }
            Next::Token(sampled) => {
                let token = sampled.token;
                report(EventKind::Token { sampled, reads: Vec::new() });
                if !is_full {
                    return Ok(NextAction::Extend(vec![token]));
                }
                (Finish::Length, None)
            }
        };
        let rest = self.generator.take().map_or_else(Split::default, Generator::finish);
        report(EventKind::Ended { finish, rest, logprob });
        Ok(NextAction::Finish)
    }
}
