//! Bounds what a sink writes. WASI has no quotas, so each of its functions that can take up space
//! is replaced by one that charges first. Links are refused: whoever opens the run folder would
//! follow them.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wasmtime::StoreContextMut;
use wasmtime::component::{ComponentNamedList, Lift, Linker, LinkerInstance, Lower, Resource};
use wasmtime_wasi::filesystem::WasiFilesystemView;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    Descriptor, DescriptorFlags, ErrorCode, HostDescriptor, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynOutputStream, FsError, FsResult, OutputStream, Pollable, StreamError, StreamResult};

use super::{State, is_plain_name};
use crate::units::Bytes;

/// As `wasmtime-wasi` defines it. The sandbox's tests fail if this falls behind.
const INTERFACE: &str = "wasi:filesystem/types@0.2.12";
/// What a new file or folder is charged.
const ENTRY: u64 = 4096;
/// This also bounds their depth, beyond which a tree is hard even to remove.
const MAX_FOLDERS: u64 = 200;

/// A sink's folder, and the bytes charged to it. Clones share the count.
#[derive(Clone)]
pub struct Quota {
    folder: PathBuf,
    limit: Bytes,
    used: Arc<AtomicU64>,
    folders: u64,
}

impl Quota {
    pub fn new(folder: &Path, limit: Bytes) -> Self {
        Self { folder: folder.to_owned(), limit, used: Arc::default(), folders: 0 }
    }

    /// The outer error is a trap, and the inner one the guest's to handle.
    pub fn append(&self, name: &str, bytes: &[u8]) -> wasmtime::Result<Result<(), String>> {
        if !is_plain_name(name) {
            return Ok(Err(format!("{name:?} is not a plain file name")));
        }
        let path = self.folder.join(name);
        self.charge(bytes.len() as u64 + if path.exists() { 0 } else { ENTRY })?;
        let written =
            std::fs::File::options().create(true).append(true).open(path).and_then(|mut file| file.write_all(bytes));
        Ok(written.map_err(|error| format!("cannot write {name}: {error}")))
    }

    fn charge(&self, bytes: u64) -> wasmtime::Result<()> {
        let add = |used: u64| used.checked_add(bytes).filter(|&used| used <= self.limit.0);
        let fits = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok();
        wasmtime::ensure!(fits, "it wrote more than {} (`limits.output`)", self.limit);
        Ok(())
    }
}

impl State {
    /// Without a folder, WASI itself refuses every write.
    fn charge(&self, bytes: u64) -> FsResult<()> {
        self.output.as_ref().map_or(Ok(()), |quota| quota.charge(bytes)).map_err(FsError::trap)
    }

    /// Charges for the hole that reaching `offset` would leave in a file.
    async fn charge_up_to(&mut self, file: &Resource<Descriptor>, offset: u64) -> FsResult<()> {
        let size = self.filesystem().stat(Resource::new_borrow(file.rep())).await?.size;
        self.charge(offset.saturating_sub(size))
    }

    fn meter(&mut self, stream: Resource<DynOutputStream>) -> FsResult<Resource<DynOutputStream>> {
        let quota = self.output.clone().ok_or(ErrorCode::NotPermitted)?;
        let inner = self.table.delete(stream)?;
        Ok(self.table.push::<DynOutputStream>(Box::new(Metered { inner, quota }))?)
    }
}

type File = Resource<Descriptor>;
type Call<'a, T> = std::pin::Pin<Box<dyn Future<Output = FsResult<T>> + Send + 'a>>;

pub fn add_to_linker(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    let types = &mut linker.allow_shadowing(true).instance(INTERFACE)?;
    replace(types, "write-via-stream", |state, (file, offset): (File, u64)| {
        Box::pin(async move {
            state.charge_up_to(&file, offset).await?;
            let stream = state.filesystem().write_via_stream(file, offset)?;
            state.meter(stream)
        })
    })?;
    replace(types, "append-via-stream", |state, (file,): (File,)| {
        Box::pin(async move {
            let stream = state.filesystem().append_via_stream(file)?;
            state.meter(stream)
        })
    })?;
    replace(types, "write", |state, (file, bytes, offset): (File, Vec<u8>, u64)| {
        Box::pin(async move {
            state.charge_up_to(&file, offset).await?;
            state.charge(bytes.len() as u64)?;
            state.filesystem().write(file, bytes, offset).await
        })
    })?;
    replace(types, "set-size", |state, (file, size): (File, u64)| {
        Box::pin(async move {
            state.charge_up_to(&file, size).await?;
            state.filesystem().set_size(file, size).await
        })
    })?;
    replace(types, "create-directory-at", |state, (folder, path): (File, String)| {
        Box::pin(async move {
            let quota = state.output.as_ref().ok_or(ErrorCode::NotPermitted)?;
            if quota.folders >= MAX_FOLDERS {
                return Err(FsError::trap(wasmtime::format_err!("it made more than {MAX_FOLDERS} folders")));
            }
            state.charge(ENTRY)?;
            state.filesystem().create_directory_at(folder, path).await?;
            state.output.iter_mut().for_each(|quota| quota.folders += 1);
            Ok(())
        })
    })?;
    replace(
        types,
        "open-at",
        |state, (folder, lookup, path, how, access): (File, PathFlags, String, OpenFlags, DescriptorFlags)| {
            Box::pin(async move {
                let borrowed = Resource::new_borrow(folder.rep());
                if how.contains(OpenFlags::CREATE)
                    && state.filesystem().stat_at(borrowed, lookup, path.clone()).await.is_err()
                {
                    state.charge(ENTRY)?;
                }
                state.filesystem().open_at(folder, lookup, path, how, access).await
            })
        },
    )?;
    replace(types, "symlink-at", refuse::<(File, String, String)>)?;
    replace(types, "link-at", refuse::<(File, PathFlags, String, File, String)>)
}

fn refuse<Arguments>(_: &mut State, _: Arguments) -> Call<'_, ()> {
    Box::pin(async { Err(ErrorCode::NotPermitted.into()) })
}

fn replace<Arguments, T>(
    types: &mut LinkerInstance<'_, State>,
    method: &str,
    call: for<'a> fn(&'a mut State, Arguments) -> Call<'a, T>,
) -> wasmtime::Result<()>
where
    Arguments: ComponentNamedList + Lift + 'static,
    T: 'static,
    (Result<T, ErrorCode>,): ComponentNamedList + Lower,
{
    types.func_wrap_async(
        &format!("[method]descriptor.{method}"),
        move |mut store: StoreContextMut<'_, State>, arguments| {
            Box::new(async move {
                match call(store.data_mut(), arguments).await {
                    Ok(value) => Ok((Ok(value),)),
                    Err(error) => Ok((Err(error.downcast()?),)),
                }
            })
        },
    )
}

struct Metered {
    inner: DynOutputStream,
    quota: Quota,
}

#[wasmtime_wasi::async_trait]
impl Pollable for Metered {
    async fn ready(&mut self) {
        self.inner.ready().await;
    }
}

#[wasmtime_wasi::async_trait]
impl OutputStream for Metered {
    fn write(&mut self, bytes: bytes::Bytes) -> StreamResult<()> {
        self.quota.charge(bytes.len() as u64).map_err(StreamError::Trap)?;
        self.inner.write(bytes)
    }

    fn flush(&mut self) -> StreamResult<()> {
        self.inner.flush()
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        self.inner.check_write()
    }

    async fn cancel(&mut self) {
        self.inner.cancel().await;
    }
}
