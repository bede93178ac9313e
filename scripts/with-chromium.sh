#!/bin/sh
# Runs a command with CHROMIUM naming a browser for the tests of the report and the host's page.
set -eu
. "$(dirname "$0")/packages.sh"

find_browser() {
    for name in chromium google-chrome chromium-browser "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"; do
        command -v "$name" && return
    done
    return 1
}

if [ -z "${CHROMIUM:-}" ]; then
    if ! CHROMIUM=$(find_browser); then
        use_packages chromium chromium
        CHROMIUM="$unpacked/usr/lib/chromium/chromium"
    fi
    export CHROMIUM
fi
exec "$@"
