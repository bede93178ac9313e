//! Runs the scheduler against a simulated cache.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::examples::ROOMY;
use super::*;

const BLOCK: usize = 3;

/// A cached token: its identity, its token, how deep it is valid, and from which layer on.
type Cached = (usize, Key, Depth, usize);

#[derive(Default)]
struct Simulation {
    slots: HashMap<usize, Vec<Cached>>,
    rows: usize,
    /// The slots that have been as long as the window.
    slid: HashSet<usize>,
}

impl Simulation {
    /// Applies a step. Returns, for each row, the tokens up to and including it, and how deep it is valid.
    fn apply(&mut self, step: &SchedulerOutput, capacity: Capacity, cases: &[Case]) -> Vec<(Vec<Key>, Depth)> {
        for edit in &step.edits {
            match *edit {
                CacheEdit::Truncate { slot, length } => {
                    assert!(!self.slid.remove(&slot) || length == 0);
                    self.slots.entry(slot).or_default().truncate(length);
                }
                CacheEdit::Reject { slot, length } => self.slots.entry(slot).or_default().truncate(length),
                CacheEdit::Fork { from, to, length } => {
                    let replaced = self.slots.insert(to, self.slots[&from][..length].to_vec());
                    assert!(
                        capacity.share && !self.slid.contains(&from) && replaced.is_none_or(|cells| cells.is_empty())
                    );
                }
            }
        }
        let block = cases.iter().flat_map(|case| &case.sequence.blocks).map(|block| block.len()).max().unwrap_or(1);
        assert!(
            step.rows.len() < capacity.rows + block + step.spans.iter().map(|span| span.draft.len()).sum::<usize>()
        );
        let ids = step.owners.iter().map(|(id, _)| id).chain(step.spans.iter().map(|span| &span.id));
        assert_eq!(HashSet::<usize>::from_iter(ids.map(|id| cases[id.prompt as usize].sequence.entry)).len(), 1);
        let mut computed = Vec::new();
        for (index, (row, &(owner, position))) in step.rows.iter().zip(&step.owners).enumerate() {
            let owner = &cases[owner.prompt as usize].sequence;
            let block = owner.block(position);
            let owners = &step.owners[index - (position - block.start)..][..block.len()];
            assert!(block.zip(owners).all(|(at, row)| *row == (owner.id, at)));
            assert!(
                row.sequences.iter().all(|&slot| slot < capacity.slots) && (capacity.share || row.sequences.len() == 1)
            );
            let mut cells = self.slots.entry(row.sequences[0]).or_default().clone();
            assert!(row.sequences.iter().all(|&slot| *self.slots.entry(slot).or_default() == cells));
            let depth = cells.last().map_or(step.depth, |cell| cell.2.min(step.depth));
            self.rows += 1;
            assert_eq!(cells.len(), position);
            assert!(cells.iter().all(|cell| cell.3 <= owner.entry), "a row attends to a layer that was left out");
            let hash = owner.hashes.get(position).or(owner.hashes.last()).copied().unwrap_or(0);
            cells.push((self.rows, (row.token, hash), depth, owner.entry));
            self.slid.extend(row.sequences.iter().filter(|_| cells.len() >= capacity.window));
            self.slots.extend(row.sequences.iter().map(|&slot| (slot, cells.clone())));
            computed.push((cells.iter().map(|cell| cell.1).collect(), depth));
        }
        assert!(self.slots.values().flatten().map(|cell| cell.0).collect::<HashSet<_>>().len() <= capacity.cells);
        computed
    }
}

#[derive(Debug, Clone)]
struct Case {
    sequence: Sequence,
    /// What it is extended by, and after how many idle steps.
    growth: Vec<(Vec<Token>, usize)>,
    /// The step at which it is submitted.
    arrival: usize,
}

impl Case {
    fn all_tokens(&self) -> Vec<Token> {
        self.sequence.tokens.iter().chain(self.growth.iter().flat_map(|(tokens, _)| tokens)).copied().collect()
    }
}

