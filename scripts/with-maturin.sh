#!/bin/sh
# Runs a command with maturin, which builds the wheel. Unlike the tests' tools, it is all that a user needs for that.
set -eu
. "$(dirname "$0")/packages.sh"

wanted=$(grep '^maturin==' "$(dirname "$0")/requirements.txt")
if [ "$(cat "$tools/maturin/packages.txt" 2>/dev/null)" != "$wanted" ]; then
    python3 -c 'import ensurepip' 2>/dev/null || { install_packages python3-venv python && hash -r; }
    python3 -m venv --clear "$tools/maturin"
    "$tools/maturin/bin/pip" install --quiet --disable-pip-version-check "$wanted"
    echo "$wanted" >"$tools/maturin/packages.txt"
fi
PATH="$tools/maturin/bin:$PATH" exec "$@"
