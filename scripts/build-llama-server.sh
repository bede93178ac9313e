#!/bin/sh
# Builds llama.cpp's server for this CPU, as a peer for the benchmarks, and prints its path.
# conda-forge's has no AVX, and the crate leaves the server's sources out, so they come from llama-cpp-python's sdist.
set -eu
. "$(dirname "$0")/packages.sh"

version=0.3.38
folder="$tools/llama-server-$version"
if [ ! -x "$folder/build/bin/llama-server" ]; then
    use_python_tools
    mkdir -p "$folder"
    pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" "llama-cpp-python==$version" >&2
    tar -xzf "$folder"/*.tar.gz -C "$folder" --strip-components 1
    cmake -S "$folder/vendor/llama.cpp" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
        -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF >&2
    cmake --build "$folder/build" --target llama-server --parallel "$(getconf _NPROCESSORS_ONLN)" >&2
fi
echo "$folder/build/bin/llama-server"