/// Runs the cases to their end, and returns the number of rows decoded.
fn check(mut capacity: Capacity, cases: &[Case], restart_at: Option<usize>, pauses: &[BTreeSet<u64>]) -> usize {
    let (mut scheduler, mut simulation) = (Scheduler::new(capacity), Simulation::default());
    let mut live: HashMap<_, _> =
        cases.iter().map(|case| (case.sequence.id, (case.clone(), case.all_tokens()))).collect();
    for time in 0..100_000 {
        scheduler.submit(cases.iter().filter(|case| case.arrival == time).map(|case| case.sequence.clone()).collect());
        if restart_at == Some(time) && time % 2 == 1 {
            // The simulated cache has no size of its own, so it stands for the copy.
            capacity = Capacity { slots: capacity.slots + time / 4, cells: capacity.cells + time, ..capacity };
            assert!(scheduler.fits(capacity));
            scheduler.resize(capacity);
        } else if restart_at == Some(time) {
            scheduler.restart(capacity);
            simulation = Simulation { rows: simulation.rows, ..Simulation::default() };
        }
        let paused = pauses.get(time).cloned().unwrap_or_default();
        scheduler.pause(paused.clone());
        let is_due = |case: &Case| case.arrival <= time && !paused.contains(&case.sequence.id.job);
        let has_work = live.values().any(|(case, _)| is_due(case) && !case.sequence.is_idle());
        let step = scheduler.step(|_| if time % 3 == 0 { 2 } else { usize::MAX });
        assert_eq!(step.is_some(), has_work, "work is never left waiting on an empty step");
        if let Some(mut step) = step {
            // Drafts that are always wrong, for every third prompt.
            let drafting = (0..step.spans.len())
                .filter(|&span| step.spans[span].id.prompt % 3 == 0 && live[&step.spans[span].id].0.sequence.generates);
            let drafts = Vec::from_iter(drafting.map(|span| (span, vec![7, 7])));
            scheduler.speculate(&mut step, drafts);
            let computed = simulation.apply(&step, capacity, cases);
            for span in &step.spans {
                let (case, tokens) = live.get_mut(&span.id).expect("only live sequences get rows");
                assert!(is_due(case));
                assert_eq!(span.start, case.sequence.wanted_from, "no position is skipped or repeated");
                scheduler.reject(span.id, span.draft.len());
                let whole = Sequence { tokens: tokens.clone(), ..case.sequence.clone() };
                for &row in &span.rows[..span.rows.len() - span.draft.len()] {
                    case.sequence.wanted_from += 1;
                    assert_eq!(computed[row].0, Vec::from_iter(whole.keys(0).take(case.sequence.wanted_from)));
                    assert!(computed[row].1 >= case.sequence.depth);
                }
            }
        }
        for id in cases.iter().map(|case| case.sequence.id) {
            let Some((case, _)) = live.get_mut(&id).filter(|(case, _)| case.sequence.is_idle()) else { continue };
            match case.growth.first_mut() {
                Some((_, delay @ 1..)) => *delay -= 1,
                Some(_) => {
                    let (tokens, _) = case.growth.remove(0);
                    scheduler.extend(id, &tokens);
                    case.sequence.tokens.extend(tokens);
                }
                None => {
                    scheduler.finish(id);
                    live.remove(&id);
                }
            }
        }
        if live.is_empty() {
            return simulation.rows;
        }
    }
    panic!("the cases never finished");
}

fn plain(id: SequenceId, tokens: Vec<Token>) -> Sequence {
    Sequence {
        id,
        tokens,
        hashes: Vec::new(),
        blocks: Vec::new(),
        wanted_from: 0,
        entry: 0,
        depth: Depth(0),
        generates: false,
    }
}

fn cases() -> impl Strategy<Value = Vec<Case>> {
    let tokens = |longest| vec(0..2i32, 1..=longest);
    let case = (tokens(12), 0..12usize, 0..3usize, vec((tokens(3), 0..3usize), 0..4), 0..6usize, 0..3u64, 0..6u64);
    vec(case, 1..30).prop_map(|cases| {
        let case = |(prompt, (tokens, wanted, depth, growth, arrival, job, media)): (
            u64,
            (Vec<_>, usize, _, Vec<_>, _, _, u64),
        )| {
            let (wanted_from, generates) = (wanted.min(tokens.len() - 1), !growth.is_empty());
            let mut sequence = Sequence {
                wanted_from,
                depth: Depth(depth),
                generates,
                ..plain(SequenceId { job, prompt, branch: 0 }, tokens)
            };
            if media < 2 && sequence.tokens.len() > BLOCK {
                sequence.tokens[1..=BLOCK].fill(-1);
                sequence.hashes = [vec![0], vec![media + 1; BLOCK], vec![0]].concat();
                sequence.blocks.push(1..BLOCK + 1);
            }
            Case { sequence, growth, arrival }
        };
        (0..).zip(cases).map(case).collect()
    })
}

/// Cases of which each is under one of a few interventions at some positions, and enters at one of a few layers.
fn patched_cases() -> impl Strategy<Value = Vec<Case>> {
    let hash = prop_oneof![6 => Just(0), 1 => 1..3u64];
    (cases(), vec((vec(hash, 13), 0..3usize), 30)).prop_map(|(mut cases, patches)| {
        for (Case { sequence, .. }, (hashes, entry)) in cases.iter_mut().zip(patches) {
            sequence.entry = entry;
            if sequence.blocks.is_empty() {
                sequence.hashes = hashes;
            }
        }
        cases
    })
}

