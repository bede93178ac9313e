# Builds the wheels, the sdist and archives of the command for a tag, as the run's artifacts. It publishes nothing.
name: Release builds

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    strategy:
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: |
          dnf install -y clang-devel
          curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain "$RUSTUP_TOOLCHAIN"
          printf '%s\n' "$HOME/.cargo/bin" /opt/python/cp312-cp312/bin >>"$GITHUB_PATH"
      - run: scripts/build-release.sh linux-${{ matrix.arch }} --compatibility manylinux_2_28
      - if: matrix.arch == 'x86_64'
        run: scripts/with-maturin.sh maturin sdist --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.arch }}
          path: dist

  macos:
    runs-on: macos-15
    timeout-minutes: 120
    env:
      MACOSX_DEPLOYMENT_TARGET: "13.3"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/build-release.sh macos-arm64
      - uses: actions/upload-artifact@v4
        with:
          name: macos-arm64
          path: dist

  backends:
    strategy:
      fail-fast: false
      matrix:
        backend: [cuda, vulkan]
        arch: [x86_64, aarch64]
    runs-on: ${{ matrix.arch == 'x86_64' && 'ubuntu-24.04' || 'ubuntu-24.04-arm' }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - run: |
          curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain "$RUSTUP_TOOLCHAIN"
          printf '%s\n' "$HOME/.cargo/bin" /opt/python/cp312-cp312/bin >>"$GITHUB_PATH"
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: toolkit
          create-args: >-
            ${{ matrix.backend == 'cuda'
              && 'cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev cuda-cccl libcublas-dev'
              || 'shaderc spirv-headers libvulkan-headers libvulkan-loader' }}
          init-shell: none
      - run: |
          toolkit="$MAMBA_ROOT_PREFIX/envs/toolkit"
          export PATH="$PATH:$toolkit/bin:$toolkit/nvvm/bin" CUDACXX="$toolkit/bin/nvcc" VULKAN_SDK="$toolkit"
          scripts/build-backend-wheel.sh ${{ matrix.backend }} "-DCMAKE_PREFIX_PATH=$toolkit"
          # The wheel takes no library in: the drivers come from the system, and cuBLAS from NVIDIA's wheels.
          python3 -m pip install wheel
          python3 -m wheel tags --remove --platform-tag manylinux_2_28_${{ matrix.arch }} dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.backend }}-${{ matrix.arch }}
          path: dist
