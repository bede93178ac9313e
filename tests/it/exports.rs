//! Each export, in its real Python reader.

use crate::support::*;

const PIPELINE: &str = "
model: {source: tiny.gguf}
prompts: {items: [{id: a, text: abc}, {id: b, text: déf}, {id: c, text: ghi}, {id: d, text: jkl}], truncate: right}
session: {context: 4}
capture:
  x: {layers: [2, 0], tokens: prompt}
  bare: {layers: 1, tokens: prompt, index: false}
  pooled: {point: mlp_out, layers: 1, tokens: prompt, pool: mean}
";

const LOAD: &str = "
def load(name):
    array = np.load(f'run/{name}.npy')
    return (array.astype('u4') << 16).view('f4') if array.dtype == 'u2' else array.astype('f4')
x, results = load('x'), [json.loads(line) for line in open('run/results.jsonl')]
ids = np.array([result['prompt_token_ids'] for result in results])
";

#[test]
fn every_format_holds_the_runs_values_in_every_dtype() {
    for (dtype, stored) in [("f32", "F32"), ("f16", "F16"), ("bf16", "BF16")] {
        let work = Work::with_tiny_model();
        work.write("p.yaml", PIPELINE);
        work.ok(&format!("run p.yaml --out run --set output.dtype={dtype}"));
        work.ok("export run --format safetensors --out new/all.safetensors");
        for (format, capture) in [("parquet", "x"), ("parquet", "pooled"), ("saelens", "x"), ("saelens", "bare")] {
            work.ok(&format!("export run --format {format} --capture {capture} --out {capture}.{format}"));
        }
        work.numpy(&format!(
            "{LOAD}
import datasets, pyarrow.parquet, safetensors
tensors = dict(safetensors.deserialize(open('new/all.safetensors', 'rb').read()))
for name in 'x', 'bare', 'pooled':
    array = np.load(f'run/{{name}}.npy')
    assert (tensors[name]['dtype'], tensors[name]['shape'], bytes(tensors[name]['data'])) == ('{stored}', list(array.shape), array.tobytes())
with safetensors.safe_open('new/all.safetensors', 'np') as file:
    assert json.loads(file.metadata()['x.rows']) == ['blocks.2.hook_resid_post', 'blocks.0.hook_resid_post']
    assert (file.get_tensor('bare.token_id') == ids.ravel()).all() and (file.get_tensor('x.prompt') == np.arange(16) // 4).all()
    assert file.get_tensor('pooled.position').tolist() == [-1] * 4

table = pyarrow.parquet.read_table('x.parquet').to_pydict()
assert (np.array(table['blocks.0.hook_resid_post']) == x[:, 1]).all() and table['token_id'] == ids.ravel().tolist()
assert (table['id'][5], table['position'][5], table['text'][5], json.loads(table['columns'][5])['text']) == ('b', 1, 'd', 'déf')
table = pyarrow.parquet.read_table('pooled.parquet').to_pydict()
assert (np.array(table['blocks.1.hook_mlp_out']) == load('pooled')[:, 0]).all() and table['position'] == [None] * 4

for name, hook, expected in ('x', 'blocks.2.hook_resid_post', x), ('bare', 'blocks.1.hook_resid_post', load('bare')):
    data = datasets.load_from_disk(f'{{name}}.saelens')
    assert data.features[hook] == datasets.Array2D((4, 32), 'float32') and data.features['token_ids'].feature.dtype == 'int32'
    rows = data.with_format('np')[:]
    assert (rows[hook] == expected[:, 0].reshape(4, 4, 32)).all() and (rows['token_ids'] == ids).all()"
        ));
    }
}

#[test]
fn shards_give_what_the_whole_run_does_and_misfits_leave_nothing_behind() {
    let work = Work::with_tiny_model();
    work.write("p.yaml", PIPELINE);
    work.ok("run p.yaml --out run");
    work.ok("run p.yaml --out ragged --set prompts.items=[a,bc]");
    (0..2).for_each(|index| drop(work.ok(&format!("run p.yaml --out shards --shard {index}/2"))));
    work.ok("merge shards --out merged");
    for (format, capture) in [("parquet", "x"), ("safetensors", "bare")] {
        work.ok(&format!("export merged --format {format} --capture {capture} --out whole.{format}"));
        work.ok(&format!("export shards --format {format} --capture {capture} --out joined.{format}"));
    }
    assert_eq!(work.open("").bytes("whole.parquet"), work.open("").bytes("joined.parquet"));
    work.numpy("from safetensors.numpy import load_file\nnp.testing.assert_equal(load_file('joined.safetensors'), load_file('whole.safetensors'))");
    for (arguments, why) in [
        ("shards shards/shard-0-of-2 --format parquet", "given twice"),
        ("run shards --format parquet", "a run of its own"),
        ("run ragged --format saelens --capture x", "prompt 1 has 3 frames"),
        ("ragged --format saelens --capture x", "prompt 1 has 3 frames, after prompts of 2"),
        ("ragged --format saelens --capture pooled", "no known token"),
        ("ragged --format parquet", "choose one with --capture"),
        ("ragged --format parquet --capture y", "saved no capture `y`"),
    ] {
        work.wrong(&format!("export {arguments} --out new/out"), why);
        assert_eq!(std::fs::read_dir(work.path("new")).map_or(0, Iterator::count), 0);
    }
    work.wrong("export run --format saelens --capture x --out merged", "never overwrites");
}

#[test]
fn a_sweep_or_several_runs_give_a_folder_with_an_export_of_each() {
    let work = Work::with_tiny_model();
    work.write("p.yaml", format!("{PIPELINE}sweep: {{capture.x.layers: [0, 1]}}"));
    work.ok("run p.yaml --out sweep");
    (0..2).for_each(|index| drop(work.ok(&format!("run p.yaml --out shards --shard {index}/2"))));
    for (number, runs) in ["sweep", "sweep/0-layers=0 sweep/1-layers=1", "shards"].into_iter().enumerate() {
        work.ok(&format!("export {runs} --format safetensors --out {number}"));
        work.numpy(&format!(
            "from safetensors.numpy import load_file
for name in '0-layers=0', '1-layers=1':
    assert np.allclose(load_file(f'{number}/{{name}}.safetensors')['x'], np.load(f'sweep/{{name}}/x.npy'), atol=1e-5)"
        ));
    }
}
