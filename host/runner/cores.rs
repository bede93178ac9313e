//! Workers take turns on the CPU's cores. ggml's threads spin while they wait for each other, so workers that together
//! need more cores than there are would be many times slower at once than one after the other.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A permit for each core.
#[derive(Clone)]
pub struct Cores {
    permits: Arc<Semaphore>,
    count: usize,
}

/// A worker thread's claim on some cores.
struct Claim {
    permits: Arc<Semaphore>,
    cores: u32,
    waiter: Runtime,
    held: Cell<Option<OwnedSemaphorePermit>>,
}

thread_local! {
    static CLAIM: OnceCell<Claim> = const { OnceCell::new() };
}

impl Default for Cores {
    fn default() -> Self {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        Self { permits: Arc::new(Semaphore::new(count)), count }
    }
}

impl Cores {
    /// Makes each turn of this thread take so many of the cores.
    pub(super) fn claim(self, threads: usize) -> std::io::Result<()> {
        let (cores, waiter) = (threads.min(self.count) as u32, Builder::new_current_thread().build()?);
        let claim = Claim { permits: self.permits, cores, waiter, held: Cell::default() };
        CLAIM.with(|own| _ = own.set(claim));
        Ok(())
    }

    /// Waits for this thread's turn, and runs `step` in it.
    pub(super) fn take_turn<T>(step: impl FnOnce() -> T) -> T {
        struct Turn;
        impl Drop for Turn {
            fn drop(&mut self) {
                release();
            }
        }
        acquire();
        let _turn = Turn;
        step()
    }

    /// Lets other workers have this thread's cores while it waits in the middle of its turn. What it waits for may
    /// itself need a worker.
    #[cfg(feature = "python")]
    pub fn lend_during<T>(wait: impl FnOnce() -> T) -> T {
        release();
        let result = wait();
        acquire();
        result
    }
}

fn acquire() {
    CLAIM.with(|claim| {
        if let Some(Claim { permits, cores, waiter, held }) = claim.get() {
            held.set(waiter.block_on(permits.clone().acquire_many_owned(*cores)).ok());
        }
    });
}

fn release() {
    CLAIM.with(|claim| claim.get().map(|claim| claim.held.take()));
}
