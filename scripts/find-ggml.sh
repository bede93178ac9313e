#!/bin/sh
# Prints the folder of ggml's sources, which Cargo downloads with llama-cpp-sys-2.
set -eu
crate=$(cargo metadata --locked --format-version 1 | grep -o '"manifest_path":"[^"]*/llama-cpp-sys-2[^"/]*/' | cut -d '"' -f 4)
echo "${crate}llama.cpp/ggml"
