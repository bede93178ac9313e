#!/bin/sh
# build-backend-wheel.sh cuda|vulkan [CMAKE OPTION...]: writes dist/tapline_cuda-*.whl or dist/tapline_vulkan-*.whl.
set -eu
cd "$(dirname "$0")/.."
backend=$1
shift
build="${CARGO_TARGET_DIR:-$PWD/target}/wheel-$backend"
export CMAKE_ARGS="-DGGML_SOURCE=$(scripts/find-ggml.sh) $*"
python3 -m pip wheel --no-deps --wheel-dir dist --config-settings "build-dir=$build" "python/backends/$backend"
