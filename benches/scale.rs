//! Time and memory against the size of the data set.

use serde_json::json;

use crate::capture::synthetic;
use crate::harness::{Bench, SMOL};

pub fn scale(bench: &Bench) {
    let run = |count| {
        let prompts = json!({"file": synthetic(bench, count), "template": "{{ statement }}"});
        let run = bench.run(&json!({"model": {"source": SMOL}, "prompts": prompts, "capture": {"x": {"layers": [0, 1], "tokens": "prompt"}}}), &[]);
        [run.seconds(), run.peak]
    };
    let mut peaks = Vec::new();
    bench.compare("time, 30,000 prompts against 3,000", "s", || {
        let [many, few] = [30_000, 3000].map(run);
        peaks.push([many[1], few[1]]);
        [many[0], few[0]]
    });
    bench.compare("  peak memory", "MiB", || peaks.pop().unwrap());
}

/// Over 4 GB of frames, against the same decoding with next to nothing captured.
pub fn dump(bench: &Bench) {
    let prompts =
        json!({"file": synthetic(bench, 6000), "template": "{{ statement }} ", "window": {"size": 256, "pack": true}});
    let run =
        |capture| bench.run(&json!({"model": {"source": SMOL}, "prompts": prompts, "capture": {"x": capture}}), &[]);
    let mut bytes = 0;
    bench.compare("peak memory, a dump against the model and its context", "MiB", || {
        let dump = run(json!({"layers": ([[0, 1]; 15].concat()), "tokens": "prompt"}));
        bytes = dump.dir.join("x.npy").metadata().unwrap().len();
        [dump.peak, run(json!({"layers": 1})).peak]
    });
    println!("  the dump is {:.1} GB", bytes as f64 / 1e9);
    assert!(bytes > 4_000_000_000);
}
