//! What passes between a [`Job`](super::Job) and the [`Engine`](super::Engine). It is all plain
//! data, so the two can be on different threads.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::generate::{Sampled, Split};
use super::patch::PatchTask;
use super::score::ScoredToken;
use super::site::Depth;
use super::steer::{Intervention, Steered, mix};
use super::step_tap::{Arguments, SiteGroup};
use super::{Finish, Generation, Latency, Logprob, Site, Unpatched};
use crate::llama::{MediaRow, Token};
use crate::prompt::Placed;

/// Identifies a prompt within an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId {
    /// The job's number, which is unique within the process.
    pub job: u64,
    /// The prompt's number in the job's input.
    pub prompt: u64,
}

/// Identifies a sequence within an engine: a prompt's own, or that of one of its choices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct SequenceId {
    pub job: u64,
    pub prompt: u64,
    /// 0 for the prompt's own, and else the choice's index plus 1, or a number that the stages give out.
    pub branch: usize,
}

impl SequenceId {
    /// Every sequence of some of a job's prompts.
    pub fn all_of(job: u64, prompts: &RangeInclusive<u64>) -> RangeInclusive<Self> {
        Self { job, prompt: *prompts.start(), branch: 0 }..=Self { job, prompt: *prompts.end(), branch: usize::MAX }
    }
}

/// A prompt with a choice after it.
#[derive(Debug, Clone)]
pub(super) struct Choice {
    /// The number of the prompt's tokens that it begins with.
    pub shared: usize,
    /// Its further tokens.
    rest: Vec<Token>,
    /// How many of its last tokens are scored.
    pub scored: usize,
}

impl Choice {
    /// Its tokens are the first `kept` of the prompt's, and then `rest`.
    pub fn new(prompt: &[Token], kept: usize, rest: Vec<Token>, scored: usize) -> Self {
        let same = prompt[kept..].iter().zip(&rest).take_while(|(a, b)| a == b).count();
        Self { shared: kept + same, rest: rest[same..].to_vec(), scored }
    }

    pub fn length(&self) -> usize {
        self.shared + self.rest.len()
    }
}

/// A prompt ready to be decoded, with the rows that are wanted of it.
#[derive(Debug, Clone)]
pub struct Task {
    pub(super) id: TaskId,
    /// As in [`SequenceId`].
    pub(super) branch: usize,
    pub(super) tokens: Vec<Token>,
    /// How many of the tokens steering takes for the prompt's. The others count as generated.
    pub(super) prompt_length: usize,
    pub(super) media: Vec<Placed>,
    pub(super) groups: Arc<[SiteGroup]>,
    /// The positions to capture, in order, each with an index into `groups`.
    pub(super) reads: Vec<(usize, usize)>,
    /// The indices of the groups that capture every generated token.
    pub(super) generated_reads: Vec<usize>,
    pub(super) steered: Vec<Steered>,
    pub(super) generate: Option<Arc<Generation>>,
    /// One for each group.
    pub(super) arguments: Vec<Arguments>,
    /// The group that scores a token, if the plan scores.
    pub(super) scorer: Option<SiteGroup>,
    /// The positions whose next token is scored, in order.
    pub(super) scored: Vec<usize>,
    pub(super) choices: Vec<Choice>,
    /// The depth to which it is computed at least.
    pub(super) least_depth: Option<Depth>,
    pub(super) patch: Option<PatchTask>,
    /// If the layers below one are left out, the intervention that writes the residual stream there.
    pub(super) entry: Option<Arc<[Intervention]>>,
    /// Whether it stays in the cache when it is through, for others to start from.
    pub(super) is_kept: bool,
}

impl Task {
    pub(super) fn sequence_id(&self) -> SequenceId {
        SequenceId { job: self.id.job, prompt: self.id.prompt, branch: self.branch }
    }

    /// Whether nothing is wanted of it but the scores of its choices.
    pub(super) fn is_only_choices(&self) -> bool {
        !self.choices.is_empty() && self.reads.is_empty() && self.scored.is_empty() && self.generate.is_none()
    }

    /// A task for the prompt itself, if it needs one, and a task for each choice.
    pub(super) fn into_branches(mut self) -> impl Iterator<Item = Self> {
        // Only sequences of one depth share rows.
        let scorer = self.scorer.iter().map(|group| group[0].depth);
        let depths = self.groups.iter().flat_map(|group| group.iter()).map(|site| site.depth).chain(scorer);
        self.least_depth =
            depths.chain(self.generate.as_ref().map(|_| Depth::FULL)).max().filter(|_| self.scorer.is_some());
        let (is_needed, choices) = (!self.is_only_choices(), std::mem::take(&mut self.choices));
        let branch = |(branch, choice): (usize, Choice)| {
            let tokens = [&self.tokens[..choice.shared], &choice.rest].concat();
            Self {
                prompt_length: choice.shared,
                steered: self.steered.clone(),
                scorer: self.scorer.clone(),
                scored: (choice.length() - choice.scored - 1..choice.length() - 1).collect(),
                least_depth: self.least_depth,
                ..self.helper(branch, (&tokens, &self.media), &Arc::default(), Vec::new())
            }
        };
        let branches = Vec::from_iter((1..).zip(choices).map(branch));
        is_needed.then_some(self).into_iter().chain(branches)
    }

