//! Runs a plugin on a stored run, or on made-up frames, through the real sandbox and with no model.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::{Error, plugins, synthetic};
use crate::engine::{Fault, Frame, FrameFilter, Generated, JobError, Outcome, Selector, Sink, StopCondition, Verdict};
use crate::output::{self, Reader};
use crate::plugin::{Plugin, Role, Scene};
use crate::prompt::Prompt;

type Recorded = Result<(Outcome, Vec<Frame>), output::Error>;

/// Prompts with their frames, as a job gave them to its sinks.
pub struct Recording {
    scene: Scene,
    /// The captures whose frames are there.
    stored: Vec<usize>,
    prompts: Box<dyn Iterator<Item = Recorded>>,
}

/// What a plugin made of one prompt.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Replayed {
    /// The prompt's number.
    pub prompt: u64,
    /// As a selector: the positions that it selects and keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selected: Option<Vec<usize>>,
    /// As a selector: its error for this prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// As a stop condition: the 0-based generated token at which it halts, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halted: Option<(usize, String)>,
    /// What it attached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attached: Option<serde_json::Value>,
}

impl Recording {
    /// Opens a run folder.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let reader = Reader::open(folder)?;
        let (model, captures) = (reader.manifest().model.clone(), reader.manifest().captures.clone());
        let stored = (0..captures.len())
            .filter(|&index| captures[index].file.is_some() && captures[index].index.is_some())
            .collect();
        Ok(Self { scene: plugins::scene(&model, &captures), stored, prompts: Box::new(reader) })
    }

    /// A few prompts with answers, and a capture `resid` that has made-up values for each token.
    pub fn synthetic() -> Self {
        let (scene, prompts) = synthetic::recording();
        Self { scene, stored: vec![0], prompts: Box::new(prompts.map(Ok)) }
    }

    /// Plays the recording to each role that the plugin has, and calls `report` for each prompt.
    ///
    /// The plugin is given `captures`, or all that are stored. A selector selects for the first of them, and a
    /// sink writes into `folder`.
    pub fn replay(
        self,
        plugin: &Plugin,
        captures: &[String],
        folder: &Path,
        mut report: impl FnMut(Replayed),
    ) -> Result<(), Error> {
        let (chosen, has) = (self.choose(captures)?, |role| plugin.roles().contains(&role));
        let first = || {
            chosen.first().copied().ok_or_else(|| Error::Replay("a selector needs a run with a stored capture".into()))
        };
        let mut selector = if has(Role::Selector) {
            Some((Box::new(plugin.selector(&self.scene, first()?)?) as Box<dyn Selector>, first()?))
        } else {
            None
        };
        let mut stop = has(Role::Stop).then(|| plugin.stop(&self.scene, &chosen)).transpose()?;
        let mut sink = has(Role::Sink).then(|| plugin.sink(&self.scene, &chosen, folder)).transpose()?;

        let played = self.prompts.into_iter().try_for_each(|recorded| {
            let (mut outcome, frames) = recorded?;
            outcome.plugins.clear();
            let prompt = Arc::new(outcome.to_prompt());
            let mut replayed = Replayed { prompt: outcome.prompt, ..Replayed::default() };
            let mut play = || {
                if let Some((selector, capture)) = selector.as_mut().filter(|_| !prompt.tokens.is_empty()) {
                    match select(selector, &prompt, frames.iter().filter(|frame| frame.capture == *capture)) {
                        Err(Fault::Prompt(message)) => replayed.error = Some(message),
                        selected => replayed.selected = Some(selected?),
                    }
                    selector.finish(&prompt, &mut outcome)?;
                }
                if let Some(stop) = &mut stop {
                    replayed.halted = check(stop, &prompt, &outcome, &frames)?;
                    stop.finish(&prompt, &mut outcome)?;
                }
                sink.iter_mut().try_for_each(|sink| sink.prompt(&prompt, &frames, &mut outcome))
            };
            play().map_err(JobError::from)?;
            report(Replayed { attached: outcome.plugins.into_values().next(), ..replayed });
            Ok(())
        });
        played.and(sink.iter_mut().try_for_each(Sink::close).map_err(|fault| JobError::from(fault).into()))
    }

    fn choose(&self, names: &[String]) -> Result<Vec<usize>, Error> {
        let name_of = |&index: &usize| &self.scene.captures[index].name;
        if let Some(absent) = names.iter().find(|name| !self.stored.iter().any(|index| name_of(index) == *name)) {
            let stored: Vec<_> = self.stored.iter().map(name_of).collect();
            return Err(Error::Replay(format!("`{absent}` is not stored with its index; these are: {stored:?}")));
        }
        Ok(self.stored.iter().copied().filter(|index| names.is_empty() || names.contains(name_of(index))).collect())
    }
}

fn select<'a>(
    selector: &mut Box<dyn Selector>,
    prompt: &Arc<Prompt>,
    frames: impl Iterator<Item = &'a Frame>,
) -> Result<Vec<usize>, Fault> {
    let selection = selector.select(prompt)?;
    let frames: Vec<_> = frames.collect();
    let is_stored = |&position: &usize| frames.iter().any(|frame| frame.origin.position == Some(position));
    if selector.reads_frames() && !selection.positions.iter().all(is_stored) {
        let advice = "replay a capture of `tokens: all` with no `pool`";
        return Err(Fault::Prompt(format!("the selector reads frames that the run does not have; {advice}")));
    }
    // One that does not read values keeps its picks, whether or not they are stored.
    let mut kept = if selector.reads_frames() { Vec::new() } else { selection.positions.clone() };
    let (mut filter, selectors) = (FrameFilter::new(vec![selection]), std::slice::from_mut(selector));
    for frame in frames.into_iter().filter(|frame| frame.origin.position.is_some()) {
        filter.keeps(selectors, prompt, frame)?;
    }
    kept.extend(filter.retained(selectors, prompt)?);
    kept.sort_unstable();
    kept.dedup();
    Ok(kept)
}

/// A run does not record which tokens were thoughts, so all are played as the answer.
fn check(
    stop: &mut dyn StopCondition,
    prompt: &Arc<Prompt>,
    outcome: &Outcome,
    frames: &[Frame],
) -> Result<Option<(usize, String)>, Fault> {
    let Some(recorded) = &outcome.answer else { return Ok(None) };
    let is_injected = |position: &usize| {
        recorded
            .injected
            .iter()
            .any(|it| position.checked_sub(it.position).is_some_and(|offset| offset < it.token_ids.len()))
    };
    let positions = (prompt.tokens.len()..).filter(|position| !is_injected(position));
    let mut answer = String::new();
    for (index, ((&token, piece), position)) in
        recorded.token_ids.iter().zip(&recorded.tokens).zip(positions).enumerate()
    {
        let frames: Vec<_> = frames.iter().filter(|frame| frame.origin.position == Some(position)).cloned().collect();
        let start = answer.len();
        answer += piece;
        let generated =
            Generated { position, token, piece, is_thought: false, answer: &answer, start, frames: &frames };
        if let Verdict::Stop { by, .. } = stop.check(prompt, &generated)? {
            return Ok(Some((index, by.map(|by| by.reason).unwrap_or_default())));
        }
    }
    Ok(None)
}
