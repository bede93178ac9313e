//! The logit lens, attribution and projections, and the ids that `top` gives.

use serde_json::{Value as Json, json};

use crate::support::tiny::Tiny;
use crate::support::*;

const ROWS: &str = "
model: {source: tiny.gguf}
prompts: {items: [{text: abab, right: x, wrong: y}, {text: abab, right: b, wrong: x}, {text: abc de, right: y, wrong: b}]}
";
const LENS: &str = "
capture:
  all: {layers: all, tokens: all, readout: {logits: {}}}
  top: {layers: all, tokens: all, readout: {logits: {top: 5, log_softmax: true}}}
  named: {layers: all, tokens: all, readout: {logits: {of: ['{{ right }}', 7, a]}}}
  pooled: {layers: all, tokens: all, pool: mean, readout: {logits: {top: 3}}}
  normed: {point: final_norm, tokens: all, readout: {logits: {}}}
  own: {tensor: result_output, tokens: all}
generate: {max_tokens: 3}
";

#[test]
fn the_lens_ends_in_the_models_logits_and_each_form_is_a_part_of_the_whole() {
    for architecture in ["llama", "granite", "gemma4", "phi2"] {
        let work = Work::new();
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        work.write("p.yaml", format!("{ROWS}{LENS}"));
        work.ok("run p.yaml --out run --verify 3");
        work.numpy(
            "load = lambda name: np.load(f'run/{name}.npy')
close = lambda found, expected: np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())
logits, ids = load('all'), load('top.ids')
close(logits[:, 2:], load('own'))
close(load('normed'), load('own'))
assert not np.allclose(logits[:, 1:2], load('own'), atol=0.01)
assert ids.dtype == 'int32' and (ids == np.argsort(-logits, kind='stable')[..., :5]).all()
close(load('top'), np.take_along_axis(logits - np.logaddexp.reduce(logits, 2, keepdims=True), ids, 2))
for number, result in enumerate(map(json.loads, open('run/results.jsonl'))):
    (start, count), named = result['frames']['all'], [ord(result['columns']['right']), 7, ord('a')]
    assert result['of'] == {'named': named} and result['token_texts']['97'] == 'a'
    close(load('named')[start : start + count], logits[start : start + count][..., named])
    mean = logits[start : start + count].mean(0)
    close(load('pooled')[number], np.sort(mean)[:, :-4:-1])
    assert (load('pooled.ids')[number] == np.argsort(-mean)[:, :3]).all()",
        );
    }
}

#[test]
fn a_lens_of_named_tokens_keeps_the_early_exit() {
    let work = Work::with_tiny_model();
    let run = work.run(ROWS, &["capture.x={layers: 0, readout: {logits: {of: '{{ right }}'}}}"]);
    assert_eq!(run.manifest()["fast_paths"], work.run(ROWS, &["capture.x={layers: 0}"]).manifest()["fast_paths"]);
    assert_eq!((run.array("x").dim(), &run.manifest()["fast_paths"]["early_exit"]), ((3, 1, 1), &json!(true)));
}

#[test]
fn the_attributions_of_all_that_is_added_sum_to_the_logit() {
    let capture = |point: &str| {
        let layers = (point != "embed").then_some("all");
        let readout = json!({"attribution": {"of": ["{{ right }}", "{{ wrong }}"]}});
        (point.to_owned(), json!({"point": point, "layers": layers, "tokens": "prompt", "readout": readout}))
    };
    let mut captures = Json::from_iter(["embed", "attn_out", "mlp_out", "head_out"].map(capture));
    captures["logits"] =
        json!({"layers": -1, "tokens": "prompt", "readout": {"logits": {"of": ["{{ right }}", "{{ wrong }}"]}}});
    for architecture in ["llama", "granite", "olmo2", "gemma3"] {
        let work = Work::new();
        Tiny::new(architecture).write(&work.path("tiny.gguf"));
        work.write("p.yaml", format!("{ROWS}capture: {captures}"));
        work.ok("run p.yaml --out run");
        work.numpy(
            "load = lambda name: np.load(f'run/{name}.npy')
close = lambda found, expected: np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())
close(sum(load(name).sum(1) for name in ['embed', 'attn_out', 'mlp_out']), load('logits')[:, 0])
close(load('head_out').reshape(-1, 3, 2, 2).sum(2), load('attn_out'))",
        );
    }
}

