//! Sends each line of a file through one session, on the fast path, and saves the last tokens' states.
//!
//!     cargo run --release --example many_prompts -- MODEL prompts.txt states.npy 14

mod common;

use std::sync::Arc;

use tapline::engine::{CapturePlan, Collector, Engine, Hooks, Job, Pick, Plan, Point, Site};
use tapline::output::npy;
use tapline::prompt::Record;

fn main() -> common::Result<()> {
    let [source, prompts, out, layer] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: many_prompts MODEL PROMPTS.txt OUT.npy LAYER".into());
    };
    let (model, _) = common::load(source)?;
    let site = Site::point(model.graph()?, Point::ResidPost, layer.parse()?)?;
    let plan = Plan { captures: vec![CapturePlan::new("last", [site], Pick::Positions(vec![-1]))], ..Plan::default() };

    let (mut engine, (sink, finished)) = (Engine::new(&model, Default::default())?, Collector::new());
    let mut job =
        Job::new(Arc::new(plan), &model, engine.context(), Hooks { sinks: vec![Box::new(sink)], ..Hooks::default() });
    let text = std::fs::read_to_string(prompts)?;
    job.run(&mut engine, (0..).zip(text.lines()).map(|(number, line)| Record::from_text(number, line)))?;
    job.close()?;

    let values: Vec<_> = finished.try_iter().flat_map(|(_, frames)| frames[0].values.to_vec()).collect();
    let states = ndarray::Array3::from_shape_vec((values.len() / model.width(), 1, model.width()), values)?;
    npy::save(out, states.view())?;
    println!("saved {:?}; decoded {} of {} tokens", states.shape(), engine.stats().tokens, job.totals().usage.prompt);
    Ok(())
}
