//! The built-in selectors.

use std::sync::Arc;

use regex::Regex;

use super::{Fault, Selection, Selector};
use crate::prompt::{Placed, Prompt, Template};

/// A built-in selector. One that finds nothing in a prompt fails that prompt, since a silent gap
/// would shift every later row against its label.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Pick {
    /// Every token of the prompt.
    Prompt,
    /// Every row of its images and sounds, without the tokens around them.
    Media,
    /// Every generated token. An empty answer is no error.
    Generated,
    /// Every token that overlaps the content of a message with this role.
    Role(String),
    /// These positions; negative ones count from the end.
    Positions(Vec<i64>),
    /// An inclusive range of positions, both ends of which must exist.
    Range {
        /// The first position.
        from: i64,
        /// The last.
        to: i64,
        /// The distance between them, at least 1.
        step: usize,
    },
    /// Every token that overlaps an occurrence of this text.
    Text(Template),
    /// Every token that overlaps a match.
    Regex(Regex),
}

/// Turns a position, which counts from the end if negative, into an index. Returns None if it is out of range.
pub fn resolve_index(position: i64, length: usize) -> Option<usize> {
    let index = if position < 0 { position.checked_add_unsigned(length as u64)? } else { position };
    usize::try_from(index).ok().filter(|&index| index < length)
}

pub(super) fn position_in(prompt: &Prompt, position: i64) -> Result<usize, Fault> {
    let length = prompt.tokens.len();
    resolve_index(position, length)
        .ok_or_else(|| Fault::Prompt(format!("there is no position {position} in a prompt of {length} tokens")))
}

impl Selector for Pick {
    fn select(&mut self, prompt: &Arc<Prompt>) -> Result<Selection, Fault> {
        let (positions, sought) = match self {
            Self::Prompt => ((0..prompt.tokens.len()).collect(), String::new()),
            Self::Media => {
                (prompt.media.iter().flat_map(Placed::positions).collect(), "`media`: the prompt has none".into())
            }
            Self::Generated => return Ok(Selection { positions: Vec::new(), generated: true }),
            Self::Role(role) => {
                let contents = prompt.turns.iter().filter(|turn| turn.role == *role).map(|turn| turn.content.clone());
                let hidden = || Fault::Prompt(format!("the chat template hides where a `{role}` message's content is"));
                (
                    prompt.overlapping(contents.collect::<Option<Vec<_>>>().ok_or_else(hidden)?)?,
                    format!("the role `{role}`"),
                )
            }
            Self::Positions(positions) => {
                (positions.iter().map(|&it| position_in(prompt, it)).collect::<Result<_, _>>()?, "an empty list".into())
            }
            Self::Range { from, to, step } => {
                let range = position_in(prompt, *from)?..=position_in(prompt, *to)?;
                (range.step_by((*step).max(1)).collect(), format!("positions {from} to {to}"))
            }
            Self::Text(template) => {
                let text = template.render(&prompt.record.columns)?;
                let starts = prompt.text.char_indices().map(|(start, _)| start);
                let found = starts.filter(|&start| prompt.text[start..].starts_with(&text));
                (prompt.overlapping(found.map(|start| start..start + text.len()))?, format!("the text {text:?}"))
            }
            Self::Regex(regex) => (
                prompt.overlapping(regex.find_iter(&prompt.text).map(|found| found.range()))?,
                format!("the regex `{regex}`"),
            ),
        };
        match positions {
            positions if positions.is_empty() => Err(Fault::Prompt(format!("no token matches {sought}"))),
            positions => Ok(Selection { positions, generated: false }),
        }
    }
}

pub(super) fn boxed(picks: &[Pick]) -> Vec<Box<dyn Selector>> {
    picks.iter().map(|pick| Box::new(pick.clone()) as Box<dyn Selector>).collect()
}

/// Returns the union of what some selectors pick, in order, and each one's own selection.
pub(super) fn union(
    selectors: &mut [Box<dyn Selector>],
    prompt: &Arc<Prompt>,
) -> Result<(Selection, Vec<Selection>), Fault> {
    let selections = selectors.iter_mut().map(|selector| selector.select(prompt)).collect::<Result<Vec<_>, _>>()?;
    let mut positions: Vec<_> = selections.iter().flat_map(|selection| &selection.positions).copied().collect();
    if let Some(beyond) = positions.iter().find(|&&position| position >= prompt.tokens.len()) {
        return Err(Fault::part(format!(
            "a selector picked position {beyond} of a prompt of {} tokens",
            prompt.tokens.len()
        )));
    }
    positions.sort_unstable();
    positions.dedup();
    Ok((Selection { positions, generated: selections.iter().any(|selection| selection.generated) }, selections))
}
