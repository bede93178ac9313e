//! What all jobs of a Python process share: loaded weights, the cores, and the log.

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::sync::{Arc, LazyLock, Mutex, Once, OnceLock};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

use super::Failure;
use super::job::lock;
use crate::runner::{Cores, ModelCache, Runner, WorkerPools};

/// The id of the process that started the first job.
static OWNER: OnceLock<u32> = OnceLock::new();
/// The warnings of threads that serve several jobs. Whichever job asks first gets them.
static SHARED_WARNINGS: LazyLock<Warnings> = LazyLock::new(Warnings::default);
static CORES: LazyLock<Cores> = LazyLock::new(Cores::default);
pub static MODELS: LazyLock<Arc<ModelCache>> = LazyLock::new(Arc::default);

thread_local! {
    static OWN_WARNINGS: RefCell<Option<Warnings>> = const { RefCell::new(None) };
}

/// Warnings that wait for Python to raise them. Clones share them.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    /// Keeps the warnings that this thread logs during `work`.
    pub fn gather<T>(&self, work: impl FnOnce() -> T) -> T {
        static LOG: Once = Once::new();
        LOG.call_once(start_log);
        OWN_WARNINGS.set(Some(self.clone()));
        let result = work();
        OWN_WARNINGS.set(None);
        result
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.0))
    }

    pub fn take_with_shared(&self) -> Vec<String> {
        [self.take(), SHARED_WARNINGS.take()].concat()
    }
}

/// Call it before each job. Fails in a forked process, which has the locks and the GPU's state of its parent, but none of
/// the threads that would release them.
pub fn enter() -> Result<(), Failure> {
    OWNER.get_or_init(std::process::id);
    match is_forked() {
        true => Err(Failure::run(
            "tapline cannot run in a process that was forked after it had been used. Start workers with \
             multiprocessing.get_context(\"spawn\"), or share the model between threads",
        )),
        false => Ok(()),
    }
}

pub fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
}

/// A runner with a session of its own, which shares weights and takes turns on the cores with all others.
pub fn runner() -> Runner {
    Runner::sharing(MODELS.clone(), WorkerPools::on(CORES.clone()).into())
}

/// Keeps our warnings for Python, and prints whatever `TAPLINE_LOG` asks for.
fn start_log() {
    struct Keeper;
    impl Write for Keeper {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            let own = OWN_WARNINGS.try_with(|own| own.borrow().clone()).ok().flatten();
            lock(&own.as_ref().unwrap_or(&SHARED_WARNINGS).0).push(String::from_utf8_lossy(line).trim().into());
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let kept = tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false).with_ansi(false);
    let printed = tracing_subscriber::fmt::layer().with_ansi(std::io::stderr().is_terminal());
    let asked = EnvFilter::try_from_env("TAPLINE_LOG").unwrap_or_else(|_| EnvFilter::new("off"));
    let _ = tracing_subscriber::registry()
        .with(kept.with_writer(|| Keeper).with_filter(EnvFilter::new("tapline=warn")))
        .with(printed.with_writer(std::io::stderr).with_filter(asked))
        .try_init();
}
