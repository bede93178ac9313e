//! The built-in stop conditions.

use std::sync::Arc;

use super::generate::partial_match;
use super::{Fault, Finish, Generated, Generation, Markers, StopCondition, Verdict};
use crate::prompt::Prompt;

/// Returns the stop conditions that a generation's settings ask for.
pub(super) fn built_in(settings: &Generation) -> Vec<Box<dyn StopCondition>> {
    let strings = Some(settings.stop.clone()).filter(|strings| !strings.is_empty());
    let strings = strings.map(|strings| Box::new(StopStrings(strings)) as Box<dyn StopCondition>);
    strings.into_iter().chain(settings.tool_calls.clone().map(|markers| Box::new(ToolCall(markers)) as _)).collect()
}

/// Ends the answer before the earliest of some strings.
struct StopStrings(Vec<String>);

impl StopCondition for StopStrings {
    fn check(&mut self, _: &Arc<Prompt>, token: &Generated<'_>) -> Result<Verdict, Fault> {
        Ok(self.check_rest(token.answer, token.start))
    }

    fn check_rest(&mut self, answer: &str, start: usize) -> Verdict {
        let find = |stop: &String| {
            let from = answer.floor_char_boundary(start.saturating_sub(stop.len()));
            answer[from..].find(stop).map(|offset| from + offset)
        };
        match self.0.iter().filter_map(find).min() {
            Some(keep) => Verdict::Stop { keep, finish: Finish::Stop, by: None },
            None => {
                Verdict::Continue { hold: self.0.iter().map(|stop| partial_match(answer, stop)).max().unwrap_or(0) }
            }
        }
    }
}

/// Ends the answer after its first whole section.
struct ToolCall(Markers);

impl StopCondition for ToolCall {
    fn check(&mut self, _: &Arc<Prompt>, token: &Generated<'_>) -> Result<Verdict, Fault> {
        Ok(self.check_rest(token.answer, token.start))
    }

    fn check_rest(&mut self, answer: &str, _: usize) -> Verdict {
        match answer.split_once(&self.0.open).and_then(|(_, section)| section.split_once(&self.0.close)) {
            Some((_, after)) => Verdict::Stop { keep: answer.len() - after.len(), finish: Finish::ToolCall, by: None },
            None => Verdict::Continue { hold: 0 },
        }
    }
}
