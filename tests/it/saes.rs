//! Sparse autoencoders as read-outs.

use crate::support::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
prompts: {items: [abab, abab, a longer one]}
capture:
  x: {layers: 1, tokens: prompt}
  all: {layers: 1, tokens: prompt, readout: {sae: {source: sae}}}
";

/// `save(settings, **tensors)` writes the folder `sae`.
pub const SAVE: &str = "
import os, safetensors.numpy
random = np.random.default_rng(0)
shapes = {'W_enc': (32, 96), 'W_dec': (96, 32), 'b_enc': 96, 'b_dec': 32}
weights = {name: random.normal(0, 0.2, shape).astype('f4') for name, shape in shapes.items()}
def save(settings, **more):
    os.makedirs('sae', exist_ok=True)
    usual = {'architecture': 'standard', 'd_in': 32, 'd_sae': 96, 'metadata': {'hook_name': 'blocks.2.hook_resid_pre'}}
    json.dump(usual | settings, open('sae/cfg.json', 'w'))
    safetensors.numpy.save_file(weights | more, 'sae/sae_weights.safetensors')
";

#[test]
fn features_follow_the_files_settings_and_the_summary_has_l0_and_explained_variance() {
    let work = Work::with_tiny_model();
    let path = "gemma-scope-2b-pt-res/layer_1/width_16k/params.npz";
    work.numpy(&format!(
        "{SAVE}save({{}})\nos.makedirs(os.path.dirname('{path}'))\nnp.savez('{path}', threshold=np.full(96, 0.7, 'f4'), **weights)"
    ));
    let more = [("top", "sae, top: 6"), ("two", "sae, features: [95, 3], center: true"), ("scope", path)]
        .map(|(name, keys)| format!("  {name}: {{layers: 1, tokens: prompt, readout: {{sae: {{source: {keys}}}}}}}\n"));
    work.write("p.yaml", format!("{PIPELINE}{}", more.concat()));
    assert_mentions(&work.tapline(&["run", "p.yaml", "--out", "run"]).stderr, &["all.l0", "scope.explained_variance"]);
    work.numpy(&format!(
        "{SAVE}globals().update(weights)
load = lambda name: np.load(f'run/{{name}}.npy')[:, 0]
close = lambda found, expected: np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())
x, features = load('x'), load('all')
close(features, np.maximum((x - b_dec) @ W_enc + b_enc, 0))
close(load('two'), np.maximum((x - x.mean(1, keepdims=True) - b_dec) @ W_enc + b_enc, 0)[:, [95, 3]])
before = x @ W_enc + b_enc
close(load('scope')[abs(before - 0.7) > 0.02], (before * (before > 0.7))[abs(before - 0.7) > 0.02])
assert (load('top.ids') == np.argsort(-features)[:, :6]).all() and (load('top') == np.sort(features)[:, :-7:-1]).all()
metrics = json.load(open('run/manifest.json'))['metrics']
explained = 1 - ((features @ W_dec + b_dec - x) ** 2).sum() / ((x - x.mean(0)) ** 2).sum()
assert np.allclose([metrics['top.l0'], metrics['top.explained_variance']], [(features > 0).sum(1).mean(), explained], rtol=1e-3)"
    ));
}

#[test]
fn the_metrics_leave_out_rejected_drafts_and_failed_prompts_and_survive_a_kill() {
    let work = Work::new();
    tiny::Tiny::new("llama").laconic().write(&work.path("tiny.gguf"));
    work.numpy(&format!("{SAVE}save({{}})"));
    let counts_its_frames = |run: Run| {
        let manifest = run.manifest();
        assert_eq!(manifest["counts"]["reconstructions"]["all"]["rows"], manifest["captures"]["all"]["shape"][0]);
        manifest
    };
    let drafting = "generate={max_tokens: 30, seed: 1, sampler: [{top_k: 2}, {temperature: 9}], draft: {kind: ngram}}";
    let draft = &counts_its_frames(work.run(PIPELINE, &[drafting, "capture.all.tokens=all"]))["counts"]["draft"];
    assert!(draft["accepted"].as_u64() < draft["drafted"].as_u64());
    let failing = "capture.x={point: attn_pattern, layers: 1, tokens: generated, keys: 16}";
    let manifest = counts_its_frames(work.run(PIPELINE, &["generate.max_tokens=5", failing, "on_error=skip"]));
    assert_eq!(manifest["counts"]["failed"], 1);

    work.write("rows.txt", (0..6000).map(|number| format!("{}\n", number * 7919 % 10_007)).collect::<String>());
    work.write(
        "p.yaml",
        PIPELINE.replace("items: [abab, abab, a longer one]", "file: rows.txt") + "output: {checkpoint: 1ms}",
    );
    work.kill_when("p.yaml", "killed", |it| it["journal"].as_u64() > Some(0));
    work.ok("run p.yaml --out killed --resume");
    counts_its_frames(work.open("killed"));
}

#[test]
fn an_sae_for_other_rows_or_with_an_unknown_setting_is_refused() {
    let work = Work::with_tiny_model();
    for (arguments, why) in [
        ("{'metadata': {'hook_name': 'blocks.1.hook_resid_pre'}}", "resid_pre at layer 1"),
        ("{'metadata': {'hook_name': 'blocks.1.hook_mlp_out'}}", "mlp_out at layer 1"),
        ("{'metadata': {'hook_name': 'blocks.1.ln2.hook_normalized'}}", "none of tapline's points"),
        ("{'metadata': {'hook_layer': 0}}", "`hook_name`"),
        ("{'metadata': {'model_from_pretrained_kwargs': {'center_writing_weights': 'true'}}}", "true or false"),
        ("{'k': 2}", "has a `k`"),
        ("{'novel': 1}", "`novel` is not implemented"),
        ("{'architecture': 'matching_pursuit'}", "matching_pursuit"),
        ("{'normalize_activations': 'expected_average_only_in'}", "needs a factor"),
        ("{'architecture': 'topk', 'k': 97}", "`k`"),
        ("{}, W_skip=weights['W_enc']", "`W_skip`"),
        ("{}, b_enc=np.full(96, np.nan, 'f4')", "not finite"),
        ("{'d_in': 8}, W_enc=np.ones((8, 96), 'f4'), W_dec=np.ones((96, 8), 'f4'), b_dec=np.ones(8, 'f4')", "32"),
    ] {
        work.numpy(&format!("{SAVE}save({arguments})"));
        assert_mentions(&work.refused(2, PIPELINE, &[]), &[why]);
    }
    work.numpy(&format!("{SAVE}save({{'metadata': {{}}}})"));
    assert_mentions(&work.try_run(PIPELINE, &[]).stderr, &["does not say which point and layer"]);
}

#[test]
#[ignore = "needs PyTorch; `make test-peers` runs it"]
fn peers_saelens_gives_the_same_features() {
    Work::new().check_with_peers("check_saelens.py");
}
