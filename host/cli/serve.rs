//! `tapline serve`.

use std::path::PathBuf;

use crate::server::{self, Server};

use super::progress;
use super::report::{self, Failure};

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder of NAME.yaml files, with optional settings in tapline.toml
    dir: PathBuf,
    /// Where to listen; port 0 takes a free one [default: `listen` of tapline.toml, or 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
}

pub fn main(Arguments { dir, listen }: Arguments) -> Result<(), Failure> {
    let failure = |error: server::Error| Failure::new(&error, matches!(error, server::Error::Settings(_)));
    let server = Server::bind(&dir, listen.as_deref()).map_err(failure)?;
    let ready = |url: &str| report::result(url).map_err(Failure::report).unwrap_or_default();
    server.run(progress::model, ready).map_err(failure)?;
    // Skips the exit handlers, because Metal's abort if a model is still loading. Everything else is already freed.
    signal_hook::low_level::exit(0)
}
