#!/bin/sh
# ruff on all Python, and mypy on all but the tests'. A test runs mypy on the notebooks.
set -eu
. "$(dirname "$0")/packages.sh"
use_python_tools

ruff check --no-cache .
ruff format --no-cache --check .

# Plugins import the bindings that componentize-py generates. The GPU kit is packed with a file of the benchmarks
# and one of the tests.
bindings=$(mktemp -d)
trap 'rm -r "$bindings"' EXIT
componentize-py --quiet --wit-path wit --world full-plugin bindings "$bindings/full"
for file in python/tapline $(git ls-files '*.py' ':!tests' ':!python'); do
    MYPYPATH="$bindings/full:benches/peers:tests/reference:python" mypy --follow-imports silent --strict --config-file mypy.ini --cache-dir "$tools/mypy" "$file"
done
