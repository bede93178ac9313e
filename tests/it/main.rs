//! The one integration test binary, so that llama.cpp is linked once.

mod analysis;
#[cfg(all(target_os = "linux", not(any(feature = "cuda", feature = "vulkan"))))]
mod backends;
mod bare_graph;
mod capture;
mod chat;
mod check;
mod compatibility;
mod cpu_variants;
mod devices;
mod docs;
mod drafts;
mod encoders;
mod examples;
mod exports;
mod families;
mod fuzz;
mod gelu;
mod generation;
#[cfg(target_os = "linux")]
mod gpu_kit;
mod host;
mod hub;
mod import;
mod inner_points;
mod interventions;
mod kernels;
mod library;
#[cfg(feature = "media")]
mod media;
mod memory;
mod messages;
mod mistakes;
mod odd_families;
mod patching;
mod plugins;
mod precision;
mod prompt_files;
mod readouts;
mod reference;
mod released_examples;
mod report;
mod research_loop;
mod resume;
mod run_folder;
mod runner;
mod saes;
mod sampling;
mod scores;
mod shards;
#[cfg(target_os = "linux")]
mod slurm;
mod smollm3;
mod sources;
mod steering;
mod support;
mod sweep;
mod thinking;
mod tokenizers;
mod tutorials;
mod verify;
mod windows;
