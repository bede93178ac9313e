//! The tap for one step. It applies interventions, copies the rows that tasks want, and ends each pass early.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::Site;
use super::derive::{Derivation, Request};
use super::matcher::{NodeMatcher, PassRows};
use super::patterns::{PatternPass, PatternQueue, WantedPattern};
use super::site::Depth;
use super::steer::{Intervention, Steered, SteeredToken, Target};
use super::view::{Form, KeyTokens, View};
use crate::llama::{
    Address, BeforeEntry, Flow, Graph, Keep, Later, Layout, Node, Op, Pass, Tap, TapError, Tensor, Token,
};

type Readings = Vec<Arc<[f32]>>;

/// Sites that are read at the same token, and whose rows are laid end to end.
pub(super) type SiteGroup = Arc<[Site]>;

/// What a prompt adds to a group of sites.
#[derive(Debug, Clone, Default)]
pub(super) struct Arguments {
    /// The tokens that it names to the read-out.
    pub tokens: Arc<[Token]>,
    /// The tokens of a pattern's named keys.
    pub keys: Option<Arc<KeyTokens>>,
}

/// How a group's reading is put together.
struct WatchedGroup {
    /// The matcher's number for each tensor in turn, how many values it gives, and for a pattern its view.
    parts: Vec<(usize, usize, Option<Arc<View>>)>,
    /// Its index in `derivations`, unless the reading is a frame as it is.
    derivation: Option<usize>,
}

#[derive(Default)]
pub(super) struct StepTap {
    matcher: NodeMatcher,
    /// Indexed by the matcher's numbers.
    tensors: Vec<Watched>,
    groups: HashMap<*const Site, WatchedGroup>,
    derivations: Vec<Derivation>,
    /// For each steering, the matcher's number for each of its sites.
    steered: HashMap<*const Intervention, Vec<usize>>,
    /// A row that several prompts share is read once.
    readings: HashMap<(*const Site, usize), usize>,
    /// Each reading's values. They become a frame's values without another copy.
    values: Vec<Arc<[f32]>>,
    entry: Option<usize>,
    /// Whether the pass has got past its entry, and whether the node on offer is the entry.
    has_entered: bool,
    is_at_entry: bool,
    exit: Option<usize>,
    pass: PassRows,
    offered: Option<usize>,
    /// Whether the pass is of media, whose embedding is an input of the graph and is read with the first node that uses it.
    awaits_input: bool,
    offered_input: Option<usize>,
    scratch: Vec<f32>,
    /// Rows that a GPU has yet to deliver, oldest first, each with its tensor's number and which of its copies they are.
    queued: VecDeque<(usize, Range<usize>, Later)>,
    reads_head: bool,
    /// Whether any pattern is wanted, and if so whether its keys are in a cache.
    patterns_use_cache: Option<bool>,
    /// The pass's tokens by their numbers in the step. For patterns, a sequence that each belongs to.
    pass_tokens: Range<usize>,
    sequences: Vec<usize>,
}

#[derive(Default)]
struct Watched {
    name: String,
    layout: Option<Layout>,
    copies: Vec<RowCopy>,
    /// How many of `copies` are made.
    done: usize,
    /// In order of token.
    changes: Vec<Change>,
    /// How many of `changes` are made.
    changed: usize,
    patterns: PatternQueue,
}

struct Change {
    /// The token's number in the step.
    token: usize,
    target: Target,
    order: usize,
    interventions: Arc<[Intervention]>,
    index: usize,
}

impl Change {
    /// It is equal for the changes of one intervention, and ascends in the order in which interventions apply.
    fn key(&self) -> (usize, *const Intervention) {
        (self.order, &self.interventions[self.index])
    }
}

/// A row to copy: from a token of the step to an offset in a reading, which holds one group's rows for one token.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowCopy {
    token: usize,
    reading: usize,
    offset: usize,
}

