#!/bin/sh
# Builds tapline for aarch64 Linux, and runs some tests against that build under QEMU. The arguments choose the tests.
set -eu
. "$(dirname "$0")/packages.sh"
cd "$(dirname "$0")/.."

has aarch64-linux-gnu-g++ && has qemu-aarch64 || install_packages "g++-aarch64-linux-gnu qemu-user" ""
rustup target add aarch64-unknown-linux-gnu
CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    cargo build --release --locked --target aarch64-unknown-linux-gnu

program=$(cd "${CARGO_TARGET_DIR:-target}" && pwd)/aarch64-unknown-linux-gnu/release/tapline
# on CPU VARIANT TEST...: runs tests on that CPU, for which tapline must choose that variant.
on() {
    export TAPLINE_TEST_PROGRAM="qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu $1 $program" TAPLINE_TEST_VARIANT="$2"
    shift 2
    cargo test --release --locked --test it -- "$@"
}
on cortex-a53 armv8 cpu_variants::each
on neoverse-n1 dotprod cpu_variants::each
# pauth-impdef takes a quick hash for pointer authentication, whose real one is slow to emulate.
on max,sve=off,pauth-impdef=on bf16 cpu_variants::each "$@"
