//! One loaded model that writes and is read, for text and for an image, with a draft and a thinking budget.
//!
//!     cargo run --release --example multimodal -- hf:HuggingFaceTB/SmolVLM-256M-Instruct pipelines/data/circle.png
//!
//! A GGUF's projector is a third argument.

mod common;

use std::sync::Arc;

use serde_json::json;
use tapline::engine::{
    CapturePlan, Collector, Engine, Generation, Hooks, Job, Markers, Pick, Plan, Point, Site, Thinking,
};
use tapline::llama::{Chain, Draft, Drafter, Projector, ProjectorOptions};
use tapline::prompt::Record;

fn main() -> common::Result<()> {
    let [source, image, projector @ ..] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: multimodal MODEL IMAGE [PROJECTOR]".into());
    };
    let (model, located) = common::load(source)?;
    let path = projector.first().map(Into::into).or(located.projector).ok_or("this model needs a projector")?;
    let projector =
        Projector::load(path, &model, &ProjectorOptions { max_image_tokens: Some(64), ..Default::default() })?;
    // With a head for the model, this would be `Drafter::Mtp`.
    let mut engine = Engine::drafting(&model, Default::default(), Some(Draft { drafter: Drafter::Ngram, tokens: 3 }))?;

    let middle = Site::point(model.graph()?, Point::ResidPost, model.layers() / 2)?;
    let mut reading =
        Plan { captures: vec![CapturePlan::new("states", [middle.clone()], Pick::Prompt)], ..Plan::default() };
    (reading.prompts.media.projector, reading.prompts.media.folder) = (Some(projector), Some(".".into()));

    let mut generation = Generation::new(Chain::greedy(&model)?);
    let markers = Markers { open: "<think>".into(), close: "</think>".into() };
    (generation.max_tokens, generation.thinking) = (Some(16), Some(Thinking { markers, budget: Some(4) }));
    let captures = vec![CapturePlan::new("states", [middle], Pick::Generated)];
    let writing = Plan { captures, generate: Some(generation.into()), ..reading.clone() };

    let user = |content| json!({"role": "user", "content": content});
    let conversations = [
        json!([user(json!("Repeat this: one, two, three, four, five.")), {"role": "assistant", "content": "<think> I say one, two,"}]),
        json!([user(json!([{"type": "image", "path": image}, {"type": "text", "text": "What colour is the shape?"}]))]),
    ];
    for plan in [writing, reading] {
        let (sink, finished) = Collector::new();
        let mut job = Job::new(
            Arc::new(plan),
            &model,
            engine.context(),
            Hooks { sinks: vec![Box::new(sink)], ..Hooks::default() },
        );
        let records = (0..)
            .zip(&conversations)
            .map(|(number, messages)| Record::with_column(number, "messages", messages.clone()));
        job.run(&mut engine, records)?;
        job.close()?;
        for (outcome, frames) in finished.try_iter() {
            let said = outcome.answer.map(|it| json!({"thoughts": it.thoughts, "text": it.text, "draft": it.draft}));
            println!(
                "{}",
                json!({"prompt": outcome.prompt, "usage": outcome.usage, "frames": frames.len(), "answer": said})
            );
        }
    }
    Ok(())
}
