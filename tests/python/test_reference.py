"""Rows and steering against Transformers."""

import json
import os

import numpy as np
import pytest
from conftest import EVERY_TOKEN, REPO, TOLERANCE, assert_close, errors, python


def test_rows_and_token_ids_are_those_of_transformers(smol):
    reference = json.loads((REPO / "tests/reference/smollm2.json").read_text())
    expected = np.load(REPO / "tests/reference/smollm2.npy")[:, :30]
    run = smol.run([it["text"] for it in reference["prompts"]], capture=EVERY_TOKEN)
    assert_close(run["h"], expected)
    assert errors(run["h"][1:8], expected[:7]).min() > TOLERANCE
    for prompt in reference["prompts"] + reference["texts"]:
        assert smol.tokenize(prompt["text"]) == prompt["ids"]
        assert smol.decode(prompt["ids"]) == "".join(smol.tokens(prompt["text"])) == prompt["text"]
    assert [it["prompt_tokens"] for it in run.results] == [smol.tokens(it["text"]) for it in reference["prompts"]]


@pytest.mark.parametrize("first", ["torch", "tapline"])
def test_beside_pytorch_a_vector_and_a_function_at_each_point_do_what_its_hooks_do(first):
    script = (REPO / "tests/python/beside_pytorch.py").read_text()
    load_first = {"torch": "import torch; torch.ones(99, 99).mm(torch.ones(99, 99))"}.get(
        first, "import tapline; tapline.load(TINY).run('a', generate={'max_tokens': 1})"
    )
    worst = json.loads(python(f"{load_first}\n{script}", interpreter=os.environ["TORCH_PYTHON"]))
    print(worst)
    assert len(worst) == 28 and max(worst.values()) < TOLERANCE