/// An encoder's prompt, which is one block.
fn whole(sequence: Sequence) -> Sequence {
    Sequence { blocks: Vec::from_iter(std::iter::once(0..sequence.tokens.len())), generates: false, ..sequence }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_selected_token_comes_exactly_once(
        cases in cases(),
        (rows, slots, share, window) in (1..40usize, 1..12usize, any::<bool>(), 2..40usize),
        keeps_history in any::<bool>(),
        spare in prop_oneof![0..8usize, 0..300usize],
        restart_at in proptest::option::of(0..20usize),
        pauses in vec(proptest::collection::btree_set(0..3u64, 0..3), 0..40),
    ) {
        let longest = cases.iter().map(|case| case.all_tokens().len()).max().unwrap();
        check(Capacity { rows, slots, cells: longest + spare, share, window, keeps_history }, &cases, restart_at, &pauses);
    }

    /// `check` holds each row to its own sequence's hashes, at its position and at all before it.
    #[test]
    fn no_row_is_shared_between_interventions_or_with_a_run_that_enters_lower(
        cases in patched_cases(),
        keeps_history in any::<bool>(),
        (rows, slots, window) in (1..40usize, 1..12usize, 2..40usize),
        spare in prop_oneof![0..8usize, 0..300usize],
        restart_at in proptest::option::of(0..20usize),
        pauses in vec(proptest::collection::btree_set(0..3u64, 0..3), 0..40),
    ) {
        let longest = cases.iter().map(|case| case.all_tokens().len()).max().unwrap();
        check(Capacity { rows, slots, cells: longest + spare, share: true, window, keeps_history }, &cases, restart_at, &pauses);
    }

    /// Each case is followed by its next turn, which begins with all of its tokens.
    #[test]
    fn a_later_turn_gets_the_right_rows_from_the_history(
        cases in patched_cases(),
        (rows, slots, share, window) in (1..40usize, 1..40usize, any::<bool>(), 2..40usize),
        spare in prop_oneof![0..8usize, 0..600usize],
        (delay, restart_at) in (1..60usize, proptest::option::of(0..60usize)),
    ) {
        let next_turn = |case: &Case| {
            let (id, tokens) = (case.sequence.id, [case.all_tokens(), vec![1]].concat());
            let id = SequenceId { prompt: id.prompt + cases.len() as u64, ..id };
            let sequence = Sequence { id, wanted_from: tokens.len() - 1, tokens, ..case.sequence.clone() };
            Case { sequence, growth: case.growth.clone(), arrival: case.arrival + delay }
        };
        let cases = Vec::from_iter(cases.iter().cloned().chain(cases.iter().map(next_turn)));
        let cells = cases.iter().map(|case| case.all_tokens().len()).max().unwrap() + spare;
        check(Capacity { rows, slots, cells, share, window, keeps_history: true }, &cases, restart_at, &[]);
    }

    #[test]
    fn an_encoders_prompts_are_computed_once_and_never_split(
        cases in cases(),
        (rows, slots, window) in (1..40usize, 1..12usize, 2..40usize),
        spare in prop_oneof![0..8usize, 0..300usize],
        restart_at in proptest::option::of(0..20usize),
        pauses in vec(proptest::collection::btree_set(0..3u64, 0..3), 0..40),
    ) {
        let encoded = |case: Case| Case { sequence: whole(case.sequence), growth: Vec::new(), ..case };
        let cases = Vec::from_iter(cases.into_iter().map(encoded));
        let lengths = || cases.iter().map(|case| case.sequence.tokens.len());
        let capacity = Capacity { rows, slots, cells: lengths().max().unwrap() + spare, share: false, window, keeps_history: false };
        prop_assert_eq!(check(capacity, &cases, restart_at, &pauses), lengths().sum::<usize>());
    }

    #[test]
    fn an_encoders_step_ends_only_when_a_limit_is_reached(
        lengths in vec(1..12usize, 1..40),
        (rows, slots, cells) in (1..40usize, 1..12usize, 12..60usize),
    ) {
        let mut scheduler = Scheduler::new(Capacity { rows, slots, cells, share: false, window: usize::MAX, keeps_history: false });
        let sequence = |(prompt, &length)| whole(plain(SequenceId { job: 0, prompt, branch: 0 }, vec![1; length]));
        scheduler.submit((0..).zip(&lengths).map(sequence).collect());
        let mut done = 0;
        while let Some(step) = scheduler.step(|_| usize::MAX) {
            done += step.spans.len();
            let (used, has_slot) = (step.rows.len(), step.spans.len() < slots);
            prop_assert!(lengths.get(done).is_none_or(|next| used >= rows || !has_slot || used + next > cells));
            step.spans.iter().for_each(|span| scheduler.finish(span.id));
        }
        prop_assert_eq!(done, lengths.len());
    }

    #[test]
    fn each_distinct_prefix_is_computed_once(prompts in vec(vec(0..3i32, 6), 1..60), rows in 1..30usize, slots in 1..20usize) {
        // A last token of its own, since a row that is wanted again in a later step is computed again.
        let mut prompts: Vec<_> = prompts.into_iter().zip(10..).map(|(tokens, last)| [tokens, vec![last]].concat()).collect();
        // The engine finishes sequences in the order they were admitted, and `check` in the order given.
        prompts.sort();
        let case = |(prompt, tokens): (u64, &Vec<_>)| {
            let id = SequenceId { job: 0, prompt, branch: 0 };
            let sequence = Sequence { wanted_from: 6, ..plain(id, tokens.clone()) };
            Case { sequence, growth: Vec::new(), arrival: 0 }
        };
        let cases: Vec<_> = (0..).zip(&prompts).map(case).collect();
        let prefixes: HashSet<_> = prompts.iter().flat_map(|tokens| (1..=7).map(|length| &tokens[..length])).collect();
        prop_assert_eq!(check(Capacity { rows, slots, cells: 200, share: true, window: usize::MAX, keeps_history: false }, &cases, None, &[]), prefixes.len());
    }
}

