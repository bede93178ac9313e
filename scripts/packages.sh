# Sourced by the other scripts.

# Tools that the scripts fetch live here, outside the checkout.
tools="${XDG_CACHE_HOME:-$HOME/.cache}/tapline-tools"

has() { command -v "$1" >/dev/null 2>&1; }

# install_packages "APT PACKAGES" "BREW PACKAGES"
install_packages() {
    if has apt-get; then
        sudo=
        [ "$(id -u)" = 0 ] || sudo=sudo
        echo "Installing with apt: $1" >&2
        $sudo apt-get update -qq
        # shellcheck disable=SC2086
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $1 >&2
    elif has brew; then
        echo "Installing with Homebrew: $2" >&2
        # shellcheck disable=SC2086
        brew install $2 >&2
    else
        echo "Neither apt nor Homebrew is here. Install your system's equivalent of: $1" >&2
        exit 1
    fi
}

# use_packages NAME PACKAGE...: unpacks Debian packages, with the dependencies that the system lacks, into the folder
# $unpacked, and puts their programs and libraries on the paths. That needs no root.
use_packages() {
    unpacked="$tools/debian-$1"
    shift
    if [ "$(cat "$unpacked/packages.txt" 2>/dev/null)" != "$*" ]; then
        if ! has apt-get; then
            echo "There is no apt here. Install your system's equivalent of: $*" >&2
            exit 1
        fi
        echo "Unpacking $* into $unpacked" >&2
        apt="$unpacked/apt"
        rm -rf "$unpacked"
        mkdir -p "$apt/lists/partial" "$apt/archives/partial"
        own_apt() { apt-get -qq -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt" -o Debug::NoLocking=1 "$@" >&2; }
        own_apt update
        own_apt install -y --download-only --no-install-recommends "$@"
        find "$apt/archives" -name '*.deb' -exec dpkg-deb --extract {} "$unpacked" \;
        rm -r "$apt"
        echo "$*" >"$unpacked/packages.txt"
    fi
    PATH="$PATH:$unpacked/usr/bin:$unpacked/usr/sbin"
    for folder in "$unpacked"/usr/lib/*-linux-gnu "$unpacked"/usr/lib/*-linux-gnu/pulseaudio "$unpacked"/lib/*-linux-gnu; do
        [ ! -d "$folder" ] || export LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    done
}

# Puts the project's Python tools, at the versions in requirements.txt, on PATH.
use_python_tools() {
    requirements="$(dirname "$0")/requirements.txt"
    if ! cmp -s "$requirements" "$tools/python/requirements.txt"; then
        is_fit='import ensurepip, sys; sys.version_info >= (3, 11) or sys.exit("The tests need Python 3.11 or later as python3.")'
        python3 -c "$is_fit" 2>/dev/null || { install_packages python3-venv python && hash -r; }
        python3 -c "$is_fit"
        echo "Installing Python tools into $tools/python" >&2
        python3 -m venv --clear "$tools/python"
        "$tools/python/bin/pip" install --quiet -r "$requirements"
        # Only for the public chat templates in it, and so without PyTorch.
        "$tools/python/bin/pip" install --quiet --no-deps trl==1.20.0
        cp "$requirements" "$tools/python/requirements.txt"
    fi
    PATH="$tools/python/bin:$PATH"
}

# conda_env NAME PACKAGE...: makes $tools/NAME hold these packages from conda-forge.
conda_env() {
    prefix="$tools/$1"
    shift
    [ "$(cat "$prefix/packages.txt" 2>/dev/null)" != "$*" ] || return 0
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "This needs $* from conda-forge. Install micromamba, then run this again." >&2
        exit 1
    fi
    echo "Installing $* from conda-forge into $prefix" >&2
    rm -rf "$prefix"
    "$conda" create -q -y -p "$prefix" -c conda-forge "$@" >&2
    echo "$*" >"$prefix/packages.txt"
}

# Sets TORCH_PYTHON to a Python that has PyTorch, Transformers, PEFT and gguf.
use_torch() {
    conda_env torch python=3.12 pytorch-cpu=2.13 transformers=5.17
    export TORCH_PYTHON="$tools/torch/bin/python"
    # Without their dependencies, since pip would fetch another PyTorch.
    "$TORCH_PYTHON" -m pip install --quiet --disable-pip-version-check --no-deps peft==0.22.0 accelerate==1.16.0 gguf==0.19.0 psutil
}
