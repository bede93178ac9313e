"""Probes, directions and reports, against the command and NumPy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tapline
from conftest import REPO, assert_close, command


@pytest.fixture(scope="module")
def moods(smol):
    return smol.run(pd.read_csv(REPO / "pipelines/data/moods.csv"), capture={"h": {"layers": [4, 14]}})


def test_a_probe_is_the_commands(moods):
    probe = tapline.probe(moods, label="mood", positive="glad", group="topic", folds=4)
    flags = ["--label", "mood", "--positive", "glad", "--group", "topic", "--folds", 4, "--out", "theirs.npz"]
    assert probe.summary == json.loads(command("probe", moods.save("run"), *flags, "--json").stdout)
    assert probe.save("ours.npz").read_bytes() == Path("theirs.npz").read_bytes()
    assert probe.accuracy > 0.9 and f"layer {probe.layer}" in repr(probe)

    logits = moods["h"][:, [4, 14].index(probe.layer)] @ probe.weights + probe.bias
    assert np.allclose([it["logit"] for it in probe.predict(moods)], logits, atol=1e-3)
    with pytest.raises(FileExistsError):
        probe.save("ours.npz")
    with pytest.raises(tapline.PipelineError, match="choose one with `positive`$"):
        tapline.probe(moods, label="mood")
    with pytest.warns(tapline.TaplineWarning, match="32 of the test's 32 prompts are in the training run too"):
        assert tapline.probe("run", "mood", positive="glad", test=moods, layer=14).summary["test"]["frames"] == 32


def test_a_direction_is_the_difference_of_means_and_steers_as_it_is(smol, moods):
    is_glad = (moods.to_pandas()["mood"] == "glad").to_numpy()
    direction = tapline.direction(moods, label="mood", positive="glad", out="mood.gguf")
    assert direction.layers == [4, 14] and Path("mood.gguf").read_bytes().startswith(b"GGUF")
    assert_close(direction.vectors, moods["h"][is_glad].mean(axis=0) - moods["h"][~is_glad].mean(axis=0))

    def rows(**steer):
        return smol.run("Today", capture={"h": {"layers": 4}}, steer=steer)["h"][0]

    assert_close(rows(s={"vector": direction}) - rows(), direction.vectors[:1])
    with pytest.warns(
        tapline.TaplineWarning, match="^steer.s.vector was fitted on `resid_post`, and is used on `mlp_out`"
    ):
        rows(s={"vector": direction, "point": "mlp_out"})
    two = [smol.run(text, capture={"h": {"layers": 4}}) for text in ("Yes", "No")]
    assert_close(tapline.direction(two).vectors, two[0]["h"][0] - two[1]["h"][0])


@pytest.mark.filterwarnings("ignore:.*was fitted on the tokens")
def test_a_probe_or_its_arrays_can_be_a_plugins_file(smol, moods):
    probe = tapline.probe(moods, "mood", positive="glad", layer=14)
    for file in (probe.save("probe.npz"), probe, {"weights": probe.weights, "bias": probe.bias, "layer": 14}):
        monitor = {"source": "builtin:probe-stop", "config": {"capture": "h", "threshold": 0}, "files": {"probe": file}}
        keys = {"capture": {"h": {"layers": 14, "tokens": "generated"}}, "plugins": {"monitor": monitor}}
        run = smol.run("Today", generate={"max_tokens": 5, "stop": {"plugin": "monitor"}}, **keys)
        assert run.results[0]["finish"] == "plugin"


def test_a_report_is_the_commands(moods):
    command("report", moods.save("the run"), "--label", "mood", "--positive", "glad", "--out", "theirs.html")
    assert moods.report("ours.html", label="mood", positive="glad").read_text() == Path("theirs.html").read_text()
    with pytest.raises(TypeError, match="lable"):
        moods.report("other.html", lable="mood")
