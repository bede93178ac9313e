//! Our own CPU kernels.

use tapline::llama::gguf::Value;

use crate::support::tiny::Tiny;
use crate::support::*;

const PIPELINE: &str = "model: {source: tiny.gguf, device: cpu}\ncapture: {x: {layers: all, tokens: prompt}}";

#[test]
fn attention_equals_ggmls_on_each_family_however_threads_share_it() {
    let prompts = id_prompts(&[3, 40, 41, 90].map(|length| [ids(1, length), ids(length, 2)].concat()));
    let mut work = Work::new();
    work.set_env("TAPLINE_LOG", "tapline::llama=trace");
    for architecture in ["llama", "qwen3", "gemma2", "gemma3", "gemma4", "qwen35", "refact"] {
        Tiny::new(architecture).set("gemma2.attn_logit_softcapping", Value::F32(0.5)).write(&work.path("tiny.gguf"));
        let run = |session: &str| {
            let exit = work.try_run(PIPELINE, &[&prompts, &format!("session={{{session}}}")]);
            (exit.stderr.contains("tapline's attention kernel computes"), work.finished(exit).array("x"))
        };
        let (is_ours, expected) = run("kernels: stock");
        assert!(!is_ours);
        for session in ["threads: 1", "threads: 2, ubatch: 5", "cache_type: f16"] {
            let (is_ours, found) = run(session);
            // Ours must leave Gemma 2's cap on scores and Refact's ALiBi to ggml.
            assert_eq!(is_ours, !["gemma2", "refact"].contains(&architecture), "{architecture}, {session}");
            assert_equal(found.view(), expected.view());
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod products {
    use ndarray::s;
    use tapline::llama::gguf::Storage;

    use super::*;

    #[test]
    fn a_row_has_the_same_bits_in_any_batch_and_any_type_that_holds_the_weights() {
        let (work, prompts) = (Work::new(), id_prompts(&[ids(1, 100)]));
        let mut expected = None;
        for storage in [Storage::F32, Storage::F16, Storage::Bf16] {
            let mut model = Tiny::new("llama");
            for (info, values) in model.tensors.iter_mut().filter(|(info, _)| info.shape.len() == 2) {
                values.iter_mut().for_each(|value| *value = (*value * 64.0).round() / 64.0);
                info.storage = storage;
            }
            model.write(&work.path("tiny.gguf"));
            for (ubatch, threads) in [(512, 1), (1, 2), (2, 1), (5, 2), (13, 3), (29, 2)] {
                let session = format!("session={{ubatch: {ubatch}, threads: {threads}, threads_batch: {threads}}}");
                // The head has 259 rows, of which the last three fill no tile.
                let run = work.run(
                    PIPELINE,
                    &[&prompts, &session, "capture.y={layers: 1, tokens: prompt, readout: {logits: {}}}"],
                );
                let found = [run.array("x"), run.array("y")];
                assert!(*expected.get_or_insert(found.clone()) == found, "{storage:?}, {session}");
            }
        }
    }

    #[test]
    fn f16_weights_are_as_near_to_transformers_as_the_stored_reference_can_show() {
        let expected = read_f16(&repo("tests/reference/smollm2.npy"));
        let prompts = format!("prompts.items={}", read_json(repo("tests/reference/smollm2.json"))["prompts"]);
        for ubatch in [512, 1] {
            let sets = [&format!("model.source={SMOL}"), &prompts, &format!("session.ubatch={ubatch}")];
            let found = Work::new().run(PIPELINE, &sets.map(String::as_str)).array("x");
            let worst = row_errors(found.view(), expected.slice(s![.., ..30, ..])).into_iter().fold(0.0, f32::max);
            assert!(worst < half::f16::EPSILON.to_f32() / 2.0, "{worst}");
        }
    }

    #[test]
    fn a_row_of_a_quantised_model_has_the_same_bits_in_any_batch_deep_in_a_prompt() {
        let (work, prompts) = (Work::new(), id_prompts(&[ids(1, 700)]));
        let run = |ubatch: usize| {
            let model = format!("model={{source: '{SMOL}', weights: q4_k_m, device: cpu}}");
            work.run(PIPELINE, &[&model, "capture.x.layers=2", &prompts, &format!("session.ubatch={ubatch}")])
                .array("x")
        };
        let expected = run(512);
        assert!(run(1) == expected && run(37) == expected);
    }

    #[test]
    fn rows_that_are_summed_in_several_spans_have_the_same_bits_in_any_batch() {
        let (work, prompts) = (Work::new(), id_prompts(&[ids(1, 70)]));
        let run = |ubatch: usize| {
            let sets =
                [&format!("model.source={GPT2}"), "capture.x.layers=2", &prompts, &format!("session.ubatch={ubatch}")];
            work.run(PIPELINE, &sets).array("x")
        };
        assert!(run(512) == run(1) && run(512) == run(7));
    }
}
