//! WASI's file system with a quota. WASI has none, so each function that can use disk space is replaced by one that
//! charges the quota first. Links are refused, because whoever opens the run folder would follow them.

use wasmtime::StoreContextMut;
use wasmtime::component::{ComponentNamedList, Lift, Linker, LinkerInstance, Lower, Resource};
use wasmtime_wasi::filesystem::WasiFilesystemView;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    Descriptor, DescriptorFlags, ErrorCode, HostDescriptor, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynOutputStream, FsError, FsResult, OutputStream, Pollable, StreamError, StreamResult};

use super::quota::{ENTRY_COST, Quota};
use super::state::State;

/// The interface's name and version in `wasmtime-wasi`. The sandbox's tests fail if they differ.
const INTERFACE: &str = "wasi:filesystem/types@0.2.12";
/// The most folders that a sink can create. This also bounds their depth, since a very deep tree is hard to remove.
const MAX_FOLDERS: u64 = 200;

impl State {
    /// Charges the sink's quota. Other roles have no quota, and WASI itself refuses their writes.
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
        Ok(self.table.push::<DynOutputStream>(Box::new(MeteredStream { inner, quota }))?)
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
            state.charge(ENTRY_COST)?;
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
                    state.charge(ENTRY_COST)?;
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

/// An output stream that charges the quota before each write.
struct MeteredStream {
    inner: DynOutputStream,
    quota: Quota,
}

#[wasmtime_wasi::async_trait]
impl Pollable for MeteredStream {
    async fn ready(&mut self) {
        self.inner.ready().await;
    }
}

#[wasmtime_wasi::async_trait]
impl OutputStream for MeteredStream {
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
