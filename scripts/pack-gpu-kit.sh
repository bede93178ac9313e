#!/bin/sh
# pack-gpu-kit.sh TAPLINE: writes dist/tapline-gpu-kit.tar.gz around that program. See gpu-kit/README.md.
set -eu
cd "$(dirname "$0")/.."
kit=dist/tapline-gpu-kit
rm -rf "$kit"
mkdir -p "$kit/tokenizer" "$kit/ggml/src"

strip -o "$kit/tapline" "$1"
echo "$("$1" --version) at $(git describe --always --dirty 2>/dev/null || echo an unknown commit)" >"$kit/VERSION"
cp gpu-kit/*.py gpu-kit/README.md benches/peers/timing.py tests/reference/*points.py LICENSE "$kit"
cp tests/reference/tiny-llama3/tokenizer*.json "$kit/tokenizer"
cp -R host/llama/shim/gpu "$kit/backend"

ggml=$(scripts/find-ggml.sh)
cp -R "$ggml/CMakeLists.txt" "$ggml/cmake" "$ggml/include" "$ggml/../LICENSE" "$kit/ggml"
find "$ggml/src" -maxdepth 1 -type f -exec cp {} "$kit/ggml/src" \;
# ggml's core includes a header of the CPU backend, even when that backend is not built.
cp -R "$ggml/src/ggml-cpu" "$ggml/src/ggml-cuda" "$ggml/src/ggml-vulkan" "$kit/ggml/src"

tar -czf "$kit.tar.gz" -C dist tapline-gpu-kit
rm -r "$kit"
du -h "$kit.tar.gz"
