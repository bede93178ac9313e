#!/bin/sh
# Runs a command with QEMU's user-mode emulators, under which the tests try older CPUs.
set -eu
. "$(dirname "$0")/packages.sh"

[ "$(uname)" != Linux ] || has qemu-x86_64 || use_packages qemu qemu-user
exec "$@"
