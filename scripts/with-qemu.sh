#!/bin/sh
# Runs a command with QEMU's user-mode emulators, under which the tests try older CPUs.
set -eu
. "$(dirname "$0")/packages.sh"

has qemu-x86_64 || install_packages qemu-user qemu
exec "$@"
