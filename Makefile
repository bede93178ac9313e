# Everything uses the release profile, so llama.cpp is built once.
CARGO_FLAGS := --release --locked
PIPELINE ?= pipelines/quickstart.yaml

.PHONY: run build install test lint bench setup

run: setup
	cargo run $(CARGO_FLAGS) -- run $(PIPELINE)

build: setup
	cargo build $(CARGO_FLAGS)

install: setup
	cargo install --locked --path . --target-dir $(or $(CARGO_TARGET_DIR),target)

test: setup
	cargo test $(CARGO_FLAGS)

lint: setup
	cargo fmt --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc $(CARGO_FLAGS) --no-deps
	scripts/lint-python.sh

bench: setup
	cargo bench --locked --bench ratios -- $(BENCH)

setup:
	@scripts/setup.sh
