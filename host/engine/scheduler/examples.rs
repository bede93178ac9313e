//! Small cases with known answers, for what the simulation in `tests.rs` leaves open.

use super::*;

pub(super) const ROOMY: Capacity =
    Capacity { rows: 64, slots: 4, cells: 1000, share: true, window: usize::MAX, keeps_history: false };

fn id(prompt: u64) -> SequenceId {
    SequenceId { job: 0, prompt, branch: 0 }
}

/// A sequence whose tokens all equal its number, so that it shares no prefix with another.
fn sequence(prompt: u64, length: usize, generates: bool) -> Sequence {
    let (tokens, hashes, blocks) = (vec![prompt as Token; length], Vec::new(), Vec::new());
    Sequence { id: id(prompt), tokens, hashes, blocks, wanted_from: 0, entry: 0, depth: Depth(0), generates }
}

fn with(capacity: Capacity, sequences: impl IntoIterator<Item = Sequence>) -> Scheduler {
    let mut scheduler = Scheduler::new(capacity);
    scheduler.submit(sequences.into_iter().collect());
    scheduler
}

/// Makes a step, and returns each span's prompt and number of rows.
fn step(scheduler: &mut Scheduler) -> Vec<(u64, usize)> {
    let spans = scheduler.step(|_| 8).map(|step| step.spans).unwrap_or_default();
    spans.iter().map(|span| (span.id.prompt, span.rows.len())).collect()
}

#[test]
fn cancelling_a_waiting_sequence_leaves_the_others() {
    let mut scheduler = with(ROOMY, (0..3).map(|prompt| sequence(prompt, 2, false)));
    scheduler.finish(id(1));
    assert_eq!(step(&mut scheduler), [(0, 2), (2, 2)]);
}

#[test]
fn drafted_tokens_join_their_sequences_rows_in_the_order_of_slots() {
    let mut scheduler = with(Capacity { share: false, ..ROOMY }, [sequence(0, 1, true), sequence(1, 1, true)]);
    let mut output = scheduler.step(|_| 8).unwrap();
    scheduler.speculate(&mut output, [(0, vec![7, 8])]);
    assert_eq!(Vec::from_iter(output.rows.iter().map(|row| row.token)), [0, 7, 8, 1]);
    assert_eq!([&output.spans[0].rows[..], &output.spans[1].rows], [&[0, 1, 2][..], &[3]]);

    // Both drafted tokens are accepted, so only the token after them is still to be reported.
    scheduler.extend(id(0), &[9]);
    assert_eq!((scheduler.tokens(id(0)), scheduler.tokens(id(1))), (&[0, 7, 8, 9][..], &[1][..]));
    assert_eq!(scheduler.step(|_| 8).unwrap().spans[0].start, 3);
}

#[test]
fn a_sequence_is_admitted_only_if_those_that_generate_keep_room_to_grow() {
    // The first takes 10 cells and keeps 32 free, and the second needs 10.
    for (cells, admitted) in [(51, 1), (52, 2)] {
        let mut scheduler = with(Capacity { cells, ..ROOMY }, [sequence(0, 10, true), sequence(1, 10, true)]);
        assert_eq!(step(&mut scheduler).len(), admitted);
    }
}

#[test]
fn a_full_cache_evicts_an_idle_sequence_or_else_the_youngest() {
    let start = || {
        let mut scheduler = with(Capacity { cells: 60, ..ROOMY }, [sequence(0, 10, true), sequence(1, 10, true)]);
        assert_eq!(step(&mut scheduler), [(0, 10), (1, 10)]);
        scheduler
    };
    let mut scheduler = start();
    scheduler.extend(id(0), &[0; 45]);
    scheduler.extend(id(1), &[1]);
    assert_eq!(step(&mut scheduler), [(0, 45)]);

    let mut scheduler = start();
    scheduler.extend(id(1), &[1; 45]);
    assert_eq!(step(&mut scheduler), [(1, 45)]);
}

#[test]
fn a_larger_cache_keeps_what_is_in_use_and_admits_more() {
    let small = Capacity { slots: 2, cells: 6, ..ROOMY };
    let mut scheduler = with(small, (0..3).map(|prompt| sequence(prompt, 3, false)));
    assert!(!scheduler.has_cached_tokens());
    assert_eq!(step(&mut scheduler), [(0, 3), (1, 3)]);
    assert!(scheduler.has_cached_tokens());
    assert_eq!(scheduler.in_use(), (2, 6));
    let fits = |slots, cells| scheduler.fits(Capacity { slots, cells, ..ROOMY });
    assert_eq!([fits(2, 6), fits(1, 6), fits(2, 5)], [true, false, false]);

    scheduler.resize(Capacity { slots: 3, cells: 9, ..ROOMY });
    assert_eq!((step(&mut scheduler), scheduler.in_use()), (vec![(2, 3)], (3, 9)));
}

