//! Compares one prompt's answer and frames with the plain path's.

use crate::engine::{Answer, Finish, Frame, FramePhase, Outcome, Plan, Score};
use crate::llama::{Stage, Token};
use crate::output::Verified;
use crate::prompt::Record;

/// The widest gap between two logits that counts as a tie, in units of the bound on a row's error.
const TIE: f32 = 20.0;

/// A prompt as a sink saw it.
pub struct Seen {
    pub record: Record,
    pub outcome: Outcome,
    pub frames: Vec<Frame>,
}

pub struct Comparison<'a> {
    pub plan: &'a Plan,
    /// The captures that a plugin selects for. It may pick other frames the second time.
    pub plugin_captures: Vec<usize>,
    pub is_end_of_generation: &'a dyn Fn(Token) -> bool,
    pub verified: Verified,
}

impl Comparison<'_> {
    pub fn add(&mut self, found: &Seen, expected: &Seen) {
        let (number, length) = (found.outcome.prompt, found.outcome.prompt_token_ids.len());
        self.verified.prompts += 1;
        if let Some(error) = &expected.outcome.error {
            return self.fail(format!("prompt {number}, which now fails: {error}"));
        }
        let mut agreed = None;
        if let Some((ours, theirs)) = found.outcome.answer.as_ref().zip(expected.outcome.answer.as_ref()) {
            let parting = ours.token_ids.iter().zip(&theirs.token_ids).take_while(|(a, b)| a == b).count();
            agreed = (ours.token_ids != theirs.token_ids).then_some(length + parting);
            self.verified.diverged += u64::from(agreed.is_some());
            if agreed.is_some() && !self.may_part(ours, theirs, parting) {
                self.fail(format!(
                    "prompt {number}, whose answers part at token {}, where there is no near-tie",
                    length + parting
                ));
            }
        }

        if let Some((ours, theirs)) = found.outcome.score.as_ref().zip(expected.outcome.score.as_ref()) {
            self.compare_scores(number, ours, theirs);
        }

        let is_comparable = |frame: &&Frame| {
            agreed.is_none() || frame.origin.phase != FramePhase::Pooled && frame.origin.position < agreed
        };
        let key = |frame: &Frame| (frame.capture, frame.origin.position);
        for (these, others, lacking) in [(found, expected, "the plain path"), (expected, found, "the run")] {
            for frame in these.frames.iter().filter(is_comparable) {
                match others.frames.binary_search_by_key(&key(frame), key) {
                    Ok(twin) if std::ptr::eq(these, found) => self.compare_rows(number, frame, &others.frames[twin]),
                    Err(_) if !self.plugin_captures.contains(&frame.capture) => {
                        self.fail(format!("{}, which {lacking} lacks", self.place(number, frame)));
                    }
                    _ => {}
                }
            }
        }
    }

    /// Whether rounding can explain that two answers differ after so many tokens.
    fn may_part(&self, ours: &Answer, theirs: &Answer, parting: usize) -> bool {
        let Some(generation) = &self.plan.generate else { return false };
        match [ours, theirs].into_iter().find(|answer| answer.token_ids.len() == parting).map(|answer| answer.finish) {
            // A plugin's score may be near its threshold.
            Some(Finish::Plugin) => return true,
            None | Some(Finish::Eos) => {}
            Some(Finish::Length) if generation.eog_ramp.is_some() => {}
            // A limit or a stop string would have ended the other answer there too.
            Some(_) => return false,
        }
        if !matches!(generation.sampler.stages()[..], [Stage::Greedy]) || generation.eog_ramp.is_some() {
            return true;
        }
        let best = theirs.logprobs.as_ref().and_then(|all| all.get(parting)).or(theirs.ending.as_ref());
        let is_ours =
            |token| ours.token_ids.get(parting).map_or_else(|| (self.is_end_of_generation)(token), |&it| it == token);
        best.is_some_and(|best| {
            best.top.iter().any(|it| is_ours(it.token_id) && best.logprob - it.logprob <= TIE * self.verified.bound)
        })
    }

    fn compare_rows(&mut self, number: u64, frame: &Frame, twin: &Frame) {
        let capture = &self.plan.captures[frame.capture];
        let rows = frame.values.chunks(capture.width()).zip(twin.values.chunks(capture.width()));
        for ((row, twin), site) in rows.zip(capture.sites.iter()) {
            // Near 0 a relative error means nothing.
            let least = if site.is_reduced() { 1.0 } else { 1e-15 };
            if self.is_worst(row, twin, least) {
                self.verified.worst_at = Some(format!("{}, {}", self.place(number, frame), site.label));
            }
        }
    }

    /// The log-probabilities of the prompt, and those of the choices, each count as a row.
    fn compare_scores(&mut self, number: u64, ours: &Score, theirs: &Score) {
        let of_prompt = |score: &Score| Vec::from_iter(score.prompt_logprobs.iter().flatten().flatten().copied());
        let of_choices = |score: &Score| Vec::from_iter(score.choices.iter().map(|choice| choice.logprob as f32));
        for (what, row, twin) in
            [("tokens", of_prompt(ours), of_prompt(theirs)), ("choices", of_choices(ours), of_choices(theirs))]
        {
            if !row.is_empty() && self.is_worst(&row, &twin, 1.0) {
                self.verified.worst_at = Some(format!("prompt {number}, the scores of its {what}"));
            }
        }
    }

    /// Counts a row, and returns whether its error is the worst so far. The error is relative to a norm of at least `least`.
    fn is_worst(&mut self, row: &[f32], twin: &[f32], least: f64) -> bool {
        let square = |value: f32| f64::from(value).powi(2);
        let distance: f64 = row.iter().zip(twin).map(|(a, b)| square(a - b)).sum();
        let error = (distance.sqrt() / twin.iter().copied().map(square).sum::<f64>().sqrt().max(least)) as f32;
        let is_worst = error > self.verified.worst;
        (self.verified.rows, self.verified.worst) =
            (self.verified.rows + 1, self.verified.worst.max(error.min(f32::MAX)));
        is_worst
    }

    fn place(&self, number: u64, frame: &Frame) -> String {
        let token = frame.origin.position.map_or("pooled".into(), |position| format!("token {position}"));
        format!("prompt {number}, {token}, `{}`", self.plan.captures[frame.capture].name)
    }

    fn fail(&mut self, place: String) {
        (self.verified.worst, self.verified.worst_at) = (f32::MAX, Some(place));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{CapturePlan, Generation, Logprob, Origin, Pick, Point, Site};
    use crate::llama::{Chain, Model};

    const END: Token = 9;

    /// An answer with a frame for each token. At each, `END` is so far behind the best.
    fn answering(token_ids: &[Token], finish: Finish, gap: f32) -> Seen {
        let choice = |token_id, logprob, top| Logprob { token_id, text: String::new(), logprob, top };
        let top = |best, rival| choice(best, 0.0, vec![choice(best, 0.0, vec![]), choice(rival, -gap, vec![])]);
        let logprobs = Some(token_ids.iter().map(|&token| top(token, END)).collect());
        let answer =
            Answer { token_ids: token_ids.into(), finish, logprobs, ending: Some(top(END, 2)), ..Answer::default() };
        let origin = |position| Origin {
            prompt: 0,
            position: Some(position),
            token_id: None,
            text: None,
            phase: FramePhase::Prompt,
            positions: Vec::new(),
            count: None,
        };
        let frames =
            (0..token_ids.len()).map(|at| Frame { capture: 0, origin: origin(at), values: [1.0; 32].into() }).collect();
        Seen { record: Default::default(), outcome: Outcome { answer: Some(answer), ..Outcome::default() }, frames }
    }

    /// Compares two greedy answers. `change` may change the comparison's plan and its plugin captures.
    fn compare(found: &Seen, expected: &Seen, change: impl Fn(&mut Generation, &mut Vec<usize>)) -> Verified {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/tiny.gguf");
        let model = Model::load(path, &Default::default()).unwrap();
        let site = Site::point(model.graph().unwrap(), Point::ResidPost, 0).unwrap();
        let (mut generation, mut plugin_captures) = (Generation::new(Chain::greedy(&model).unwrap()), Vec::new());
        change(&mut generation, &mut plugin_captures);
        let captures = vec![CapturePlan::new("x", [site], Pick::Generated)];
        let plan = Plan { captures, generate: Some(generation.into()), ..Plan::default() };
        let verified = Verified { bound: 5e-3, ..Verified::default() };
        let mut comparison =
            Comparison { plan: &plan, plugin_captures, is_end_of_generation: &|it| it == END, verified };
        comparison.add(found, expected);
        comparison.verified
    }

    #[test]
    fn rows_are_compared_up_to_where_the_answers_part() {
        let (mut found, expected) =
            (answering(&[1, 2, END], Finish::Eos, 0.01), answering(&[1, 2, 3], Finish::Eos, 0.01));
        found.frames[1].values = [1.25; 32].into();
        found.frames[2].values = [9.0; 32].into();
        let Verified { diverged, rows, worst, worst_at, .. } = compare(&found, &expected, |_, _| {});
        assert_eq!(
            (diverged, rows, worst, worst_at.as_deref()),
            (1, 2, 0.25, Some("prompt 0, token 1, `x`, resid_post at layer 0"))
        );
    }

    #[test]
    fn a_ramp_may_end_an_answer_anywhere_and_a_plugin_may_drop_a_frame() {
        let (short, long) = (answering(&[1], Finish::Length, 3.0), answering(&[1, 2], Finish::Eos, 3.0));
        assert_eq!(compare(&short, &long, |generation, _| generation.eog_ramp = Some(Default::default())).worst, 0.0);
        let mut lacking = answering(&[1, 2], Finish::Eos, 3.0);
        lacking.frames.pop();
        assert_eq!(compare(&lacking, &long, |_, plugin_captures| plugin_captures.push(0)).worst, 0.0);
    }

    #[test]
    fn an_early_end_passes_only_at_a_near_tie_and_a_missing_frame_never() {
        let fault = |found: &Seen, expected: &Seen| compare(found, expected, |_, _| {}).worst_at.unwrap_or_default();
        for (finish, gap, is_sound) in
            [(Finish::Eos, 0.01, true), (Finish::Eos, 3.0, false), (Finish::Length, 0.01, false)]
        {
            let (short, long) = (answering(&[1], finish, gap), answering(&[1, 2], Finish::Eos, gap));
            assert_eq!(
                [fault(&short, &long), fault(&long, &short)].map(|it| it.is_empty()),
                [is_sound; 2],
                "{finish:?}, {gap}"
            );
        }
        let (whole, mut lacking) = (answering(&[1, 2], Finish::Eos, 3.0), answering(&[1, 2], Finish::Eos, 3.0));
        lacking.frames.pop();
        assert_eq!(fault(&lacking, &whole), "prompt 0, token 1, `x`, which the run lacks");
        assert_eq!(fault(&whole, &lacking), "prompt 0, token 1, `x`, which the plain path lacks");
    }
}
