//! `tapline.toml`. docs/host.md describes each key.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

use crate::pipeline::Sources;
use crate::runner::Watcher;
use crate::units::{Bytes, Time};

pub const FILE: &str = "tapline.toml";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    pub listen: String,
    token: Option<String>,
    pub hosts: Vec<String>,
    pub workers: usize,
    pub queue: usize,
    pub drain: Time,
    pub idle: Time,
    pub reuse: bool,
    pub events: bool,
    pub poll: Time,
    pub limits: RequestLimits,
}

/// What one request may ask for.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RequestLimits {
    pub body: Bytes,
    pub prompts: usize,
    pub prompt_tokens: usize,
    pub media_tokens: usize,
    pub max_tokens: usize,
    pub response: Bytes,
    pub stall: Time,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:8080".into(),
            token: None,
            hosts: Vec::new(),
            workers: 1,
            queue: 64,
            drain: Time(Duration::from_secs(60)),
            idle: Time(Duration::from_secs(300)),
            reuse: true,
            events: true,
            poll: Time(Watcher::POLL),
            limits: RequestLimits::default(),
        }
    }
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self {
            body: Bytes(16 << 20),
            prompts: 2048,
            prompt_tokens: 1 << 18,
            media_tokens: 1 << 14,
            max_tokens: 4096,
            response: Bytes(256 << 20),
            stall: Time(Duration::from_secs(60)),
        }
    }
}

impl Settings {
    /// The folder's settings, or the defaults if it has none.
    pub fn read(dir: &Path, sources: &Sources) -> Result<Self, String> {
        let path = dir.join(FILE);
        sources.note(&path);
        let text = if path.symlink_metadata().is_ok() { sources.read_text(&path)? } else { String::new() };
        // The parser's own excerpt could show the token.
        let settings: Self = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("{}:{}: {}", path.display(), 1 + before.matches('\n').count(), error.message())
        })?;
        settings.check().map_err(|problem| format!("{}: {problem}", path.display()))?;
        Ok(settings)
    }

    /// The bearer token: `TAPLINE_TOKEN`, or else the file's.
    pub fn token(&self) -> Result<Option<String>, String> {
        match std::env::var_os("TAPLINE_TOKEN").map(|token| token.to_string_lossy().into_owned()).or(self.token.clone())
        {
            Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err("the token must be one or more printable ASCII characters, with no spaces".into())
            }
            token => Ok(token),
        }
    }

    /// The keys that differ from `running`, and are only read at the start.
    pub fn needing_restart(&self, running: &Self) -> Vec<&'static str> {
        let keys = [
            ("listen", self.listen != running.listen),
            ("token", self.token != running.token),
            ("hosts", self.hosts != running.hosts),
            ("workers", self.workers != running.workers),
            ("queue", self.queue != running.queue),
            ("drain", self.drain != running.drain),
            ("idle", self.idle != running.idle),
            ("reuse", self.reuse != running.reuse),
            ("events", self.events != running.events),
            ("poll", self.poll != running.poll),
        ];
        keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
    }

    fn check(&self) -> Result<(), String> {
        let RequestLimits { body, prompts, prompt_tokens, max_tokens, response, stall, .. } = self.limits;
        if let Some((key, _, most)) = [("workers", self.workers, 64), ("queue", self.queue, 4096)]
            .into_iter()
            .find(|(_, value, most)| !(1..=*most).contains(value))
        {
            return Err(format!("`{key}` must be from 1 to {most}"));
        }
        let zeros = [
            ("poll", self.poll.0.is_zero()),
            ("limits.body", body.0 == 0),
            ("limits.prompts", prompts == 0),
            ("limits.prompt_tokens", prompt_tokens == 0),
            ("limits.max_tokens", max_tokens == 0),
            ("limits.response", response.0 == 0),
            ("limits.stall", stall.0.is_zero()),
        ];
        zeros.iter().find(|(_, is_zero)| *is_zero).map_or(Ok(()), |(key, _)| Err(format!("`{key}` must be above 0")))
    }
}
