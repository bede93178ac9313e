PIPELINE ?= pipelines/quickstart.yaml
# cuda, metal, vulkan or none. By default, the first that the machine has both a card and a toolkit for.
GPU ?= $(shell scripts/find-gpu.sh)
GPU := $(GPU)
FEATURES := $(if $(filter-out none,$(GPU)),--features $(GPU))
ifeq ($(GPU),cuda)
# NVIDIA's installer leaves it off the PATH.
export CUDACXX ?= $(or $(shell command -v nvcc),/usr/local/cuda/bin/nvcc)
# Only for the cards at hand, such as 90-real, since all architectures take hours. PORTABLE=1 compiles for all.
CARDS := $(if $(PORTABLE),,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/\1\2-real/p' | sort -u | paste -sd ';' -))
ifneq ($(CARDS),)
export CMAKE_CUDA_ARCHITECTURES ?= $(CARDS)
endif
endif

# Everything uses the release profile, so llama.cpp is built once.
CARGO_FLAGS := --release --locked
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))

WITH_TEST_TOOLS := scripts/with-qemu.sh scripts/with-slurm.sh scripts/with-chromium.sh scripts/with-plugin-tools.sh

# The tests that depend on the device. The head counts as a layer, so 2 leaves all blocks but one on the CPU.
GPU_TESTS ?= devices:: reference:: capture:: families:: encoders:: gelu:: steering:: verify::
GPU_TEST := scripts/with-plugin-tools.sh cargo test $(CARGO_FLAGS) $(FEATURES) --test it -- --include-ignored $(GPU_TESTS)

.PHONY: run build install wheel wheel-cuda wheel-vulkan python-keys test torch test-rust test-python test-gpu test-vulkan-software test-aarch64 test-peers test-large test-install gpu-kit model-table lint lint-rust bench plugins setup

run: setup
	cargo run $(CARGO_FLAGS) $(FEATURES) -- run $(PIPELINE)

build: setup
	cargo build $(CARGO_FLAGS) $(FEATURES)

install: setup
	cargo install --locked $(FEATURES) --path . --target-dir $(TARGET)

# The wheel has no GPU backend but Metal. `wheel-cuda` and `wheel-vulkan` build the others as wheels of their own.
wheel: setup
	rm -f dist/tapline-*.whl
	scripts/with-maturin.sh maturin build --release --out dist

wheel-cuda wheel-vulkan: setup
	scripts/build-backend-wheel.sh $(@:wheel-%=%)

# Rewrites the Python package's types after a change to a pipeline's keys.
python-keys: setup
	cargo run $(CARGO_FLAGS) -- schema | scripts/with-plugin-tools.sh python3 scripts/python_keys.py >python/tapline/keys.py

# Neither half keeps two cores busy, so they run side by side once all that they share is there.
test: setup
	scripts/together.sh "cargo test $(CARGO_FLAGS) --no-run" "$(WITH_TEST_TOOLS) true"
	scripts/together.sh "$(MAKE) test-rust" "$(MAKE) test-python"

torch:
	. scripts/packages.sh && use_torch

# The wheel comes second, so that the Rust tests have started before its build locks Cargo's folder.
test-python: torch wheel
	scripts/test-python.sh "$$PWD"/dist/tapline-*.whl $(PYTEST)

test-rust: setup
	$(WITH_TEST_TOOLS) cargo test $(CARGO_FLAGS)

test-gpu: setup
	@test -n "$(FEATURES)" || { echo "No GPU with a toolkit was found. Name one, as in GPU=cuda." >&2; exit 1; }
	$(GPU_TEST)
	TAPLINE_TEST_GPU_LAYERS=2 $(GPU_TEST)

# The same with no card, on Mesa's software driver.
test-vulkan-software:
	scripts/with-software-vulkan.sh $(MAKE) test-gpu GPU=vulkan

test-aarch64: setup
	scripts/test-aarch64.sh reference::

# Checks tapline against SAELens and lm-evaluation-harness, which take minutes to install.
test-peers: setup
	scripts/with-peers.sh scripts/with-plugin-tools.sh cargo test $(CARGO_FLAGS) --test it -- --ignored ::peers_

# Downloads SmolLM3-3B, which with its import takes 10 GB.
test-large: setup
	cargo test $(CARGO_FLAGS) $(FEATURES) --test it -- --ignored smollm3::

# The kit's tapline has no GPU backend. The kit builds one on the machine that has the card.
gpu-kit: setup
	cargo build $(CARGO_FLAGS)
	scripts/pack-gpu-kit.sh $(TARGET)/release/tapline

# Compares every family with Transformers, on random and trained weights, and rewrites the table in docs/models.md.
model-table: setup
	cargo build $(CARGO_FLAGS)
	scripts/check-families.sh --tapline $(TARGET)/release/tapline --trained --bound 5e-3 --table docs/models.md

test-install: setup
	CARGO_TARGET_DIR=$(TARGET) scripts/check-install.sh $(INSTALLS)

lint: setup
	scripts/together.sh "$(MAKE) lint-rust" scripts/lint-python.sh

lint-rust: setup
	cargo fmt --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	cargo clippy $(CARGO_FLAGS) --features python -- -D warnings
	cd plugins && cargo fmt --check && cargo clippy --locked --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc $(CARGO_FLAGS) --no-deps

bench: wheel
	scripts/with-peers.sh scripts/with-plugin-tools.sh cargo bench --locked --bench ratios -- $(BENCH)

# Rebuilds the bundled plugins, which the next build embeds.
plugins: build
	scripts/with-plugin-tools.sh scripts/build-plugins.sh $(TARGET)/release/tapline

setup:
	@scripts/setup.sh
