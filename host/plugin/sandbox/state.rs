//! The data in one instance's store: everything that the plugin can reach, and its limits.

use std::path::Path;
use std::sync::Arc;

use wasmtime::component::ResourceTable;
use wasmtime::{Engine, Store};
use wasmtime_wasi::{FsPerms, WasiCtx, WasiCtxView, WasiView};

use super::attached::Attachments;
use super::files::GrantedFiles;
use super::log::Log;
use super::memory::MemoryLimiter;
use super::quota::Quota;
use crate::plugin::{Declaration, Role, Scene};

/// The most files, streams and frames that an instance can have open. Well below the usual limit for a process.
pub const MAX_HANDLES: usize = 128;

pub struct State {
    pub declaration: Arc<Declaration>,
    pub granted: Arc<GrantedFiles>,
    pub role: Role,
    pub scene: Scene,
    /// The captures that the plugin can see, as indices into the scene.
    pub shown: Vec<usize>,
    /// The captures that a stop condition has called `watch` on.
    pub watched: Vec<usize>,
    pub attached: Attachments,
    pub output: Option<Quota>,
    pub log: Log,
    pub table: ResourceTable,
    wasi: WasiCtx,
    memory: MemoryLimiter,
}

impl State {
    /// Creates the store for one instance. `output` is a sink's folder, which must exist.
    pub fn store(
        engine: &Engine,
        declaration: Arc<Declaration>,
        granted: Arc<GrantedFiles>,
        role: Role,
        scene: &Scene,
        shown: Vec<usize>,
        output: Option<&Path>,
    ) -> wasmtime::Result<Store<Self>> {
        let limits = declaration.limits;
        let log = Log::new(&declaration.name, limits.log);
        let mut wasi = WasiCtx::builder();
        wasi.stdout(log.clone()).stderr(log.clone()).allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        if let Some(files) = granted.folder() {
            wasi.preopened_dir(files, "/files", FsPerms::ReadOnly)?;
        }
        if let Some(output) = output {
            wasi.preopened_dir(output, "/output", FsPerms::ReadWrite)?;
        }
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);

        let state = Self {
            declaration,
            granted,
            role,
            scene: scene.clone(),
            shown,
            watched: Vec::new(),
            attached: Attachments::new(limits),
            output: output.map(|folder| Quota::new(folder, limits.output)),
            log,
            table,
            wasi: wasi.build(),
            memory: MemoryLimiter::new(limits.memory),
        };
        let mut store = Store::new(engine, state);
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
