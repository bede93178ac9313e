#!/bin/sh
# check-install.sh [WAY...]: installs the last commit with Cargo from a git URL (git) and from its packaged crate (crate), and
# with pip from a git URL (pip-git) and from its sdist (pip-sdist). It then removes the sources, and uses each install.
set -eu
. "$(dirname "$0")/packages.sh"
use_python_tools
ways=${*:-git crate pip-git pip-sdist}
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
host=
trap '[ -z "$host" ] || kill "$host"; rm -rf "$scratch"' EXIT
cd "$scratch"
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$scratch/target}"

# Dependencies come from the build folder, but tapline must not: Cargo would take any earlier build of it for one from git.
unoptimised=--config=profile.release.package.tapline.opt-level=0
forget_tapline() { cargo clean --quiet --release --package tapline --manifest-path "$repository/Cargo.toml"; }

install_afresh() {
    forget_tapline
    cargo install --locked $unoptimised "$@"
}

# pip_install_afresh FOLDER REQUIREMENT
pip_install_afresh() {
    forget_tapline
    python3 -m venv "$1"
    MATURIN_PEP517_ARGS=$unoptimised "$1/bin/pip" install --quiet --disable-pip-version-check --no-cache-dir "$2"
}

git init --quiet --initial-branch=main checkout
git -C checkout pull --quiet --update-shallow "$repository" HEAD
for way in $ways; do
    case $way in
    git) install_afresh --git "file://$scratch/checkout" --root "$scratch/git" tapline ;;
    pip-git) pip_install_afresh "$scratch/pip-git" "git+file://$scratch/checkout" ;;
    pip-sdist)
        (cd checkout && maturin sdist --out "$scratch/sdist")
        pip_install_afresh "$scratch/pip-sdist" sdist/tapline-*.tar.gz
        ;;
    crate)
        (cd checkout && cargo package --locked --no-verify --target-dir "$scratch/packaged")
        tar -xzf packaged/package/tapline-*.crate
        install_afresh --path tapline-*/ --root "$scratch/crate"
        ;;
    esac
done
# Cargo keeps a checkout of its own, which must go too.
rm -rf checkout tapline-*/ packaged
for copy in "${CARGO_HOME:-$HOME/.cargo}"/git/db/checkout-*; do
    if grep -qs "$scratch" "$copy/FETCH_HEAD"; then
        rm -rf "$copy" "${copy%/db/*}/checkouts/${copy##*/}"
    fi
done

for way in $ways; do
    echo "Using the install $way" >&2
    tapline="$scratch/$way/bin/tapline"
    mkdir "$scratch/$way/empty"
    cd "$scratch/$way/empty"

    "$tapline" init mine
    "$tapline" run mine/pipeline.yaml --out run --set plugins.stats.source=builtin:stats --set 'output.sinks=[{plugin: stats}]'
    test -s run/resid.npy
    test -n "$(ls run/plugins/stats)"
    case $way in
    pip-*) ../bin/python -c 'import tapline; assert tapline.run("mine/pipeline.yaml")["resid"].any()' ;;
    esac

    "$tapline" plugin new rust --kind stop
    "$tapline" plugin new python --kind sink --lang python
    cmp rust/src/lib.rs "$repository/plugins/templates/stop/src/lib.rs"
    cmp python/wit/plugin.wit "$repository/wit/plugin.wit"

    mkfifo url
    "$tapline" serve mine --listen 127.0.0.1:0 >url &
    host=$!
    read -r url <url
    curl --silent --show-error --fail --noproxy 127.0.0.1 --header 'Content-Type: application/json' \
        --data '{"prompts": [{"sentence": "Snow is white."}]}' --output answer.json "$url/v1/pipelines/pipeline/run"
    grep -q '"captures":{"resid"' answer.json
    kill "$host"
    wait "$host"
    host=
done
echo "These installs work: $ways" >&2