#[test]
fn a_newcomer_does_not_wait_for_a_job_that_holds_every_slot() {
    let sequence = |job, prompt| {
        let (id, tokens) = (SequenceId { job, prompt, branch: 0 }, vec![prompt as Token]);
        Sequence { generates: true, ..plain(id, tokens) }
    };
    let mut scheduler = Scheduler::new(ROOMY);
    scheduler.submit((0..9).map(|prompt| sequence(0, prompt)).collect());
    let mut served = Vec::new();
    for time in 0..6 {
        scheduler.submit((0..9).filter(|_| time == 1).map(|prompt| sequence(1, prompt)).collect());
        let spans = scheduler.step(|_| usize::MAX).unwrap().spans;
        spans.iter().for_each(|span| scheduler.extend(span.id, &[0]));
        served.push(spans.iter().filter(|span| span.id.job == 1).count());
    }
    assert_eq!(served, [0, 0, 1, 2, 2, 2]);
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_ones_prefill() {
    let mut scheduler = Scheduler::new(Capacity { rows: 16, ..ROOMY });
    scheduler.submit(vec![plain(SequenceId { job: 0, prompt: 0, branch: 0 }, vec![1; 500])]);
    scheduler.step(|_| usize::MAX);
    scheduler.submit(vec![plain(SequenceId { job: 1, prompt: 0, branch: 0 }, vec![2; 11])]);
    let mut rows = || Vec::from_iter(scheduler.step(|_| usize::MAX).unwrap().spans.iter().map(|span| span.rows.len()));
    assert_eq!([rows(), rows(), rows()], [vec![8, 8], vec![13, 3], vec![16]]);
}

#[test]
fn beside_a_stream_a_shallow_job_keeps_its_depth_and_a_long_prompt_takes_small_steps() {
    for (depth, expected) in [(1, [(1, 8), (9, 1), (1, 8), (9, 1)]), (9, [(9, 9); 4])] {
        let mut scheduler = Scheduler::new(ROOMY);
        let (stream, long) = (SequenceId { job: 1, prompt: 0, branch: 0 }, SequenceId { job: 0, prompt: 0, branch: 0 });
        scheduler.submit(vec![Sequence { generates: true, depth: Depth(9), ..plain(stream, vec![1]) }]);
        scheduler.step(|_| 8);
        scheduler.extend(stream, &[0]);
        scheduler.submit(vec![Sequence { depth: Depth(depth), ..plain(long, vec![2; 500]) }]);
        let steps = [(); 4].map(|()| {
            let step = scheduler.step(|_| 8).unwrap();
            step.spans.iter().filter(|span| span.id == stream).for_each(|_| scheduler.extend(stream, &[0]));
            (step.depth.0, step.rows.len())
        });
        assert_eq!(steps, expected);
    }
}

#[test]
fn a_shallow_newcomer_gets_a_slot_of_a_deep_job_that_holds_them_all() {
    let mut scheduler = Scheduler::new(ROOMY);
    let deep = |prompt| Sequence {
        generates: true,
        depth: Depth(9),
        ..plain(SequenceId { job: 0, prompt, branch: 0 }, vec![prompt as Token])
    };
    scheduler.submit((0..9).map(deep).collect());
    let jobs = [0, 1, 2].map(|time| {
        scheduler
            .submit(Vec::from_iter((time == 1).then(|| plain(SequenceId { job: 1, prompt: 0, branch: 0 }, vec![20]))));
        let spans = scheduler.step(|_| usize::MAX).unwrap().spans;
        spans.iter().for_each(|span| scheduler.extend(span.id, &[0]));
        spans[0].id.job
    });
    assert_eq!(jobs, [0, 0, 1]);
}
