//! The WIT interface `host`: the functions that a plugin can call.

use wasmtime::component::Resource;
use wasmtime::{Result, ensure, format_err};

use super::Role;
use super::bindings::host::{self, CaptureInfo, Level, ModelInfo};
use super::bindings::{PromptView, TokenView};
use super::sandbox::{State, printable};
use crate::engine::Frame;

/// A trap that is reported as the plugin refusing its configuration, because the pipeline is at fault.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

impl State {
    /// A frame's rows, and the ids that follow them.
    fn parts_of(&self, frame: &Resource<Frame>) -> Result<(&[f32], &[f32])> {
        let Frame { capture, values, .. } = self.table.get(frame)?;
        let CaptureInfo { width, layers, .. } = &self.scene.captures[*capture];
        Ok(values.split_at(values.len().min(layers.len() * *width as usize)))
    }

    fn row_of(&self, frame: &Resource<Frame>, index: u32) -> Result<&[f32]> {
        let width = self.scene.captures[self.table.get(frame)?.capture].width.max(1);
        let mut rows = self.parts_of(frame)?.0.chunks(width as usize);
        let count = rows.len();
        rows.nth(index as usize).ok_or_else(|| format_err!("it asked for row {index} of a frame that has {count}"))
    }
}

fn little_endian(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl host::Host for State {
    fn model(&mut self) -> Result<ModelInfo> {
        Ok(self.scene.model.clone())
    }

    fn captures(&mut self) -> Result<Vec<CaptureInfo>> {
        Ok(self.shown.iter().map(|&index| self.scene.captures[index].clone()).collect())
    }

    fn watch(&mut self, name: String) -> Result<CaptureInfo> {
        ensure!(self.role == Role::Stop, "only a stop condition can call `watch`");
        let problem = match self.shown.iter().copied().find(|&index| self.scene.captures[index].name == name) {
            Some(index) if self.scene.has_generated[index] => {
                self.watched.extend((!self.watched.contains(&index)).then_some(index));
                return Ok(self.scene.captures[index].clone());
            }
            Some(_) => {
                "has no frames of generated tokens, so it could never fire; give that capture `tokens: generated` and no `pool`"
            }
            None => "is not among the captures here; a replay has only those saved with their index",
        };
        Err(ConfigError(format!("it watches `{}`, which {problem}", printable(&name))).into())
    }

    fn log(&mut self, level: Level, message: String) -> Result<()> {
        self.log.line(level, &message)
    }

    fn read_file(&mut self, name: String) -> Result<Result<Vec<u8>, String>> {
        Ok(self.granted.read(&name))
    }

    fn append_output(&mut self, name: String, bytes: Vec<u8>) -> Result<Result<(), String>> {
        self.output.as_ref().map_or(Ok(Err("only a sink has a folder".into())), |quota| quota.append(&name, &bytes))
    }
}

impl host::HostPrompt for State {
    fn number(&mut self, prompt: Resource<PromptView>) -> Result<u64> {
        Ok(self.table.get(&prompt)?.prompt.record.number)
    }

    fn columns(&mut self, prompt: Resource<PromptView>) -> Result<String> {
        Ok(serde_json::to_string(&self.table.get(&prompt)?.prompt.record.columns)?)
    }

    fn token_ids(&mut self, prompt: Resource<PromptView>) -> Result<Vec<u32>> {
        Ok(self.table.get(&prompt)?.prompt.tokens.iter().map(|&token| token as u32).collect())
    }

    fn tokens(&mut self, prompt: Resource<PromptView>) -> Result<Vec<String>> {
        Ok(self.table.get(&prompt)?.prompt.pieces.clone())
    }

    fn outcome(&mut self, prompt: Resource<PromptView>) -> Result<Option<String>> {
        let Some(outcome) = &self.table.get(&prompt)?.outcome else { return Ok(None) };
        // In a replay, `plugins` would hold this plugin's own values from the original run.
        let mut line = serde_json::to_value(outcome)?;
        line.as_object_mut().map(|fields| fields.shift_remove("plugins"));
        Ok(Some(line.to_string()))
    }

    fn attach(&mut self, prompt: Resource<PromptView>, json: String) -> Result<()> {
        let number = self.number(prompt)?;
        self.attached.add(number, &json)
    }

    fn drop(&mut self, prompt: Resource<PromptView>) -> Result<()> {
        Ok(self.table.delete(prompt).map(drop)?)
    }
}

impl host::HostFrame for State {
    fn capture(&mut self, frame: Resource<Frame>) -> Result<String> {
        Ok(self.scene.captures[self.table.get(&frame)?.capture].name.clone())
    }

    fn phase(&mut self, frame: Resource<Frame>) -> Result<String> {
        Ok(self.table.get(&frame)?.origin.phase.to_string())
    }

    fn position(&mut self, frame: Resource<Frame>) -> Result<Option<u32>> {
        Ok(self.table.get(&frame)?.origin.position.map(|position| position as u32))
    }

    fn token_id(&mut self, frame: Resource<Frame>) -> Result<Option<u32>> {
        Ok(self.table.get(&frame)?.origin.token_id.map(|token| token as u32))
    }

    fn text(&mut self, frame: Resource<Frame>) -> Result<Option<String>> {
        Ok(self.table.get(&frame)?.origin.text.clone())
    }

    fn row(&mut self, frame: Resource<Frame>, index: u32) -> Result<Vec<f32>> {
        self.row_of(&frame, index).map(Vec::from)
    }

    fn values(&mut self, frame: Resource<Frame>) -> Result<Vec<f32>> {
        Ok(self.parts_of(&frame)?.0.to_vec())
    }

    fn row_bytes(&mut self, frame: Resource<Frame>, index: u32) -> Result<Vec<u8>> {
        self.row_of(&frame, index).map(little_endian)
    }

    fn values_bytes(&mut self, frame: Resource<Frame>) -> Result<Vec<u8>> {
        Ok(little_endian(self.parts_of(&frame)?.0))
    }

    fn ids(&mut self, frame: Resource<Frame>) -> Result<Option<Vec<u32>>> {
        let ids = Some(self.parts_of(&frame)?.1).filter(|ids| !ids.is_empty());
        Ok(ids.map(|ids| ids.iter().map(|&id| id as u32).collect()))
    }

    fn drop(&mut self, frame: Resource<Frame>) -> Result<()> {
        Ok(self.table.delete(frame).map(drop)?)
    }
}

impl host::HostToken for State {
    fn position(&mut self, token: Resource<TokenView>) -> Result<u32> {
        Ok(self.table.get(&token)?.position as u32)
    }

    fn id(&mut self, token: Resource<TokenView>) -> Result<u32> {
        Ok(self.table.get(&token)?.token as u32)
    }

    fn text(&mut self, token: Resource<TokenView>) -> Result<String> {
        Ok(self.table.get(&token)?.text.clone())
    }

    fn is_thought(&mut self, token: Resource<TokenView>) -> Result<bool> {
        Ok(self.table.get(&token)?.is_thought)
    }

    fn answer(&mut self, token: Resource<TokenView>) -> Result<String> {
        Ok(self.table.get(&token)?.answer.clone())
    }

    fn frame(&mut self, token: Resource<TokenView>, name: String) -> Result<Option<Resource<Frame>>> {
        let watched = self.watched.iter().copied().find(|&index| self.scene.captures[index].name == name);
        let capture = watched.ok_or_else(|| {
            format_err!("it asked for a frame of `{}` without calling `watch` in `open`", printable(&name))
        })?;
        let frame = self.table.get(&token)?.frames.iter().find(|frame| frame.capture == capture).cloned();
        Ok(frame.map(|frame| self.table.push(frame)).transpose()?)
    }

    fn drop(&mut self, token: Resource<TokenView>) -> Result<()> {
        Ok(self.table.delete(token).map(drop)?)
    }
}