impl StepTap {
    /// Asks for a group's rows at the step's token number `token`, in the session's graph. Returns the index of the
    /// reading in [`finish`](Self::finish)'s result.
    pub fn want(&mut self, graph: &Graph, group: &SiteGroup, token: usize, arguments: &Arguments) -> usize {
        if !self.groups.contains_key(&group.as_ptr()) {
            self.watch(graph, group);
        }
        // Named keys differ from prompt to prompt, so such a pattern is not shared.
        let known = self.readings.get(&(group.as_ptr(), token)).filter(|_| arguments.keys.is_none());
        let read = known.copied().unwrap_or_else(|| self.add_reading(group, token, arguments));
        let Some(derivation) = self.groups[&group.as_ptr()].derivation else { return read };
        let result = self.values.len();
        self.derivations[derivation].requests.push(Request { read, result, tokens: arguments.tokens.clone() });
        self.values.push(Arc::default());
        result
    }

    fn watch(&mut self, graph: &Graph, group: &SiteGroup) {
        self.reads_head |= group.iter().any(|site| site.depth == Depth::FULL);
        let mut parts = Vec::new();
        for site in group.iter().chain(group[0].readout().and_then(|readout| readout.residual())) {
            let (address, Layout { width, .. }) = (site.address_in(graph), site.layout);
            match &site.view.form {
                Form::Pattern(_) => {
                    let number = self.add(address, None);
                    self.tensors[number].patterns.layer = site.label.layer.unwrap_or_default();
                    self.patterns_use_cache = Some(graph.uses_cache());
                    parts.push((number, site.read_width(), Some(site.view.clone())));
                }
                Form::Router { chosen, .. } => {
                    let of_chosen = Layout { inner: 1, ..site.layout };
                    parts.push((self.add(address, Some(site.layout)), width, None));
                    parts.push((self.add(chosen, Some(of_chosen)), width, None));
                }
                _ => parts.push((self.add(address, Some(site.layout)), width, None)),
            }
        }
        let derivation = group.iter().any(Site::is_derived).then_some(self.derivations.len());
        self.derivations.extend(derivation.map(|_| Derivation { group: group.clone(), requests: Vec::new() }));
        self.groups.insert(group.as_ptr(), WatchedGroup { parts, derivation });
    }

    fn add_reading(&mut self, group: &SiteGroup, token: usize, arguments: &Arguments) -> usize {
        let (reading, mut offset) = (self.values.len(), 0);
        for (number, width, pattern) in &self.groups[&group.as_ptr()].parts {
            let Watched { copies, patterns, .. } = &mut self.tensors[*number];
            match pattern.clone() {
                Some(view) => {
                    patterns.wanted.push(WantedPattern { token, reading, offset, view, keys: arguments.keys.clone() })
                }
                None => copies.push(RowCopy { token, reading, offset }),
            }
            offset += width;
        }
        self.values.push(std::iter::repeat_n(0.0, offset).collect());
        self.readings.insert((group.as_ptr(), token), reading);
        reading
    }

    /// Applies interventions to the step's token number `token`, at those sites that the step computes for it.
    /// Tokens must come in order.
    pub fn steer(
        &mut self,
        graph: &Graph,
        steered: &Steered,
        (token, origin): (usize, SteeredToken),
        keep: Keep,
        depth: Depth,
    ) {
        let Steered { interventions, order, .. } = steered;
        if !self.steered.contains_key(&interventions.as_ptr()) {
            let numbers = interventions
                .iter()
                .map(|Intervention { site, .. }| self.add(site.address_in(graph), Some(site.layout)))
                .collect();
            self.steered.insert(interventions.as_ptr(), numbers);
        }
        for (index, (Intervention { site, .. }, &number)) in
            interventions.iter().zip(&self.steered[&interventions.as_ptr()]).enumerate()
        {
            if site.depth <= depth && (keep > Keep::Cache || !site.layout.kept_only) {
                let target = steered.target(index, origin);
                let change = Change { token, target, order: *order, interventions: interventions.clone(), index };
                self.tensors[number].changes.push(change);
            }
        }
    }