#[test]
fn a_smaller_cache_gives_out_none_of_its_lost_slots() {
    let mut scheduler = with(ROOMY, (0..4).map(|prompt| sequence(prompt, 1, false)));
    scheduler.resize(Capacity { slots: 2, ..ROOMY });
    assert_eq!(step(&mut scheduler), [(0, 1), (1, 1)]);
}

#[test]
fn a_restart_keeps_a_job_paused() {
    let mut scheduler = with(ROOMY, [sequence(0, 1, false)]);
    scheduler.pause([0].into());
    scheduler.restart(ROOMY);
    assert_eq!(step(&mut scheduler), []);
}

#[test]
fn steps_are_made_small_only_beside_another_jobs_stream() {
    let of_job = |job, sequence: Sequence| Sequence { id: SequenceId { job, ..sequence.id }, ..sequence };
    for (job, generates, rows) in [(1, true, 9), (0, true, 64), (1, false, 64)] {
        let mut scheduler = with(ROOMY, [sequence(0, 1, generates)]);
        step(&mut scheduler);
        scheduler.extend(id(0), &[0]);
        scheduler.submit(vec![of_job(job, sequence(1, 500, false))]);
        assert_eq!(step(&mut scheduler).iter().map(|(_, rows)| rows).sum::<usize>(), rows, "{job}, {generates}");
    }
}

#[test]
fn a_stream_gets_its_token_even_when_an_older_prompt_fills_a_small_step() {
    let stream = Sequence { id: SequenceId { job: 1, prompt: 1, branch: 0 }, ..sequence(1, 1, true) };
    let mut scheduler = with(ROOMY, [sequence(0, 500, false), stream.clone()]);
    step(&mut scheduler);
    scheduler.extend(stream.id, &[1]);
    assert_eq!(step(&mut scheduler), [(0, 8), (1, 1)]);
}

/// Runs a turn of `length` tokens of one chat to its end, and returns how many of them were cached.
fn turn(scheduler: &mut Scheduler, chat: u64, length: usize) -> usize {
    scheduler.submit(vec![Sequence { wanted_from: length - 1, ..sequence(chat, length, true) }]);
    let reused = scheduler.step(|_| 8).unwrap().spans[0].reused;
    scheduler.finish(id(chat));
    reused
}

#[test]
fn the_history_gives_up_the_chat_that_was_used_least_recently() {
    for (slots, cells) in [(3, 1000), (8, 40)] {
        let mut scheduler = Scheduler::new(Capacity { slots, cells, keeps_history: true, ..ROOMY });
        let turns = [(0, 10), (1, 10), (2, 10), (0, 11), (3, 10), (0, 12), (2, 11), (1, 11)];
        assert_eq!(turns.map(|(chat, length)| turn(&mut scheduler, chat, length)), [0, 0, 0, 10, 0, 11, 10, 0]);
    }
}

#[test]
fn a_state_or_a_window_that_has_slid_is_continued_but_never_rewound() {
    for (capacity, rewound) in
        [(ROOMY, 10), (Capacity { window: 4, ..ROOMY }, 0), (Capacity { share: false, ..ROOMY }, 0)]
    {
        let mut scheduler = Scheduler::new(Capacity { keeps_history: true, ..capacity });
        assert_eq!([10, 12, 11, 13].map(|length| turn(&mut scheduler, 0, length)), [0, 10, rewound, 12]);
    }
}

#[test]
fn a_prompt_that_is_only_read_leaves_the_chat_that_it_starts_from() {
    for (slots, kept) in [(4, 10), (1, 0)] {
        let mut scheduler = Scheduler::new(Capacity { slots, keeps_history: true, ..ROOMY });
        turn(&mut scheduler, 0, 10);
        scheduler.submit(vec![Sequence { wanted_from: 11, ..sequence(0, 12, false) }]);
        assert_eq!(scheduler.step(|_| 8).unwrap().spans[0].reused, 10);
        scheduler.finish(id(0));
        turn(&mut scheduler, 1, 10);
        assert_eq!(turn(&mut scheduler, 0, 13), kept);
    }
}

#[test]
fn a_prompt_that_must_wait_anyway_does_not_empty_the_history() {
    let mut scheduler = Scheduler::new(Capacity { cells: 100, keeps_history: true, ..ROOMY });
    turn(&mut scheduler, 0, 10);
    scheduler.submit(vec![sequence(1, 50, true), sequence(2, 49, true)]);
    assert_eq!(scheduler.step(|_| 8).unwrap().spans.len(), 1);
    assert_eq!(scheduler.history(), (1, 10));
}
