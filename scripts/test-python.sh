#!/bin/sh
# test-python.sh WHEEL [PYTEST ARGUMENT...]: tests the wheel as users get it.
set -eu
. "$(dirname "$0")/packages.sh"
use_python_tools
wheel=$1
shift

# The tests run in Python 3.11 or later, and start these two: one that has PyTorch, and the oldest that is supported.
use_torch
conda_env python-3.10 python=3.10 pip
export OLDEST_PYTHON="$tools/python-3.10/bin/python" TAPLINE_WHEEL="$wheel"

installed=$(mktemp -d)
trap 'rm -r "$installed"' EXIT
pip install --quiet --disable-pip-version-check --no-deps --target "$installed" "$wheel"
PATH="$installed/bin:$PATH" PYTHONPATH="$installed" pytest "$@"
