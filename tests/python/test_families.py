"""Every family that is imported, on a tiny random checkpoint, against Transformers."""

import os
import re
import subprocess

from conftest import REPO


def test_every_family_is_within_1e_4_of_transformers_at_every_point():
    command = [os.environ["TORCH_PYTHON"], REPO / "gpu-kit/families.py", "--tapline", "tapline", "--bound", "1e-4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"^(\d+) of \1 cases", done.stdout, re.MULTILINE)[1]) >= 40
