//! What a guest runs in: the process's one wasmtime engine, and each instance's bounded state.

mod attached;
mod files;
mod log;
mod memory;
mod quota;

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

pub use attached::merge;
pub use files::{Granted, is_plain_name};
pub use log::{Log, printable};
use wasmtime::component::{HasSelf, Linker, ResourceTable};
use wasmtime::{Cache, CacheConfig, Config, Engine, Store};
use wasmtime_wasi::{FsPerms, WasiCtx, WasiCtxView, WasiView};

use self::attached::Attached;
use self::memory::Memory;
use self::quota::Quota;
use super::{Plugin, Role, Scene, bindings};

/// How often a running guest is interrupted to look at the clock.
const TICK: Duration = Duration::from_millis(20);
/// Open files, streams and frames together. Well below the usual limit on a process's files.
pub const MAX_HANDLES: usize = 128;

pub struct Runtime {
    pub engine: Engine,
    pub linker: Linker<State>,
    /// Calls are futures, so that one deadline covers spinning and blocking alike.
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
            // Under `ulimit -v`, a memory cannot have the 4 GiB of address space that spares it checks of bounds.
            config.memory_reservation(0).memory_reservation_for_growth(16 << 20).memory_guard_size(64 << 10);
        }
        let engine = Engine::new(config.epoch_interruption(true).cache(cache))?;

        let mut linker = Linker::new(&engine);
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        quota::add_to_linker(&mut linker)?;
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

/// All that one instance can reach.
pub struct State {
    pub plugin: Plugin,
    pub role: Role,
    pub scene: Scene,
    /// The captures that it is told of, and those that it watches, by index in the scene.
    pub shown: Vec<usize>,
    pub watched: Vec<usize>,
    pub attached: Attached,
    pub output: Option<Quota>,
    pub log: Log,
    pub table: ResourceTable,
    wasi: WasiCtx,
    memory: Memory,
}

impl State {
    /// A store for one instance. `output` is a sink's folder, which must exist.
    pub fn store(
        plugin: &Plugin,
        role: Role,
        scene: &Scene,
        shown: Vec<usize>,
        output: Option<&Path>,
    ) -> wasmtime::Result<Store<Self>> {
        let (name, limits) = (&plugin.declaration().name, plugin.declaration().limits);
        let log = Log::new(name, limits.log);
        let mut wasi = WasiCtx::builder();
        wasi.stdout(log.clone()).stderr(log.clone()).allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        if let Some(files) = plugin.0.granted.folder() {
            wasi.preopened_dir(files, "/files", FsPerms::ReadOnly)?;
        }
        if let Some(output) = output {
            wasi.preopened_dir(output, "/output", FsPerms::ReadWrite)?;
        }
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);

        let state = Self {
            plugin: plugin.clone(),
            role,
            scene: scene.clone(),
            shown,
            watched: Vec::new(),
            attached: Attached::new(limits),
            output: output.map(|folder| Quota::new(folder, limits.output)),
            log,
            table,
            wasi: wasi.build(),
            memory: Memory::new(limits.memory),
        };
        let mut store = Store::new(plugin.0.compiled.pre.engine(), state);
        store.limiter(|state| &mut state.memory);
        store.epoch_deadline_async_yield_and_update(1);
        Ok(store)
    }
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}
