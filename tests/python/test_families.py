"""Every family that is imported, against Transformers."""

import os
import re
import subprocess

from conftest import REPO


def families(*arguments):
    """The number of cases, which have all passed."""
    command = [os.environ["TORCH_PYTHON"], REPO / "gpu-kit/families.py", "--tapline", "tapline", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return int(re.search(r"^(\d+) of \1 cases", done.stdout, re.MULTILINE)[1])


def test_every_family_is_within_1e_4_of_transformers_at_every_point():
    assert families("--bound", "1e-4") >= 40


def test_three_trained_models_are_within_the_bound_inside_attention_too():
    assert families("--bound", "5e-3", "--only", "gpt2-124m", "smollm2-135m", "pythia-160m") == 3
