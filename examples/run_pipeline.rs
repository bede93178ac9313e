//! Runs a pipeline into a run folder, and reads its capture `resid` back.
//!
//!     cargo run --release --example run_pipeline -- pipelines/quickstart.yaml

use tapline::output::Reader;
use tapline::{Pipeline, Runner};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pipeline = Pipeline::from_file(std::env::args().nth(1).ok_or("usage: run_pipeline PIPELINE")?)?;
    let run = Runner::new().run(&pipeline, Default::default(), |_event| {})?;
    let states = Reader::open(&run.dir)?.array("resid")?;
    println!("{}: {:?}", run.dir.display(), states.dim());
    Ok(())
}