#[test]
fn a_projection_is_the_dot_product_and_a_probes_gives_its_score() {
    let work = crate::analysis::labelled_runs();
    work.ok("probe train --label y --layer 1 --out probe.npz");
    work.numpy("np.save('v.npy', np.random.default_rng(0).standard_normal((3, 32)).astype('f4'))");
    let sets = "capture={x: {layers: 1}, v: {layers: 1, readout: {project: v.npy}}, p: {layers: 1, readout: {project: probe.npz}}}";
    let run = work.run(ROWS, &[sets]);
    work.numpy(&format!(
        "x, v, p = (np.load({:?} + f'/{{name}}.npy') for name in 'xvp')
probe = np.load('probe.npz')
np.testing.assert_allclose(v, x @ np.load('v.npy').T, atol=0.02)
np.testing.assert_allclose(p[..., 0], x @ probe['weights'] + probe['bias'], rtol=5e-3, atol=0.02)",
        run.dir
    ));
}

#[test]
fn what_would_give_a_meaningless_number_is_refused() {
    let work = Work::with_tiny_model();
    Tiny::new("bert").write(&work.path("bert.gguf"));
    Tiny::gemma4_with_extras().write(&work.path("gemma4.gguf"));
    work.numpy("np.save('narrow.npy', np.ones(5))");
    for (model, keys, why) in [
        ("tiny", "readout: {logits: {of: ab}}", "must be one token, but is 2"),
        ("tiny", "readout: {logits: {of: 259}}", "no token 259"),
        ("tiny", "readout: {logits: {of: []}}", "empty"),
        ("tiny", "readout: {logits: {of: a, top: 2}}", "choose one"),
        ("tiny", "readout: {logits: {top: 260}}", "from 1 to 259"),
        ("tiny", "point: attn_z, readout: {logits: {}}", "cannot read attn_z"),
        ("tiny", "readout: {project: narrow.npy}", "32"),
        ("bert", "readout: {logits: {}}", "no output head"),
        ("gemma4", "readout: {attribution: {of: a}}", "add"),
    ] {
        let sets = [format!("model.source={model}.gguf"), format!("capture.x={{layers: 1, {keys}}}")];
        assert_mentions(&work.refused(2, ROWS, &[&sets[0], &sets[1]]), &[why]);
    }
    let sets =
        ["capture.x={layers: 1, readout: {logits: {of: '{{ text }}'}}}", "prompts.items=[a, ab]", "on_error=skip"];
    for (keys, warns) in [("tensor: 'ffn_norm-{layer}'", true), ("tensor: 'l_out-{layer}'", false)] {
        let exit = work.try_run(ROWS, &[&format!("capture.x={{layers: 1, {keys}, readout: {{logits: {{}}}}}}")]);
        assert_eq!(exit.stderr.contains("may mean nothing"), warns, "{}", exit.stderr);
    }
    let ranked = [
        "capture.x={layers: 1, readout: {logits: {top: 2}}}",
        "plugins.s.source=builtin:stats",
        "output.sinks=[{plugin: s}]",
    ];
    assert_mentions(&work.try_run(ROWS, &ranked).stderr, &["whose values are by rank"]);
    let errors = work.run(ROWS, &sets).results("error");
    assert!(errors[0].is_null() && errors[1].as_str().unwrap().contains("must be one token"), "{errors}");
}

