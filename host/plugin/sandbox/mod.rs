//! The sandbox that plugins run in: one wasmtime engine for the process, and limits for each instance.

mod attached;
mod files;
mod filesystem;
mod log;
mod memory;
mod quota;
mod state;

use std::sync::OnceLock;
use std::time::Duration;

pub use attached::merge;
pub use files::GrantedFiles;
pub use log::printable;
pub use state::{MAX_HANDLES, State};
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Cache, CacheConfig, Config, Engine};

use super::bindings;

/// How often a running guest is interrupted so that its deadline can be checked.
const TICK: Duration = Duration::from_millis(20);

/// What all plugins share. It is created when the first one is loaded.
pub struct Runtime {
    pub engine: Engine,
    pub linker: Linker<State>,
    /// Runs each call as a future, so that one deadline covers both a busy and a blocked plugin.
    pub executor: tokio::runtime::Runtime,
}

impl Runtime {
    pub fn get() -> Result<&'static Self, String> {
        static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();
        RUNTIME.get_or_init(|| Self::start().map_err(|error| format!("{error:#}"))).as_ref().map_err(String::clone)
    }

    fn start() -> wasmtime::Result<Self> {
        // A cache that cannot be set up only costs time.
        let cache = crate::models::cache_folder("wasmtime").ok().and_then(|folder| {
            let mut config = CacheConfig::new();
            config.with_directory(std::path::absolute(folder).ok()?);
            Cache::new(config).ok()
        });
        let mut config = Config::new();
        if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
            // Under `ulimit -v`, a memory cannot reserve the 4 GiB of address space that avoids bounds checks.
            config.memory_reservation(0).memory_reservation_for_growth(16 << 20).memory_guard_size(64 << 10);
        }
        let engine = Engine::new(config.epoch_interruption(true).cache(cache))?;

        let mut linker = Linker::new(&engine);
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        filesystem::add_to_linker(&mut linker)?;
        bindings::host::add_to_linker::<_, HasSelf<State>>(&mut linker, |state| state)?;

        let executor = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let ticking = engine.clone();
        executor.spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                ticking.increment_epoch();
            }
        });
        Ok(Self { engine, linker, executor })
    }
}
