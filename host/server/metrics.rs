//! What `GET /metrics` reports.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::engine::Totals;
use crate::runner::{ModelCache, WorkerMetrics};

type Labelled = Family<Vec<(&'static str, String)>, Counter>;

pub struct Metrics {
    registry: Registry,
    pub workers: WorkerMetrics,
    responses: Labelled,
    reloads: Labelled,
    tokens: Labelled,
    pub cached_tokens: Counter,
    frames: Counter,
    durations: Histogram,
    jobs: Gauge,
    models: Gauge,
    loads: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("tapline");
        macro_rules! metric {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, metric.clone());
                metric
            }};
        }
        Self {
            workers: WorkerMetrics {
                steps: metric!("steps", "Batches decoded", <Counter>::default()),
                shared_steps: metric!("shared_steps", "Batches that served several jobs", <Counter>::default()),
                tokens: metric!("decoded_tokens", "Tokens decoded, a shared one once", <Counter>::default()),
                sequences: metric!("sequences", "Prompts that the workers have", <Gauge>::default()),
            },
            responses: metric!("responses", "Responses by route and status", Labelled::default()),
            reloads: metric!("reloads", "Revisions applied, and edits refused", Labelled::default()),
            tokens: metric!("tokens", "Tokens of finished prompts, by kind", Labelled::default()),
            cached_tokens: metric!("cached_tokens", "Prompt tokens that were found in the cache", <Counter>::default()),
            frames: metric!("frames", "Frames committed", <Counter>::default()),
            durations: metric!("job_seconds", "How long jobs took", Histogram::new(exponential_buckets(0.01, 3.0, 10))),
            jobs: metric!("jobs", "Jobs in the queue, running ones included", <Gauge>::default()),
            models: metric!("models", "Models in memory", <Gauge>::default()),
            loads: metric!("model_loads", "Times that weights were loaded", <Counter>::default()),
            registry,
        }
    }

    pub fn responded(&self, route: &str, status: u16) {
        self.responses.get_or_create(&vec![("route", route.to_owned()), ("status", status.to_string())]).inc();
    }

    pub fn reloaded(&self, outcome: &str) {
        self.reloads.get_or_create(&vec![("outcome", outcome.to_owned())]).inc();
    }

    pub fn finished(&self, totals: &Totals, seconds: f64) {
        for (kind, count) in [("prompt", totals.usage.prompt), ("generated", totals.usage.generated)] {
            self.tokens.get_or_create(&vec![("kind", kind.to_owned())]).inc_by(count);
        }
        self.frames.inc_by(totals.frames.iter().sum());
        self.durations.observe(seconds);
    }

    pub fn render(&self, jobs: usize, models: &ModelCache) -> String {
        self.jobs.set(jobs as i64);
        self.models.set(models.held() as i64);
        self.loads.inner().store(models.loads(), std::sync::atomic::Ordering::Relaxed);
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
