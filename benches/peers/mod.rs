//! The programs that tapline is measured against.

pub mod bare;
mod python;
mod server;

use std::path::PathBuf;

pub use python::Python;
pub use server::LlamaServer;

/// A program of those that `scripts/with-peers.sh` installs.
fn program(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("PEERS").expect("`make bench` installs the peers")).join("bin").join(name)
}

/// What a peer captured.
pub struct Captured {
    pub seconds: f64,
    /// The prompts that it ran, in the order of `values`.
    pub numbers: Vec<usize>,
    pub values: Vec<f32>,
}

/// What a peer generated.
pub struct Generated {
    pub seconds: f64,
    pub answers: Vec<Vec<i32>>,
}

/// Prompts to capture from.
pub struct Reading {
    pub prompts: Vec<Vec<i32>>,
    pub layer: usize,
    /// Every token, and not only the last.
    pub whole: bool,
    /// Peers run one in so many of their batches.
    pub every: usize,
    /// Whether the bare loop leaves out the layers above.
    pub exits_early: bool,
}

impl Reading {
    /// The prompts for a peer whose batches are single prompts.
    pub fn singles(&self) -> Vec<usize> {
        (self.every.min(self.prompts.len()) / 2..self.prompts.len()).step_by(self.every).collect()
    }
}

/// Prompts to answer greedily, all at once.
pub struct Writing {
    pub prompts: Vec<Vec<i32>>,
    pub tokens: usize,
    /// The tokens that would end an answer early, and so thin out the batch.
    pub banned: Vec<i32>,
}
