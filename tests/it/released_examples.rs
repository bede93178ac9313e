//! The examples of the first release, unchanged. The tests do not build if one no longer compiles against the API.
#![allow(dead_code, deprecated, clippy::duplicate_mod)]

#[path = "../fixtures/examples-0.1.0/bare_graph.rs"]
mod bare_graph;
#[path = "../fixtures/examples-0.1.0/generate.rs"]
mod generate;
#[cfg(feature = "media")]
#[path = "../fixtures/examples-0.1.0/job_queue.rs"]
mod job_queue;
#[path = "../fixtures/examples-0.1.0/last_token.rs"]
mod last_token;
#[path = "../fixtures/examples-0.1.0/many_prompts.rs"]
mod many_prompts;
#[cfg(feature = "media")]
#[path = "../fixtures/examples-0.1.0/multimodal.rs"]
mod multimodal;
