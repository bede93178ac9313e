#!/bin/sh
# Rebuilds plugins/dist with the given tapline command, and records what it was built from.
set -eu
cd "$(dirname "$0")/.."
tapline=$1

# Panic messages hold source paths, which should not be the builder's own.
flags="--remap-path-prefix=$PWD=tapline"
for registry in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
    flags="$flags --remap-path-prefix=$registry=crates"
done

sources="wit plugins/Cargo.toml plugins/Cargo.lock plugins/common"
for component in plugins/dist/*.wasm; do
    folder="plugins/$(basename "$component" .wasm)"
    RUSTFLAGS=$flags "$tapline" plugin build "$folder" >/dev/null
    mv "$folder/plugin.wasm" "$component"
    sources="$sources $folder $component"
done
# shellcheck disable=SC2086
find $sources -type f | LC_ALL=C sort | xargs shasum -a 256 >plugins/dist/SHA256SUMS
