#!/bin/sh
# build-release.sh PLATFORM [MATURIN OPTION...]: writes the wheel and an archive of the command to dist/, and tries both.
set -eu
cd "$(dirname "$0")/.."
platform=$1
shift
scripts/setup.sh
scripts/with-maturin.sh maturin build --release --out dist "$@"
cargo build --release --locked

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
program="${CARGO_TARGET_DIR:-target}/release/tapline"
name="$("$program" --version | tr ' ' -)-$platform"
mkdir "$scratch/$name"
strip -o "$scratch/$name/tapline" "$program"
cp LICENSE README.md "$scratch/$name"
tar -czf "dist/$name.tar.gz" -C "$scratch" "$name"

model=tests/fixtures/format-1/tiny.gguf
"$scratch/$name/tapline" inspect $model --device cpu
python3 -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet dist/tapline-*.whl
"$scratch/venv/bin/python" -c "import tapline; print(tapline.load('$model', device='cpu').run('a', capture={'h': {'layers': 0}}))"
