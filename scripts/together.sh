#!/usr/bin/env bash
# together.sh FIRST SECOND: runs two command lines at once, and fails if either does. The second's output comes last.
set -uo pipefail
log=$(mktemp)
trap 'cat "$log"; rm "$log"' EXIT
# A job in the background would ignore Ctrl-C, which the two sides of a pipe do not.
sh -c "$2" >"$log" 2>&1 | sh -c "$1" </dev/null
