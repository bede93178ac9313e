#!/bin/sh
# ruff on all Python, and mypy on all but the tests'.
set -eu
. "$(dirname "$0")/packages.sh"
use_python_tools

ruff check --no-cache .
ruff format --no-cache --check .
for file in $(git ls-files '*.py' ':!tests'); do
    mypy --strict --cache-dir "$tools/mypy" "$file"
done
