#!/bin/sh
# Runs gpu-kit/families.py with these arguments, in a Python that has what it needs.
set -eu
. "$(dirname "$0")/packages.sh"
use_torch
exec "$TORCH_PYTHON" "$(dirname "$0")/../gpu-kit/families.py" "$@"
