"""Loading a model, and what it tells of itself."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tapline
from conftest import EVERY_TOKEN, LAST_TOKEN, SMOL, TINY, assert_close, errors


def test_it_describes_itself(smol):
    assert (smol.info["layers"], smol.info["width"], smol.info["parameters"]) == (30, 576, 134_515_008)
    assert repr(smol) == f"<tapline.Model {SMOL}: llama, 30 layers of width 576, on {smol.info['device']}>"
    assert smol.decode(np.int64(2)) == "<|im_end|>" and smol.decode(np.array([504, 2240])) == smol.decode((504, 2240))
    assert len(smol.tokenize("<|im_end|>")) == 1 < len(smol.tokenize("<|im_end|>", parse_special=False))
    with pytest.raises(tapline.PipelineError, match="outside the vocabulary"):
        smol.decode([10**6])
    with pytest.raises(TypeError, match="in each process"):
        pickle.dumps(smol)


def test_weights_are_the_rows_that_the_model_uses_also_when_quantised(smol):
    ids, table = [504, 2240, 282], smol.weight("token_embd.weight")
    assert table.shape == smol.weight_shapes()["token_embd.weight"] == (49152, 576)
    quantised = tapline.load(SMOL, weights="q8_0")
    for model in (smol, quantised):
        embedded = model.run(ids, capture={"e": {"point": "embed", "tokens": "prompt"}})["e"][:, 0]
        assert np.array_equal(embedded, model.weight("token_embd.weight")[ids])
    assert 0 < errors(quantised.weight("blk.0.ffn_up.weight"), smol.weight("blk.0.ffn_up.weight")).max() < 0.02
    for name, advice in (("token_embed.weight", "did you mean `token_embd.weight`"), ("output.weight", "tied")):
        with pytest.raises(tapline.PipelineError, match=advice):
            smol.weight(name)


def test_it_stays_the_model_that_was_loaded(monkeypatch):
    shutil.copy(TINY, "mine.gguf")
    model = tapline.load("mine.gguf")
    expected = model.run("ab", capture=EVERY_TOKEN)["h"]
    Path("mine.gguf").write_bytes(b"something else")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert np.array_equal(model.run("ab", capture=EVERY_TOKEN)["h"], expected)
    with pytest.raises(tapline.RunError, match="has changed since it was loaded"):
        model.weight("token_embd.weight")
    with model:
        pass
    with pytest.raises(tapline.PipelineError, match="has been closed"):
        model.run("ab", capture=EVERY_TOKEN)


def test_a_run_adds_its_session_keys_to_those_of_the_load():
    model = tapline.load(TINY, session={"threads": 1, "ubatch": 32})
    session = model.run("ab", capture=LAST_TOKEN, session={"ubatch": 64}).manifest["session"]
    assert (session["threads"], session["ubatch"]) == (1, 64)
    assert model.run("ab", capture=LAST_TOKEN).manifest["session"]["ubatch"] == 32


def test_earlier_runs_leave_nothing_behind(tiny):
    expected = tapline.load(TINY).run("abba", capture=EVERY_TOKEN)["h"]
    tiny.run(
        ["abba", "ab" * 40],
        steer={"s": {"layers": "all", "call": lambda rows, _: rows * 1e9}},
        generate={"max_tokens": 9},
    )
    assert_close(tiny.run("abba", capture=EVERY_TOKEN)["h"], expected)


def test_a_draft_and_a_ban_are_keys_like_any_other(smol):
    keys = {"max_tokens": 12, "sampler": [{"logit_bias": {" one": -np.inf, 2: float("-inf")}}, "greedy"]}
    plain, drafted = (
        smol.run("one two one two one two", generate=keys | it) for it in ({}, {"draft": {"kind": "ngram"}})
    )
    assert plain.results[0]["text"] == drafted.results[0]["text"] and " one" not in plain.results[0]["tokens"]
    assert "12 tokens generated" in repr(plain)