const TOP: &str = "
model: {source: tiny.gguf}
session: {threads: 1}
prompts: {file: rows.txt}
capture: {x: {layers: [2, 0], readout: {logits: {top: 4}}}}
score: {prompt: true}
output: {dtype: bf16}
";

fn with_rows(count: u32) -> Work {
    let work = Work::with_tiny_model();
    work.write("rows.txt", (0..count).map(|number| format!("{}\n", number * 7919 % 10_007)).collect::<String>());
    work.write("p.yaml", TOP);
    work
}

#[test]
fn ids_and_metrics_come_through_a_kill_and_a_merge() {
    let work = with_rows(9000);
    work.kill_when("p.yaml", "killed", |it| it["manifest"]["counts"]["prompts"].as_u64() >= Some(2048));
    work.ok("run p.yaml --out killed --resume");
    work.ok("run p.yaml --out run");
    assert!(work.open("killed").files() == work.open("run").files());

    (0..2).for_each(|index| drop(work.ok(&format!("run p.yaml --out shards --shard {index}/2"))));
    work.ok("merge shards --out merged");
    work.numpy("assert (np.load('merged/x.ids.npy') == np.load('run/x.ids.npy')).mean() > 0.999");
    let perplexity = |folder| work.open(folder).manifest()["metrics"]["perplexity"].as_f64().unwrap();
    assert!(["killed", "merged"].iter().all(|it| (perplexity(it) / perplexity("run") - 1.0).abs() < 1e-4));
}

#[test]
fn ids_reach_exports_plugins_and_the_hosts_clients_and_no_probe() {
    let work = with_rows(6);
    let witness = crate::plugins::built("plugins/test-guests/witness");
    let plugin = format!("plugins: {{w: {{source: '{witness}', files: {{note: rows.txt}}}}}}");
    work.write("p.yaml", format!("{}\n{plugin}", TOP.replace("dtype: bf16", "sinks: [{plugin: w}]")));
    work.ok("run p.yaml --out run");
    work.ok("export run --format safetensors --out run.safetensors");
    work.ok("export run --format parquet --out run.parquet");
    work.wrong("export run --format saelens --out cache", "has ids");
    work.wrong("probe run --label text", "`top`");
    work.wrong("direction run --label text --out d.npz", "`top`");

    work.write("served/p.yaml", TOP.replace("tiny.gguf", "../tiny.gguf").replace("prompts: {file: rows.txt}", ""));
    let (host, body) = (work.serve(), json!({"prompts": ["0", "7919"]}));
    let streamed = Vec::from_iter(host.stream("p", body.clone()).filter(|it| it.0 == "frame").map(|it| it.1));
    work.write("served.json", json!([host.run("p", body).json(200), streamed]).to_string());
    work.numpy(
        "import base64, pyarrow.parquet, safetensors.numpy
ids, values = np.load('run/x.ids.npy'), np.load('run/x.npy')
assert (safetensors.numpy.load_file('run.safetensors')['x.ids'] == ids).all()
assert pyarrow.parquet.read_table('run.parquet')['blocks.0.hook_resid_post.logits.ids'].to_pylist() == ids[:, 1].tolist()
frames = [call for call in map(json.loads, open('run/plugins/w/calls.jsonl')) if 'capture' in call]
assert [frame['ids'] for frame in frames] == ids.reshape(6, 8).tolist()
assert np.allclose([frame['values'] for frame in frames], values.reshape(6, 8))
whole, streamed = json.load(open('served.json'))
decoded = lambda it: np.frombuffer(base64.b64decode(it['ids']), '<i4').tolist()
assert decoded(whole['captures']['x']) == ids[:2].ravel().tolist() and whole['captures']['x']['top'] == 4
assert {it['prompt']: decoded(it) for it in streamed} == dict(enumerate(ids[:2].reshape(2, 8).tolist()))
assert len(whole['results'][1]['score']['prompt_logprobs']) == 5",
    );
}
