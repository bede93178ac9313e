"""PEFT adapters against PEFT, pickles against safetensors, and quantised weights against `gguf` and Transformers."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import EVERY_TOKEN, REPO, SMOL, command, errors, write_pipeline

IDS = [0, *range(40, 70)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    script = [os.environ["TORCH_PYTHON"], REPO / "tests/reference/save_variants.py", folder]
    done = subprocess.run(script, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAPLINE_CACHE", str(tmp_path / "cache"))


def run(source, status=0, **keys):
    model = {"source": str(source), "weights": "f32"} | keys
    keys = {"model": model, "prompts": {"items": [{"token_ids": IDS}]}, "capture": EVERY_TOKEN}
    return command("run", write_pipeline(keys), status=status)


def rows(source, **keys):
    return np.load(Path(run(source, **keys).stdout.strip(), "h.npy"))


def imported(weights):
    listed = json.loads(command("models", "--json").stdout)
    (path,) = [it["path"] for it in listed if it["weights"] == weights and Path.cwd() in Path(it["path"]).parents]
    return path


@pytest.mark.parametrize(
    "adapter",
    ["llama3.1/ranks", "llama3.1/pickled"]
    + [f"{family}/all" for family in ("llama3.1", "gpt2", "gpt-neox", "phi3", "gemma3", "qwen3")],
)
def test_a_peft_folder_gives_the_rows_of_peft(saved, adapter):
    base, expected = (saved / adapter).parent / "base", np.load(saved / adapter / "rows.npy")
    assert errors(rows(base, lora=str(saved / adapter)), expected).max() < 1e-4
    assert errors(rows(base), expected).min() > 5e-3


def test_a_peft_folder_goes_onto_a_gguf(saved):
    expected = rows(saved / "llama3.1/base", lora=str(saved / "llama3.1/all"))
    (model,) = Path("cache/models").glob("llama-*.gguf")
    settings = {"model": {"source": str(model), "lora": str(saved / "llama3.1/all")}, "capture": EVERY_TOKEN}
    folder = command("run", write_pipeline(settings | {"prompts": {"items": [{"token_ids": IDS}]}})).stdout.strip()
    assert np.array_equal(np.load(Path(folder, "h.npy")), expected)


@pytest.mark.parametrize(
    ("adapter", "cause"), [("dora", "use_dora"), ("norm", "input_layernorm"), ("embedding", "embed_tokens")]
)
def test_an_adapter_that_changes_more_than_the_blocks_matrices_is_refused(saved, adapter, cause):
    message = run(saved / "llama3.1/base", status=2, lora=str(saved / "llama3.1" / adapter)).stderr
    assert cause in message and "merge_and_unload" in message


def test_an_adapter_is_refused_as_a_model_and_on_another_model(saved):
    assert "give it as `model.lora`" in run(saved / "llama3.1/all", status=2).stderr
    assert "cannot import this adapter" in run(saved / "gpt2/base", status=2, lora=str(saved / "qwen3/all")).stderr


@pytest.mark.parametrize("form", ["zip", "legacy", "shards"])
def test_a_pickled_checkpoint_gives_the_bits_of_the_safetensors(saved, form):
    assert np.array_equal(rows(saved / "pickles" / form), rows(saved / "llama3.1/base"))


# The bound is on a matrix's relative error. Each bit that a type lacks doubles it.
@pytest.mark.parametrize(
    ("weights", "types", "bound"),
    [
        ("bf16", {"BF16"}, 0),
        ("q8_0", {"Q8_0"}, 0.007),
        ("q6_k", {"Q6_K", "Q8_0"}, 0.022),
        ("q5_k_m", {"Q5_K", "Q6_K", "Q5_1", "Q8_0"}, 0.045),
        ("q4_k_m", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}, 0.09),
        ("q4_0", {"Q4_0", "Q6_K"}, 0.1),
    ],
)
def test_quantised_weights_are_what_the_gguf_package_reads_back(saved, weights, types, bound):
    exact_rows, found_rows = rows(saved / "wide"), rows(saved / "wide", weights=weights)
    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(imported("f32")).tensors}
    tensors = gguf.GGUFReader(imported(weights)).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == types | {"F32"}
    for tensor in tensors:
        difference = gguf.dequantize(tensor.data, tensor.tensor_type) - exact[tensor.name]
        assert np.linalg.norm(difference) <= bound * np.linalg.norm(exact[tensor.name]), tensor.name
    assert np.median(errors(found_rows, exact_rows)) <= max(5 * bound, 1e-5)


def test_quantised_weights_give_the_rows_of_transformers_on_the_same_gguf():
    types = ["q4_k_m", "q8_0"]
    found = [rows(SMOL, weights=weights, device="cpu") for weights in types]
    files = [imported(weights) for weights in types]
    script = [os.environ["TORCH_PYTHON"], REPO / "tests/reference/gguf_rows.py", json.dumps(IDS), *files]
    done = subprocess.run(script, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for ours, file in zip(found, files, strict=True):
        assert errors(ours, np.load(f"{Path(file).stem}.npy")).max() < 1e-4, file
