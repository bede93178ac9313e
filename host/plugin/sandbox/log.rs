//! A guest's log, standard output and standard error: bounded, made printable, and sent to `tracing`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamError, StreamResult};

use crate::plugin::bindings::host::Level;
use crate::units::Bytes;

/// The most bytes that are shown of one message from a plugin.
const MAX_TEXT: usize = 4096;
/// What a line costs beyond its text, so that empty lines are bounded too.
const LINE_COST: usize = 64;

/// Starts of the lines that Rust and Python print around a panic's or an exception's own message.
const RUNTIME_NOISE: [&str; 3] = ["note: run with", "thread '", "Python function threw"];

/// The log of one instance. Clones share the count against `limits.log`.
#[derive(Clone)]
pub struct Log(Arc<Mutex<LogState>>);

struct LogState {
    plugin: String,
    limit: Bytes,
    used: u64,
    /// Bytes on standard output or error that have no line break yet.
    partial_line: Vec<u8>,
    /// The last error or printed line of this call, in case a trap follows.
    last_message: Option<String>,
}

impl Log {
    pub fn new(plugin: &str, limit: Bytes) -> Self {
        Self(Arc::new(Mutex::new(LogState {
            plugin: plugin.to_owned(),
            limit,
            used: 0,
            partial_line: Vec::new(),
            last_message: None,
        })))
    }

    pub fn line(&self, level: Level, message: &str) -> wasmtime::Result<()> {
        self.lock().line(level, message, level == Level::Error)
    }

    /// Flushes the log at the end of a call, and returns the last error or printed line of that call.
    pub fn last_message(&self) -> Option<String> {
        let mut inner = self.lock();
        // Over the limit, the text is dropped, and the next line fails.
        let _ = inner.end_line();
        inner.last_message.take()
    }

    fn lock(&self) -> MutexGuard<'_, LogState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LogState {
    fn line(&mut self, level: Level, message: &str, may_explain_trap: bool) -> wasmtime::Result<()> {
        self.used += (message.len() + LINE_COST) as u64;
        wasmtime::ensure!(self.used <= self.limit.0, "it logged more than {} (`limits.log`)", self.limit);
        let (plugin, text) = (&self.plugin, printable(message));
        match level {
            Level::Info => tracing::info!(target: "tapline::plugin", "{plugin}: {text}"),
            Level::Warn => tracing::warn!(target: "tapline::plugin", "{plugin}: {text}"),
            Level::Error => tracing::error!(target: "tapline::plugin", "{plugin}: {text}"),
        }
        self.last_message = may_explain_trap.then_some(text).or(self.last_message.take());
        Ok(())
    }

    fn end_line(&mut self) -> wasmtime::Result<()> {
        if self.partial_line.is_empty() {
            return Ok(());
        }
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.partial_line)).into_owned();
        let line = line.trim_end();
        self.line(Level::Info, line, !line.is_empty() && !RUNTIME_NOISE.iter().any(|start| line.starts_with(start)))
    }
}

/// Puts a plugin's text on one line of bounded length, without control characters that a terminal would act on.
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
            inner.partial_line.extend(part);
            if part.ends_with(b"\n") || inner.partial_line.len() >= MAX_TEXT {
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
