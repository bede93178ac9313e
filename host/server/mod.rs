//! The long-running host: HTTP, the queue, workers and reload.
//!
//! Three kinds of thread keep anything slow from holding up anything else. The HTTP runtime only
//! moves bytes. Each request has a thread for its [`Job`](crate::engine::Job), where templates and
//! plugins run. Each of the runner's workers has an [`Engine`](crate::engine::Engine) that decodes for many jobs.

mod api_error;
mod catalog;
mod host;
mod http;
mod job;
mod limits;
mod metrics;
mod reload;
mod revision;
mod settings;

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};

use self::api_error::ApiError;
use self::host::Host;
use self::reload::Reloader;
use self::settings::Settings;
use crate::models::OnProgress;
use crate::pipeline::Sources;

/// Why the host cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Settings(String),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error("cannot start the host: {0}")]
    Start(#[from] io::Error),
}

/// A host that has its address, and has yet to load its pipelines.
pub struct Server {
    dir: PathBuf,
    settings: Settings,
    token: Option<String>,
    listener: TcpListener,
}

impl Server {
    /// Reads `DIR/tapline.toml`, and takes the address. `listen` overrides the file's.
    pub fn bind(dir: &Path, listen: Option<&str>) -> Result<Self, Error> {
        if let Err(error) = std::fs::read_dir(dir) {
            return Err(Error::Settings(format!(
                "cannot serve {}: {error}; name a folder of pipelines",
                dir.display()
            )));
        }
        let settings = Settings::read(dir, &Sources::default()).map_err(Error::Settings)?;
        let token = settings.token().map_err(Error::Settings)?;
        let address = listen.unwrap_or(&settings.listen);
        let resolved: Vec<SocketAddr> = address
            .to_socket_addrs()
            .map_err(|error| Error::Settings(format!("`{address}` is no address such as 127.0.0.1:8080: {error}")))?
            .collect();
        if token.is_none() && !resolved.iter().all(|address| address.ip().is_loopback()) {
            let advice = "set TAPLINE_TOKEN, or `token` in tapline.toml";
            return Err(Error::Settings(format!("other machines can reach {address}, so it needs a token; {advice}")));
        }
        let listener =
            TcpListener::bind(&resolved[..]).map_err(|cause| Error::Listen { address: address.into(), cause })?;
        Ok(Self { dir: dir.to_owned(), settings, token, listener })
    }

    /// Loads the pipelines, tells `ready` its URL, and serves until SIGTERM or SIGINT. Requests that
    /// have begun are then finished. `progress` makes a reporter for each download or import.
    pub fn run(self, progress: fn() -> OnProgress, ready: impl FnOnce(&str)) -> Result<(), Error> {
        let Self { dir, settings, token, listener } = self;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let host = Arc::new(Host::new(settings, token));
        let (reloader, thread) = Reloader::start(host.clone(), dir, progress)?;
        let served = runtime.block_on(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let mut stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            tokio::select! { () = reloader.reload() => {}, () = stop() => return Ok(()) }
            ready(&format!("http://{}", listener.local_addr()?));
            http::serve(listener, host.clone(), reloader.clone(), stop).await
        });

        // Metal aborts at exit unless every session and model has been freed.
        reloader.stop();
        let _ = thread.join();
        host.catalog.clear();
        Ok(served?)
    }
}
