//! A guest's log, standard output and standard error: bounded, made printable, and sent to `tracing`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamError, StreamResult};

use crate::plugin::bindings::host::Level;
use crate::units::Bytes;

/// The longest text that is shown of anything a guest says.
const MAX_TEXT: usize = 4096;
/// What a line costs beyond its text, so that empty lines are bounded too.
const LINE_COST: usize = 64;

/// What Rust's and Python's runtimes print around the message that matters.
const EPILOGUES: [&str; 3] = ["note: run with", "thread '", "Python function threw"];

/// Clones share one budget.
#[derive(Clone)]
pub struct Log(Arc<Mutex<Inner>>);

struct Inner {
    plugin: String,
    limit: Bytes,
    used: u64,
    /// The start of a line on a standard stream.
    unfinished: Vec<u8>,
    /// The last error or printed line of this call, in case a trap follows.
    last_words: Option<String>,
}

impl Log {
    pub fn new(plugin: &str, limit: Bytes) -> Self {
        Self(Arc::new(Mutex::new(Inner {
            plugin: plugin.to_owned(),
            limit,
            used: 0,
            unfinished: Vec::new(),
            last_words: None,
        })))
    }

    pub fn line(&self, level: Level, message: &str) -> wasmtime::Result<()> {
        self.lock().line(level, message, level == Level::Error)
    }

    /// Ends a call, and returns what the guest last said in it.
    pub fn last_words(&self) -> Option<String> {
        let mut inner = self.lock();
        // Over the limit, the text is dropped, and the next line fails.
        let _ = inner.end_line();
        inner.last_words.take()
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    fn line(&mut self, level: Level, message: &str, is_notable: bool) -> wasmtime::Result<()> {
        self.used += (message.len() + LINE_COST) as u64;
        wasmtime::ensure!(self.used <= self.limit.0, "it logged more than {} (`limits.log`)", self.limit);
        let (plugin, text) = (&self.plugin, printable(message));
        match level {
            Level::Info => tracing::info!(target: "tapline::plugin", "{plugin}: {text}"),
            Level::Warn => tracing::warn!(target: "tapline::plugin", "{plugin}: {text}"),
            Level::Error => tracing::error!(target: "tapline::plugin", "{plugin}: {text}"),
        }
        self.last_words = is_notable.then_some(text).or(self.last_words.take());
        Ok(())
    }

    fn end_line(&mut self) -> wasmtime::Result<()> {
        if self.unfinished.is_empty() {
            return Ok(());
        }
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned();
        let line = line.trim_end();
        self.line(Level::Info, line, !line.is_empty() && !EPILOGUES.iter().any(|start| line.starts_with(start)))
    }
}

/// A guest's text on one line of bounded length, with nothing that could steer a terminal.
pub fn printable(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(MAX_TEXT)];
    let cut = if shown.len() < text.len() { "…" } else { "" };
    shown.replace(['\n', '\t'], " ").replace(char::is_control, "\u{FFFD}") + cut
}

impl IsTerminal for Log {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Log {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 would use it, and that is not linked.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Log {
    async fn ready(&mut self) {}
}

impl OutputStream for Log {
    fn write(&mut self, bytes: bytes::Bytes) -> StreamResult<()> {
        let mut inner = self.lock();
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            inner.unfinished.extend(part);
            if part.ends_with(b"\n") || inner.unfinished.len() >= MAX_TEXT {
                inner.end_line().map_err(StreamError::Trap)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_TEXT)
    }
}