    /// Whether anything is read after the final norm, so that every kept row must go through the output head.
    pub fn reads_head(&self) -> bool {
        self.reads_head
    }

    /// Leaves out all of each pass up to this node, every row of which an intervention must replace.
    pub fn enter_at(&mut self, address: &Address) {
        self.entry = Some(self.add(address, None));
    }

    /// Ends each pass after this node.
    pub fn exit_at(&mut self, address: &Address) {
        self.exit = Some(self.add(address, None));
    }

    /// Whether the last pass really ended at the exit: ggml offered no node after it.
    pub fn has_left_early(&self) -> bool {
        self.exit.is_some() && self.offered == self.exit
    }

    /// Returns the readings, and how to derive those that are still empty. Fails if any row was not steered or not read.
    pub fn finish(self) -> Result<(Readings, Vec<Derivation>), TapError> {
        let is_done =
            |it: &&Watched| it.done == it.copies.len() && it.changed == it.changes.len() && it.patterns.is_done();
        match self.tensors.iter().find(|tensor| !is_done(tensor)) {
            Some(tensor) => Err(format!("the model did not compute `{}` for every token", tensor.name).into()),
            None => Ok((self.values, self.derivations)),
        }
    }

    fn add(&mut self, address: &Address, layout: Option<Layout>) -> usize {
        let number = self.matcher.add(address);
        if number == self.tensors.len() {
            self.tensors.push(Watched { name: address.name.clone(), ..Watched::default() });
        }
        self.tensors[number].layout = layout.or(self.tensors[number].layout);
        number
    }

    fn has_work(&self, number: usize) -> bool {
        let has_patterns = !self.tensors[number].patterns.due(self.pass_tokens.end).is_empty();
        !self.due(number).is_empty() || !self.changes_due(number).is_empty() || has_patterns
    }

    /// The changes to a tensor that fall in this pass.
    fn changes_due(&self, number: usize) -> &[Change] {
        let Watched { layout, changes, changed, .. } = &self.tensors[number];
        let last = layout.and_then(|layout| self.pass.tokens(layout).last());
        &changes[*changed..][..changes[*changed..].partition_point(|change| Some(&change.token) <= last)]
    }

    /// The copies out of a tensor that fall in this pass.
    fn due(&self, number: usize) -> &[RowCopy] {
        let Watched { layout, copies, done, .. } = &self.tensors[number];
        let last = layout.and_then(|layout| self.pass.tokens(layout).last());
        &copies[*done..][..copies[*done..].partition_point(|copy| Some(&copy.token) <= last)]
    }
}

impl Tap for StepTap {
    fn begin(&mut self, pass: Pass<'_>) {
        if pass.offset == 0 {
            for tensor in &mut self.tensors {
                tensor.copies.sort_unstable();
                tensor.patterns.sort();
            }
        }
        self.pass_tokens = pass.offset..pass.offset + pass.rows.len();
        self.sequences = self.patterns_use_cache.iter().flat_map(|_| pass.rows).map(|row| row.sequences[0]).collect();
        self.matcher.rewind();
        (self.has_entered, self.is_at_entry) = (self.entry.is_none(), false);
        self.pass = PassRows::of(pass);
        self.awaits_input = pass.rows[0].media.is_some();
    }

    fn wants(&mut self, node: Node<'_>) -> bool {
        let input = node.source(0).filter(|source| self.awaits_input && source.op() == Op::NONE);
        self.offered_input =
            input.and_then(|input| self.matcher.offer_input(input)).filter(|&number| !self.due(number).is_empty());
        self.offered = self.matcher.offer(node).filter(|&number| self.exit == Some(number) || self.has_work(number));
        self.has_entered |= self.is_at_entry;
        self.is_at_entry = self.offered == self.entry;
        self.offered.or(self.offered_input).is_some()
    }

