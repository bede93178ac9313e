//! What a call into a plugin costs, and how soon a compiled one starts.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use tapline::engine::{Frame, Sink};
use tapline::internal::{CaptureView, Declaration, ModelView, Plugin, Scene, Source, project};

use crate::harness::Bench;

const WIDTH: usize = 4096;
const FRAMES: u32 = 200_000;

fn built(folder: &str) -> std::path::PathBuf {
    project::build(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap()
}

pub fn call(bench: &Bench) {
    let source = Source::File(built("plugins/test-guests/idle"));
    let declaration = Declaration {
        name: "idle".into(),
        source,
        config: serde_json::json!({}),
        files: Default::default(),
        limits: Default::default(),
    };
    let capture = CaptureView { name: "x".into(), width: WIDTH as u32, layers: vec![Some(0)] };
    let model = ModelView { architecture: "none".into(), layers: 1, width: WIDTH as u32, vocab: 1, context: 1 };
    let scene = Scene { model, captures: vec![capture], has_generated: vec![false] };
    let folder = tempfile::tempdir().unwrap();
    let mut sink = Plugin::load(declaration).unwrap().sink(&scene, &[0], folder.path()).unwrap();
    let origin = serde_json::json!({"prompt": 0, "position": 0, "token_id": 0, "text": " word", "phase": "prompt"});
    let (prompt, frame) = (
        Arc::default(),
        Frame { capture: 0, origin: serde_json::from_value(origin).unwrap(), values: [1.0; WIDTH].into() },
    );

    let each = |call: &mut dyn FnMut()| {
        let clock = Instant::now();
        (0..FRAMES).for_each(|_| call());
        clock.elapsed().as_secs_f64() * 1e6 / f64::from(FRAMES)
    };
    bench.compare("a frame of width 4,096 to a Rust sink that does nothing, against copying it", "µs", || {
        [
            each(&mut || sink.frame(&prompt, &frame).unwrap()),
            each(&mut || drop(std::hint::black_box(frame.values.to_vec()))),
        ]
    });
}

pub fn start(bench: &Bench) {
    let plugin = built("examples/python-sink");
    bench.compare("`plugin test` on a Python sink, compiling against cached", "s", || {
        let cache = tempfile::tempdir().unwrap();
        [(); 2].map(|()| {
            let (clock, mut command) = (Instant::now(), Command::new(env!("CARGO_BIN_EXE_tapline")));
            assert!(
                command
                    .args(["plugin", "test"])
                    .arg(&plugin)
                    .env("TAPLINE_CACHE", cache.path())
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
            clock.elapsed().as_secs_f64()
        })
    });
}
