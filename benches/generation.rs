//! Many streams against one.

use serde_json::json;

use crate::harness::{Bench, SMOL};

pub fn streams(bench: &Bench) {
    let rate = |streams: usize| {
        let items: Vec<_> =
            (0..streams).map(|number| format!("Tell story number {number} about a lighthouse.")).collect();
        // No answer may end early, or the batch would thin out.
        let sampler = json!([{"logit_bias": {"<|im_end|>": "-.inf", "<|endoftext|>": "-.inf"}}, "greedy"]);
        let pipeline = json!({
            "model": {"source": SMOL},
            "prompts": {"items": items, "chat": true},
            "generate": {"max_tokens": 128, "sampler": sampler},
        });
        bench.run(&pipeline, &[]).rate("/counts/usage/generated")
    };
    bench.compare("16 streams against one", "tokens/s", || [rate(16), rate(1)]);
}
