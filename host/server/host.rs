//! The state that all of the host's threads share.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::catalog::Catalog;
use super::metrics::Metrics;
use super::settings::Settings;
use crate::runner::{ModelCache, Runner, WorkerPools};

pub struct Host {
    /// The settings at the start. The catalog has the limits that are in force now.
    pub settings: Settings,
    pub token: Option<String>,
    pub catalog: Catalog,
    /// A permit for each job, running or waiting for a place in a batch.
    pub queue: Arc<Semaphore>,
    /// As many permits again for request bodies that are being read, since those take memory too.
    pub readers: Semaphore,
    pub metrics: Metrics,
    models: Arc<ModelCache>,
    pools: Arc<WorkerPools>,
}

impl Host {
    pub fn new(settings: Settings, token: Option<String>) -> Self {
        let metrics = Metrics::new();
        Self {
            catalog: Catalog::new(settings.limits),
            queue: Arc::new(Semaphore::new(settings.queue)),
            readers: Semaphore::new(settings.queue),
            models: Arc::default(),
            pools: Arc::new(WorkerPools::shared(
                settings.workers,
                settings.idle.0,
                settings.reuse,
                metrics.workers.clone(),
            )),
            metrics,
            settings,
            token,
        }
    }

    /// Creates a runner that shares weights and workers with the host's other runners.
    pub fn runner(&self) -> Runner {
        Runner::sharing(self.models.clone(), self.pools.clone())
    }

    /// The number of jobs in the queue, running ones included.
    pub fn jobs(&self) -> usize {
        self.settings.queue - self.queue.available_permits()
    }

    pub fn render_metrics(&self) -> String {
        self.metrics.render(self.jobs(), &self.models)
    }
}
