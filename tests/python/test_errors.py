"""Errors have the command's messages, in Python's terms."""

import numpy as np
import pytest
import tapline
from conftest import LAST_TOKEN, TINY, command, write_pipeline


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"capture": {"h": {"layers": 99}}}, "capture.h.layers"),
        ({"capture": {"h": {"layer": 1}}}, "capture.h.layer"),
        ({"captrue": LAST_TOKEN}, "captrue"),
        ({"generate": {"max_tokens": "many"}}, "generate.max_tokens"),
        ({"capture": LAST_TOKEN, "session": {"ubatch": 0}}, "session.ubatch"),
        ({"capture": LAST_TOKEN, "steer": {"s": {"layers": 0}}}, "steer.s"),
        ({"capture": LAST_TOKEN, "steer": {"s": {"layers": 0, "call": "mine"}}}, "steer.s.call"),
    ],
)
def test_a_wrong_key_has_the_commands_message(tiny, keys, place):
    printed = command("run", write_pipeline(keys | {"prompts": {"items": ["a"]}}), status=2).stderr.splitlines()
    with pytest.raises(ValueError) as caught:
        tiny.run("a", **keys)
    advice = [f" ({line.removeprefix('help: ')})" for line in printed if line.startswith("help: ")]
    assert caught.type is tapline.PipelineError
    assert str(caught.value) == f"{place}: {printed[0].removeprefix('error: ')}{''.join(advice)}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"templte": "a"}, "^prompts.templte: .*did you mean `template`"),
        ({"file": "a.csv"}, "`file` cannot be used when the prompts are given"),
        ({"items": ["b"], "out": "run"}, "`items` cannot be used when the prompts are given"),
        ({"output": {"checkpoint": "1s"}}, "no run folder is written"),
        ({"model": {"weights": "f32"}}, "given to `tapline.load`"),
        ({"generate": {"stop": print}}, "^generate.stop: a value of the type builtin_function_or_method"),
        ({"verify": "yes"}, "expected u64"),
        ({"steer": {"s": {"layers": 0, "vector": np.ones(5)}}}, "^steer.s.vector: the vector has 5 values"),
        ({"steer": {"s": {"layers": 0, "vector": np.ones((2, 2, 2))}}}, "cannot use steer.s.vector: its shape"),
        ({"steer": {"s": {"layers": 0, "vector": np.ones(5, complex)}}}, "expected an array of real numbers"),
        ({"steer": {"s": {"layers": 0, "vector": [[1], [1, 2]]}}}, "not equally long"),
        ({"steer": {"s": {"layers": 0, "call": abs, "scale": 2}}}, "`scale` cannot be used with `call`"),
        ({"steer": {"s": {"call": abs}}}, "needs `layers`"),
        ({"steer": {"s": {"call": abs, "point": "embed", "layers": 0}}}, "`layers` cannot be used with `embed`"),
    ],
)
def test_a_key_that_python_gets_wrong_is_refused(tiny, keys, message):
    with pytest.raises(tapline.PipelineError, match=message):
        tiny.run("a", capture=LAST_TOKEN, **keys)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("nowhere.gguf", {}, "^model.source: cannot open the model"),
        (TINY, {"weight": "f32"}, "did you mean `weights`"),
        (TINY, {"session": {"context": 0}}, "^session.context: "),
        (TINY, {"device": "CUDA99"}, "`CUDA99` was asked for"),
        (TINY, {"architecture": "gpt2"}, "architecture is `llama`, not `gpt2`"),
    ],
)
def test_a_wrong_model_is_refused_when_it_is_loaded(source, keys, message):
    with pytest.raises(tapline.PipelineError, match=message):
        tapline.load(source, **keys)


def test_a_failed_run_keeps_what_it_had_finished(tiny):
    with pytest.raises(tapline.RunError, match="^prompt 2500: ") as caught:
        tiny.run(["ab"] * 2500 + ["a" * 100_000], capture=LAST_TOKEN)
    assert len(caught.value.partial["h"]) == len(caught.value.partial.results) == 2048

    write_pipeline({"capture": LAST_TOKEN, "prompts": {"items": ["ab"] * 2500 + ["a" * 100_000]}})
    with pytest.raises(tapline.RunError, match="pass out='run', resume=True, with `on_error` set to 'skip'$"):
        tapline.run("pipeline.yaml", out="run")
    with pytest.warns(tapline.TaplineWarning, match="1 of the prompts"):
        assert len(tapline.run("pipeline.yaml", out="run", resume=True, set={"on_error": "skip"})["h"]) == 2500


def test_a_place_in_a_file_or_an_override_is_named():
    write_pipeline({"capture": {"h": {"layers": 99}}, "prompts": {"items": ["a"]}})
    with pytest.raises(tapline.PipelineError, match=r"^pipeline.yaml:1: there is no layer 99"):
        tapline.run("pipeline.yaml")
    with pytest.raises(tapline.PipelineError, match=r"^set: there is no layer 98"):
        tapline.run("pipeline.yaml", set={"capture.h.layers": 98})