    fn before_entry(&self) -> Option<BeforeEntry> {
        (!self.has_entered).then_some(BeforeEntry(()))
    }

    fn read(&mut self, tensor: &Tensor<'_>) -> Result<Flow, TapError> {
        if let Some((number, input)) = self.offered_input.zip(tensor.input(0)) {
            self.copy(number, &input)?;
        }
        self.offered.map_or(Ok(()), |number| self.change(number, tensor).and_then(|()| self.copy(number, tensor)))?;
        if let Some((number, uses_cache)) = self.offered.zip(self.patterns_use_cache) {
            let pass = PatternPass { tokens: self.pass_tokens.clone(), sequences: &self.sequences, uses_cache };
            self.tensors[number].patterns.read(tensor, pass, &mut self.values)?;
        }
        Ok(if self.has_left_early() { Flow::Exit } else { Flow::Continue })
    }

    fn end(&mut self) -> Result<(), TapError> {
        self.take_arrivals();
        if self.queued.is_empty() { Ok(()) } else { Err("the GPU did not deliver every row".into()) }
    }
}

impl StepTap {
    /// Fetches the stretch from the first row that changes to the last, and puts it back: one copy each way.
    fn change(&mut self, number: usize, tensor: &Tensor<'_>) -> Result<(), TapError> {
        let count = self.changes_due(number).len();
        let watched = &mut self.tensors[number];
        let Some(layout) = watched.layout.filter(|_| count > 0).map(|it| self.pass.actual(tensor, it)) else {
            return Ok(());
        };
        let due = &watched.changes[watched.changed..][..count];
        let places = self.pass.rows_of(due.iter().map(|change| change.token), tensor, layout)?;
        let (rows, first) = (self.pass.check(tensor, layout)?, places[0]);
        self.scratch.clear();
        rows.read(first..=places[count - 1], &mut self.scratch)?;
        let mut changes = Vec::from_iter(due.iter().zip(places.into_iter().map(|row| (row - first) * layout.width)));
        changes.sort_by_key(|(change, _)| change.key());
        for group in changes.chunk_by(|(a, _), (b, _)| a.key() == b.key()) {
            let targets = Vec::from_iter(group.iter().map(|&(change, start)| (&change.target, start)));
            let Change { interventions, index, .. } = group[0].0;
            interventions[*index].apply(&targets, &mut self.scratch)?;
        }
        watched.changed += count;
        Ok(rows.write(first, &self.scratch)?)
    }

    fn copy(&mut self, number: usize, tensor: &Tensor<'_>) -> Result<(), TapError> {
        let count = self.due(number).len();
        let watched = &mut self.tensors[number];
        if let Some(layout) = watched.layout.filter(|_| count > 0).map(|it| self.pass.actual(tensor, it)) {
            let due = &watched.copies[watched.done..][..count];
            let rows = self.pass.rows_of(due.iter().map(|copy| copy.token), tensor, layout)?;
            self.scratch.clear();
            let copies = watched.done..watched.done + count;
            watched.done += count;
            match self.pass.check(tensor, layout)?.read_or_queue(rows, &mut self.scratch)? {
                Some(later) => self.queued.push_back((number, copies, later)),
                None => scatter(&watched.copies[copies], &self.scratch, &mut self.values),
            }
            self.take_arrivals();
        }
        Ok(())
    }

    fn take_arrivals(&mut self) {
        while let Some((number, copies, later)) = self.queued.pop_front_if(|(.., later)| later.get().is_some()) {
            scatter(&self.tensors[number].copies[copies], later.get().unwrap_or_default(), &mut self.values);
        }
    }
}

/// Copies each of some equally wide rows to its place in a reading.
fn scatter(copies: &[RowCopy], rows: &[f32], readings: &mut [Arc<[f32]>]) {
    for (copy, row) in copies.iter().zip(rows.chunks(rows.len() / copies.len())) {
        Arc::make_mut(&mut readings[copy.reading])[copy.offset..][..row.len()].copy_from_slice(row);
    }
}
