"""Ways in which a notebook's habits could pair rows with the wrong prompts, or with stale arguments."""

import dataclasses
import itertools
import shutil
import threading
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tapline
from conftest import LAST_TOKEN, assert_close

ROWS = [{"text": f"{'ab'[number % 2] * 3} {number}", "label": number % 2} for number in range(40)]
VECTOR = np.linspace(-1, 1, 32, dtype=np.float32)


def texts(run):
    return [result["columns"]["text"] for result in run.results]


def test_a_column_that_is_assigned_back_to_a_shuffled_table_stays_with_its_rows(tiny):
    table = pd.DataFrame(ROWS).sample(30, random_state=0)
    whole = [tiny.run(table, capture=LAST_TOKEN, **keys).to_pandas() for keys in ({}, {"out": "run"})]
    streamed = pd.concat(batch.to_pandas() for batch in tiny.stream(table, capture=LAST_TOKEN, batch_size=7))
    for found in [*whole, streamed]:
        assert (table.assign(found=found["text"])["found"] == table["text"]).all()


def test_an_opened_run_does_not_read_the_folder_that_took_its_place(tiny):
    old = tiny.run(ROWS[:2], capture=LAST_TOKEN, out="run")
    shutil.rmtree("run")
    tiny.run(ROWS[2:5], capture=LAST_TOKEN, out="run")
    for read in (lambda: old["h"], lambda: old.results, lambda: old.index("h"), lambda: old.save("copy")):
        with pytest.raises(tapline.PipelineError, match="replaced since it was opened"):
            read()


def test_resuming_a_run_with_a_function_warns(tiny):
    keys = {"capture": LAST_TOKEN, "steer": {"s": {"layers": 0, "call": lambda rows, at: rows}}, "out": "run"}
    tiny.run("a", **keys)
    with pytest.warns(tapline.TaplineWarning, match="cannot tell whether a `call` has changed"):
        tiny.run("a", resume=True, **keys)


def test_edited_labels_are_probed_or_refused(tiny):
    runs = [tiny.run(ROWS, capture=LAST_TOKEN, **keys) for keys in ({}, {"out": "run"})]
    before = tapline.direction(runs[0], "label").vectors
    for result in runs[0].results + runs[1].results:
        result["columns"]["label"] = np.int64(1 - result["columns"]["label"])
    assert_close(tapline.direction(runs[0], "label").vectors, -before)
    with pytest.raises(tapline.PipelineError, match="`results` was edited"):
        tapline.direction(runs[1], "label")


def test_a_stream_takes_its_arguments_as_they_are_when_it_is_made(tiny):
    keys = {"capture": LAST_TOKEN, "steer": {"s": {"vector": VECTOR.copy(), "layers": 0}}}
    expected, stream = tiny.run("a", **keys), tiny.stream("a", **keys)
    keys["steer"]["s"]["vector"] *= -1
    assert_close(next(stream)["h"], expected["h"])
    with pytest.raises(tapline.PipelineError, match="unknown key `bogus`.*`template`"):
        tiny.stream("a", bogus=1)


def test_rows_with_a_role_are_no_chat(tiny):
    rows = [{"role": "doctor", "content": "a", "label": 1}, {"role": "cook", "content": "b", "label": 0}]
    with pytest.raises((tapline.PipelineError, tapline.RunError), match="text"):
        tiny.run(rows, capture=LAST_TOKEN)
    variants = {"one": {"text": "{{ content }}"}, "two": {"text": "{{ role }}"}}
    assert len(tiny.run([{"role": "user", "content": "a"}] * 3, variants=variants, capture=LAST_TOKEN).results) == 6


def test_every_form_of_a_table_is_read_by_row(tiny):
    table, data = pa.Table.from_pylist(ROWS[:3]), datasets.Dataset.from_list(ROWS[:3])
    row = dataclasses.make_dataclass("Row", ["text", "label"])
    forms = [table.to_batches()[0], table["text"], data.with_format("pandas"), data.with_format("arrow")]
    for form in [*forms, [row(**it) for it in ROWS[:3]]]:
        assert texts(tiny.run(form, capture=LAST_TOKEN)) == [it["text"] for it in ROWS[:3]]


@pytest.mark.parametrize("file", ["results.jsonl", "h.index.jsonl"])
def test_reordered_lines_are_refused(tiny, file):
    tiny.run(["aa", "bbb", "cccc"], capture={"h": {"layers": 0, "tokens": "prompt"}}, out="run")
    path = Path("run", file)
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    with pytest.raises((tapline.PipelineError, tapline.RunError), match="was it edited"):
        tapline.open("run").to_pandas("h")


def test_sinks_are_left_unfinished_by_an_input_that_breaks_off(tiny):
    def prompts():
        yield from map(str, range(2048))
        raise OSError

    sink = {"plugins": {"stats": {"source": "builtin:stats"}}, "output": {"sinks": [{"plugin": "stats"}]}}
    with pytest.raises(OSError):
        tiny.run(prompts(), capture=LAST_TOKEN, **sink)
    assert all(folder.suffix == ".partial" for folder in Path("runs/pipeline").iterdir())


def test_a_lazy_array_computes_like_any_other(tiny):
    lazy = tiny.run(ROWS[:3], capture=LAST_TOKEN, output={"dtype": "bf16"}, out="run")["h"]
    whole = np.asarray(lazy)
    assert (lazy == whole).all() and np.array_equal(2 * lazy, 2 * whole) and lazy.mean() == whole.mean()
    with pytest.raises(ValueError, match="read-only"):
        lazy += 1


def test_a_sweep_over_arrays_resumes_and_shards(tiny):
    def sweep():
        return {"steer.s": ({"vector": sign * VECTOR, "layers": 0} for sign in (1, -1))}

    first = tiny.run(ROWS[:4], capture=LAST_TOKEN, sweep=sweep(), out="sweep")
    assert tiny.run(ROWS[:4], capture=LAST_TOKEN, sweep=sweep(), out="sweep", resume=True).points == first.points
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for shard in ("0/2", "1/2"):
            keys = {"model": {"source": tiny.info["source"]}, "prompts": {"items": ROWS[:4]}, "capture": LAST_TOKEN}
            tapline.run(keys | {"sweep": sweep()}, out="shards", shard=shard)
    assert_close(tapline.open("shards")[1]["h"], first[1]["h"])


def test_a_warning_comes_out_of_the_call_that_caused_it(tiny):
    run, done, threads = tiny.run(ROWS, capture=LAST_TOKEN), threading.Event(), []

    def keep_running():
        while not done.is_set():
            tiny.run("a", capture=LAST_TOKEN)

    other = threading.Thread(target=keep_running)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: threads.append(threading.current_thread())
        other.start()
        try:
            for _ in range(10):
                tapline.probe(run, "label", test=run)
        finally:
            done.set()
            other.join()
    assert len(threads) >= 10 and set(threads) == {threading.current_thread()}


def test_a_limit_ends_an_endless_input_of_a_run_into_a_folder(tiny):
    assert texts(tiny.run(map(str, itertools.count()), limit=2, capture=LAST_TOKEN, out="run")) == ["0", "1"]


def test_an_argument_of_the_wrong_type_is_named(tiny):
    with pytest.raises(tapline.PipelineError, match="^verify: "):
        tiny.run("a", capture=LAST_TOKEN, verify=True)
