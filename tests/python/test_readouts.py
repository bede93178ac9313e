"""Read-outs, patterns and scores as Python gives them."""

import numpy as np
import pandas as pd
import pytest
import tapline
from conftest import TINY, assert_close

PROMPTS = ["abab", "abba ab", "b"]
LENS = {
    "all": {"layers": "all", "tokens": "all", "readout": {"logits": {}}},
    "top": {"layers": "all", "tokens": "all", "readout": {"logits": {"top": 3}}},
}


def test_ids_are_the_same_in_memory_in_a_folder_in_batches_and_token_by_token(tiny):
    keys = {"capture": LENS, "generate": {"max_tokens": 2}}
    run = tiny.run(PROMPTS, **keys)
    ids = run.ids("top")
    assert ids.dtype == np.int32 and np.array_equal(ids, np.argsort(-run["all"])[..., :3])
    run.save("saved")
    assert np.array_equal(tapline.open("saved").ids("top"), ids) and list(run) == ["all", "top"]
    assert np.array_equal(np.concatenate([it.ids("top") for it in tiny.stream(PROMPTS, batch_size=2, **keys)]), ids)
    assert np.array_equal([step.ids["top"] for step in tiny.stream_tokens("b", **keys) if step.frames], ids[-2:])
    with pytest.raises(tapline.PipelineError, match="no `top`"):
        run.ids("all")


def test_an_array_can_be_projected_on(tiny):
    vectors = np.random.default_rng(0).standard_normal((4, tiny.info["width"]))
    run = tiny.run(PROMPTS, capture={"h": {"layers": 1}, "p": {"layers": 1, "readout": {"project": vectors}}})
    assert_close(run["p"], run["h"] @ vectors.T)


def test_a_pattern_is_as_wide_as_the_longest_prompt_unless_that_is_unknown(tiny):
    capture = {"p": {"point": "attn_pattern", "layers": 0, "heads": 1}}
    run = tiny.run(iter(PROMPTS), capture=capture)
    assert (run["p"][:, 0] > 0).sum(1).tolist() == [5, 8, 2] and run["p"].shape[2] == 8
    with pytest.raises(tapline.PipelineError, match="needs `keys`"):
        list(tiny.stream(PROMPTS, capture=capture))


def test_a_table_with_a_column_of_lists_is_scored(smol):
    table = pd.DataFrame({"text": ["The capital of France is", "Cats say"], "label": [1, 0]})
    table["all"] = [[" Rome", " Paris"], np.array([" meow", " lorem ipsum dolor"])]
    run = smol.run(table, score={"choices": {"column": "all"}, "correct": "{{ label }}"})
    assert [it["score"]["best"] for it in run.results] == [1, 0] and run.metrics["accuracy"] == 1
    assert "accuracy 1" in repr(run)


def test_a_run_has_its_saes_metrics(tiny):
    readout = {"sae": {"source": TINY.with_name("sae.npz")}}
    with pytest.warns(tapline.TaplineWarning, match="does not say which point"):
        run = tiny.run(PROMPTS, capture={"f": {"layers": 1, "tokens": "prompt", "readout": readout}})
    assert run.metrics["f.l0"] == pytest.approx((run["f"] > 0).sum(2).mean())
