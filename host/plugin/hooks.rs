//! Implements the engine's `Selector`, `StopCondition` and `Sink` by calling a plugin.

use std::path::Path;
use std::sync::Arc;

use super::bindings::{TokenView, selector, sink, stop};
use super::instance::Instance;
use super::sandbox::printable;
use super::{Cause, Error, Plugin, Role, Scene};
use crate::engine::{
    Fault, Finish, Frame, Generated, Outcome, Selection, Selector, Sink, StopCondition, StoppedBy, Verdict,
};
use crate::prompt::Prompt;

/// A plugin instance that selects the tokens of one capture or one `steer` entry.
pub struct PluginSelector {
    instance: Instance,
    guest: selector::Guest,
    options: selector::Options,
}

/// A plugin instance that is asked after each generated token whether to stop.
pub struct PluginStop {
    instance: Instance,
    guest: stop::Guest,
}

/// A plugin instance that receives the frames of some captures, and can write files.
pub struct PluginSink {
    instance: Instance,
    guest: sink::Guest,
    captures: Vec<usize>,
}

impl Plugin {
    /// Opens an instance as the selector of the capture with this index in the scene, or with None for steering.
    pub fn selector(&self, scene: &Scene, capture: impl Into<Option<usize>>) -> Result<PluginSelector, Error> {
        let shown = Vec::from_iter(capture.into());
        let (mut instance, guest) = Instance::start(self, Role::Selector, scene, shown, None, |store, raw| {
            selector::GuestIndices::new(&self.compiled.pre)?.load(store, raw)
        })?;
        let options = instance.open(async |store, config| guest.call_open(store, config).await)?;
        Ok(PluginSelector { instance, guest, options })
    }

    /// Opens an instance as a stop condition that may watch some of the scene's captures.
    pub fn stop(&self, scene: &Scene, captures: &[usize]) -> Result<PluginStop, Error> {
        let (mut instance, guest) = Instance::start(self, Role::Stop, scene, captures.into(), None, |store, raw| {
            stop::GuestIndices::new(&self.compiled.pre)?.load(store, raw)
        })?;
        instance.open(async |store, config| guest.call_open(store, config).await)?;
        Ok(PluginStop { instance, guest })
    }

    /// Opens an instance as a sink for some of the scene's captures, and creates its folder.
    pub fn sink(&self, scene: &Scene, captures: &[usize], folder: &Path) -> Result<PluginSink, Error> {
        let unwritable = |error| Cause::Load(format!("cannot create {}: {error}", folder.display()));
        std::fs::create_dir_all(folder).map_err(|error| self.declaration.error(unwritable(error)))?;
        let (mut instance, guest) =
            Instance::start(self, Role::Sink, scene, captures.into(), Some(folder), |store, raw| {
                sink::GuestIndices::new(&self.compiled.pre)?.load(store, raw)
            })?;
        instance.open(async |store, config| guest.call_open(store, config).await)?;
        Ok(PluginSink { instance, guest, captures: captures.into() })
    }
}

impl PluginSelector {
    /// Whether it selects generated tokens.
    pub fn selects_generated(&self) -> bool {
        self.options.generated
    }
}

impl Selector for PluginSelector {
    fn select(&mut self, prompt: &Arc<Prompt>) -> Result<Selection, Fault> {
        let Self { instance, guest, options } = self;
        let selected = instance.call_with_prompt("select", (prompt, None), (), async |store, prompt, _| {
            guest.call_select(store, prompt).await
        })?;
        let positions = selected
            .map_err(|message| Fault::Prompt(format!("plugin `{}`: {}", instance.name(), printable(&message))))?;
        if let Some(beyond) = positions.iter().find(|&&position| position as usize >= prompt.tokens.len()) {
            let problem = format!("it selected position {beyond} of a prompt of {} tokens", prompt.tokens.len());
            return Err(instance.failed("select", problem).into());
        }
        Ok(Selection {
            positions: positions.into_iter().map(|position| position as usize).collect(),
            generated: options.generated,
        })
    }

    fn reads_frames(&self) -> bool {
        self.options.reads_frames
    }

    fn keep(&mut self, prompt: &Arc<Prompt>, frame: &Frame) -> Result<bool, Fault> {
        let Self { instance, guest, .. } = self;
        let kept = instance.call_with_prompt("keep", (prompt, None), frame.clone(), async |store, prompt, frame| {
            guest.call_keep(store, prompt, frame).await
        })?;
        Ok(instance.or_fail("keep", kept)?)
    }

    fn retain(&mut self, prompt: &Arc<Prompt>, kept: &mut Vec<usize>) -> Result<(), Fault> {
        let Self { instance, guest, .. } = self;
        let retained = instance.call_with_prompt("retain", (prompt, None), (), async |store, prompt, _| {
            guest.call_retain(store, prompt).await
        })?;
        let Some(retained) = instance.or_fail("retain", retained)? else { return Ok(()) };
        if let Some(stray) = retained.iter().find(|&&position| kept.binary_search(&(position as usize)).is_err()) {
            return Err(instance
                .failed("retain", format!("it retained position {stray}, which it had not kept"))
                .into());
        }
        *kept = retained.into_iter().map(|position| position as usize).collect();
        Ok(())
    }

    fn finish(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        let Self { instance, guest, .. } = self;
        Ok(instance.finish(prompt, outcome, async |store, prompt| guest.call_finish(store, prompt).await)?)
    }
}

impl StopCondition for PluginStop {
    fn check(&mut self, prompt: &Arc<Prompt>, token: &Generated<'_>) -> Result<Verdict, Fault> {
        let Self { instance, guest } = self;
        let view = TokenView::from(token);
        let checked = instance.call_with_prompt("check", (prompt, None), view, async |store, prompt, token| {
            guest.call_check(store, prompt, token).await
        })?;
        Ok(match instance.or_fail("check", checked)? {
            None => Verdict::Continue { hold: 0 },
            Some(reason) => {
                let by = StoppedBy { plugin: instance.name().to_owned(), reason: printable(&reason) };
                Verdict::Stop { keep: token.start, finish: Finish::Plugin, by: Some(by) }
            }
        })
    }

    fn finish(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        let Self { instance, guest } = self;
        Ok(instance.finish(prompt, outcome, async |store, prompt| guest.call_finish(store, prompt).await)?)
    }
}

impl Sink for PluginSink {
    fn frame(&mut self, prompt: &Arc<Prompt>, frame: &Frame) -> Result<(), Fault> {
        let Self { instance, guest, captures } = self;
        if !captures.contains(&frame.capture) {
            return Ok(());
        }
        let written =
            instance.call_with_prompt("write", (prompt, None), frame.clone(), async |store, prompt, frame| {
                guest.call_write(store, prompt, frame).await
            })?;
        Ok(instance.or_fail("write", written)?)
    }

    fn finish_prompt(&mut self, prompt: &Arc<Prompt>, outcome: &mut Outcome) -> Result<(), Fault> {
        let Self { instance, guest, .. } = self;
        let finished = instance.call_with_prompt("finish", (prompt, Some(outcome)), (), async |store, prompt, _| {
            guest.call_finish(store, prompt).await
        })?;
        instance.collect_attachments(outcome);
        Ok(instance.or_fail("finish", finished)?)
    }

    fn close(&mut self) -> Result<(), Fault> {
        let Self { instance, guest, .. } = self;
        if instance.is_broken() {
            return Ok(());
        }
        let closed = instance.call("close", async |store| guest.call_close(store).await)?;
        Ok(instance.or_fail("close", closed)?)
    }
}
