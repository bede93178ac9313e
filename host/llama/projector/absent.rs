//! In a build without the `media` feature, no projector can exist.

use std::path::Path;
use std::sync::Arc;

use crate::llama::{Encoded, Model, Part, ProjectorOptions, Signal};

pub enum RawProjector {}

pub enum Chunks {}

impl RawProjector {
    pub fn load(_: &Path, _: &Model, _: &ProjectorOptions) -> Result<Self, String> {
        Err("this tapline was built without the `media` feature".into())
    }

    pub fn supports_vision(&self) -> bool {
        match *self {}
    }

    pub fn sample_rate(&self) -> Option<u32> {
        match *self {}
    }

    pub fn split(&self, _: &Signal) -> Result<Chunks, String> {
        match *self {}
    }
}

impl Chunks {
    pub fn parts(&self, _: &RawProjector) -> Vec<Part> {
        match *self {}
    }

    pub fn encode(&self, _: &RawProjector) -> Result<Vec<Arc<Encoded>>, String> {
        match *self {}
    }
}
