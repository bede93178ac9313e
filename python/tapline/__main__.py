"""The `tapline` command."""

import signal
import sys

from . import _backends, _native


def main() -> int:
    # Python's own handler would only set a flag, which nothing reads while the command runs.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _backends.register()
    return _native.command(["tapline", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
