//! Saves the last token's state at some layers.
//!
//!     cargo run --release --example last_token -- MODEL "Some text" states.npy 7 14

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use tapline::engine::{Capture, TokenSelector};
use tapline::llama::{Model, Session, Special};
use tapline::models::{self, OnProgress, Source};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [source, text, out, layers @ ..] = &arguments[..] else {
        return Err("usage: last_token MODEL TEXT OUT.npy LAYER...".into());
    };
    let quiet: OnProgress = Arc::new(|_| {});
    let located = models::locate(&Source::parse(source, Path::new(""))?, Default::default(), &quiet)?;
    let model = Model::load(located.path(), &Default::default())?;
    let mut session = Session::new(&model, &Default::default())?;

    let mut capture = Capture::new(layers.iter().map(|layer| (format!("l_out-{layer}"), TokenSelector::Last)))?;
    let mut armed = session.arm(&mut capture);
    armed.begin_frame();
    armed.decode(0, &model.tokenize(text, Special::ALL)?)?;
    armed.commit_frame()?;

    capture.save(out)?;
    println!("saved {:?}; the next token would be {:?}", capture.view().shape(), model.token_text(session.greedy()?));
    Ok(())
}
