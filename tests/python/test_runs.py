"""Runs in memory and in folders, against what the command writes."""

import gc
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tapline
from conftest import EVERY_TOKEN, LAST_TOKEN, REPO, TINY, assert_close, command, python, write_pipeline

ROWS = [{"text": "ab" * (1 + number % 5) + "xyz"[number % 3], "label": number % 2} for number in range(40)]
KEYS = {
    "capture": {"h": {"layers": [0, 2], "tokens": "all"}, "mean": {"layers": 1, "tokens": "prompt", "pool": "mean"}},
    "generate": {"max_tokens": 3, "seed": 1},
}


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_a_saved_run_has_the_files_that_the_command_writes(dtype):
    keys = KEYS | {"output": {"dtype": dtype}}
    command("run", write_pipeline(keys | {"prompts": {"items": ROWS}}), "--out", "theirs")
    run = tapline.load(TINY).run(ROWS, **keys)
    assert run.save("ours") == Path("ours")
    assert sorted(it.name for it in Path("ours").iterdir()) == sorted(it.name for it in Path("theirs").iterdir())
    for name in ("results.jsonl", "h.index.jsonl", "mean.index.jsonl"):
        assert Path("ours", name).read_bytes() == Path("theirs", name).read_bytes()
    assert np.array_equal(np.load("ours/h.npy"), np.load("theirs/h.npy"))
    ours, theirs = tapline.open("ours"), tapline.open("theirs")
    for key in ("captures", "counts", "model", "inputs", "session", "fast_paths"):
        assert ours.manifest[key] == theirs.manifest[key] == run.manifest[key]
    assert run["h"].dtype == theirs["h"].dtype == (np.float16 if dtype == "f16" else np.float32)
    assert np.array_equal(run["h"], theirs["h"]) and (run.results, run.index("h")) == (ours.results, ours.index("h"))
    command("export", "ours", "--format", "safetensors", "--out", "ours.safetensors")
    with pytest.raises(tapline.PipelineError, match="never overwrites"):
        run.save("theirs")


def test_an_array_is_no_copy_and_outlives_its_run_and_its_model():
    model = tapline.load(TINY)
    run = model.run("abba", capture=EVERY_TOKEN)
    array, expected = run["h"], run["h"].copy()
    assert array is run["h"] and array.flags.writeable and array.flags.aligned and type(array.base).__name__ == "Buffer"
    del run, model
    gc.collect()
    tapline.load(TINY).run("baab", capture=EVERY_TOKEN)
    assert np.array_equal(array, expected)


def test_split_and_the_tables_line_up_with_the_array_when_a_prompt_fails(tiny):
    rows = [{"text": "ab", "token": "mine"}, {"text": None}, {"text": "abba", "token": "too"}]
    with pytest.warns(tapline.TaplineWarning, match="1 of the prompts failed") as caught:
        run = tiny.run(rows, capture=EVERY_TOKEN, generate={"max_tokens": 2}, on_error="skip")
    assert caught[0].filename == __file__ and "1 failed" in repr(run) and "'h' (" in repr(run)
    first, failed, last = run.split("h")
    assert failed.shape == (0, *first.shape[1:]) and np.shares_memory(last, run["h"])
    assert_close(last, tiny.run("abba", capture=EVERY_TOKEN)["h"])

    prompts, frames = run.to_pandas(), run.to_pandas("h")
    assert prompts.loc[2, "text"] == "abba" and prompts.loc[2, "generated_text"] == run.results[2]["text"]
    assert prompts["error"].notna().tolist() == [False, True, False]
    assert frames["prompt_number"].tolist() == [0] * len(first) + [2] * len(last)
    assert frames["token"].iloc[-1] == "too" and frames["token_tapline"].iloc[-1] == "a"
    assert np.array_equal(pickle.loads(pickle.dumps(run))["h"], run["h"])
    with pytest.raises(KeyError, match=r"no capture 'x'; it has \['h'\]"):
        run["x"]


def test_a_pipeline_file_runs_with_overrides_and_opens_as_a_map():
    write_pipeline(KEYS | {"prompts": {"items": ROWS}})
    sets = {"capture.h.layers": range(1, 3), "generate": None, "prompts.template": "{{ text }} 🦙", "prompts.limit": 5}
    run = tapline.run("pipeline.yaml", out="run", set=sets, verify=2)
    assert isinstance(run["h"], np.memmap) and run["h"].shape[1] == 2 and run.path == Path("run").absolute()
    assert run.manifest["verified"]["passed"] and "".join(run.results[4]["prompt_tokens"]).endswith("🦙")
    assert len(pickle.dumps(tapline.open("run"))) < 10_000
    assert np.array_equal(tapline.open(run.save("copy"))["h"], run["h"])
    with pytest.raises(tapline.PipelineError, match="run already exists"):
        tapline.run("pipeline.yaml", out="run")
    with pytest.raises(tapline.PipelineError, match="cannot be resumed.*`generate`"):
        tapline.run("pipeline.yaml", out="run", resume=True)


