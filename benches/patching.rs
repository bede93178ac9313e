//! Activation patching on GPT-2, against hooks in Transformers and against TransformerLens.

use ndarray::{Array3, Axis};
use serde_json::{Value as Json, json};

use crate::harness::{Bench, worst_error};
use crate::peers::Python;
use crate::readouts::{enter, on_gpt2};
use crate::table::Table;

const LAYERS: usize = 12;
const TOKENS: usize = 15;

/// The eight pairs of `pipelines/indirect-object.yaml`, which differ in the 11th of their 15 tokens. Then the same with
/// another first token in the source, so that no cell but those of layer 0 can be skipped.
pub fn grids(bench: &Bench) {
    let (file, mut python) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines/data/names.csv"), Python::start(bench.threads));
    let names = json!([" {{ right }}", " {{ wrong }}"]);
    let reading = |template: &str| {
        let capture = json!({"x": {"layers": 0, "readout": {"logits": {"of": names}}}});
        bench.run(&on_gpt2(json!({"prompts": {"file": file, "template": template}, "capture": capture})), &[])
    };
    let prompt = "<|endoftext|>{{ corrupt }}";
    let named = Vec::from_iter(reading(prompt).results::<Json>("of").into_iter().map(|mut of| of["x"].take()));
    // A peer takes equally long for each layer.
    let layers = Vec::from_iter((bench.every.min(LAYERS) / 2..LAYERS).step_by(bench.every));
    for (kind, source) in
        [("pairs that differ in one name", "<|endoftext|>{{ clean }}"), ("pairs that share nothing", ".{{ clean }}")]
    {
        let pairs = [prompt, source].map(|template| reading(template).results::<Vec<i32>>("prompt_token_ids"));
        assert!(pairs.iter().flatten().all(|ids| ids.len() == TOKENS));
        for (each, cells) in [("token", TOKENS), ("head", 12)] {
            let patch = json!({"from": {"template": source}, "each": each, "metric": {"logit_diff": names}});
            let (ours, mut table) =
                (on_gpt2(json!({"prompts": {"file": file, "template": prompt}, "patch": patch})), Table::default());
            for _ in 0..bench.rounds {
                let run = bench.run(&ours, &[]);
                table.add("tapline", (8 * LAYERS * cells) as f64 / run.seconds());
                let grid: Array3<f32> = ndarray_npy::read_npy(run.dir.join("patch.npy")).unwrap();
                let mean = match each {
                    "token" => grid.to_shape((8, TOKENS, LAYERS)).unwrap().mean_axis(Axis(0)).unwrap().reversed_axes(),
                    _ => grid.mean_axis(Axis(0)).unwrap(),
                };
                let values = Vec::from_iter(mean.select(Axis(0), &layers).iter().copied());
                for (name, peer) in [("Transformers hooks", "hooks"), ("TransformerLens", "lens")] {
                    let request = json!({"peer": peer, "pairs": pairs, "named": named, "each": each, "layers": layers});
                    let (seconds, theirs) = python.matrix("patch", request);
                    enter(&mut table, name, (8 * values.len()) as f64 / seconds, worst_error(&values, &theirs, cells));
                }
            }
            table.print(&format!("patching by {each}, {kind}"), "cells/s");
        }
    }
}
