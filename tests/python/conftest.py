"""The tests of the installed wheel. `make test-python` runs them."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tapline

REPO = Path(__file__).resolve().parents[2]
SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
# A Llama of three blocks with random weights, whose tokens are bytes.
TINY = REPO / "tests/fixtures/format-1/tiny.gguf"
TOLERANCE = 5e-3
EVERY_TOKEN = {"h": {"layers": "all", "tokens": "prompt"}}
LAST_TOKEN = {"h": {"layers": -1}}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def smol():
    return tapline.load(SMOL)


@pytest.fixture(scope="session")
def tiny():
    return tapline.load(TINY)


def errors(found, expected):
    """Each row's relative L2 error."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape and found.size
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_close(found, expected):
    assert errors(found, expected).max() < TOLERANCE


def command(*arguments, status=0):
    """Runs the wheel's own `tapline`."""
    done = subprocess.run(["tapline", *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done


def write_pipeline(keys, name="pipeline.yaml"):
    Path(name).write_text(json.dumps({"model": {"source": str(TINY)}} | keys))
    return name


def python(script, *, interpreter=sys.executable, **variables):
    """Runs a script in a process of its own, which must end cleanly and in silence. Returns what it prints."""
    source = f"SMOL, TINY = {SMOL!r}, {str(TINY)!r}\n{textwrap.dedent(script)}"
    done = subprocess.run(
        [interpreter, "-c", source], capture_output=True, text=True, timeout=600, env=os.environ | variables
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
