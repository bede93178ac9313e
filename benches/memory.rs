//! What the process really takes under `session.memory`, and what the host gives back.

use serde_json::json;

use crate::client::Host;
use crate::generation::story_pipeline;
use crate::harness::{Bench, SMOL, memory};

/// No two prompts begin alike, so nothing is shared.
pub fn token_ids(seed: usize, length: usize) -> Vec<usize> {
    (0..length).map(|position| 1000 + (seed * 977 + position * 31) % 40_000).collect()
}

/// Sixteen prompts of 1,000 tokens that each generate 64, against one short prompt.
pub fn capped(bench: &Bench) {
    const CAP: f64 = 256.0;
    let peak = |count: usize, length: usize| {
        let items = Vec::from_iter((0..count).map(|seed| json!({"token_ids": token_ids(seed, length)})));
        let prompts = format!("prompts={}", json!({"items": items}));
        let run = bench.run(&story_pipeline(), &[&prompts, "generate.max_tokens=64", "session.memory=256MiB"]);
        assert_eq!(run.manifest["counts"]["usage"]["generated"], 64 * count);
        run.peak
    };
    bench.compare("peak memory under a cap of 256 MiB, 16 long prompts against one short one", "MiB", || {
        let [many, one] = [peak(16, 1000), peak(1, 8)];
        assert!(many - one <= CAP, "{many} MiB against {one} MiB");
        [many, one]
    });
}

/// The host's memory once it has been idle after a request of 8,000 tokens, against right after that request.
pub fn idle(bench: &Bench) {
    bench.write("tapline.toml", "idle = \"2s\"");
    bench.write("read.yaml", &json!({"model": {"source": SMOL}, "capture": {"x": {"layers": 0}}}).to_string());
    let host = Host::start(bench.serve());
    let after = |length: usize, seconds: u64| {
        host.run("read", json!({"prompts": [{"token_ids": token_ids(0, length)}]})).json(200);
        std::thread::sleep(std::time::Duration::from_secs(seconds));
        memory(host.child.id(), "VmRSS").unwrap_or(0.0)
    };
    println!("the host's memory after a short request: {:.0} MiB", after(8, 0));
    bench.compare("  idle after 8,000 tokens, against right after them", "MiB", || {
        let busy = after(8000, 0);
        [after(8, 3), busy]
    });
}
