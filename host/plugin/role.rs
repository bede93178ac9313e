//! The three interfaces that a plugin can export.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a plugin can be used as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Chooses a capture's tokens.
    Selector,
    /// Can halt generation.
    Stop,
    /// Receives the output.
    Sink,
}

impl Role {
    /// Every role, in the order in which a job uses them.
    pub const ALL: [Self; 3] = [Self::Selector, Self::Stop, Self::Sink];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
