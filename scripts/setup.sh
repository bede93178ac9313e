#!/bin/sh
# Installs what the build lacks: a C++ compiler, cmake and libclang.
set -eu
. "$(dirname "$0")/packages.sh"

if ! has cargo; then
    echo "tapline needs Rust 1.95 or later. Get it from https://rustup.rs, then run this again." >&2
    exit 1
fi

has_libclang() {
    for library in "${LIBCLANG_PATH:-/none}"/libclang* /usr/lib/llvm-*/lib/libclang.so* /usr/lib*/libclang.so*; do
        [ -e "$library" ] && return 0
    done
    return 1
}

missing=
has cmake || missing="$missing cmake"
if [ "$(uname)" = Darwin ]; then
    # Apple's command line tools bring the compiler and libclang.
    if ! xcode-select -p >/dev/null 2>&1; then
        echo "Run xcode-select --install, then run this again." >&2
        exit 1
    fi
else
    has c++ || missing="$missing build-essential"
    has_libclang || missing="$missing libclang-dev"
fi
[ -z "$missing" ] || install_packages "${missing# }" cmake