def test_a_sweep_gives_its_runs(tiny):
    vector = np.ones(tiny.info["width"])
    steer = {"s": {"vector": vector, "layers": 0}}
    sweep = tiny.run(ROWS[:3], capture=LAST_TOKEN, steer=steer, sweep={"steer.s.scale": np.arange(3)}, out="sweep")
    assert [it["values"] for it in sweep.points] == [{"steer.s.scale": scale} for scale in range(3)]
    assert_close(sweep[2]["h"], tiny.run(ROWS[:3], capture=LAST_TOKEN, steer={"s": steer["s"] | {"scale": 2}})["h"])
    assert tapline.open("sweep").to_pandas()["steer.s.scale"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert "3 runs over steer.s.scale" in repr(sweep) and sweep.report("sweep.html").exists()
    by_vector = tiny.run(ROWS[:3], capture=LAST_TOKEN, steer=steer, sweep={"steer.s.vector": [vector, 2 * vector]})
    assert_close(by_vector[1]["h"], sweep[2]["h"])


@pytest.fixture
def shards():
    write_pipeline(KEYS | {"prompts": {"items": ROWS}})
    for index in range(3):
        with pytest.warns(tapline.TaplineWarning, match=f"is shard {index}/3"):
            tapline.run("pipeline.yaml", out="shards", shard=f"{index}/3")
    command("merge", "shards", "--out", "merged")
    return tapline.open("shards"), tapline.open("merged")


def test_shards_read_as_their_merge_does(shards):
    joined, merged = shards
    assert (joined.results, joined.index("h")) == (merged.results, merged.index("h"))
    lazy, whole = joined["h"], np.array(merged["h"])
    assert isinstance(lazy, tapline.LazyArray) and lazy.shape == whole.shape
    picks, mask = np.array([len(whole) - 1, 0, -3, 0]), np.arange(len(whole)) % 3 == 0
    keys = [
        0,
        -1,
        (),
        picks,
        mask,
        [],
        np.s_[5:-5:7],
        np.s_[::-1, 1],
        np.s_[picks, :, 2],
        np.s_[3, 1, 2],
        np.s_[..., 0],
    ]
    for key in [*keys, np.s_[picks, [0, 1, 1, 0]], np.s_[:9, [1, 0]], np.s_[4, :, [1, 2, 3]], np.s_[2:4, ..., 1], None]:
        assert np.array_equal(lazy[key], whole[key]), key
    for key in (len(whole), 1.5, mask[1:]):
        with pytest.raises(IndexError):
            lazy[key]
    assert all(map(np.array_equal, joined.split("h"), merged.split("h")))
    assert np.array_equal(tapline.open(joined.save("saved"))["h"], whole)
    with pytest.raises(tapline.PipelineError, match="1 of the 3 shards is missing"):
        tapline.open(["shards/shard-0-of-3", "shards/shard-2-of-3"])


@pytest.mark.parametrize("memory", [1, 9_000, 1 << 30])
def test_batches_give_each_frame_once_with_its_prompt(shards, memory):
    joined, merged = shards
    whole, prompts = np.array(merged["h"]), np.array([line["prompt"] for line in merged.index("h")])
    for run in shards:
        batches = list(run.batches("h", 7, layer=-1, seed=1, memory=memory))
        values, frames, owners = map(np.concatenate, zip(*batches, strict=True))
        assert {len(it.values) for it in batches[:-1]} == {7} and sorted(frames) == list(range(len(whole)))
        assert np.array_equal(values, whole[frames, 1]) and np.array_equal(owners, prompts[frames])
        assert abs(np.corrcoef(frames, np.arange(len(frames)))[0, 1]) < 0.2
    again, other = (next(joined.batches("h", 7, layer=2, seed=seed, memory=memory)).frames for seed in (1, 2))
    assert np.array_equal(again, frames[:7]) and not np.array_equal(other, again)
    assert np.array_equal(
        np.concatenate([it.values for it in joined.batches("h", 7, shuffle=False, memory=memory)]), whole
    )
    with pytest.raises(tapline.PipelineError, match=r"its layers are \[0, 2\]"):
        joined.batches("h", 7, layer=1)


def test_batches_allocate_their_budget_and_not_the_run(tiny):
    tiny.run([f"{number:0100}" for number in range(600)], capture=EVERY_TOKEN, out="run")
    script = """
        import tapline, tracemalloc
        run = tapline.open("run")
        array, count = run["h"], 0
        tracemalloc.start()
        for batch in run.batches("h", 64, memory=array.nbytes // 20):
            count += len(batch.values)
        print(count == len(array), tracemalloc.get_traced_memory()[1] < array.nbytes / 8)
    """
    assert python(script) == "True True\n"


def test_what_the_first_release_stored_opens():
    stored = REPO / "tests/fixtures/format-1"
    run, joined = tapline.open(stored / "run"), tapline.open(stored / "shards")
    assert np.array_equal(run["x"], np.load(stored / "run/x.npy")) and isinstance(run.to_pandas("x"), pd.DataFrame)
    assert_close(joined["x"], run["x"])
    assert len(tapline.open(stored / "sweep")) == len(json.loads((stored / "sweep/sweep.json").read_text())["points"])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("h.npy", lambda content: content[:-5], "cut short"),
        ("h.index.jsonl", lambda content: content.split(b"\n", 1)[1], "lines for"),
        ("h.index.jsonl", lambda content: content[:-9], "cannot read the index"),
        ("results.jsonl", lambda content: content.split(b"\n", 1)[1], "disagree"),
        ("manifest.json", lambda content: content.replace(b'"h.npy"', b'"../h.npy"'), "outside it"),
    ],
)
def test_a_damaged_folder_is_refused(tiny, name, damage, message):
    path = tiny.run(ROWS, capture=EVERY_TOKEN).save("run") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tapline.PipelineError, match=message):
        run = tapline.open("run")
        run["h"], run.index("h"), run.results


def test_bundled_plugins_run_and_a_sink_says_where_it_wrote(tiny):
    plugins = {"stats": {"source": "builtin:stats"}}
    run = tiny.run(ROWS, capture=EVERY_TOKEN, plugins=plugins, output={"sinks": [{"plugin": "stats"}]})
    for folder in (run.sink_dir, run.save("run")):
        assert np.allclose(np.load(folder / "plugins/stats/h.mean.npy"), run["h"].mean(axis=0), atol=1e-4)