    /// A further sequence of the same prompt, of which only `reads` are wanted.
    pub(super) fn helper(
        &self,
        branch: usize,
        (tokens, media): (&[Token], &[Placed]),
        groups: &Arc<[SiteGroup]>,
        reads: Vec<(usize, usize)>,
    ) -> Self {
        Self {
            id: self.id,
            branch,
            tokens: tokens.to_vec(),
            prompt_length: tokens.len(),
            media: media.to_vec(),
            groups: groups.clone(),
            reads,
            generated_reads: Vec::new(),
            steered: Vec::new(),
            generate: None,
            arguments: vec![Arguments::default(); groups.len()],
            scorer: None,
            scored: Vec::new(),
            choices: Vec::new(),
            least_depth: None,
            patch: None,
            entry: None,
            is_kept: false,
        }
    }

    /// The site at which it enters the model, unless that is the start.
    pub(super) fn entry_site(&self) -> Option<&Site> {
        self.entry.as_ref().map(|entry| &entry[0].site)
    }

    /// Every site that is read of it.
    pub(super) fn sites(&self) -> impl Iterator<Item = &Site> {
        self.groups.iter().chain(&self.scorer).flat_map(|group| group.iter())
    }

    /// The first and the last position of which anything is read.
    pub(super) fn wanted(&self) -> Option<(usize, usize)> {
        let ends = [self.reads.first(), self.reads.last()].into_iter().flatten().map(|&(position, _)| position);
        let ends = ends.chain(self.scored.first().into_iter().chain(self.scored.last()).copied());
        ends.clone().min().zip(ends.max())
    }

    /// How many of its prompt's tokens are media.
    pub(crate) fn media_tokens(&self) -> usize {
        self.media.iter().map(|placed| placed.encoded.count()).sum()
    }

    /// The most rows that must go through one pass together: those of an image, whose rows all attend to each other.
    pub(super) fn unsplit_rows(&self) -> usize {
        self.media.iter().filter(|it| !it.encoded.is_causal()).map(|it| it.encoded.count()).max().unwrap_or(0)
    }

    /// The steerings that change a position, in order.
    pub(super) fn steering(&self, position: usize) -> impl Iterator<Item = &Steered> {
        self.steered.iter().filter(move |steered| steered.covers(position, self.prompt_length))
    }

    /// A hash of the steering and media at each position of the prompt, and one more for all generated positions.
    /// Two prompts share a row only if these agree as well as the tokens.
    pub(super) fn hashes(&self) -> Vec<u64> {
        if self.steered.is_empty() && self.media.is_empty() {
            return Vec::new();
        }
        let hash = |position| self.steering(position).fold(0, |hash, steered| steered.after(hash));
        let mut hashes = Vec::from_iter((0..=self.tokens.len()).map(hash));
        // Media is shared whole or not at all.
        for placed in &self.media {
            let whole = hashes[placed.positions()].iter().fold(placed.hash, |whole, &hash| mix(whole, hash));
            hashes[placed.positions()].fill(whole);
        }
        hashes
    }

    pub(super) fn media_row(&self, position: usize) -> Option<MediaRow> {
        self.media.iter().find_map(|placed| placed.encoded.row(position.checked_sub(placed.start)?))
    }

    /// The tokens of its prompt and its choices. Each choice also counts for a sixteenth of the prompt, which it holds again.
    pub(crate) fn prompt_tokens(&self) -> usize {
        self.tokens.len() + self.choices.iter().map(|choice| choice.rest.len() + choice.shared / 16).sum::<usize>()
    }
}

/// Something that a step did for a task. Give it to the task's job.
#[derive(Debug)]
pub struct Event {
    /// The task that it is about.
    pub task: TaskId,
    pub(super) kind: EventKind,
}

impl Event {
    /// The bytes of the rows that it carries.
    pub(crate) fn size(&self) -> usize {
        match &self.kind {
            EventKind::Read { values, .. } => size_of_val(&**values),
            EventKind::Token { reads, .. } => reads.iter().map(|(_, values)| size_of_val(&**values)).sum(),
            _ => 0,
        }
    }
}

#[derive(Debug)]
pub(super) enum EventKind {
    /// A group's rows at a position of the prompt. These events come in order of position.
    Read { group: usize, position: usize, values: Arc<[f32]> },
    /// The log-probability of the token at a position, of the prompt or of one of its choices.
    Scored { choice: Option<usize>, position: usize, scored: ScoredToken },
    /// A patched prompt's metric without any patch.
    Unpatched(Unpatched),
    /// A generated token, with each group's rows for it.
    Token { sampled: Sampled, reads: Vec<(usize, Arc<[f32]>)> },
    /// Tokens were fed to close a thought block.
    Injected { position: usize, tokens: Vec<Token> },
    /// The number of drafted tokens that a step checked. An engine that drafts sends it at least once.
    Drafted(usize),
    /// So many of the first tokens of a prompt that generates were in the cache.
    Reused(usize),
    /// How long generation has taken so far.
    Latency(Latency),
    /// The last event of a task that generates: why it ended, text that had been held back, and the
    /// log-probability of the token that ended it.
    Ended { finish: Finish, rest: Split, logprob: Option<Logprob> },
    /// The last event of a task that does not generate, but for the scores of its choices.
    Done,
    /// The last event of a task whose sampling failed, or that does not fit the memory.
    Failed(String),
}
