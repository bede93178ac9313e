//! What a plugin may use.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Time};

/// What each instance of a plugin may use. Going beyond fails the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// All its memories and tables together.
    pub memory: Bytes,
    /// One call, time spent blocked included.
    pub call: Time,
    /// Its `open`, and its `close`.
    pub close: Time,
    /// All that it writes to its folder. Each file and folder counts for 4 KiB more.
    pub output: Bytes,
    /// All that it logs.
    pub log: Bytes,
}

impl Default for Limits {
    fn default() -> Self {
        let seconds = |seconds| Time(Duration::from_secs(seconds));
        Self {
            memory: Bytes(256 << 20),
            call: seconds(2),
            close: seconds(60),
            output: Bytes(1 << 30),
            log: Bytes(4 << 20),
        }
    }
}
