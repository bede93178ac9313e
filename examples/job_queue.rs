//! A queue of jobs over worker threads that share one model and one projector. Each has its own engine.
//!
//!     cargo run --release --example job_queue -- hf:HuggingFaceTB/SmolVLM-256M-Instruct pipelines/data/circle.png

mod common;

use std::sync::{Arc, Mutex, mpsc};

use serde_json::{Value as Json, json};
use tapline::engine::{CapturePlan, Collector, Engine, EngineOptions, Generation, Hooks, Job, Pick, Plan, Point, Site};
use tapline::llama::{Chain, Model, Projector, ProjectorOptions};
use tapline::prompt::Record;

const WORKERS: usize = 2;

struct Order {
    kind: &'static str,
    plan: Arc<Plan>,
    content: Json,
}

fn main() -> common::Result<()> {
    let [source, image] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: job_queue CHECKPOINT IMAGE".into());
    };
    let (model, located) = common::load(source)?;
    let small = ProjectorOptions { max_image_tokens: Some(64), ..Default::default() };
    let mut base = Plan::default();
    base.prompts.media.projector =
        Some(Projector::load(located.projector.ok_or("it has no projector")?, &model, &small)?);
    base.prompts.media.folder = Some(".".into());

    let mut generation = Generation::new(Chain::greedy(&model)?);
    generation.max_tokens = Some(12);
    let (generate, site) = (Some(Arc::new(generation)), Site::point(model.graph()?, Point::FinalNorm, 0)?);
    let capture = |pick| vec![CapturePlan::new("states", [site.clone()], pick)];
    let plans = [
        ("text", Plan { generate: generate.clone(), ..base.clone() }),
        ("text with states", Plan { generate, captures: capture(Pick::Generated), ..base.clone() }),
        ("embedding", Plan { captures: capture(Pick::Positions(vec![-1])), ..base }),
    ];

    let (queue, orders) = mpsc::channel();
    for (kind, plan) in plans {
        let plan = Arc::new(plan);
        queue.send(Order { kind, plan: plan.clone(), content: json!("What is the capital of France?") })?;
        if kind == "embedding" {
            queue.send(Order { kind, plan, content: json!([{"type": "image", "path": image}]) })?;
        }
    }
    drop(queue);
    let orders = Mutex::new(orders);
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..WORKERS).map(|_| scope.spawn(|| work(&model, &orders))));
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a worker panicked")?)
    })
}

fn work(model: &Model, orders: &Mutex<mpsc::Receiver<Order>>) -> common::Result<()> {
    // ggml's threads spin while they wait, so together the workers must not have more than there are cores.
    let threads = Some((std::thread::available_parallelism()?.get() / WORKERS).max(1));
    let mut engine = Engine::new(model, EngineOptions { threads, ..Default::default() })?;
    let next = || orders.lock().ok()?.recv().ok();
    while let Some(Order { kind, plan, content }) = next() {
        let (sink, finished) = Collector::new();
        let mut job =
            Job::new(plan, model, engine.context(), Hooks { sinks: vec![Box::new(sink)], ..Hooks::default() });
        let record = Record::with_column(0, "messages", json!([{"role": "user", "content": content}]));
        job.run(&mut engine, [record])?;
        job.close()?;
        let (outcome, frames) = finished.recv()?;
        let text = outcome.answer.map(|answer| answer.text);
        println!("{}", json!({"kind": kind, "usage": outcome.usage, "text": text, "frames": frames.len()}));
    }
    Ok(())
}
